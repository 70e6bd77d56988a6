"""Quartiles from counts: the intervals that hold their order statistics are cut until they meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, compress
from math import ceil, log10
from typing import Any, NamedTuple

import numpy as np

from peer.models.descriptive.cells import GuardedCounts, Interval
from peer.models.descriptive.procedure import Procedure

SHARES = (0.25, 0.5, 0.75)
# A column's range has this many cells, so that the rest keep their digits beside an outlier.
_CELLS = 2**48
# Under the guard each halving takes up to three stages, so they end at this share of the
# distance between the outer quartiles.
CLOSE_ENOUGH = 1e-3


@dataclass(frozen=True)
class Lattice:
    origin: float
    step: float

    @classmethod
    def over(cls, moments: np.ndarray) -> Lattice:
        """From rows of a mean and an sd. By Cantelli's inequality, quartiles are within two sds."""
        means, sds = moments.T
        low, high = float((means - 2 * sds).min()), float((means + 2 * sds).max())
        return cls(low, max((high - low) / _CELLS, abs(low) / 2**52, 1e-300))

    def cells(self, values: np.ndarray) -> np.ndarray:
        return np.rint(((values - self.origin) / self.step).clip(0, _CELLS)).astype(np.int64)

    def values(self, cells: np.ndarray) -> np.ndarray:
        return self.origin + cells * self.step


class Sample(NamedTuple):
    """A column's figures, in all and by group. `own` gives the site's rows' groups and values."""

    overall: dict[str, Any]
    groups: Mapping[int, dict[str, Any]]
    own: Callable[[], tuple[np.ndarray, np.ndarray]]


def add_quartiles(cells: GuardedCounts, samples: Sequence[Sample]) -> Procedure[None]:
    """To the figures. Those of all rows come from the groups' counts, so they reveal no more."""
    series: list[tuple[Sample, int, Lattice]] = []
    views: list[tuple[dict[str, Any], list[int]]] = []
    for sample in samples:
        groups = {at: each for at, each in sample.groups.items() if each["count"]}
        moments = [(each["mean"], each["sd"] or 0) for each in (sample.overall, *groups.values())]
        lattice, first = Lattice.over(np.array(moments)), len(series)
        series += [(sample, at, lattice) for at in groups]
        views += [(each, [first + at]) for at, each in enumerate(groups.values())]
        views.append((sample.overall, [*range(first, len(series))]))

    @cache
    def values(number: int) -> np.ndarray:
        sample, group, lattice = series[number]
        groups, own = sample.own()
        return np.sort(lattice.cells(own.compress(groups == group)))

    def by_view(intervals: Sequence[Interval]) -> list[list[Interval]]:
        by_series = defaultdict(list)
        for each in intervals:
            by_series[each.series].append(each)
        return [[each for number in own for each in by_series[number]] for _, own in views]

    def wanted(intervals: Sequence[Interval]) -> set[Interval]:
        closeness = CLOSE_ENOUGH * (cells.min_rows > 1)
        return set().union(*(_undecided(each, closeness) for each in by_view(intervals)))

    roots = [
        Interval(number, 0, _CELLS, sample.groups[group]["count"])
        for number, (sample, group, _) in enumerate(series)
    ]
    found = yield from cells.refined(values, roots, wanted)
    for (figures, own), intervals in zip(views, by_view(found), strict=True):
        figures |= _quartiles(intervals, series[own[0]][2])


def _undecided(intervals: Sequence[Interval], closeness: float) -> set[Interval]:
    """Those that may hold an order statistic of the quartiles of all their rows."""
    low, high, _ = columns = _columns(intervals)
    lows, highs = _brackets(*columns)
    wide = highs - lows > closeness * (lows.max() - highs.min())
    return set(
        compress(intervals, (wide & (low[:, None] <= highs) & (high[:, None] >= lows)).any(1))
    )


def _quartiles(intervals: Sequence[Interval], lattice: Lattice) -> dict[str, Any]:
    """As R's and pandas' defaults, with the rows of a wide interval spread evenly over it.

    Where one such interval may hold all three, there are only their bounds.
    """
    low, high, rows = (columns := _columns(intervals)).astype(float)
    edges = np.unique([low - 0.5, high + 0.5])
    below = ((edges[:, None] - low + 0.5) / (high - low + 1)).clip(0, 1) @ rows
    ranks, weight = _ranks(int(rows.sum()))
    lows, highs = _brackets(*columns)
    least, most = lattice.values(lows - 2), lattice.values(highs + 2)
    spread = lattice.values(np.interp(ranks + 0.5, below, edges))
    # An interval that could be cut so far most likely holds one value, many times.
    narrow = highs - lows <= CLOSE_ENOUGH * max(lows.max() - highs.min(), _CELLS * 1e-4)
    found = np.where(narrow, [*map(_roundest, least.tolist(), most.tolist())], spread)

    def interpolated(values: np.ndarray) -> np.ndarray:
        first, second = values.reshape(2, -1)
        return np.asarray(first + weight * (second - first))

    bounds = np.column_stack([interpolated(least), interpolated(most)])
    if ((highs[:2] >= lows[1:3]) & ~narrow[:2] & ~narrow[1:3]).all():
        return {"quartile_bounds": bounds.tolist()}
    return {"quartiles": interpolated(found).tolist(), "quartile_bounds": bounds.tolist()}


def _roundest(low: float, high: float) -> float:
    """The number between them that has the fewest digits."""
    middle, digits = (low + high) / 2, -ceil(log10(max(high - low, 1e-300)))
    return (
        next((r for n in range(2) if low <= (r := round(middle, digits + n)) <= high), middle) + 0.0
    )


def _ranks(count: int) -> tuple[np.ndarray, np.ndarray]:
    """From 0: of the row below each quartile, then of the row above; and the latter's weight."""
    places = (count - 1) * np.array(SHARES)
    return np.concatenate([np.floor(places), np.ceil(places)]), places % 1


def _columns(intervals: Sequence[Interval]) -> np.ndarray:
    """Their lows, highs and rows."""
    flat = np.fromiter(chain.from_iterable(intervals), np.int64)
    return flat.reshape(len(intervals), -1).T[1:4]


def _brackets(low: np.ndarray, high: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest that each of the order statistics can be."""
    ranks = _ranks(int(rows.sum()))[0]

    def statistics(values: np.ndarray) -> np.ndarray:
        order = np.argsort(values)
        return np.asarray(values[order][rows[order].cumsum().searchsorted(ranks, "right")])

    return statistics(low), statistics(high)
