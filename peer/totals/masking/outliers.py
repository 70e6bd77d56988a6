"""Which rows would stand out in a masked total, found before that total is made.

A row with no high leverage at its own site has none in the total. So the sites first sum the
cross-products of just those rows, under secret random weights that keep the difference from the
true total useless. Each then measures its rows against that sum, and counts those that stand out.
"""

from __future__ import annotations

from hashlib import blake2b

import numpy as np

from peer.beliefs.gaussian import folded_size
from peer.data.rows import Rows
from peer.data.shards import digest
from peer.totals.cross_products import CrossProducts
from peer.totals.double_double import DoubleDouble
from peer.totals.guard import FLAT, MOST_LEVERAGE, ROWS_A_COLUMN, Cell, Guard, greatest_leverage

# A row stands out in each column that has this share of the largest part in its distance.
_SHARE = 0.1


def _numbers(guard: Guard, rows: Rows) -> dict[str, np.ndarray]:
    named = guard.named(rows).items()
    return {name: each for name, each in named if isinstance(each, np.ndarray) and each.ndim == 1}


def length(guard: Guard, rows: Rows) -> int:
    return 1 + folded_size(1 + len(_numbers(guard, rows)))


def addend(guard: Guard, rows: Rows, secret: str) -> DoubleDouble:
    """The count of all the rows, and the cross-products of the ordinary ones."""
    columns, kept = _numbers(guard, rows), np.arange(len(rows))
    count = DoubleDouble.of(np.array([float(len(rows))]))
    while columns and len(kept) >= ROWS_A_COLUMN * (1 + len(columns)):
        own = {name: each[kept] for name, each in columns.items()}
        leverage, _, at = greatest_leverage(own, np.ones(len(kept)))
        if leverage <= MOST_LEVERAGE:
            seed = blake2b((digest(rows) + secret).encode(), person=b"baygo spread").digest()
            weights = 0.2 + np.random.default_rng(int.from_bytes(seed)).exponential(0.8, len(kept))
            matrix = np.column_stack([*own.values()]).astype(float)
            return DoubleDouble.joined(count, CrossProducts.of([(matrix, weights)]).folded())
        kept = np.delete(kept, at)
    return DoubleDouble.joined(count, DoubleDouble.of(np.zeros(length(guard, rows) - 1)))


def counts(guard: Guard, rows: Rows, total: DoubleDouble) -> dict[Cell, float]:
    """For each numeric column, the rows whose leverage in the total it would make too high."""
    columns = _numbers(guard, rows)
    products, found = CrossProducts.unfolded(total[1:], len(columns)), np.zeros(len(columns))
    if columns and products.weight > 0:
        sd = np.maximum(np.sqrt(np.abs(products.scatter.diagonal())), products.rounding)
        values, vectors = np.linalg.eigh(products.scatter / sd / sd[:, None])
        inverse = vectors / np.maximum(values, FLAT) @ vectors.T
        scaled = (np.column_stack([*columns.values()]) - products.mean) / sd
        pulls = scaled @ inverse
        squares = (pulls * scaled).sum(axis=1) * products.weight / max(total.high[0], 1)
        far = np.abs(pulls[squares > MOST_LEVERAGE / (1 - MOST_LEVERAGE)])
        found = (far >= _SHARE * far.max(axis=1, keepdims=True)).sum(axis=0)
    return {Cell(name, False, "far"): float(n) for name, n in zip(columns, found, strict=True)}
