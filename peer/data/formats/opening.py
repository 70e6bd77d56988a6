"""Opening a source as the kind of table that it is."""

from __future__ import annotations

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from peer.data.columns import Columns
from peer.data.formats.arrays import open_idx, open_npz
from peer.data.formats.cells import Table
from peer.data.formats.delimited import open_text
from peer.data.formats.files import OLD_EXCEL, PARQUET, ZIP, first_bytes, opener_of, reading
from peer.data.formats.frames import open_frame
from peer.data.formats.parquet import open_parquet
from peer.data.formats.workbooks import open_workbook
from peer.data.mnist import mnist_folder
from peer.errors import BaygoError

# A path, the name of a data set, CSV with a header as UTF-8 bytes, or a table in memory.
Source = Any

_NPY = b"\x93NUM"


def is_path(source: Source) -> bool:
    return isinstance(source, str | os.PathLike)


def open_table(source: Source, columns: Columns, name: str) -> Table:
    if columns.decimal not in (None, ".", ","):
        raise BaygoError(f"The decimal mark is '.' or ',', not {columns.decimal!r}.")
    if columns.lazy:
        raise BaygoError(
            "This model reads a folder of images or a job's data set, so its agents take no rows "
            "while they run. Predict from its saved result; to add rows, restart the agent."
        )
    if isinstance(source, bytes):
        text = replace(columns, encoding=None, names=None, growing=False)
        return open_text(lambda: io.BytesIO(source), name, text)
    if not is_path(source):
        return open_frame(source, name, columns.decimal)
    path = mnist_folder() if source == "mnist" else Path(os.path.expanduser(source))
    with reading(name):
        if path.is_dir():
            return open_idx(path, name)
        if path.parent.is_file() and first_bytes(path.parent, name) in (ZIP, OLD_EXCEL):
            return open_workbook(path.parent, path.name, name, columns)
    magic = first_bytes(path, name)
    if magic == PARQUET:
        return open_parquet(path, name, columns.decimal)
    if magic == ZIP and path.suffix.lower() == ".npz":
        return open_npz(path, name)
    if magic in (ZIP, OLD_EXCEL):
        return open_workbook(path, None, name, columns)
    if magic == _NPY:
        raise BaygoError(f"{name} is a bare array. Save the arrays by name, with numpy.savez.")
    return open_text(opener_of(path, name), name, columns)
