"""Tables that are read side by side give what they give in turn."""

import time
from dataclasses import dataclass
from threading import Event
from typing import Any

import numpy as np
import pytest

from peer.data import progress
from peer.data.columns import Columns
from peer.data.formats import delimited, parallel
from peer.data.formats.cells import Table
from peer.data.formats.opening import open_table
from peer.errors import BaygoError


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 4)


@dataclass(kw_only=True)
class Scripted(Table):
    work: Any

    def read(self, as_text):
        return self.work()


def read_scripts(*works):
    tables = [Scripted(name=f"t{at}", header=(), work=each) for at, each in enumerate(works)]
    return parallel.read_all(tables, [{}] * len(tables))


def test_each_file_keeps_its_place_and_its_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2_000)
    random, tables = np.random.default_rng(0), []
    written = [random.normal(size=(rows, 2)) for rows in (900, 3, 400, 1, 50, 700)]
    for at, numbers in enumerate(written):
        np.savetxt(path := tmp_path / f"{at}.csv", numbers, "%.17g", ",", header="x,y", comments="")
        tables.append(open_table(path, Columns(), path.name))
    sheets = parallel.read_all(tables, [{0: False, 1: False}] * len(tables))
    for sheet, numbers in zip(sheets, written, strict=True):
        np.testing.assert_array_equal([sheet.cells[at].numbers for at in (0, 1)], numbers.T)


def test_the_first_table_with_an_error_is_named_and_an_endless_read_is_cut_short():
    has_failed = Event()

    def fails_last():
        assert has_failed.wait(60)
        raise BaygoError("first")

    def fails_at_once():
        has_failed.set()
        raise BaygoError("second")

    def endless():
        while True:
            progress.tell("t2", 0.5)
            time.sleep(0.001)

    with pytest.raises(BaygoError, match="first"):
        read_scripts(fails_last, fails_at_once, endless)


def test_progress_is_of_the_first_table_that_is_not_done():
    told, is_shown = [], Event()

    def slow():
        progress.tell("t1", 0.25)
        assert is_shown.wait(60)

    def show(name, share):
        told.append(name)
        if (name, share) == ("t1", 0.25):
            is_shown.set()

    token = progress.listener.set(show)
    try:
        read_scripts(lambda: None, slow, lambda: progress.tell("t2", 1.0))
    finally:
        progress.listener.reset(token)
    assert told == sorted(told) and "t1" in told
