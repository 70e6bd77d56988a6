"""A spreadsheet's closing row of totals, which would pass for one very large observation."""

from __future__ import annotations

import re

import numpy as np

from peer.data.formats.cells import Cells, Sheet
from peer.data.values import key, quoted
from peer.errors import BaygoError

_LABEL = re.compile(r"\W*((mean|average)|grand total|totals?|sum)\b", re.IGNORECASE)
# With no label, the sums must agree over this many addends: a few small counts agree by chance.
_ADDENDS = 20
# A spreadsheet saves the figures as it shows them, which is rounded.
_ROUNDING = 2e-3
# Rows such as a mean and an sd may follow the totals.
_ROWS_BELOW = 3


def refuse_totals(sheet: Sheet, last_line: str, name: str) -> None:
    """Raise if the last row's numbers are the sums, or labelled means, of those above."""
    count = sheet.count if sheet.blank is None else len(np.trim_zeros(~sheet.blank, "b"))
    read = [each for each in sheet.cells.values() if isinstance(each, Cells)]
    columns = [
        each.numbers[:count] for each in read if each.numbers is not None and not each.overflowed
    ]
    for row in range(max(count - _ROWS_BELOW, _ADDENDS), count):
        with np.errstate(over="ignore", invalid="ignore"):
            if _are_sums([each[:row] for each in columns if not np.isnan(each[row - 1])]):
                raise BaygoError(
                    f"{name}, row {row}, holds totals of the rows above it. Delete that row, and "
                    "any other summaries below it."
                )
    columns = [column for column in columns if count > 2 and not np.isnan(column[-1])]
    label = _LABEL.match(last_line)
    with np.errstate(over="ignore", invalid="ignore"):
        if label is None or any(_is_level(label[1], each) for each in read):
            found = _are_sums(columns)
        elif label[2]:
            found = bool(columns) and all(map(_is_mean, columns))
        else:
            found = any(map(_is_sum, columns))
    if found:
        raise BaygoError(
            f"{name}, row {count}, holds totals of the rows above it: {quoted(last_line)}. "
            "Delete that row."
        )


def _is_level(label: str, cells: Cells) -> bool:
    """Whether other rows have the label too, as they would a grade of "average"."""
    counts = zip(cells.words, cells.word_counts.tolist(), strict=True)
    return any(count > 1 and key(word) == key(label) for word, count in counts)


def _is_sum(column: np.ndarray) -> bool:
    above = _above(column)
    return len(above) > 1 and bool(
        above.any() and np.isclose(column[-1], above.sum(), _ROUNDING, 0)
    )


def _is_mean(column: np.ndarray) -> bool:
    """Judged against the spread: any year is within a thousandth of the mean year."""
    above = _above(column)
    return len(above) > 1 and bool(np.isclose(column[-1], above.mean(), 1e-9, above.std() / 50))


def _are_sums(columns: list[np.ndarray]) -> bool:
    addends = 0
    for column in columns:
        above = _above(column)
        if not np.isclose(column[-1], above.sum(), rtol=1e-4, atol=0):
            return False
        if abs(column[-1]) > np.abs(above).max(initial=0):
            addends += int(np.count_nonzero(above))
    return addends >= _ADDENDS


def _above(column: np.ndarray) -> np.ndarray:
    return np.asarray(column[:-1][~np.isnan(column[:-1])])
