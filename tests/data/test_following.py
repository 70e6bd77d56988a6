import gzip
from pathlib import Path

import pytest

from peer.data.columns import Columns
from peer.data.following import GrowingFile
from peer.errors import BaygoError

Y = Columns(target="y")


def append(path, content):
    with open(path, "ab") as file:
        file.write(content)


@pytest.mark.parametrize("step", [1, 7, 30])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_each_row_comes_once_wherever_the_writer_pauses(step, encoding, table, plain):
    text = '\ufeffLog\r\nx;k;y\r\n1;\xe9;2\r\n;b;3,5\r\n2,5;"b\nc";4\r\n\r\n1.250;7;5\r\n6;a;7'
    content = text.encode(encoding)
    path = table("")
    file = GrowingFile(path, Columns("y", ("x", "k"), ("k",), settled=True))
    rows, left_out = [], []
    for start in range(0, len(content), step):
        append(path, content[start : start + step])
        if batch := file.poll():
            rows += zip(*plain(batch[0]).values(), strict=True)
            left_out += batch[1].items()
    assert rows == [(1, "\xe9", 2), (2.5, "b c", 4), (1250, "7", 5)]
    assert left_out == [("missing x", 1)]
    assert file.poll() is None


def test_the_first_rows_settle_the_columns_and_a_fault_loses_nothing(table, plain):
    path = table("x,y\n")
    file = GrowingFile(path, Y)
    assert file.poll() is None
    append(path, b"1,Y\n2,N\n")
    assert plain(file.poll()[0]) == {"x": [1, 2], "target": ["yes", "no"]}
    append(path, b"3,N\nz,N\n")
    with pytest.raises(BaygoError, match="row 4, column 'x': 'z'"):
        file.poll()
    Path(path).write_text("x,y\n1,Y\n2,N\n3,N\n4,N\n")
    assert plain(file.poll()[0]) == {"x": [3, 4], "target": ["no", "no"]}


@pytest.mark.parametrize(
    "change", ["has shrunk", "was rewritten", "was replaced", "cannot be read"]
)
def test_a_file_may_only_grow(change, table):
    path = Path(table("y\n1\n2\n"))
    file = GrowingFile(path, Y)
    file.poll()
    {
        "has shrunk": lambda: path.write_text("y\n1\n"),
        "was rewritten": lambda: path.write_text("y\n5\n6\n7\n"),
        "was replaced": lambda: Path(table("y\n1\n7\n3\n", "new.csv")).replace(path),
        "cannot be read": path.unlink,
    }[change]()
    with pytest.raises(BaygoError, match=change):
        file.poll()


def test_a_compressed_file_cannot_be_followed(table):
    with pytest.raises(BaygoError, match="cannot be followed"):
        GrowingFile(table(gzip.compress(b"y\n1\n")), Y).poll()


def test_a_wrong_column_is_reported_once_there_is_a_table(table):
    with pytest.raises(BaygoError, match="no column 'y'"):
        GrowingFile(table("a,b\n1,2\n"), Y).poll()


def test_a_new_file_that_starts_as_the_old_one_did_is_an_append(table, plain):
    path = Path(table("y\n1\n"))
    file = GrowingFile(path, Y)
    file.poll()
    append(path, b"2\n")
    file.poll()
    Path(table("y\n1\n2\n3\n", "new.csv")).replace(path)
    assert plain(file.poll()[0]) == {"target": [3]}
    assert file.poll() is None
