"""CSV and its relatives, parsed by DuckDB a block at a time so that memory stays bounded."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import numpy as np

from peer.data import progress
from peer.data.formats import engine
from peer.data.formats.cells import Cells, CellsBuilder, Sheet, Table, check_size
from peer.data.formats.files import Opener, reading
from peer.data.formats.layout import Layout, find_layout, find_mark, records
from peer.data.formats.totals import refuse_totals
from peer.data.values import quoted
from peer.errors import BaygoError

BLOCK_BYTES = 8 << 20
MAX_ROW_BYTES = 1 << 20

_DATA, _BLANK, _RAGGED = range(3)


@dataclass(kw_only=True)
class TextTable(Table):
    """The rows from byte `start` on. After `read`, `end` is where they stopped."""

    opener: Opener
    layout: Layout
    mark: str | None
    start: int
    # The file is still being written: a last line with no line end is left for later.
    growing: bool = False
    end: int | None = None

    def read(self, as_text: Mapping[int, bool]) -> Sheet:
        builders = {column: CellsBuilder(text, self.mark) for column, text in as_text.items()}
        blank, last_line = bytearray(), b""
        with reading(self.name), engine.connect(self.name) as database:
            # There is nothing to rearrange, and on wide tables trying costs more than the reading.
            database.execute("PRAGMA disable_optimizer")
            for block in self._lines():
                if not block.strip():
                    continue
                if not block.isascii():
                    block.decode()  # For a clearer complaint than DuckDB's.
                live = {column: each for column, each in builders.items() if not each.overflowed}
                try:
                    with engine.piped(block) as pipe:
                        found = database.execute(self._query(live, pipe)).fetchnumpy()
                except Exception:
                    self._refuse_ragged(block, len(blank))
                    raise
                if len(ragged := np.flatnonzero(found["shape"] == _RAGGED)):
                    self._refuse_ragged(block, len(blank))
                    raise BaygoError(
                        f"{self.name}, row {self.rows_before + len(blank) + ragged[0] + 1}, does "
                        "not fit the header. Remove any spaces before an opening quote."
                    )
                for column, builder in live.items():
                    builder.add(np.asarray(found[f"text{column}"]), found.get(f"number{column}"))
                blank += np.asarray(found["shape"] == _BLANK).tobytes()
                last_line = block.rstrip(b"\n\t ,;|").rpartition(b"\n")[2] or last_line
                check_size(len(blank) * len(builders), self.name)
        cells: dict[int, Cells | np.ndarray] = {c: each.finish() for c, each in builders.items()}
        sheet = Sheet(cells, len(blank), np.frombuffer(blank, dtype=bool) if any(blank) else None)
        if not self.rows_before:
            refuse_totals(sheet, last_line.decode(), self.name)
        return sheet

    def _lines(self) -> Iterator[bytes]:
        """Blocks in which every CR is a line feed. The empty lines that leaves are skipped."""
        split_end = False
        for block in self._blocks():
            if self.layout.width > 1:
                yield block.replace(b"\r", b"\n")
                continue
            # In a table of one column, a spreadsheet saves an empty cell as an empty line.
            lines = block.removeprefix(b"\n" * split_end).splitlines()
            yield b"".join((line if line.strip() else b'""') + b"\n" for line in lines)
            split_end = block.endswith(b"\r")

    def _blocks(self) -> Iterator[bytes]:
        """Whole rows."""
        offset, rest = self.start, b""
        with self.opener() as file:
            file.seek(offset)
            while True:
                left = BLOCK_BYTES if self.end is None else self.end - offset - len(rest)
                if not (fresh := file.read(min(BLOCK_BYTES, left))):
                    break
                rest += fresh
                cut = _end_of_rows(rest.replace(b"\r", b"\n"), self.layout.separator)
                if len(rest) - cut > MAX_ROW_BYTES:
                    raise BaygoError(
                        f"{self.name} has a row longer than the limit of {MAX_ROW_BYTES:,} bytes, "
                        f"or a quote that is never closed, at {_opening(rest[cut:])}."
                    )
                if cut:
                    yield rest[:cut]
                _tell_progress(self.name, file)
                offset, rest = offset + cut, rest[cut:]
        if rest and not self.growing:
            if _end_of_rows(rest.replace(b"\r", b"\n") + b"\n", self.layout.separator) <= len(rest):
                raise BaygoError(f"{self.name} has a quote that is never closed: {_opening(rest)}.")
            yield rest + b"\n"
            offset += len(rest)
        self.end = offset

    def _query(self, builders: Mapping[int, CellsBuilder], file: IO[bytes]) -> str:
        # No cell is read as NULL, so NULL marks the cells that a short row lacks.
        width = self.layout.width
        everything = ", ".join(f"c{column}" for column in range(width + 1))
        ragged = [f"c{self._fewest_cells() - 1} IS NULL", f"c{width} IS NOT NULL"]
        ragged += [f"trim(c{column}) <> ''" for column in range(len(self.header), width)]
        outputs = [
            f"(CASE WHEN (CASE WHEN c0 >= '!' THEN false "
            f"ELSE regexp_full_match(concat({everything}), '\\s*') END) THEN {_BLANK} "
            f"WHEN {' OR '.join(ragged)} THEN {_RAGGED} ELSE {_DATA} END)::TINYINT AS shape"
        ]
        parsed = ["*"]
        for column, builder in builders.items():
            text = f"coalesce(c{column}, '')"
            if not builder.as_text:
                parsed.append(f"{self._plain_number(f'c{column}')} AS n{column}")
                plain = f"CASE WHEN isfinite(n{column}) THEN"
                outputs.append(f"{plain} n{column} ELSE 'nan'::DOUBLE END AS number{column}")
                text = f"{plain} '' ELSE {text} END"
            outputs.append(f"{text} AS text{column}")
        types = ", ".join(f"'c{column}': 'VARCHAR'" for column in range(width + 1))
        return (
            f"SELECT {', '.join(outputs)} FROM (SELECT {', '.join(parsed)} FROM read_csv("
            f"{engine.descriptor(file)}, auto_detect = false, header = false, "
            f"columns = {{{types}}}, "
            f"delim = '{self.layout.separator}', quote = '\"', escape = '\"', new_line = '\\n', "
            "nullstr = chr(13), null_padding = true, parallel = false, compression = 'none', "
            f"max_line_size = {MAX_ROW_BYTES}, buffer_size = {BLOCK_BYTES + 4 * MAX_ROW_BYTES}) "
            # A line of spaces is no more a row than an empty line is.
            "WHERE CASE WHEN c1 IS NULL THEN NOT regexp_full_match(c0, '\\s+') ELSE true END)"
        )

    def _plain_number(self, cell: str) -> str:
        """SQL for the quick, common case. What it leaves NULL goes to `parse_number`."""
        # DuckDB would read the code 1_2 as twelve, and +-1 as minus one.
        unsafe = f"contains({cell}, '_') OR starts_with({cell}, '+-')"
        if self.mark == "," or (self.mark is None and self.layout.separator == ";"):
            unsafe += f" OR contains({cell}, '.')"
        digits = f"replace({cell}, ',', '.')" if self.mark == "," else cell
        return f"CASE WHEN NOT ({unsafe}) THEN TRY_CAST({digits} AS DOUBLE) END"

    def _fewest_cells(self) -> int:
        return max((column + 1 for column, name in enumerate(self.header) if name), default=1)

    def _refuse_ragged(self, block: bytes, before: int) -> None:
        separator = self.layout.separator
        rows = enumerate(records(block.decode(), separator), self.rows_before + before + 1)
        for number, (row, _) in rows:
            surplus = any(cell.strip() for cell in row[len(self.header) :])
            if surplus or not self._fewest_cells() <= len(row) <= self.layout.width:
                raise BaygoError(
                    f"{self.name}, row {number}, has {len(row)} cells where the header has "
                    f"{len(self.header)}: {quoted(separator.join(row))}. Complete or delete the "
                    f"row, and put quotes round any value that holds {quoted(separator)}."
                )


def open_text(
    opener: Opener, name: str, expected: Collection[str], decimal: str | None, growing: bool = False
) -> TextTable:
    """The table in a file, with its header found by the `expected` names or else by shape."""
    layout = find_layout(sample(opener, name, 0, growing), name, expected)
    mark = find_mark(sample(opener, name, layout.start, growing), layout.separator) or decimal
    return TextTable(
        name=name,
        header=layout.header,
        opener=opener,
        layout=layout,
        mark=mark,
        start=layout.start,
        growing=growing,
    )


def sample(opener: Opener, name: str, start: int, growing: bool) -> str:
    """The first lines from byte `start` on."""
    with reading(name), opener() as file:
        file.seek(start)
        head = file.read(MAX_ROW_BYTES)
        if growing or len(head) == MAX_ROW_BYTES:
            whole = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1]
            if not whole and len(head) == MAX_ROW_BYTES:
                raise BaygoError(
                    f"{name} has a row longer than the limit of {MAX_ROW_BYTES:,} bytes."
                )
            head = whole
        return head.decode()


def _tell_progress(name: str, file: IO[bytes]) -> None:
    """By the position in the file on disk, since a gzipped one does not say how long it is."""
    if not isinstance(file, io.BytesIO):
        position, size = os.lseek(file.fileno(), 0, os.SEEK_CUR), os.fstat(file.fileno()).st_size
        progress.tell(name, position / max(size, position, 1))


def _end_of_rows(data: bytes, separator: str) -> int:
    """The offset after the last line feed that is not inside a quoted cell."""
    cut = data.rfind(b"\n") + 1
    if b'"' not in data or data.count(b'"', 0, cut) % 2 == 0:
        return cut
    # A quote inside a cell, as in 5'10", opens nothing.
    edge = re.escape(separator).encode()
    cells = re.compile(rb'(?<![^\n%s]) ?"[^"]*(?:""[^"]*)*("?)|\n' % edge)
    ends = (match.end() for match in cells.finditer(data, 0, cut) if match[1] is None)
    return max(ends, default=0)


def _opening(data: bytes) -> str:
    return quoted(data[:200].decode(errors="replace").strip().partition("\n")[0])
