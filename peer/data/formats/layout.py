"""Where a text table's header is, and which separator and decimal mark it uses."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from peer.data.values import decimal_mark, key, readings, tidy
from peer.errors import BaygoError

SEPARATORS = ",\t;|"
MAX_TITLE_ROWS = 50
_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 20_000


@dataclass(frozen=True)
class Layout:
    separator: str
    header: tuple[str, ...]
    # Cells in a row: more than the header has where each row ends with a separator.
    width: int
    # The offset in bytes of the first row below the header.
    start: int


def records(text: str, separator: str) -> Iterator[tuple[list[str], int]]:
    """Each row that holds something, with the offset in characters at which it ends."""
    lines = io.StringIO(text, newline="")
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            if any(cell.strip() for cell in row):
                yield row, lines.tell()
    except csv.Error:
        return  # A sample ends at an oversized cell; reading the rows reports it.


def find_layout(text: str, name: str, expected: Collection[str]) -> Layout:
    """The likeliest header in the opening `text` of a file, given the names expected in it."""
    wanted = {key(column) for column in expected}
    body = text.removeprefix("\ufeff")
    found = [each for separator in SEPARATORS for each in _candidates(body, separator, wanted)]
    if not found:
        raise BaygoError(f"{name} is empty: a table starts with a row of column names.")
    _, separator, row, width, end = max(found, key=lambda candidate: candidate[0])
    start = len(text[: end + len(text) - len(body)].encode())
    return Layout(separator, tuple(map(tidy, row)), max(width, len(row)), start)


def find_mark(text: str, separator: str) -> str | None:
    """The decimal mark that the rows in `text` show, if they show one."""
    cells = (cell for row, _ in records(text, separator) for cell in row)
    return decimal_mark(islice(cells, _SAMPLE_CELLS))


def _candidates(
    text: str, separator: str, wanted: set[str]
) -> Iterator[tuple[tuple[float, ...], str, list[str], int, int]]:
    sample = list(islice(records(text, separator), _SAMPLE_ROWS))
    if not sample:
        return
    # Reversed, so that in a tie the rows of the table outvote a title above it.
    width, agreeing = Counter(len(row) for row, _ in reversed(sample)).most_common(1)[0]
    used = {column for row, _ in sample for column, cell in enumerate(row) if cell.strip()}
    for index, (row, end) in enumerate(sample[: MAX_TITLE_ROWS + 1]):
        names = [cell for cell in row if cell.strip()]
        fits = width - 1 <= len(row) <= width + 1 and len(names) >= len(used) - 1
        fits = fits and (len(names) > 1 or width == 1 or (len(used) == 1 and len(row) == width))
        matches = len(wanted.intersection(map(key, names))) if wanted else 0
        # Only the first row that fits is a header by shape alone: any later one may be data.
        worded = fits and not all(readings(cell) for cell in names)
        score = (matches, worded and width > 1, fits, agreeing / len(sample), -index)
        yield score, separator, row, width, end
        if fits and matches == len(wanted):
            return
        if fits and not matches and not wanted.intersection(_keys_below(sample, index)):
            return


def _keys_below(sample: list[tuple[list[str], int]], index: int) -> Iterator[str]:
    for row, _ in sample[index + 1 : index + 6]:
        yield from map(key, row)
