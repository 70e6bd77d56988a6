"""Following a table that another program appends to."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from zlib import crc32

from peer.data.cleaning import missing
from peer.data.cleaning.typed import clean, require_target
from peer.data.columns import Columns
from peer.data.formats.delimited import BLOCK_BYTES, TextTable, open_text, sample
from peer.data.formats.files import GZIP, PARQUET, ZIP, codec_of, first_bytes, opener_of, reading
from peer.data.formats.layout import expected_names
from peer.data.rows import Rows
from peer.errors import BaygoError

# How much of each end of the part already read is compared, to notice a file rewritten in place.
_WITNESS_BYTES = 4096


class GrowingFile:
    """A CSV or TSV file whose complete lines are each read once.

    `columns` is settled by the first rows. A poll that raises has consumed nothing.
    """

    def __init__(self, path: str | Path, columns: Columns) -> None:
        self.path = Path(os.path.expanduser(path))
        self.columns = replace(columns, extra=())
        self._name = str(path)
        self._rest: TextTable | None = None
        self._identity: tuple[int, int] | None = None
        self._witness = b""
        self._checksum = 0  # of all that has been read

    def poll(self) -> tuple[Rows, Mapping[str, int]] | None:
        """The rows added since the last poll and the counts left out, or None if there are none."""
        with reading(self._name):
            status = self.path.stat()
        identity = (status.st_dev, status.st_ino)
        table = self._open() if self._rest is None else self._resume(self._rest, status)
        if table is None:
            return None
        (typed,), columns, _ = clean([table], require_target(table, self.columns))
        if not typed.count and not self.columns.settled:
            return None
        first = self._rest is None
        rows, _, left_out = missing.complete_rows(typed, columns)
        assert table.end is not None
        checksum = self._crc(self._rest.start if self._rest else 0, table.end, self._checksum)
        self._witness, self._checksum = self._ends(table.end), checksum
        self._rest = replace(
            table, start=table.end, end=None, rows_before=table.rows_before + typed.count
        )
        self.columns, self._identity = columns, identity
        return (rows, left_out) if first or len(rows) or left_out else None

    def _open(self) -> TextTable | None:
        if first_bytes(self.path, self._name).startswith((GZIP, PARQUET, ZIP)):
            raise BaygoError(f"{self._name} cannot be followed: only plain CSV or TSV text can.")
        opener = opener_of(self.path, self._name)
        codec = codec_of(opener, self._name, self.columns.encoding)
        if not sample(opener, self._name, 0, True, codec).strip("\ufeff \t\r\n"):
            return None
        names = expected_names(self.columns)
        table = open_text(opener, self._name, replace(self.columns, growing=True))
        # A lone line that lacks the columns may be a title, with the header still to come.
        if any(table.find(name) is None for name in names):
            return table if sample(opener, self._name, table.start, True, codec).strip() else None
        return table

    def _resume(self, rest: TextTable, status: os.stat_result) -> TextTable | None:
        if status.st_size < rest.start:
            change = "has shrunk"
        # Editors and rsync write a new file, which is no harm if it starts as the old one did.
        elif (status.st_dev, status.st_ino) != self._identity and (
            self._crc(0, rest.start, 0) != self._checksum
        ):
            change = "was replaced"
        elif self._ends(rest.start) != self._witness:
            change = "was rewritten"
        else:
            self._identity = status.st_dev, status.st_ino
            fresh = sample(rest.opener, self._name, rest.start, True, rest.codec)
            return replace(rest) if fresh else None
        raise BaygoError(
            f"{self._name} {change} since its first {rest.rows_before:,} rows were read. "
            "A file that is followed may only be appended to."
        )

    def _crc(self, start: int, end: int, checksum: int) -> int:
        with reading(self._name), self.path.open("rb") as file:
            file.seek(start)
            for at in range(start, end, BLOCK_BYTES):
                checksum = crc32(file.read(min(BLOCK_BYTES, end - at)), checksum)
        return checksum

    def _ends(self, end: int) -> bytes:
        size = min(end, _WITNESS_BYTES)
        with reading(self._name), self.path.open("rb") as file:
            head = file.read(size)
            file.seek(end - size)
            return head + file.read(size)
