"""Marks and codes for missing values, and the features that cost too many rows."""

import re
import shlex

import numpy as np
import pytest

from peer.data.cleaning.marks import sentinels
from peer.data.columns import Columns
from peer.data.sources import load, read_own_rows
from peer.errors import BaygoError

Y = Columns(target="y")
ORDINARY = {
    "many zeros": lambda r, n: r.normal(500, 10, n).round() * (r.random(n) < 0.3),
    "a cap": lambda r, n: r.lognormal(5, 1, n).round().clip(0, 999),
    "a long tail": lambda r, n: (r.pareto(1, n) * 10).round(),
    "a rare flag": lambda r, n: (r.random(n) < 0.02) * 1.0,
    "doses": lambda r, n: r.choice([0.0, 1, 10, 100, 1000], n),
    "pressure": lambda r, n: r.choice([999.0, 1003, 1004], n),
    "frost": lambda r, n: r.normal(0, 12, n).round(),
    "wards": lambda r, n: r.choice([*range(1, 13), 101.0], n),
    "a top limit": lambda r, n: np.where(r.random(n) < 0.1, 10_000.0, r.integers(100, 2000, n)),
    "freezers": lambda r, n: r.choice([-80.0, 4, 20], n),
    "visit days": lambda r, n: r.choice([0.0, 1, 2, 3, 7], n),
    "agreement": lambda r, n: r.choice([-2.0, -1, 1, 2], n),
    "a small scale": lambda r, n: r.integers(-1, 10, n) * 1.0,
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_columns_hold_no_sentinel(kind):
    random = np.random.default_rng(0)
    for rows in (30, 300, 120_000):
        assert not sentinels([ORDINARY[kind](random, rows)])
    assert not any(sentinels([ORDINARY[kind](random, 1 + n % 20)], True) for n in range(300))


@pytest.mark.parametrize(
    ("low", "high", "codes"),
    [
        (-3, 3, ["-200"]),
        (600, 2000, ["-200"]),
        (18, 90, ["-99"]),
        (18, 90, ["-999.9", "9999"]),
        (1, 5, ["98", "99"]),
        (0, 1, ["9"]),
        (1, 5, ["9"]),
        (1, 2, ["7", "9"]),
        (1, 5, ["-9", "-8", "-7", "-6"]),
        (-20, 10, ["655.35"]),
        (10, 50, ["32767"]),
    ],
)
@pytest.mark.parametrize("rows", [20, 120_000])
def test_codes_are_found_in_small_and_long_columns(low, high, codes, rows):
    values = np.random.default_rng(0).integers(low, high + 1, rows).astype(float)
    assert sentinels([np.append(values, [*map(float, codes)] * 3)]) == codes


def test_a_mark_may_be_one_columns_and_matches_any_spelling_of_its_number(table, plain):
    path = table("age,sex,k,y\n9,1,a,1\n9,9.0,a,2\nNA,2,a,3\n7,2,NA,4\n7,2,gone,5\n")
    columns = Columns("y", ("age", "sex", "k"), ("sex",), missing=("Sex=9", "Gone"))
    assert plain(load([path], columns).sites[0].rows)["target"] == [1, 4]


def test_one_well_known_code_is_enough_where_it_would_decide_the_fit():
    assert sentinels([np.append(np.random.default_rng(0).normal(size=200), -99)]) == ["-99"]


@pytest.mark.parametrize("levels", ["POS NEG", "LOW HIGH", "II III IV", "AA AG GG"])
def test_na_among_capitals_that_are_no_places_is_missing(levels, table):
    rows = "".join(f"{level},{n / 2}\n" for n, level in enumerate([*levels.split() * 3, "NA"]))
    assert load([table("k,y\n" + rows)], Y).sites[0].left_out == {"missing k": 1}


def test_na_among_countries_is_asked_about(table):
    with pytest.raises(BaygoError, match="NA stands among"):
        load([table("k,y\n" + "CA,1\nNO,2\nZA,3\nNA,4\n" * 3)], Y)


@pytest.mark.parametrize(("is_code", "kept"), [(True, 35), (False, 38)])
def test_each_answer_that_a_refusal_offers_settles_its_own_question_alone(is_code, kept, table):
    rows = [[("EU", "NA")[n % 2], 1 + n % 5, 60 + n, ("ill", "well")[n % 3 > 0]] for n in range(40)]
    rows[0][3], rows[1][3] = "NA", "#NULL!"
    rows[2][1] = rows[3][1] = rows[4][1] = 99  # And so is the last age.
    path = table('area,"pain, 1-5",age,y\n' + "".join(",".join(map(str, r)) + "\n" for r in rows))
    missing = None
    for question, answer in (("NA stands among", 0), ("holds 99", 1 - is_code)):
        with pytest.raises(BaygoError, match=question) as refusal:
            load([path], Columns("y", missing=missing))
        offered = re.findall(r"--missing (.*?) if ", str(refusal.value))[answer]
        missing = tuple(shlex.split(offered)[0].split(","))
    (site,) = load([path], Columns("y", missing=missing)).sites
    assert len(site.rows) == kept
    assert site.rows.target.levels == ("ill", "well")
    assert site.rows.features["area"].levels == ("EU", "NA")


@pytest.mark.parametrize(("missing", "mark"), [("-999", "NA"), ("x=?", "NA"), ("NA", "#NULL!")])
def test_a_list_makes_no_class_of_another_mark(missing, mark, table):
    path = table(f"x,y\n1,ill\n2,well\n3,{mark}\n")
    assert load([path], Columns("y", missing=(missing,))).sites[0].left_out == {"missing y": 1}


def test_later_rows_are_asked_about_well_known_codes():
    settled = load([{"x": [1, 2], "y": [1, 2]}], Y).columns
    with pytest.raises(BaygoError, match="'x' holds -999"):
        read_own_rows({"x": [1, 2, 3, 4, 5, -999], "y": range(6)}, settled, "a1")


def test_a_code_is_not_taken_for_a_third_class():
    with pytest.raises(BaygoError, match="'y' holds -999"):
        load([{"y": [0, 1, -999] * 5}], Columns("y", categorical=("y",)))


def with_gaps(**shares):
    random = np.random.default_rng(0)
    gaps = {name: random.random(400) < share for name, share in shares.items()}
    columns = {name: np.where(each, np.nan, random.random(400)) for name, each in gaps.items()}
    return {**columns, "y": random.random(400)}


@pytest.mark.parametrize(
    ("shares", "kept"),
    [
        ({"a": 0, "b": 0.25}, "ab"),
        ({"a": 0, "b": 0.5}, "a"),
        ({"a": 0.15, "b": 0.3, "c": 0.1}, "ac"),
        ({"a": 0.9, "b": 0.6}, "b"),
        (dict.fromkeys("abcdefghijklmno", 0.04), "abcdefghijklmno"),
    ],
)
def test_default_features_go_until_two_thirds_of_the_rows_are_left(shares, kept):
    dataset = load([with_gaps(**shares)], Y)
    assert dataset.columns.features == tuple(kept)
    assert {
        note.split("'")[1] for note in dataset.notes if "not a feature" in note
    } == shares.keys() - set(kept)
    assert load([with_gaps(**shares)], Columns("y", tuple(shares))).columns.features == (*shares,)


def test_a_default_feature_that_one_file_lacks_is_dropped():
    dataset = load({"p": with_gaps(a=0, b=0), "q": with_gaps(a=0)}, Y)
    assert [len(site.rows) for site in dataset.sites] == [400, 400]
    assert "'b' has no values at the table of site q" in dataset.notes[0]
