"""Who holds which rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.data import sensors
from peer.data.columns import Columns
from peer.data.rows import concatenate
from peer.data.sources import load
from peer.errors import BaygoError

Y = Columns(target="y")
SPLITS = ["iid", "paper", "dirichlet:0.3", "threshold:X:40"]


def shares(split, agents=5, seed=0, count=100, target=None):
    frame = {"x": np.arange(count), "y": np.arange(count) if target is None else target}
    dataset = load([frame], Y, agents=agents, split=split, seed=seed)
    return [site.rows.features["x"].astype(int).tolist() for site in dataset.sites]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(SPLITS), st.integers(1, 20), st.integers(0, 99), st.integers(1, 90))
def test_every_row_goes_to_exactly_one_agent(split, agents, seed, count):
    found = shares(split, agents, seed, count)
    assert len(found) == agents
    assert sorted(row for share in found for row in share) == list(range(count))


@pytest.mark.parametrize("split", SPLITS)
def test_the_seed_alone_decides_a_split(split):
    assert shares(split, seed=1) == shares(split, seed=1) != shares(split, seed=2)


def test_sizes_of_shares():
    assert list(map(len, shares("iid"))) == [20] * 5
    assert list(map(len, shares("paper"))) == [80, 5, 5, 5, 5]
    first, *rest = shares("threshold:x:40")
    assert first == list(range(40, 100))
    assert list(map(len, rest)) == [10] * 4


@pytest.mark.parametrize("numeric", [False, True])
def test_a_small_concentration_gives_each_class_to_few_agents(numeric):
    target = np.arange(2000) if numeric else np.repeat(list("abcdefghij"), 200)

    def largest_share_of_a_class(split):
        found = shares(split, count=2000, target=target)
        counts = [np.bincount(np.array(share, int) // 200, minlength=10) for share in found]
        return np.max(counts, axis=0).mean() / 200

    assert largest_share_of_a_class("dirichlet:0.02") > 0.8
    assert largest_share_of_a_class("dirichlet:1000") < 0.3


@pytest.mark.parametrize("split", ["even", "iid:2", "dirichlet", "dirichlet:0", "threshold:x"])
def test_unknown_splits(split):
    with pytest.raises(BaygoError, match="is not a split"):
        shares(split)


def test_a_threshold_column_need_not_be_a_feature(plain):
    frame = {"age": [10, 70, None, 20], "k": list("abab"), "y": [1, 2, 3, 4]}
    dataset = load([frame], Columns("y", ()), agents=["old", "young"], split="threshold:age:65")
    assert [plain(site.rows) for site in dataset.sites] == [{"target": [2]}, {"target": [1, 4]}]
    assert sum(site.left_out.get("missing age", 0) for site in dataset.sites) == 1
    with pytest.raises(BaygoError, match="needs numbers"):
        load([frame], Y, agents=2, split="threshold:k:1")


def test_a_site_column_accounts_for_every_row(table, plain):
    text = "s,a,b,y\n01,1,2,3\n 01 ,,,3\n01,1,,3\n1,1,2,4\nNA,,2,5\nNA,,,5\n,1,2,3\n,,,\n"
    dataset = load([table(text)], Columns("y", site="s"))
    assert [(site.id, len(site.rows), site.left_out) for site in dataset.sites] == [
        ("01", 1, {"missing b": 2}),
        ("1", 1, {}),
        ("NA", 0, {"missing a": 2}),
    ]
    assert "no 's' belong to no site: 1 left out" in dataset.notes[0]
    assert "'a' has no values at NA" in dataset.notes[1]


def test_a_site_may_span_files(table, plain):
    files = [table("s,k,y\nA,p,1\nB,p,2\n", "1.csv"), table("y,k,s\n3,q,a\n,q,a\n", "2.csv")]
    second, first = load(files, Columns("y", site="s"), agents=["b", "a"]).sites
    assert (first.id, first.left_out, second.id) == ("a", {"missing y": 1}, "b")
    assert plain(first.rows) == {"k": ["p", "q"], "target": [1, 3]}


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["north.csv", "st.ives.csv.gz"], ["north", "st.ives"]),
        (["north/t.csv", "south/t.csv"], ["north", "south"]),
        (["a/1.csv", "a/2.csv", "b/1.csv"], ["a-1", "a-2", "b-1"]),
    ],
)
def test_files_name_their_sites(names, ids, table):
    dataset = load([table("y\n1\n", name) for name in names], Y)
    assert [site.id for site in dataset.sites] == ids


def test_a_file_with_no_rows_is_still_a_site(table):
    dataset = load({"p": table("k,y\na,1\n", "1.csv"), "q": table("k,y\n", "2.csv")}, Y)
    assert [(site.id, len(site.rows)) for site in dataset.sites] == [("p", 1), ("q", 0)]
    assert dataset.notes == ("Site q has no usable rows.",)
    assert not len(load([table("k,y\n")], dataset.columns).sites[0].rows)


def test_requests_that_contradict_the_sources(table):
    one, two = table("y\n1\n", "1.csv"), table("y\n2\n", "2.csv")
    for sources, options, cause in [
        ([one, one], {}, "given twice"),
        ([one, two], {"agents": 3}, "cannot be 3 agents"),
        ([one, two], {"split": "paper"}, "shares out one source"),
        ([one], {"agents": 0}, "from 1 to"),
        ([one], {"agents": ["a", "a"]}, "Two agents"),
    ]:
        with pytest.raises(BaygoError, match=cause):
            load(sources, Y, **options)


def test_the_demos_sites_do_poorly_alone_and_well_together():
    def fit(rows):
        design = np.column_stack([np.ones(len(rows)), *rows.features.values()])
        sd = sensors.NOISE * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
        return np.linalg.lstsq(design, rows.target)[0], sd

    dataset = load(["demo"], Columns())
    assert ("intercept", *dataset.columns.features) == tuple(sensors.TRUTH)
    mean, sd = fit(concatenate([site.rows for site in dataset.sites]))
    assert (abs(mean - list(sensors.TRUTH.values())) < 4 * sd).all()
    assert len(dataset.sites) == 12
    assert all((fit(site.rows)[1] > 5 * sd).all() for site in dataset.sites)
    assert not set(sensors.sensor_rows(0, 1, 1).target) & set(sensors.sensor_rows(0, 1, 2).target)


def test_the_weather_table_agrees_with_pandas(data_dir):
    path = f"{data_dir}/weather/weatherAUS.csv.gz"
    features = ("MinTemp", "Humidity3pm", "WindDir3pm")
    dataset = load([path], Columns("RainTomorrow", features, site="Location"))
    stations = pd.read_csv(path, usecols=["Location", "RainTomorrow", *features]).groupby(
        "Location"
    )
    assert len(dataset.sites) == len(stations) == 49
    for site in dataset.sites:
        everything = stations.get_group(site.id)
        expected = everything.dropna()
        assert sum(site.left_out.values()) == len(everything) - len(expected)
        np.testing.assert_allclose(site.rows.features["MinTemp"], expected["MinTemp"])
        np.testing.assert_array_equal(site.rows.target.codes, expected["RainTomorrow"] == "Yes")
