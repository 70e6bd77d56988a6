"""Quartiles from counts: the intervals that hold their order statistics are cut until they meet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

import numpy as np

from peer.models.descriptive.cells import Interval

SHARES = (0.25, 0.5, 0.75)
# Values are rounded this many digits below their sd's first. Under the guard each halving of an
# interval takes up to three stages, and few intervals could be cut much finer.
_DIGITS, _GUARDED_DIGITS = 9, 3


@dataclass(frozen=True)
class Lattice:
    """The multiples of 10 ** `power`, from `origin` for `size` steps."""

    origin: float
    power: int
    size: int

    @classmethod
    def over(cls, means: np.ndarray, sds: np.ndarray, sd: float, guarded: bool) -> Lattice:
        """By Cantelli's inequality, a quartile is within two sds of the mean."""
        low, high = float((means - 2 * sds).min()), float((means + 2 * sds).max())
        scale = max(sd, (high - low) / 100, abs(low) * 1e-9, 1e-200)
        power = floor(log10(scale)) - (_GUARDED_DIGITS if guarded else _DIGITS)
        power = max(power, floor(log10(max(abs(low), abs(high), 1e-200))) - 14)
        origin = round(low - 10.0**power, -power)
        return cls(origin, power, ceil((high - origin) / 10.0**power) + 1)

    def cells(self, values: np.ndarray) -> np.ndarray:
        return np.rint(((values - self.origin) / 10.0**self.power).clip(0, self.size)).astype(int)

    def value(self, cell: float) -> float:
        return round(self.origin + cell * 10.0**self.power, -self.power)


def undecided(intervals: Sequence[Interval]) -> set[Interval]:
    """Those that may hold an order statistic of the quartiles of all their rows."""
    lows, highs = _brackets(intervals)
    return {each for each in intervals if ((each.low <= highs) & (each.high >= lows)).any()}


def quartiles(intervals: Sequence[Interval], lattice: Lattice) -> dict[str, list[object]]:
    """As R's and pandas' defaults, with the rows of an interval spread evenly over it."""
    low, high, rows = np.array([each[1:4] for each in intervals], dtype=float).T
    edges = np.unique([low - 0.5, high + 0.5])
    below = ((edges[:, None] - low + 0.5) / (high - low + 1)).clip(0, 1) @ rows
    ranks, weight = _ranks(int(rows.sum()))
    lows, highs = _brackets(intervals)

    def interpolated(cells: np.ndarray) -> list[float]:
        first, second = np.reshape([lattice.value(each) for each in cells.tolist()], (2, -1))
        return list((first + weight * (second - first)).tolist())

    found = interpolated(np.rint(np.interp(ranks + 0.5, below, edges)).clip(lows, highs))
    bounds = zip(interpolated(lows), interpolated(highs), strict=True)
    return {"quartiles": [*found], "quartile_bounds": [list(pair) for pair in bounds]}


def _ranks(count: int) -> tuple[np.ndarray, np.ndarray]:
    """From 0: of the row below each quartile, then of the row above; and the latter's weight."""
    places = (count - 1) * np.array(SHARES)
    return np.concatenate([np.floor(places), np.ceil(places)]), places % 1


def _brackets(intervals: Sequence[Interval]) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest that each of the order statistics can be."""
    low, high, rows = np.array([each[1:4] for each in intervals]).T
    ranks = _ranks(int(rows.sum()))[0]

    def statistics(values: np.ndarray) -> np.ndarray:
        order = np.argsort(values)
        return np.asarray(values[order][rows[order].cumsum().searchsorted(ranks, "right")])

    return statistics(low), statistics(high)
