"""Text tables as people save them."""

import csv
import gzip
import io
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import duckdb
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.data.columns import Columns
from peer.data.formats import delimited
from peer.data.formats.opening import open_table
from peer.data.side_tables import number, read_text_table
from peer.data.sources import load, read_rows
from peer.errors import BaygoError

CLEAN = "dose,ward,y\n1.5,east,10\n1234.5,west,-2.25\n3,east,7\n"
ASKED = Columns(target="y", features=("dose", "ward"))
VALUES = {"dose": [1.5, 1234.5, 3], "ward": ["east", "west", "east"], "target": [10, -2.25, 7]}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
WRITE_TABLE = '"dose" "ward" "y"\n"1" 1.5 "east" 10\n"2" 1234.5 "west" -2.25\n"5" 3 "east" 7\n'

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
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian and gzipped": gzip.compress(("\ufeff" + CLEAN).encode("utf-16-be")),
    "write.table": WRITE_TABLE,
    "write.table with tabs": WRITE_TABLE.replace(" ", "\t"),
    "write.table with commas": WRITE_TABLE.replace(" ", ","),
    "write.table without quotes": WRITE_TABLE.replace('"', ""),
    "write.table with decimal commas": WRITE_TABLE.replace(".", ","),
    "aligned by spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \r\n  "),
    "units": CLEAN.replace("y\n", "y\nmg,,1/s\n"),
    "a data logger's four lines": "TOA5,CR1000\n"
    + CLEAN.replace("y\n", "y\nmg,-,#\nAvg,Smp,Max\n"),
}


@pytest.mark.parametrize("form", SAME)
def test_a_table_means_the_same_however_it_was_saved(form, table, plain):
    (site,) = load([table(SAME[form])], ASKED).sites
    assert plain(site.rows) == VALUES
    assert not site.left_out


REFUSED = {
    "is empty": "",
    "no usable rows": "dose,ward,y\n",
    "--encoding windows-1252": CLEAN.replace("west", "w\xe9st").encode("cp1252"),
    "--encoding utf-16le": CLEAN.encode("utf-16-le"),
    "cut short": gzip.compress(CLEAN.encode())[:-12],
    "workbook": b"PK\3\4 and so on",
    "row 2, has 4 cells": CLEAN.replace("1234.5", "1234,5"),
    "row 2, has 6 cells": CLEAN.replace("1234.5", "1,2,3,4"),
    "row 3, has 2 cells": CLEAN.replace("east,7", "east"),
    "Original Line: 1234.5": CLEAN.replace("west", '"we"st'),
    "row 2, does not fit": CLEAN.replace("west", '  "we,st"'),
    "has no header.*--names": CLEAN.partition("\n")[2],
    "no header: the row '1.5 10'": "1.5 10\n3 7\n",
    "row 1, has 4 cells": "dose,ward,y\n1,5,east,10\n2,5,west,3\n",
    "row 1, column 'dose': 'lost'": CLEAN.replace("y\n", "y\nlost,east,NA\n"),
    "row 1, column 'y': '<0.5'": CLEAN.replace("y\n", "y\n<1,,<0.5\n"),
    "row 4, holds totals.*Mean": "ward,dose,y\na,1,2\nb,3,4\na,5,7\nMean,3,4.33\n",
    "row 2, has 4 cells.*late": "dose;ward;y\n1;a;2;\n2;b;3;late\n3;a;4;\n",
    "never closed": CLEAN.replace("west", '"west'),
    "row 2, column 'dose': '12_34'": CLEAN.replace("1234.5", "12_34"),
    "row 2, column 'dose': '1e999'": CLEAN.replace("1234.5", "1e999"),
    "row 1, column 'y': '#####'": CLEAN.replace("10", "#####"),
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
    [
        "kind,y\npartial,5\ntotal,3\npartial,1\ntotal,3\n",
        "y\n" + "1\n-1\n" * 15 + "1\n1\n",
        "grade,year,y\npoor,2019,1\ngood,2023,2\npoor,2022,6\naverage,2021,9\n",
        "grade,y\npoor,1\naverage,2\npoor,6\naverage,3\n",
    ],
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


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("strays", [1, 30])
def test_an_unused_column_has_no_say_in_the_decimal_mark(separator, strays, table):
    rows = ["1.807|8|1"] * 30 + ['4.555|14|"1,2"'] * strays
    path = table("\n".join(["x|y|wards", *rows]).replace("|", separator))
    for mark in ["."] if separator == ";" else [".", None]:
        (site,) = load([path], Columns("y", ("x",), decimal=mark)).sites
        assert set(site.rows.features["x"]) == {1.807, 4.555}
        rows, _ = read_rows(path, Columns(features=("x",), settled=True, decimal=mark))
        assert set(rows.features["x"]) == {1.807, 4.555}


@pytest.mark.parametrize("column", ["x", "y"])
@pytest.mark.parametrize("form", [",", ";", "frame", "parquet"])
@pytest.mark.parametrize(("usual", "stray"), [("1.807", "1,2"), ("1,807", "1.2")])
def test_a_stray_cell_never_rescales_the_others(column, form, usual, stray, tmp_path):
    frame = pd.DataFrame({"x": [usual] * 60, "y": ["8", "9", "3"] * 20})
    frame.loc[[7, 9], column] = stray
    source = frame if form == "frame" else tmp_path / "table"
    if form == "parquet":
        duckdb.from_df(frame.astype(object)).write_parquet(str(source))
    elif form != "frame":
        frame.to_csv(source, sep=form, index=False)
    if form in ("frame", "parquet") and (column, usual) == ("y", "1.807"):
        (site,) = load([source], Columns("y")).sites
        assert set(site.rows.features["x"]) == {1.807}
    else:
        with pytest.raises(BaygoError, match="decimal mark"):
            load([source], Columns("y"))


def test_the_decimal_mark_that_is_given_wins(table):
    with pytest.raises(BaygoError, match=r"row 1, column 'y': '0\.5' .*decimal mark"):
        load([table("x,y\n1.234,0.5\n2.345,0.25\n")], Columns(target="y", decimal=","))


@pytest.mark.parametrize(
    ("label", "codec", "word"),
    [("windows-1252", "cp1252", "Gr\xf6\xdfe"), ("Latin-1", "latin-1", "\xe9"),
     ("utf-16be", "utf-16-be", "\u4e0a"), ("shift_jis", "cp932", "\u30dd"),
     ("windows-1252", "utf-8-sig", "\xe9")],
)  # fmt: skip
def test_an_encoding_is_named_or_shown_by_a_mark(label, codec, word, table, plain, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 7)
    path = table(f"{word}|y\n{word}|1\nb|2\n{word}|3".encode(codec))
    (site,) = load([path], Columns("y", encoding=label)).sites
    assert plain(site.rows) == {word: [word, "b", word], "target": [1, 2, 3]}
    with pytest.raises(BaygoError, match="'base64' is not a known encoding"):
        load([path], Columns("y", encoding="base64"))


@pytest.mark.parametrize(
    "form", ["bom", "tabs", "decimal commas", "closing separators", "aligned by spaces"]
)
def test_names_stand_in_for_a_header_whether_or_not_there_is_one(form, table, plain):
    bare = "\ufeff" + SAME[form].partition("\n")[2]
    for text in (bare, SAME[form]):
        (site,) = load([table(text)], replace(ASKED, names=("dose", "ward", "y"))).sites
        assert plain(site.rows) == VALUES
    with pytest.raises(BaygoError, match="--names gives 7 names"):
        load([table(bare)], replace(ASKED, names=tuple("abcdefy")))


def test_a_row_of_data_is_not_a_header_even_where_it_holds_the_name_asked_for(table):
    for text, target in [("0.35,1\n0.82,0\n", "1"), ("red,yes\nred,no\nblue,yes\n", "yes")]:
        with pytest.raises(BaygoError, match="has no header"):
            load([table(text)], Columns(target))
    for header in ("0,1,2", "2019,2020,2021", "age,450,500"):
        path = table(header + "\n0.5,3,4.5\n1.5,5,6\n")
        assert load([path], Columns(header.split(",")[1])).sites[0].rows.target.tolist() == [3, 5]


def test_names_and_encoding_belong_to_the_file_learned_from(table, plain):
    learned = replace(ASKED, names=("y", "dose", "ward"), encoding="utf-16le")
    assert plain(read_rows(CLEAN.encode(), learned)[0]) == VALUES
    path = table(CLEAN.encode("utf-16-le"))
    assert plain(read_rows(path, learned.for_another_table())[0]) == VALUES
    bare = table(CLEAN.partition("\n")[2])
    other = learned.for_another_table(encoding="utf-8", names="dose, ward,y")
    assert plain(read_rows(bare, other)[0]) == VALUES


def test_a_first_row_of_missing_values_is_a_row_and_not_units(table):
    _, kept = read_rows(table(CLEAN.replace("y\n", "y\nNA,,-\n")), ASKED)
    assert kept.tolist() == [False, True, True, True]


def test_numbers_keep_their_spelling_in_case_they_are_labels(table, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 16)
    written = [
        "7",
        "a",
        "",
        "b",
        "007",
        "1.10",
        "1.1",
        "a",
        "1e3",
        "-0",
        "12345678901234567891",
        "7",
    ]
    path = table("k,y\n" + "".join(f"{text},1\n" for text in written))
    cells = open_table(path, Columns("y"), "table").read({0: False}).cells[0].as_text()
    assert [(*cells.words, "")[code] for code in cells.codes] == written
    many = table("k,y\n" + "".join(f"{n}.50,1\n" for n in range(2001)))
    monkeypatch.undo()
    assert open_table(many, Columns("y"), "table").read({0: False}).cells[0].as_text().overflowed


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
