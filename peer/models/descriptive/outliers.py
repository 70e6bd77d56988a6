"""Which columns have a few values so far from the rest that their mean and sd would show them.

The method is that of `totals.masking.outliers`, a column at a time.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from peer.models.descriptive.cells import GuardedCounts
from peer.models.descriptive.procedure import Procedure, Request
from peer.totals.guard import FLAT, MOST_LEVERAGE, ROWS_A_COLUMN, greatest_leverage


def without_outliers(
    cells: GuardedCounts, values: Callable[[], list[np.ndarray]], count: int
) -> Procedure[np.ndarray]:
    """Whether each of `count` columns passes. `values` gives the site's own of each."""
    if cells.min_rows == 1 or not count:
        return np.ones(count, bool)
    model = cells.model

    def spread() -> np.ndarray:
        found = np.zeros((count, 3))
        for at, own in enumerate(map(_ordinary, values())):
            if len(own):
                weights = 0.2 + model.random("spread", at).exponential(0.8, len(own))
                found[at] = weights.sum(), weights @ own, weights @ (own - own.mean()) ** 2
        return found

    total = yield Request((count, 3), spread)

    def far() -> np.ndarray:
        found = np.zeros(count)
        for at, (own, (weight, first, second)) in enumerate(zip(values(), total, strict=True)):
            if weight > 0:
                mean, rows = first / weight, cells.rows if model.disclosure.masked else len(own)
                scatter = max(second / weight, (FLAT * mean) ** 2) * rows
                found[at] = ((own - mean) ** 2 * (1 - MOST_LEVERAGE) > scatter).sum()
        return found

    return (yield from cells.approved(far, np.arange(count), "far", noisy=False))


def _ordinary(values: np.ndarray) -> np.ndarray:
    """Those with no high leverage at their own site, if they are enough to tell."""
    while len(values) >= 2 * ROWS_A_COLUMN:
        leverage, _, at = greatest_leverage({"": values}, np.ones(len(values)))
        if leverage <= MOST_LEVERAGE:
            return values
        values = np.delete(values, at)
    return values[:0]
