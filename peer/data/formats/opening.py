"""Opening a source as the kind of table that it is."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

from peer.data.columns import Columns
from peer.data.formats.arrays import open_idx, open_npz
from peer.data.formats.cells import Table
from peer.data.formats.delimited import open_text
from peer.data.formats.files import PARQUET, ZIP, first_bytes, opener_of, reading
from peer.data.formats.frames import open_frame
from peer.data.formats.parquet import open_parquet
from peer.data.mnist import mnist_folder
from peer.errors import BaygoError

# A path, the name of a data set, the bytes of a CSV file, or a table in memory.
Source = Any

_OLD_EXCEL, _NPY = b"\xd0\xcf\x11", b"\x93NUM"


def is_path(source: Source) -> bool:
    return isinstance(source, str | os.PathLike)


def open_table(source: Source, columns: Columns, name: str) -> Table:
    if columns.decimal not in (None, ".", ","):
        raise BaygoError(f"The decimal mark is '.' or ',', not {columns.decimal!r}.")
    names = expected_names(columns)
    if isinstance(source, bytes):
        return open_text(lambda: io.BytesIO(source), name, names, columns.decimal)
    if not is_path(source):
        return open_frame(source, name, columns.decimal)
    path = mnist_folder() if source == "mnist" else Path(os.path.expanduser(source))
    with reading(name):
        if path.is_dir():
            return open_idx(path, name)
    magic = first_bytes(path, name)
    if magic.startswith(PARQUET):
        return open_parquet(path, name, columns.decimal)
    if magic.startswith(ZIP) and path.suffix.lower() == ".npz":
        return open_npz(path, name)
    if magic.startswith((ZIP, _OLD_EXCEL, _NPY)):
        raise BaygoError(
            f"{name} is a workbook, an archive or a bare array. Save it as CSV, Parquet or .npz."
        )
    return open_text(opener_of(path, name), name, names, columns.decimal, columns.growing)


def expected_names(columns: Columns) -> list[str]:
    return [name for name in (columns.target, columns.site, *(columns.features or ())) if name]
