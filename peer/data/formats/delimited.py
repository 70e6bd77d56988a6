"""CSV and its relatives, parsed by DuckDB a block at a time so that memory stays bounded."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import IO

import numpy as np

from peer.data import progress
from peer.data.columns import Columns
from peer.data.formats import engine
from peer.data.formats.cells import Cells, CellsBuilder, Sheet, Table, check_size
from peer.data.formats.decimals import decimal_mark
from peer.data.formats.files import Opener, codec_of, reading
from peer.data.formats.layout import SEPARATORS, Dialect, find_layout, records
from peer.data.formats.totals import refuse_totals
from peer.data.values import quoted
from peer.errors import BaygoError

BLOCK_BYTES = 4 << 20
MAX_ROW_BYTES = 1 << 20
_SAMPLE_CELLS = 20_000
_WIDE = 100
_MARKED = re.compile(r"[\W\d]{0,40}[.,]\d[\W\deE]{0,40}")

_DATA, _BLANK, _RAGGED = range(3)


@dataclass(kw_only=True)
class TextTable(Table):
    """The rows from byte `start` on. After `read`, `end` is where they stopped."""

    opener: Opener
    codec: codecs.CodecInfo
    layout: Dialect
    # If none is given, the first rows of the columns read as numbers may show the decimal mark.
    mark: str | None
    finds_mark: bool = True
    # Numbers too few to show it, kept for when a growing file brings more.
    undecided: tuple[str, ...] = ()
    start: int
    # The file is still being written: a last line with no line end is left for later.
    growing: bool = False
    end: int | None = None

    def read(self, as_text: Mapping[int, bool]) -> Sheet:
        if self.mark is None and self.finds_mark:
            self._find_mark([column for column, text in as_text.items() if not text])
        builders = {
            column: CellsBuilder(text, self.mark, self.point_is_usual)
            for column, text in as_text.items()
        }
        blank, last_line = bytearray(), b""
        with reading(self.name), engine.connect(self.name) as database:
            # There is nothing to rearrange, and on wide tables trying costs more than the reading.
            database.execute("PRAGMA disable_optimizer")
            for block in self._lines():
                if not block.strip():
                    continue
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

    @property
    def _separator(self) -> str:
        """Of the blocks that `_lines` gives."""
        return self.layout.separator.replace(" ", "\t")

    @property
    def point_is_usual(self) -> bool:
        """Spreadsheets write semicolons where the comma is taken for the decimal mark."""
        return self.layout.separator != ";"

    @property
    def _block_bytes(self) -> int:
        """Each block's query is planned anew, which is slow for many columns."""
        return BLOCK_BYTES * (2 if self.layout.width > _WIDE else 1)

    def _find_mark(self, columns: Collection[int]) -> None:
        text = sample(self.opener, self.name, self.start, self.growing, self.codec)
        rows = records(text, self.layout.separator)
        cells = (row[at] for row, _ in rows for at in columns if at < len(row))
        marked = (cell for cell in islice(cells, _SAMPLE_CELLS) if _MARKED.fullmatch(cell))
        evidence = (*self.undecided, *marked)
        self.mark = decimal_mark(evidence, self.point_is_usual)
        self.undecided = () if self.mark else evidence[-_SAMPLE_CELLS:]

    def _lines(self) -> Iterator[bytes]:
        """Blocks in which every CR is a line feed. The empty lines that leaves are skipped."""
        split_end = False
        for block in self._blocks():
            if self.layout.width > 1:
                block = block.replace(b"\r", b"\n")
                yield _with_tabs(block) if self.layout.separator == " " else block
                continue
            # In a table of one column, a spreadsheet saves an empty cell as an empty line.
            lines = block.removeprefix(b"\n" * split_end).splitlines()
            yield b"".join((line if line.strip() else b'""') + b"\n" for line in lines)
            split_end = block.endswith(b"\r")

    def _blocks(self) -> Iterator[bytes]:
        """Whole rows, in UTF-8."""
        decoder, rest = self.codec.incrementaldecoder(), b""
        with self.opener() as file:
            file.seek(self.start)
            while True:
                left = self._block_bytes if self.end is None else self.end - file.tell()
                if not (fresh := file.read(min(self._block_bytes, left))):
                    break
                rest += decoder.decode(fresh).encode()
                del fresh
                cut = _end_of_rows(rest.replace(b"\r", b"\n"), self.layout.separator)
                if len(rest) - cut > MAX_ROW_BYTES:
                    raise BaygoError(
                        f"{self.name} has a row longer than the limit of {MAX_ROW_BYTES:,} bytes, "
                        f"or a quote that is never closed, at {_opening(rest[cut:])}."
                    )
                if cut:
                    yield rest[:cut]
                _tell_progress(self.name, file)
                rest = rest[cut:]
            end = file.tell()
        if self.growing:
            end -= len(self.codec.encode(rest.decode())[0]) + len(decoder.getstate()[0])
        elif rest := rest + decoder.decode(b"", final=True).encode():
            if _end_of_rows(rest.replace(b"\r", b"\n") + b"\n", self.layout.separator) <= len(rest):
                raise BaygoError(f"{self.name} has a quote that is never closed: {_opening(rest)}.")
            yield rest + b"\n"
        self.end = end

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
                # Spellings matter only while a number may be a label, and never an integer's.
                known = f"TRY_CAST(n{column} AS INTEGER)::VARCHAR = c{column}"
                known = known if builder.needs_spellings else f"isfinite(n{column})"
                text = f"CASE WHEN {known} THEN '' ELSE {text} END"
            outputs.append(f"{text} AS text{column}")
        types = ", ".join(f"'c{column}': 'VARCHAR'" for column in range(width + 1))
        return (
            f"SELECT {', '.join(outputs)} FROM (SELECT {', '.join(parsed)} FROM read_csv("
            f"{engine.descriptor(file)}, auto_detect = false, header = false, "
            f"columns = {{{types}}}, "
            f"delim = '{self._separator}', quote = '\"', escape = '\"', new_line = '\\n', "
            "nullstr = chr(13), null_padding = true, parallel = false, compression = 'none', "
            f"max_line_size = {MAX_ROW_BYTES}, "
            f"buffer_size = {self._block_bytes + 4 * MAX_ROW_BYTES}) "
            # A line of spaces is skipped, like an empty line.
            "WHERE CASE WHEN c1 IS NULL THEN NOT regexp_full_match(c0, '\\s+') ELSE true END)"
        )

    def _plain_number(self, cell: str) -> str:
        """SQL for the quick, common case. What it leaves NULL goes to `parse_number`."""
        # DuckDB would read the code 1_2 as twelve, and +-1 as minus one.
        # Words are left out because a cast that fails is slow.
        unsafe = f"{cell} >= 'A' OR contains({cell}, '_') OR starts_with({cell}, '+-')"
        if self.mark == "," or (self.mark is None and not self.point_is_usual):
            unsafe += f" OR contains({cell}, '.')"
        digits = f"replace({cell}, ',', '.')" if self.mark == "," else cell
        return f"CASE WHEN NOT ({unsafe}) THEN TRY_CAST({digits} AS DOUBLE) END"

    def _fewest_cells(self) -> int:
        return max((column + 1 for column, name in enumerate(self.header) if name), default=1)

    def _refuse_ragged(self, block: bytes, before: int) -> None:
        separator = self.layout.separator
        rows = enumerate(records(block.decode(), self._separator), self.rows_before + before + 1)
        for number, (row, _) in rows:
            surplus = any(cell.strip() for cell in row[len(self.header) :])
            if surplus or not self._fewest_cells() <= len(row) <= self.layout.width:
                raise BaygoError(
                    f"{self.name}, row {number}, has {len(row)} cells where the header has "
                    f"{len(self.header)}: {quoted(separator.join(row))}. Complete or delete the "
                    f"row, and put quotes round any value that holds {quoted(separator)}."
                )


def open_text(
    opener: Opener, name: str, columns: Columns, separators: str = SEPARATORS
) -> TextTable:
    """The table in a file, with its header found by the names in `columns` or else by shape."""
    codec = codec_of(opener, name, columns.encoding)
    text = sample(opener, name, 0, columns.growing, codec)
    if "\0" in text.partition("\n")[0]:
        raise BaygoError(
            f"{name} is not a table of text. If it is UTF-16 without a byte-order mark, give "
            "--encoding utf-16le or utf-16be."
        )
    layout = find_layout(text, name, columns, separators)
    return TextTable(
        name=name,
        header=layout.header,
        notes=tuple(f"{name}: the row {quoted(row)} is taken for units." for row in layout.units),
        opener=opener,
        codec=codec,
        layout=layout,
        mark=columns.decimal,
        start=len(codec.encode(text[: layout.start])[0]),
        growing=columns.growing,
    )


def sample(opener: Opener, name: str, start: int, growing: bool, codec: codecs.CodecInfo) -> str:
    """The first lines from byte `start` on."""
    with reading(name), opener() as file:
        file.seek(start)
        head = file.read(MAX_ROW_BYTES)
        if growing and len(head) < 2:  # Half a byte-order mark.
            return ""
        text = codec.incrementaldecoder().decode(head)
    if not growing and len(head) < MAX_ROW_BYTES:
        return text
    whole = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
    if not whole and len(head) == MAX_ROW_BYTES:
        raise BaygoError(f"{name} has a row longer than the limit of {MAX_ROW_BYTES:,} bytes.")
    return whole


def _with_tabs(block: bytes) -> bytes:
    """Rows whose cells are set apart by runs of spaces, with one tab for each run."""
    parts = block.split(b'"')
    unquoted = re.sub(rb" +", b"\t", b'"'.join(parts[::2])).removeprefix(b"\t")
    parts[::2] = unquoted.replace(b"\n\t", b"\n").replace(b"\t\n", b"\n").split(b'"')
    return b'"'.join(parts)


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
