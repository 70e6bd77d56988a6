"""Quartiles from counts: the intervals that hold their order statistics are cut until they meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil, floor, log10
from typing import Any, NamedTuple

import numpy as np

from peer.models.descriptive.cells import Cells, Interval
from peer.models.descriptive.procedure import Procedure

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
    def over(cls, moments: np.ndarray, guarded: bool) -> Lattice:
        """From rows of a mean and an sd, the whole's first. Quartiles are within two sds."""
        means, sds = moments.T
        low, high = float((means - 2 * sds).min()), float((means + 2 * sds).max())
        scale = max(sds[0], (high - low) / 100, abs(low) * 1e-9, 1e-200)
        power = floor(log10(scale)) - (_GUARDED_DIGITS if guarded else _DIGITS)
        power = max(power, floor(log10(max(abs(low), abs(high), 1e-200))) - 14)
        origin = round(low - 10.0**power, -power)
        return cls(origin, power, ceil((high - origin) / 10.0**power) + 1)

    def cells(self, values: np.ndarray) -> np.ndarray:
        return np.rint(((values - self.origin) / 10.0**self.power).clip(0, self.size)).astype(int)

    def value(self, cell: float) -> float:
        return round(self.origin + cell * 10.0**self.power, -self.power)


class Sample(NamedTuple):
    """A column's figures, in all and by group. `own` gives the site's rows' groups and values."""

    overall: dict[str, Any]
    groups: Mapping[int, dict[str, Any]]
    own: Callable[[], tuple[np.ndarray, np.ndarray]]


def add_quartiles(cells: Cells, samples: Sequence[Sample]) -> Procedure[None]:
    """To the figures. Those of all rows come from the groups' counts, so they reveal no more."""
    series: list[tuple[Sample, int, Lattice]] = []
    views: list[tuple[dict[str, Any], list[int]]] = []
    for sample in samples:
        groups = {at: each for at, each in sample.groups.items() if each["count"]}
        moments = [(each["mean"], each["sd"] or 0) for each in (sample.overall, *groups.values())]
        lattice, first = Lattice.over(np.array(moments), cells.min_rows > 1), len(series)
        series += [(sample, at, lattice) for at in groups]
        views += [(each, [first + at]) for at, each in enumerate(groups.values())]
        views.append((sample.overall, [*range(first, len(series))]))

    @cache
    def values(number: int) -> np.ndarray:
        sample, group, lattice = series[number]
        groups, own = sample.own()
        return np.sort(lattice.cells(own[groups == group]))

    def by_view(intervals: Sequence[Interval]) -> list[list[Interval]]:
        by_series = defaultdict(list)
        for each in intervals:
            by_series[each.series].append(each)
        return [[each for number in own for each in by_series[number]] for _, own in views]

    roots = [
        Interval(number, 0, lattice.size, sample.groups[group]["count"])
        for number, (sample, group, lattice) in enumerate(series)
    ]
    found = yield from cells.refined(
        values, roots, lambda intervals: set().union(*map(_undecided, by_view(intervals)))
    )
    for (figures, own), intervals in zip(views, by_view(found), strict=True):
        figures |= _quartiles(intervals, series[own[0]][2])


def _undecided(intervals: Sequence[Interval]) -> set[Interval]:
    """Those that may hold an order statistic of the quartiles of all their rows."""
    lows, highs = _brackets(intervals)
    return {each for each in intervals if ((each.low <= highs) & (each.high >= lows)).any()}


def _quartiles(intervals: Sequence[Interval], lattice: Lattice) -> dict[str, list[object]]:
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
