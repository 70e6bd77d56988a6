"""Sketches of columns, which tell whether two studies' columns differ in just a few rows.

The rows are dealt into buckets by a key, and a sketch has a hash of each bucket's values. Two
columns differ in at least as many rows as buckets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from peer.data.rows import Column, Labels
from peer.data.spelling import level_key
from peer.totals.guard import Cell

BUCKETS = 64


def sketches(
    columns: Mapping[str, Column], hashed: Callable[[Column], np.ndarray], key: bytes, least: int
) -> Iterator[tuple[Cell, np.ndarray]]:
    """Of each level and number, unless fewer than `least` rows differ from the rest in it."""
    rows = max(map(len, columns.values()), default=0)
    buckets, factors = divmod(
        np.random.default_rng([*key]).integers(BUCKETS << 10, size=rows), 1024
    )
    zero, one = (hashed(np.arange(2.0)) >> np.uint64(44)).astype(float)

    def summed(values: np.ndarray | float, places: np.ndarray, count: int = 1) -> np.ndarray:
        sums = np.bincount(places, (values - zero) * (factors + 1), count * BUCKETS)
        return (sums % 2**32).astype(np.uint32).reshape(count, BUCKETS)

    for name, column in columns.items() if rows else ():
        if isinstance(column, Labels):
            found = summed(one, column.codes.astype(int) * BUCKETS + buckets, len(column.levels))
            for level, count, sketch in zip(column.levels, column.counts(), found, strict=True):
                if least <= count <= rows - least:
                    yield Cell(name, True, level_key(level)), sketch
        elif column.ndim == 1:
            distances = np.abs(column - np.quantile(column, 0.5, method="lower").astype(float))
            if np.count_nonzero(distances) >= least:
                # The second is the same for the column in other units, or with another origin.
                unit = np.median(distances[distances > 0])
                scaled = (np.minimum(distances / 1e30, unit) / unit * 1e30).astype(np.float32)
                for each in (column, scaled):
                    values = (hashed(each) >> np.uint64(44)).astype(float)
                    yield Cell(name, False, ""), summed(values, buckets)[0]


def is_near(sketch: np.ndarray, others: np.ndarray, least: int) -> bool:
    differing = (others != sketch).sum(axis=1)
    return bool(((differing > 0) & (differing < min(least, BUCKETS // 2))).any())
