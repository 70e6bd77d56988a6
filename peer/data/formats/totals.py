"""A spreadsheet's closing row of totals, which would pass for one very large observation."""

from __future__ import annotations

import re

import numpy as np

from peer.data.formats.cells import Cells, Sheet
from peer.data.values import quoted
from peer.errors import BaygoError

_LABEL = re.compile(r"\W*(?:(mean|average)|grand total|totals?|sum)\b", re.IGNORECASE)
# With no label, this many addends must bear the sums out: a few small counts agree by chance.
_ADDENDS = 20


def refuse_totals(sheet: Sheet, last_line: str, name: str) -> None:
    """Raise if the last row's numbers are the sums, or labelled means, of those above."""
    count = sheet.count if sheet.blank is None else len(np.trim_zeros(~sheet.blank, "b"))
    columns = [
        cells.numbers[:count]
        for cells in sheet.cells.values()
        if isinstance(cells, Cells) and cells.numbers is not None and not cells.overflowed
    ]
    columns = [column for column in columns if count > 2 and not np.isnan(column[-1])]
    label = _LABEL.match(last_line)
    with np.errstate(over="ignore", invalid="ignore"):
        found = _are_labelled(columns, bool(label[1])) if label else _are_sums(columns)
    if found:
        raise BaygoError(
            f"{name}, row {count}, holds totals of the rows above it: {quoted(last_line)}. "
            "Delete that row."
        )


def _are_labelled(columns: list[np.ndarray], means: bool) -> bool:
    """The label may be a category, as in a total hip replacement, so the numbers must agree."""
    for column in columns:
        above = _above(column)
        if len(above) > 1 and above.any():
            summary = above.mean() if means else above.sum()
            if np.isclose(column[-1], summary, rtol=2e-3, atol=0):
                return True
    return False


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
