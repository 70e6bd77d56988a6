import gzip
import os
import shutil
from dataclasses import asdict
from json import dumps, loads

import numpy as np
import pytest

from peer.data import following
from peer.data.columns import Columns
from peer.data.cursor import Cursor
from peer.data.following import Follower, Rewritten
from peer.data.rotation import is_rotation_of
from peer.errors import BaygoError

Y = Columns(target="y")


class Reader:
    """A follower and what an agent would have stored for it."""

    def __init__(self, path, plain, columns=Y):
        self.path, self.plain, self.columns = path, plain, columns
        self.cursor, self.rows, self.left_out = Cursor(), [], []
        self.restart()

    def restart(self):
        self.follower = Follower(self.path, self.columns, "a", lambda rows: None)
        self.cursor = Cursor.from_json(loads(dumps(asdict(self.cursor))))

    def append(self, content, suffix=""):
        with open(f"{self.path}{suffix}", "ab") as file:
            file.write(content)

    def read(self):
        """The targets of all the rows so far."""
        while progress := self.follower.poll(self.cursor):
            self.cursor = progress.cursor
            if progress.rows is not None:
                self.rows += zip(*self.plain(progress.rows).values(), strict=True)
                self.left_out += progress.left_out.items()
        return [row[-1] for row in self.rows]


@pytest.fixture
def log(tmp_path, plain):
    reader = Reader(tmp_path / "log.csv", plain)
    reader.append(b"y\n")
    return reader


def lines(start, end, form="{}\n"):
    return "".join(map(form.format, range(start, end))).encode()


@pytest.mark.parametrize("step", [1, 7, 30])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_each_row_comes_once_wherever_the_writer_pauses(step, encoding, tmp_path, plain):
    text = '\ufeffLog\r\nx;k;y\r\n1;\xe9;2\r\n;b;3,5\r\n2,5;"b\nc";4\r\n\r\n1.250;7;5\r\n6;a;7'
    content = text.encode(encoding)
    log = Reader(tmp_path / "log.csv", plain, Columns("y", ("x", "k"), ("k",), settled=True))
    for start in range(0, len(content), step):
        log.append(content[start : start + step])
        log.read()
        log.restart()
    assert log.rows == [(1, "\xe9", 2), (2.5, "b c", 4), (1250, "7", 5)]
    assert log.left_out == [("missing x", 1)]


def test_the_first_rows_settle_the_columns_and_a_fault_loses_nothing(log):
    log.path.write_text("x,y\n")
    assert log.read() == []
    log.append(b"1,Y\n2,N\n")
    assert log.read() == ["yes", "no"]
    log.append(b"3,N\nz,N\n")
    with pytest.raises(BaygoError, match="row 4, column 'x': 'z'"):
        log.read()
    log.path.write_text("x,y\n1,Y\n2,N\n3,N\n44,N\n")
    log.read()
    assert log.rows[2:] == [(3, "no"), (44, "no")]


def rotate(path, how, number):
    old = path.with_name(f"log-2024-01-0{number}.csv" if how == "date" else f"log.csv.{number}")
    if how == "copy":
        shutil.copy(path, old)
        os.truncate(path, 0)
    elif how == "compress":
        old.with_name(f"{old.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    else:
        path.rename(old)


@pytest.mark.parametrize("how", ["rename", "date", "copy", "compress"])
@pytest.mark.parametrize(("header", "stopped"), [(b"y\n", True), (b"", True), (b"", False)])
def test_rotations_between_two_looks_lose_no_row(log, how, header, stopped):
    log.append(b"y\n-5\n-6\n", ".9")  # from before the file was first followed
    log.append(lines(0, 100))
    log.read()
    for number in (1, 2, 3):
        log.append(lines(100 * number, 100 * number + 50))
        rotate(log.path, how, number)
        log.append(header + lines(100 * number + 50, 100 * number + 100))
    if stopped:
        log.restart()
    assert sorted(log.read()) == list(range(400))
    assert (log.cursor.note, log.cursor.problem) == (None, None)


def test_a_writer_may_go_on_with_a_renamed_or_deleted_file(log):
    log.append(lines(0, 5))
    log.read()
    with log.path.open("ab", buffering=0) as writer:
        rotate(log.path, "rename", 1)
        log.append(b"y\n")
        log.read()
        writer.write(lines(5, 8))
        log.read()
        writer.write(lines(8, 10))
        os.unlink(f"{log.path}.1")
    log.append(lines(10, 12))
    assert log.read() == list(range(12)) and log.cursor.note is None


@pytest.mark.parametrize("stopped", [False, True])
def test_a_writer_may_go_on_with_the_old_file_after_the_new_one_has_begun(log, stopped):
    log.append(lines(0, 5))
    log.read()
    rotate(log.path, "rename", 1)
    for start in range(5, 35, 10):
        log.append(lines(start, start + 5))
        log.read()
        log.append(lines(start + 5, start + 10), ".1")
        if stopped:
            log.restart()
    assert log.read() == list(range(35))
    os.rename(f"{log.path}.1", f"{log.path}.2")
    log.append(lines(35, 40), ".2")
    rotate(log.path, "rename", 1)
    log.append(lines(40, 45))
    assert log.read() == list(range(45)) and log.cursor.problem is None


def hold_up(log, where):
    """After 5 rows, at a bad one among 15 more. Returns the file that has it."""
    log.append(lines(0, 5))
    log.read()
    if where != "same file":
        rotate(log.path, "rename", 1)
    if where == "old file":
        log.append(lines(20, 21))
        log.read()
    suffix = ".1" if where == "old file" else ""
    log.append(b"y\n" * (where == "new file") + b"5\noops\n" + lines(6, 20), suffix)
    with pytest.raises(BaygoError, match="oops"):
        log.read()
    return log.path.with_name(log.path.name + suffix)


@pytest.mark.parametrize("where", ["same file", "new file", "old file"])
@pytest.mark.parametrize("stopped", [False, True])
def test_deleting_a_file_that_is_held_up_leaves_a_problem(log, where, stopped):
    hold_up(log, where).unlink()
    if stopped:
        log.restart()
    if where != "old file":
        with pytest.raises(BaygoError, match="unread rows are gone"):
            log.read()
    log.append(lines(21, 30))
    assert log.read()[-9:] == list(range(21, 30))
    assert "held up" in log.cursor.problem


@pytest.mark.parametrize("where", ["same file", "new file"])
def test_such_a_loss_can_be_accepted_before_there_is_another_file(log, where):
    hold_up(log, where).unlink()
    with pytest.raises(BaygoError, match="replace-rows"):
        log.read()
    log.cursor = log.cursor.forgiven()
    assert log.read() == list(range(5))


@pytest.mark.parametrize("where", ["same file", "new file", "old file"])
def test_putting_it_back_mended_leaves_none(log, where):
    path = hold_up(log, where)
    mended = path.read_bytes().replace(b"oops\n", b"")
    path.unlink()
    path.write_bytes(mended)
    assert sorted(log.read()) == list(range(21 if where == "old file" else 20))
    assert log.cursor.problem is None


def test_a_changed_file_that_is_rotated_away_leaves_a_problem(log):
    log.append(lines(0, 100))
    log.read()
    log.path.write_bytes(b"y\n-1\n" + lines(1, 120))
    with pytest.raises(Rewritten):
        log.read()
    rotate(log.path, "rename", 1)
    log.append(lines(120, 125))
    assert log.read() == [*range(100), *range(120, 125)]
    assert "unread rows are missing" in log.cursor.problem


@pytest.mark.parametrize("step", [10, 1000])
def test_an_edit_of_both_ends_is_known_by_the_middle(log, step):
    for start in range(0, 1000, step):
        log.append(lines(start, start + step))
        log.read()
    log.path.write_bytes(b"y\n" + lines(-70, 0) + lines(70, 930) + lines(2000, 2070))
    with pytest.raises(Rewritten):
        log.read()


@pytest.mark.parametrize("how", ["in place", "by renaming", "with a backup", "rotated"])
def test_an_edit_of_every_row_is_a_problem_and_a_rotation_is_not(log, how):
    log.append(lines(0, 200))
    log.read()
    if how == "by renaming":
        log.path.unlink()
    elif how != "in place":
        log.path.rename(f"{log.path}{'.1' if how == 'rotated' else '~'}")
    log.path.write_bytes(b"y\n" + lines(0, 200, "{}.5\n"))
    assert len(log.read()) == 400
    assert ("both count" in (log.cursor.problem or "")) == (how != "rotated")


def test_a_writer_that_keeps_its_offset_after_truncation(log):
    log.append(lines(0, 5))
    log.read()
    log.path.write_bytes(bytes(log.path.stat().st_size) + lines(5, 9))
    assert log.read() == list(range(9))


def test_a_copy_that_lacks_the_last_rows_read_is_not_read_again(log):
    log.append(lines(0, 100))
    log.read()
    log.append(lines(100, 103))
    log.read()
    log.append(b"y\n" + lines(0, 100), ".1")
    log.path.write_bytes(lines(103, 110))
    assert log.read() == list(range(110))


@pytest.mark.parametrize("unread", [b"", b"oops\n7\n"])
def test_a_file_that_is_gone_is_told(log, unread):
    log.append(lines(0, 5))
    log.read()
    if unread:
        log.append(unread)
        with pytest.raises(BaygoError, match="oops"):
            log.read()
    log.restart()
    log.path.write_bytes(b"y\n" + lines(5, 9))
    assert log.read() == list(range(9))
    assert "after its row 5" in (log.cursor.problem if unread else log.cursor.note)


@pytest.mark.parametrize("form", ["{}\n", "{}.0\r\n"])
def test_an_editor_that_mends_a_row_brings_no_row_twice(log, form, monkeypatch):
    monkeypatch.setattr(following, "BLOCK_BYTES", 300)
    log.append(lines(0, 200))
    log.read()
    log.append(b"oops\n" + lines(201, 300))
    with pytest.raises(BaygoError, match="row 201"):
        log.read()
    log.path.rename(f"{log.path}~")
    log.append(b"y\n" + lines(0, 300, form))
    assert log.read() == list(range(300))


@pytest.mark.parametrize(("count", "changed"), [(3, 0), (3, 2), (300, 0), (300, 150), (300, 299)])
def test_a_change_to_rows_that_were_read_stops_the_reading_until_it_is_undone(log, count, changed):
    log.append(lines(0, count))
    log.read()
    log.path.write_bytes(b"y\n" + lines(0, changed) + b"-1.5\n" + lines(changed + 1, count + 9))
    with pytest.raises(Rewritten, match="replace-rows"):
        log.read()
    log.path.write_bytes(b"y\n" + lines(0, count + 9))
    assert log.read() == list(range(count + 9))


def test_an_edit_in_the_middle_that_keeps_the_length_is_found_on_request(log):
    log.append(lines(0, 3000))
    log.read()
    log.path.write_bytes(log.path.read_bytes().replace(b"\n1500\n", b"\n9500\n"))
    log.follower.recheck()
    with pytest.raises(Rewritten):
        log.read()


def test_a_file_whose_oldest_rows_are_cut_off_is_read_on(log):
    log.append(lines(0, 300))
    log.read()
    log.path.write_bytes(b"y\n" + lines(280, 320))
    assert log.read() == list(range(320))


def test_a_new_file_of_coin_tosses_is_not_taken_for_an_edited_one(log):
    tosses = np.random.default_rng(0).integers(2, size=(5, 2000)) + 0.5
    for each in tosses:
        log.path.write_text("y\n" + "".join(f"{toss}\n" for toss in each))
        log.read()
    assert log.read() == tosses.ravel().tolist()


@pytest.mark.parametrize("name", ["log-2.csv", "log2.csv", "log.csv~", "log.csv.bak", "log.1.txt"])
def test_other_files_in_the_folder_are_not_rotations(log, name):
    assert not is_rotation_of(log.path, log.path.with_name(name))


def test_a_compressed_file_cannot_be_followed(log):
    log.path.write_bytes(gzip.compress(b"y\n1\n"))
    with pytest.raises(BaygoError, match="cannot be followed"):
        log.read()


def test_a_wrong_column_is_reported_once_there_is_a_table(log):
    log.path.write_text("a,b\n1,2\n")
    with pytest.raises(BaygoError, match="no column 'y'"):
        log.read()
