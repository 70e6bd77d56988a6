"""Text tables as people save them."""

import csv
import gzip
import io
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.data.columns import Columns
from peer.data.formats import delimited
from peer.data.side_tables import number, read_text_table
from peer.data.sources import load, read_rows
from peer.errors import BaygoError

CLEAN = "dose,ward,y\n1.5,east,10\n1234.5,west,-2.25\n3,east,7\n"
ASKED = Columns(target="y", features=("dose", "ward"))
VALUES = {"dose": [1.5, 1234.5, 3], "ward": ["east", "west", "east"], "target": [10, -2.25, 7]}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")

SAME = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "bom": "\ufeff" + CLEAN,
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": 'dose,ward,y\n"1,5",east,10\n"1234,5",west,"-2,25"\n3,east,7\n',
    "padding": CLEAN.replace(",", " , "),
    "space before quotes": CLEAN.replace(",east", ', "east"'),
    "spaces before quotes": CLEAN.replace(",east,", ',  "east",  ').replace("10", '"10"'),
    "title": "Doses, by ward \xe9\n\n" + CLEAN,
    "title padded by a spreadsheet": "Doses,,\nTarget:,y,\n,,\n" + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("10\n", "10\n\n,,\n   \n") + ",,\n\n",
    "closing separators": CLEAN.replace("\n", ",\n"),
    "closing separators below the header": CLEAN.replace("\n", ",\n").replace("y,", "y"),
    "letter case": CLEAN.replace("dose,ward,y", "DOSE,Ward,Y").replace("3,east", "3,east."),
    "order": "y,ward,dose\n10,east,1.5\n-2.25,west,1234.5\n7,east,3\n",
    "typography": CLEAN.replace("-", "\u2212").replace("10", "\uff11\uff10"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAME)
def test_a_table_means_the_same_however_it_was_saved(form, table, plain):
    (site,) = load([table(SAME[form])], ASKED).sites
    assert plain(site.rows) == VALUES
    assert not site.left_out


REFUSED = {
    "is empty": "",
    "no usable rows": "dose,ward,y\n",
    "not UTF-8": CLEAN.replace("west", "w\xe9st").encode("cp1252"),
    "is not UTF-8": CLEAN.encode("utf-16"),
    "cut short": gzip.compress(CLEAN.encode())[:-12],
    "workbook": b"PK\3\4 and so on",
    "row 2, has 4 cells": CLEAN.replace("1234.5", "1234,5"),
    "row 2, has 6 cells": CLEAN.replace("1234.5", "1,2,3,4"),
    "row 3, has 2 cells": CLEAN.replace("east,7", "east"),
    "Original Line: 1234.5": CLEAN.replace("west", '"we"st'),
    "row 2, does not fit": CLEAN.replace("west", '  "we,st"'),
    "never closed": CLEAN.replace("west", '"west'),
    "row 2, column 'dose': '12_34'": CLEAN.replace("1234.5", "12_34"),
    "row 2, column 'dose': '1e999'": CLEAN.replace("1234.5", "1e999"),
    "row 1, column 'y': '#DIV/0!'": CLEAN.replace("10", "#DIV/0!"),
    "another decimal mark": CLEAN.replace("\n3,", '\n"3,5",'),
    "row 4, holds totals": "ward,dose,y\na,1,2\nb,3,4\na,5,7\nTotal,9,13\n",
    "row 21, holds totals": "dose,ward,y\n" + "1,a,2\n" * 20 + "20,a,40\n",
    "2 columns named 'dose'": "dose,Dose,ward,y\n1,2,a,3\n",
    "Did you mean 'doses'": CLEAN.replace("dose", "doses"),
    "longer than the limit": CLEAN + "1," + "x" * (2 << 20),
    "the limit is 2,000": "dose,ward,y" + ",c" * 2000 + "\n",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_table_that_cannot_be_read_names_file_and_cause(cause, table):
    with pytest.raises(BaygoError, match=cause) as error:
        load([table(REFUSED[cause])], ASKED)
    assert "table.csv" in str(error.value)


@pytest.mark.parametrize(
    "text",
    ["kind,y\npartial,5\ntotal,3\npartial,1\ntotal,3\n", "y\n" + "1\n-1\n" * 15 + "1\n1\n"],
)
def test_an_ordinary_last_row_is_not_taken_for_totals(text, table):
    (site,) = load([table(text)], Columns(target="y")).sites
    assert len(site.rows) == text.count("\n") - 1


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [("x;y\n1.234;1\n2.500;2\n", 1.234, 1234), ('x,y\n"1,234",1\n"2,500",2\n', 1234, 1.234)],
)
def test_an_ambiguous_number_needs_the_users_answer(text, point, comma, table):
    with pytest.raises(BaygoError, match=r"row 1, column 'x'.*1.234 or 1234.*--decimal"):
        load([table(text)], Columns(target="y"))
    for mark, value in {".": point, ",": comma}.items():
        (site,) = load([table(text)], Columns(target="y", decimal=mark)).sites
        assert site.rows.features["x"][0] == value


def test_a_file_that_shows_its_mark_is_not_overruled_by_the_answer(table):
    (site,) = load([table("x,y\n1.234,0.5\n")], Columns(target="y", decimal=",")).sites
    assert site.rows.features["x"][0] == 1.234


def test_one_column_with_decimal_commas_is_not_two_columns(table):
    (site,) = load([table("y\n1,5\n2,25\n")], Columns(target="y")).sites
    assert site.rows.target.tolist() == [1.5, 2.25]


@pytest.mark.parametrize("name", ["t*.csv", "t[1].csv", "it's.csv", "y=3/t.CSV"])
def test_a_path_is_only_a_path(name, table, plain):
    table("dose,ward,y\n9,north,9\n", "t1.csv")
    assert plain(load([table(CLEAN, name)], ASKED).sites[0].rows) == VALUES


def test_a_pattern_is_not_expanded(table):
    with pytest.raises(BaygoError, match="does not exist"):
        load([table(CLEAN).replace("table.csv", "*.csv")], ASKED)


cell = st.floats(allow_nan=False, allow_infinity=False) | st.none()
remark = st.text(alphabet='ab,;" \n\t\xe9', max_size=8)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(cell, remark, st.integers(0, 9)), min_size=1, max_size=12),
    st.sampled_from(",;\t"),
    st.integers(16, 200),
)
def test_what_the_csv_module_writes_comes_back_at_any_block_size(rows, separator, block):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("x", "remark", "y"), *rows])
    asked = Columns(target="y", features=("x",), settled=True, decimal=".")
    with mock.patch.object(delimited, "BLOCK_BYTES", block):
        found, kept = read_rows(text.getvalue().encode(), asked)
    assert kept.tolist() == [x is not None for x, _, _ in rows]
    assert found.features["x"].tolist() == [x for x, _, _ in rows if x is not None]
    assert found.target.tolist() == [y for x, _, y in rows if x is not None]


def test_words_and_numbers_stay_in_line_across_blocks(table, plain, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 16)
    text = "x,height,y\n" + "NA,5'10\",1\n" * 3 + "2,,3\n" * 6 + 'NA,"a\nb",1\n' + "4,,5\n" * 6
    (site,) = load([table(text)], Columns(target="y", features=("x",))).sites
    assert plain(site.rows) == {"x": [2] * 6 + [4] * 6, "target": [3] * 6 + [5] * 6}
    assert site.left_out == {"missing x": 4}


def test_rows_to_predict_keep_their_places(table, plain):
    asked = Columns(features=("x", "k"), categorical=("y", "k"), site="ward", settled=True)
    rows, kept = read_rows(table("K,X\n7,1\n7,\n,\n \n\n8.0,2\n,\n"), asked)
    assert kept.tolist() == [True, False, False, True]
    assert plain(rows) == {"x": [1, 2], "k": ["7", "8"]}


def test_side_tables(table):
    path = table("Stations\n\nName ; LAT\n Ayr ;55,46\n\n007;\n")
    assert read_text_table(path) == [{"Name": "Ayr", "LAT": "55.46"}, {"Name": "007", "LAT": ""}]
    assert read_text_table(path, ("name",))[0] == {"name": "Ayr", "LAT": "55.46"}
    with pytest.raises(BaygoError, match="007,' has no lat"):
        read_text_table(path, ("name", "lat"))
    assert read_text_table(table("a,Remarks,notes\nx,checked,3\n")) == [{"a": "x", "notes": "3"}]
    with pytest.raises(BaygoError, match="has no rows"):
        read_text_table(table("source,target\n"))
    assert [number(text, "here") for text in ("1.234", "\u22120,5", "1e3")] == [1.234, -0.5, 1000]
    with pytest.raises(BaygoError, match="holds totals"):
        read_text_table(table("name,slope\nlow,1\nhigh,2\nTotal,3\n"))
    for text in ("1,234", "nan", "", "north"):
        with pytest.raises(BaygoError, match=r"^here: "):
            number(text, "here")


def test_reading_a_table_imports_no_heavy_library_but_duckdb(table):
    code = (
        "import sys; from peer.data.sources import load, Columns;"
        "load([sys.argv[1]], Columns(target='y'));"
        "print(sorted({'duckdb', 'pandas', 'pooch', 'scipy', 'torch'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, table(CLEAN)], text=True)
    assert output.strip() == "['duckdb']"


def test_reading_needs_neither_a_disk_nor_a_call_that_some_pythons_lack(plain, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    monkeypatch.setattr("tempfile.tempdir", "/no/such/folder")
    assert plain(load([CLEAN.encode()], ASKED).sites[0].rows) == VALUES
