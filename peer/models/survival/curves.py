"""Kaplan-Meier curves on round times, from counts of events and censorings in intervals.

A row's time is rounded up to the end of its interval. Each group's events are cut into intervals
as finely as the guard allows, and then its censorings, never inside an interval of events: a row
that left there would be missing from the risk set of events that it outlived.
"""

from __future__ import annotations

from functools import cache
from math import ceil, floor, log10
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from peer.data.formulas.syntax import Tree
from peer.data.rows import Labels, Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.descriptive.cells import MOST_GROUPS, RARE, GuardedCounts, Interval
from peer.models.descriptive.procedure import (
    Disclosure,
    ProceduralModel,
    Procedure,
    Request,
    common_levels,
)
from peer.models.descriptive.summary import DescriptiveModel, SummaryTables
from peer.models.design import Feature, Layout
from peer.models.evidence import Fit
from peer.models.survival.outcome import check_outcome, events, times

# The grid ends this many sds past the mean time, since the last time is one row's own.
_SDS = 6
_LEAST_STEPS = 100
_Z = NormalDist().inv_cdf(0.975)


class _Counts(NamedTuple):
    """At each time of the grid, and last for all later times."""

    events: np.ndarray
    censored: np.ndarray
    censored_early: np.ndarray  # at the start of their intervals, not the end
    merged: np.ndarray  # not 0 where some events may be counted only later
    events_spread: np.ndarray  # evenly over their intervals, as in a life table
    censored_spread: np.ndarray


class Curves(ProceduralModel):
    def __init__(self, no_rows: Rows, disclosure: Disclosure, time: str) -> None:
        super().__init__(no_rows, disclosure)
        self._time = time

    def features(self) -> tuple[Feature, ...]:
        # Under masks the levels are merged in private, and only if none is rare over all sites.
        least = 1 if self.disclosure.masked else self.disclosure.min_rows
        labels = {n: each for n, each in self.rows.features.items() if isinstance(each, Labels)}
        return tuple(Feature(name, common_levels(each, least)) for name, each in labels.items())

    def procedure(self, layout: Layout) -> Procedure[Fit]:
        cells = yield from GuardedCounts.agreed(self)
        by, notes = next(iter(layout.features), None), list(layout.notes)
        if by and len(by.levels or ()) > MOST_GROUPS:
            notes.append(f"{by.name} has over {MOST_GROUPS} groups, too many to show")
            by = None
        if by and not (yield from self._passes(by, cells)):
            why = "a group could have too few events or censorings"
            notes.append(f"there are no curves by {by.name}: {why}")
            by = None
        if not by and not (yield from self._passes(None, cells)):
            few = f"a sum would have fewer than {cells.min_rows} events or censorings"
            return Fit(
                empty := SummaryTables({}), empty, problems=(f"no curve can be shown: {few}",)
            )
        mean = yield Request((), lambda: times(self.rows).sum() / cells.rows)
        variance = yield Request((), lambda: np.square(times(self.rows) - mean).sum() / cells.rows)
        grid = round_times(float(mean + _SDS * np.sqrt(variance)))
        counts = yield from self._counts(by, grid, cells)
        overall = _Counts(*counts.sum(axis=0))
        if overall.merged.any() or (overall.censored != overall.censored_early).any():
            notes.append(
                f"times are merged until each interval has none or at least {cells.min_rows} "
                "events, and censorings likewise. The curve is interpolated within an interval, "
                "and its band allows for wherever in it the rows lie"
            )
        names = (*(by.levels or ()), RARE) if by else ()
        whole = {
            "time": self._time,
            "step": float(grid[1]),
            "overall": curve(grid, overall),
            "by": by and by.name,
            "groups": {
                name: curve(grid, _Counts(*counts[at]))
                for at, name in enumerate(names)
                if counts[at].any()
            },
        }
        return SummaryTables({"survival": whole}).as_fit(notes)

    def _series(self, by: Feature | None) -> np.ndarray:
        """Twice each row's group, and one more if it had the event."""
        groups = self.places(by.name, by.levels or ()) if by else 0
        return np.asarray(2 * groups + events(self.rows).astype(int))

    def _totals(self, by: Feature | None) -> Request:
        size = 2 * (len(by.levels or ()) + 1 if by else 1)
        return Request((size,), lambda: np.bincount(self._series(by), minlength=size))

    def _passes(self, by: Feature | None, cells: GuardedCounts) -> Procedure[bool]:
        shape, own = self._totals(by)
        passed = yield from cells.approved(own, np.zeros(shape, int), by, noisy=bool(by))
        return bool(passed[0])

    def _counts(
        self, by: Feature | None, grid: np.ndarray, cells: GuardedCounts
    ) -> Procedure[np.ndarray]:
        """Shape (groups, 6, times + 1), in the order of `_Counts`."""
        totals = (yield self._totals(by)).round().astype(int).tolist()
        counts = np.zeros((len(totals) // 2, len(_Counts._fields), len(grid) + 1))
        groups = [_Counts(*each) for each in counts]

        def ends(series: int) -> np.ndarray:
            """The times to which its rows may be rounded."""
            return np.flatnonzero((groups[series // 2].merged == 0) | (series % 2 == 1))

        @cache
        def values(series: int) -> np.ndarray:
            own = times(self.rows)[self._series(by) == series]
            return np.sort(ends(series).searchsorted(grid.searchsorted(own)))

        def intervals(kind: int) -> Procedure[list[Interval]]:
            own = range(kind, len(totals), 2)
            return cells.refined(values, [Interval(n, 0, len(ends(n)) - 1, totals[n]) for n in own])

        for series, low, high, rows, _ in (of_events := (yield from intervals(1))):
            groups[series // 2].events[high], groups[series // 2].merged[low:high] = rows, 1
            groups[series // 2].events_spread[low : high + 1] = rows / (high - low + 1)
        for series, low, high, rows, _ in (yield from intervals(0)):
            group, last = groups[series // 2], ends(series)[high]
            first = ends(series)[low - 1] + 1 if low else 0
            group.censored[last] = group.censored_early[first] = rows
            group.censored_spread[first : last + 1] = rows / (last - first + 1)
        # The actuarial rule: half of an interval's censorings are at risk of its events.
        for series, low, high, *_ in (each for each in of_events if each.low < each.high):
            spread = groups[series // 2].censored_spread
            half, spread[low : high + 1] = spread[low : high + 1].sum() / 2, 0
            spread[[max(low - 1, 0), high]] += half
        return counts


def round_times(horizon: float) -> np.ndarray:
    """From 0, in steps of 1, 2 or 5 times a power of ten."""
    rough = max(horizon, 1e-200) / _LEAST_STEPS if horizon else 1
    power = floor(log10(rough))
    step = max(each for each in (1, 2, 5) if each == 1 or each * 10.0**power <= rough)
    steps = range(ceil(horizon / (step * 10.0**power)) + 2)
    return np.array([float(f"{step * each}e{power}") for each in steps])


def curve(grid: np.ndarray, counts: _Counts) -> dict[str, Any]:
    """`lowest` is the lower band had each row left at the start of its interval.

    Rounding up raises `survival` where intervals are merged, so `interpolated` is the one to show.
    """
    died, censored = counts.events.astype(int), counts.censored.astype(int)
    found = _product_limit(died, censored)
    spread = _product_limit(counts.events_spread, counts.censored_spread)["survival"]
    early = _product_limit(counts.events, counts.censored_early)
    ends = np.append(np.flatnonzero(counts.events), len(grid))
    ahead = np.where(counts.merged, ends[ends.searchsorted(now := np.arange(len(grid) + 1))], now)
    lowest = np.minimum(found["lower"], early["lower"])[ahead]
    columns = {"time": grid, "events": died, "censored": censored, **found}
    columns |= {"lowest": lowest, "interpolated": spread}
    at = np.flatnonzero((counts.events_spread + censored + abs(np.diff(lowest, prepend=1)))[:-1])

    def median(survival: np.ndarray) -> float | None:
        return next(iter(grid[survival[:-1] <= 0.5 + 1e-12].tolist()), None)

    return {
        "rows": int(found["at_risk"][0]),
        "events": int(counts.events.sum()),
        "median": median(found["survival"]),
        "median_bounds": [median(early["survival"][ahead]), median(found["survival"])],
        "merged_times": grid[counts.merged[:-1] > 0].tolist(),
        "points": {n: each[at].tolist() for n, each in columns.items()},
    }


def _product_limit(died: np.ndarray, censored: np.ndarray) -> dict[str, np.ndarray]:
    """With Greenwood's standard error, and a 95% band on the log(-log) scale."""
    at_risk = (died + censored)[::-1].cumsum()[::-1]
    hazard = died / np.where(at_risk > 0, at_risk, 1)
    survival, variance = np.cumprod(1 - hazard), np.cumsum(hazard / np.maximum(at_risk - died, 1))
    inner = (survival > 0) & (survival < 1)
    stretch = np.exp(_Z * np.sqrt(variance) / -np.log(np.where(inner, survival, 0.5)))
    band = {"lower": survival**stretch, "upper": survival ** (1 / stretch)}
    return {"at_risk": at_risk, "survival": survival, "se": survival * np.sqrt(variance), **band}


class KaplanMeier(DescriptiveModel):
    roles = ("time", "event")

    def asks(self, schema: Schema) -> Schema:
        """The groups are the formula's one term, or `by`, and are categories in any case."""
        if not (formula := schema.derivation.formula):
            check_outcome(self.name, schema, Rows({}))
        assert formula is not None
        text, by = str(schema.formula), [self.by] if self.by else []
        named = (each.node.value for each in schema.derivation.named if each.node.kind == "column")
        return schema.knowing(
            formula=" + ".join([text, *(str(Tree("column", each)) for each in by)]),
            categorical=(*(schema.categorical or ()), *named, *by),
        )

    def check(self, schema: Schema, rows: Rows) -> None:
        super().check(schema, rows)
        check_outcome(self.name, schema, rows)
        if [type(each) for each in rows.features.values()] not in ([], [Labels]):
            raise BaygoError(
                "kaplan-meier takes one column of groups, as --by or after the ~; for the effects "
                "of several, use --model cox"
            )

    def on(self, schema: Schema, disclosure: Disclosure) -> Curves:
        return Curves(schema.no_rows(), disclosure, schema.roles["time"])
