"""A spreadsheet's closing row of totals, which would pass for one very large observation."""

from __future__ import annotations

import re

import numpy as np

from peer.data.cells import Cells, Sheet
from peer.data.values import quoted
from peer.errors import BaygoError

_LABEL = re.compile(r"\W*(grand total|totals?|sum|mean|average)\b", re.IGNORECASE)
# With no label, this many addends must bear the sums out: a few small counts agree by chance.
_ADDENDS = 20


def refuse_totals(sheet: Sheet, last_line: str, name: str) -> None:
    """Raise if the last row's numbers are the sums, or labelled means, of those above."""
    filled = sheet.count if sheet.blank is None else len(np.trim_zeros(~sheet.blank, "b"))
    if filled < 3:
        return
    labelled = _LABEL.match(last_line) is not None
    addends = 0
    for cells in sheet.cells.values():
        if not isinstance(cells, Cells) or cells.numbers is None or cells.overflowed:
            continue
        above, last = cells.numbers[: filled - 1], cells.numbers[filled - 1]
        if np.isnan(last) or not (known := ~np.isnan(above)).any():
            continue
        total = above.sum(where=known)
        matches = np.isclose(last, total, rtol=1e-4, atol=0)
        if labelled and np.ptp(above[known]) > 0:
            mean = total / np.count_nonzero(known)
            if np.isclose(last, [total, mean], rtol=2e-3, atol=0).any():
                addends = _ADDENDS
                break
        if not matches and not labelled:
            return
        if matches and total:
            addends += np.count_nonzero(above[known])
    if addends >= _ADDENDS:
        raise BaygoError(
            f"{name}, row {filled}, holds totals of the rows above it: {quoted(last_line)}. "
            "Delete that row."
        )
