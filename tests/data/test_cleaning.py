"""What columns are taken to be, at one site and across several."""

import numpy as np
import pandas as pd
import pytest

from peer.data.columns import Columns
from peer.data.sources import load, read_rows
from peer.errors import BaygoError

Y = Columns(target="y")


def one_column(values, name="x", columns=Y):
    return load([{name: values, "y": np.arange(len(values))}], columns)


@pytest.mark.parametrize(
    ("name", "values", "why"),
    [
        ("patient_id", [3, 1, 2], "identifier"),
        ("PatientID", ["a", "a", "b"], "identifier"),
        ("Unnamed: 0", [0, 1, 2], "identifier"),
        ("seen", ["2024-01-31", "2024-01-31T10:00:00Z", "2024-02-01"], "dates"),
        ("seen", ["31.01.2024", "1/31/24", "31 Jan 2024"], "dates"),
        ("seen", np.array(["2024-01-31", "NaT"], dtype="datetime64[ns]"), "dates"),
        ("visit_date", [45322, 45323], "dates"),
        ("remark", [f"note {n}" for n in range(40)], "free text"),
        ("remark", [f"note {n}" for n in range(12_000)], "free text"),
        ("spare", [None, "", " "], "empty"),
    ],
)
def test_default_features_leave_out_what_is_no_measurement(name, values, why):
    dataset = one_column(values, name)
    assert dataset.columns.features == ()
    assert len(dataset.sites[0].rows) == len(values)
    assert name in dataset.notes[0] and why in dataset.notes[0]


@pytest.mark.parametrize("name", ["acid", "uv_index", "year", "timestamp", "update"])
def test_measurements_with_like_names_stay(name):
    assert one_column([20_001, 20_002, 20_003], name).columns.features == (name,)


def test_named_columns_are_used_or_refused_but_never_dropped(plain):
    named = Columns(target="y", features=("id",))
    assert plain(one_column([3, 1], "id", named).sites[0].rows)["id"] == [3, 1]
    with pytest.raises(BaygoError, match="'id' holds dates"):
        one_column(["2024-01-31", "2024-02-01"], "id", named)
    with pytest.raises(BaygoError, match="limit of 2,000"):
        one_column(np.arange(2001), columns=Columns(target="y", categorical=("x",)))


@pytest.mark.parametrize(
    "values",
    [
        ["1", "2", "two"],
        ["$1", "$2", "$1"],
        ["5%", "10%", "5%"],
        [f"{n} kg" for n in range(20)] * 3,
        ["<LOD"] * 30 + [str(n) for n in range(20)],
        [1.0, np.inf],
    ],
)
def test_numbers_among_words_are_refused_and_not_made_levels(values):
    with pytest.raises(BaygoError, match=r"row \d+, column 'x'.*--categorical"):
        one_column(values)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["Red", " red", "red", "RED ", "blue"], ["red"] * 4 + ["blue"]),
        (["caf\xe9", "cafe\u0301"], ["caf\xe9"] * 2),
        (["None", "drug", "NA", None], ["None", "drug", "NA"]),
        (["007", "a", "b", "a"], ["007", "a", "b", "a"]),
        (["N", "N", "S"], ["N", "N", "S"]),
        (["F", "F"], ["F", "F"]),
        (["Y", "n", "Y"], ["yes", "no", "yes"]),
        (["Yes", "No", "-"], ["yes", "no"]),
        (["Yes", "none"], ["yes", "none"]),
        ([True, False], ["yes", "no"]),
    ],
)
def test_levels(values, expected, plain):
    rows = one_column(values).sites[0].rows
    assert plain(rows)["x"] == expected
    assert rows.features["x"].levels == tuple(sorted(set(expected), key=str.casefold))


def test_sites_that_spell_yes_and_no_differently_agree(plain):
    spellings = [["Yes", "No"], ["TRUE", "false"], ["Y", "N"], [1.0, 0.0], ["y", "y"]]
    dataset = load([{"y": values} for values in spellings], Y)
    assert {site.rows.target.levels for site in dataset.sites} == {("no", "yes")}
    assert [plain(site.rows)["target"] for site in dataset.sites[:4]] == [["yes", "no"]] * 4
    assert plain(read_rows(b"y\nN\n", dataset.columns)[0]) == {"target": ["no"]}


def test_declared_categories_match_however_their_numbers_were_written(table, plain):
    files = [table("k,y\n1,5\n2,6\n", "a.csv"), table("K;Y\n1,0;5\n3,0;6\n", "b.csv")]
    dataset = load([*files, {"k": [2.0, np.nan], "y": [1, 2]}], Columns("y", categorical=("k",)))
    assert [plain(site.rows)["k"] for site in dataset.sites] == [["1", "2"], ["1", "3"], ["2"]]


def test_settled_kinds_are_not_inferred_again():
    settled = one_column([1, 2]).columns
    with pytest.raises(BaygoError, match="row 1, column 'x': 'low'"):
        read_rows({"x": ["low", "high"], "y": [1, 2]}, settled)


def test_a_few_rows_do_not_turn_settled_levels_into_yes_and_no(plain):
    settled = one_column(["Y", "N", "U", "N"]).columns
    assert plain(read_rows({"x": ["Y", "N"], "y": [1, 2]}, settled)[0])["x"] == ["Y", "N"]


def test_faults_name_site_file_and_column(table):
    north = table("x,y\n1,2\n", "north.csv")
    with pytest.raises(BaygoError, match=r"south.csv \(site south\) has no column 'x'"):
        load([north, table("y\n2\n", "south.csv")], Y)
    with pytest.raises(BaygoError, match=r"south.csv \(site south\), row 1, column 'x': 'low'"):
        load([north, table("x,y\nlow,2\nlow,3\n", "south.csv")], Y)
    with pytest.raises(BaygoError, match=r"row 2 \(site b\), column 'x': 'low'"):
        load([table("s,x,y\na,1,2\nb,low,3\n")], Columns("y", site="s"))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (Columns(), "--target"),
        (Columns("y", features=("Y",)), "is the target"),
        (Columns("y", categorical=("colur",)), "Did you mean 'colour'"),
        (Columns("y", decimal=";"), "decimal mark"),
    ],
)
def test_a_request_that_cannot_be_met(columns, cause):
    with pytest.raises(BaygoError, match=cause):
        one_column([1, 2], "colour", columns)


FRAME = {
    "x": pd.array([1.234, None, 3.0, 4.0], dtype="Float64"),
    "k": pd.array(["a", "b", None, "b"], dtype="string"),
    "b": pd.array([True, False, True, False], dtype="boolean"),
    "y": [1, 2, 3, 4],
}
FRAME_VALUES = {"x": [1.234, 4], "k": ["a", "b"], "b": ["yes", "no"], "target": [1, 4]}


def test_a_data_frame_and_its_parquet_file_agree(tmp_path, plain):
    import duckdb

    frame = pd.DataFrame(FRAME)
    duckdb.from_df(frame).write_parquet(str(tmp_path / "plain.parquet"))
    path = (tmp_path / "plain.parquet").rename(tmp_path / "t[1].parquet")
    for source in (frame, path):
        (site,) = load([source], Y).sites
        assert plain(site.rows) == FRAME_VALUES
        assert site.left_out == {"missing x": 1, "missing k": 1}
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(BaygoError, match="cannot be read"):
        load([path], Y)


def test_a_frames_own_types_are_respected(plain):
    frame = {
        "k": pd.Series([1, 2, 1], dtype="category"),
        "y": np.ma.array([1, 2, 3], mask=[0, 0, 1]),
    }
    assert plain(load([frame], Y).sites[0].rows) == {"k": ["1", "2"], "target": [1, 2]}


def test_tensors_keep_their_type_and_lose_rows_with_gaps():
    images = np.ones((3, 2, 2), dtype=np.float32)
    images[1, 0, 1] = np.nan
    (site,) = one_column(images).sites
    assert (site.rows.features["x"].shape, site.rows.features["x"].dtype) == ((2, 2, 2), np.float32)
    assert site.left_out == {"missing x": 1}


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ([{"x": [1, 2], "y": [1]}], "different lengths"),
        ([{"x": [[1, 2], [3]], "y": [1, 2]}], "different shapes"),
        ([{"x": 1, "y": [1]}], "single value"),
        ([{"y": np.eye(2)}], "one value a row"),
        ([{"x": np.eye(2), "y": [1, 2]}, {"x": np.ones((2, 3)), "y": [1, 2]}], "shape"),
        ([[1, 2]], "is a list"),
    ],
)
def test_frames_that_are_no_table(sources, cause):
    with pytest.raises(BaygoError, match=cause):
        load(sources, Y)
