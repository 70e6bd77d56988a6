"""Excel and OpenDocument workbooks."""

import datetime
import zipfile

import openpyxl
import pytest

from peer.data.columns import Columns
from peer.data.sources import load
from peer.errors import BaygoError

ROWS = [["dose", "ward", "y"], [1.807, "east", 10], [1234.5, "a, b", -2.25], [0.1 / 3, "007", 7]]
VALUES = {"dose": [1.807, 1234.5], "ward": ["east", "a, b"], "target": [10, -2.25]}


@pytest.fixture
def workbook(tmp_path):
    def write(**sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            sheet.sheet_state = "hidden" if title == "Hidden" else "visible"
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


@pytest.mark.parametrize("mark", [None, ","])
def test_a_sheet_as_people_lay_it_out(mark, workbook, plain):
    day = datetime.datetime(2024, 1, 2)
    rows = [
        ["Doses by ward"],
        [],
        [None, "dose", "ward", "y", "taken", "fasting"],
        [None, "mg", None, "kg"],
        [None, 1.807, "east", 10, day, True],
        [None, "#N/A", "east", 3, day, True],
        [],
        [None, "0,5", "a, b", -2.25, day, False],
        [None, "2,5", "007", 1e-20, day, False],
        [None, 1.234, "east", 7, day, False],
    ]
    path = workbook(About=[["Made by the pharmacy"]], Data=rows, Hidden=rows[:5])
    (site,) = load([path], Columns("y", decimal=mark)).sites
    assert plain(site.rows) == {
        "dose": [1.807, 0.5, 2.5, 1.234],
        "ward": ["east", "a, b", "007", "east"],
        "fasting": ["yes", "no", "no", "no"],
        "target": [10, -2.25, 1e-20, 7],
    }
    assert site.left_out == {"missing dose": 1}


def test_one_of_several_sheets_is_named_like_a_file_in_a_folder(workbook, plain):
    path = workbook(North=ROWS[:3], South=ROWS)
    with pytest.raises(BaygoError, match=r"several sheets.*'North', 'South'.*book.xlsx/North"):
        load([path], Columns("y"))
    north, south = load([path / "North", path / "south"], Columns("y")).sites
    assert (north.id, plain(north.rows), len(south.rows)) == ("North", VALUES, 3)
    with pytest.raises(BaygoError, match=r"no such sheet.*'North', 'South'"):
        load([path / "East"], Columns("y"))


def test_an_opendocument_sheet(tmp_path, plain):
    def cell(value):
        if isinstance(value, str):
            kind, text = '"string"', f"<text:p>{value}</text:p>"
        else:
            kind, text = f'"float" office:value="{value}"', ""
        return f"<table:table-cell office:value-type={kind}>{text}</table:table-cell>"

    rows = "".join(f"<table:table-row>{''.join(map(cell, r))}</table:table-row>" for r in ROWS[:3])
    with zipfile.ZipFile(tmp_path / "book.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="Data">{rows}</table:table>')
    assert plain(load([tmp_path / "book.ods"], Columns("y")).sites[0].rows) == VALUES


def test_a_small_workbook_that_unpacks_to_billions_of_cells_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "y", 1
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(BaygoError, match="limit"):
        load([tmp_path / "book.xlsx"], Columns("y"))
