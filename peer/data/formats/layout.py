"""Where a text table's header and first row are, and what separates its cells."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from peer.data.columns import Columns
from peer.data.formulas.derivation import Derivation
from peer.data.values import NO_NUMBER, is_date, key, quoted, readings, tidy
from peer.errors import BaygoError

SEPARATORS = ",\t;| "
MAX_TITLE_ROWS = 50
MAX_UNIT_ROWS = 2
_SAMPLE_ROWS = 200
# A faulty value such as <0.5, 12 kg or #DIV/0!, unlike the units 1/s, 10^9/L and #.
_NO_UNIT = re.compile(r"\W*\d[^/^]*|#\w.*|[-+]?inf(inity)?", re.IGNORECASE)


class ParsedRow(NamedTuple):
    cells: list[str]
    end: int  # The offset in characters.


@dataclass(frozen=True)
class Dialect:
    separator: str
    header: tuple[str, ...]
    # Cells in a row: more than the header has where each row ends with a separator.
    width: int
    # The characters before the first row of data.
    start: int
    units: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Candidate:
    """A row that may be the header."""

    score: tuple[float, ...]
    separator: str
    row: ParsedRow
    below: list[ParsedRow]
    width: int


def records(text: str, separator: str) -> Iterator[ParsedRow]:
    """Each row that holds something."""
    lines = io.StringIO(text, newline="")
    if text.startswith("\ufeff"):
        lines.seek(1)
    rows = (line.strip(" \r\n") for line in iter(lines.readline, "")) if separator == " " else lines
    try:
        for row in csv.reader(rows, delimiter=separator, skipinitialspace=True):
            if any(cell.strip() for cell in row):
                yield ParsedRow(row, lines.tell())
    except csv.Error:
        return  # A sample ends at an oversized cell; reading the rows reports it.


def expected_names(columns: Columns) -> list[str]:
    derived = Derivation(columns).inputs if columns.derives else ()
    named = columns.target, columns.site, *(columns.features or ()), *derived
    return [name for name in named if name]


def find_layout(text: str, name: str, columns: Columns, separators: str) -> Dialect:
    """The likeliest layout of a file that opens with `text`."""
    wanted = set(map(key, columns.names or expected_names(columns)))
    found = [each for separator in separators for each in _candidates(text, separator, wanted)]
    if not found:
        raise BaygoError(f"{name} is empty: a table starts with a row of column names.")
    best = max(found, key=lambda candidate: candidate.score)
    header = tuple(map(tidy, best.row.cells))
    if columns.names and set(map(key, filter(None, header))) != wanted:
        return _without_header(text, name, columns.names, separators)
    below = [row.cells for row in best.below]
    if not columns.names and _is_data(header, below, wanted):
        raise BaygoError(
            f"{name} has no header: the row {quoted(best.separator.join(header))} looks like "
            "data. Name its columns in their order, with --names A,B."
        )
    if _has_row_names(best, text):
        header = ("", *header)
    marks = {key(each.rpartition("=")[2]) for each in columns.missing or ()}
    units = best.below[: _count_unit_rows(below, NO_NUMBER | marks)]
    return Dialect(
        best.separator,
        header,
        max(best.width, len(header)),
        (units or [best.row])[-1].end,
        tuple(best.separator.join(row.cells) for row in units),
    )


def _candidates(text: str, separator: str, wanted: set[str]) -> Iterator[_Candidate]:
    sample = list(islice(records(text, separator), _SAMPLE_ROWS))
    if not sample:
        return
    width, agreeing = _usual_width(sample)
    used = {column for row, _ in sample for column, cell in enumerate(row) if cell.strip()}
    for index, (row, _) in enumerate(sample[: MAX_TITLE_ROWS + 1]):
        names = [cell for cell in row if cell.strip()]
        fits = width - 1 <= len(row) <= width + 1 and len(names) >= len(used) - 1
        fits = fits and (len(names) > 1 or width == 1 or (len(used) == 1 and len(row) == width))
        matches = len(wanted.intersection(map(key, names))) if wanted else 0
        # Only the first row that fits is a header by shape alone: any later one may be data.
        worded = fits and not all(readings(cell) for cell in names)
        # Spaces are in any text, so they separate cells only if that finds more of the names.
        spaced = separator == " "
        score = (matches, not spaced, worded and width > 1, fits, agreeing / len(sample), -index)
        if not spaced or (fits and width > 1):
            yield _Candidate(score, separator, sample[index], sample[index + 1 :], width)
        if fits and matches == len(wanted):
            return
        nearby = (key(cell) for row, _ in sample[index + 1 : index + 6] for cell in row)
        if fits and not matches and not wanted.intersection(nearby):
            return


def _usual_width(sample: Sequence[ParsedRow]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    # Reversed, so that in a tie the rows of the table outvote a title above it.
    return Counter(len(row) for row, _ in reversed(sample)).most_common(1)[0]


def _without_header(text: str, name: str, names: Sequence[str], separators: str) -> Dialect:
    widths = []
    for separator in separators:
        if sample := list(islice(records(text, separator), _SAMPLE_ROWS)):
            width, _ = _usual_width(sample)
            filled = (at for row, _ in sample for at, cell in enumerate(row, 1) if cell.strip())
            widths.append((width, max(filled), separator))
    # Commas come last, as in 1,5;2,5 they are decimal marks.
    for width, used, separator in sorted(widths, key=lambda each: each[2] not in "\t;|"):
        if len(names) in (width, used) and (width > 1 or all(each[0] == 1 for each in widths)):
            return Dialect(separator, tuple(map(tidy, names)), width, int(text[0] == "\ufeff"))
    raise BaygoError(
        f"--names gives {len(names)} names, but the rows of {name} have {max(widths)[0]} cells."
    )


def _is_data(header: Sequence[str], below: Sequence[list[str]], wanted: set[str]) -> bool:
    """Whether the row taken for a header is like the rows below it."""
    cells = {at: cell for at, cell in enumerate(header) if cell}
    if wanted and not wanted.intersection(map(key, header)):
        return any(all(map(_is_value, cell.split())) for cell in cells.values())
    others = [row for row in below if len(row) != len(header) or any(map(_differs, row, header))]
    new = [
        cell for at, cell in cells.items() if not any(row[at : at + 1] == [cell] for row in others)
    ]
    # Columns may be numbered, or named after years.
    numbers = [int(cell) for cell in cells.values() if cell.isdecimal() and len(cell) < 10]
    if new and numbers and numbers == list(range(numbers[0], numbers[0] + len(cells))):
        return False
    return all(map(_is_value, new))


def _differs(cell: str, name: str) -> bool:
    return tidy(cell) != name


def _is_value(cell: str) -> bool:
    return bool(readings(cell)) or is_date(cell)


def _has_row_names(header: _Candidate, text: str) -> bool:
    """R's write.table starts each row with a name of its own, for which the header has no cell."""
    rows = [row.cells for row in header.below]
    if header.width != len(header.row.cells) + 1:
        return False
    # Between commas, a cell too many is more often half of a number with a decimal comma.
    if header.separator == "," and not text[header.row.end :].startswith('"'):
        return False
    names = {row[0] for row in rows if row[0].isdecimal() or not readings(row[0])}
    return len(names) == len(rows) and all("".join(row[header.width - 1 :]).strip() for row in rows)


def _count_unit_rows(rows: Sequence[list[str]], missing: frozenset[str]) -> int:
    """Rows without any number, above the first that has one, with words over numeric columns."""
    opening = enumerate(rows[: MAX_UNIT_ROWS + 1])
    count = next((at for at, row in opening if any(map(_is_value, row))), 0)
    for index, row in enumerate(rows[:count]):
        units, labels = 0, 0
        for at, cell in enumerate(map(key, row)):
            if cell in missing:
                continue
            column = {key(each[at]) for each in rows[count:] if at < len(each)} - missing
            if cell in column or _NO_UNIT.fullmatch(cell):
                return index
            if 2 * sum(map(_is_value, column)) > len(column):
                units += 1
            else:
                labels += 1
        # One word among numbers, beside labels, is a faulty row of data.
        if units < (2 if labels else 1):
            return index
    return count
