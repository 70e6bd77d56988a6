"""Kaplan-Meier curves on round times, from counts of events and censorings in intervals.

A row's time is rounded up to the end of its interval. Each group's events are cut into intervals
as finely as the guard allows, and then its censorings, never inside an interval of events: a row
that left there would be missing from the risk set of events that it outlived.
"""

from __future__ import annotations

from functools import cache
from math import ceil, floor, log10
from statistics import NormalDist
from typing import Any

import numpy as np

from peer.data.rows import Labels, Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.descriptive.cells import MOST_GROUPS, RARE, Cells, Interval
from peer.models.descriptive.procedure import (
    Disclosure,
    ProceduralModel,
    Procedure,
    Request,
    common_levels,
)
from peer.models.descriptive.summary import DescriptiveModel, Summary
from peer.models.design import Feature, Layout
from peer.models.evidence import Fit
from peer.models.size import Shape
from peer.models.survival.outcome import check_outcome, events, times

# The grid ends this many sds past the mean time, since the last time is one row's own.
_SDS = 6
_LEAST_STEPS = 100
_Z = NormalDist().inv_cdf(0.975)


class Curves(ProceduralModel):
    def __init__(self, no_rows: Rows, disclosure: Disclosure, time: str) -> None:
        super().__init__(no_rows, disclosure)
        self._time = time

    def shape(self) -> Shape:
        # Under masks the levels are merged in private, and only if none is rare over all sites.
        least = 1 if self.disclosure.masked else self.disclosure.min_rows
        labels = {n: each for n, each in self.rows.features.items() if isinstance(each, Labels)}
        features = (Feature(name, common_levels(each, least)) for name, each in labels.items())
        return Shape(Layout(tuple(features)), ())

    def procedure(self, layout: Layout) -> Procedure[Fit]:
        cells = yield from Cells.agreed(self)
        by, notes = next(iter(layout.features), None), list(layout.notes)
        if by and len(by.levels or ()) > MOST_GROUPS:
            by, notes = None, [*notes, f"{by.name} has over {MOST_GROUPS} groups, too many to show"]
        if by and not (yield from self._passes(by, cells)):
            why = "a group could have too few events or censorings"
            by, notes = None, [*notes, f"there are no curves by {by.name}: {why}"]
        if not by and not (yield from self._passes(None, cells)):
            few = f"a sum would have fewer than {cells.min_rows} events or censorings"
            return Fit(empty := Summary({}), empty, problems=(f"no curve can be shown: {few}",))
        mean = yield Request((), lambda: times(self.rows).sum() / cells.rows)
        variance = yield Request((), lambda: np.square(times(self.rows) - mean).sum() / cells.rows)
        grid = round_times(float(mean + _SDS * np.sqrt(variance)))
        counts, merged = yield from self._counts(by, grid, cells)
        if merged.any():
            notes.append(
                f"times are merged until each interval has none or at least {cells.min_rows} "
                "events, and censorings likewise. A row counts at the end of its interval"
            )
        names = (*(by.levels or ()), RARE) if by else ()
        whole = {
            "time": self._time,
            "step": float(grid[1]),
            "overall": curve(grid, counts.sum(axis=0), merged.any(axis=0)),
            "by": by and by.name,
            "groups": {
                name: curve(grid, counts[at], merged[at])
                for at, name in enumerate(names)
                if counts[at].any()
            },
        }
        return Summary({"survival": whole}).as_fit(notes)

    def _series(self, by: Feature | None) -> np.ndarray:
        """Twice each row's group, and one more if it had the event."""
        groups = self.places(by.name, by.levels or ()) if by else 0
        return np.asarray(2 * groups + events(self.rows).astype(int))

    def _totals(self, by: Feature | None) -> Request:
        size = 2 * (len(by.levels or ()) + 1 if by else 1)
        return Request((size,), lambda: np.bincount(self._series(by), minlength=size))

    def _passes(self, by: Feature | None, cells: Cells) -> Procedure[bool]:
        shape, own = self._totals(by)
        passed = yield from cells.approved(own, np.zeros(shape, int), by, noisy=bool(by))
        return bool(passed[0])

    def _counts(
        self, by: Feature | None, grid: np.ndarray, cells: Cells
    ) -> Procedure[tuple[np.ndarray, np.ndarray]]:
        """Shape (groups, 2, times + 1): censorings and events at each time, and after the last.

        Then, for each group, the times at which some of its events may not have been counted yet.
        """
        totals = (yield self._totals(by)).round().astype(int).tolist()
        counts = np.zeros((len(totals), len(grid) + 1), dtype=int)
        merged = np.zeros((len(totals) // 2, len(grid) + 1), dtype=bool)
        ends = {series: np.arange(len(grid) + 1) for series in range(len(totals))}

        @cache
        def values(series: int) -> np.ndarray:
            own = times(self.rows)[self._series(by) == series]
            return np.sort(ends[series].searchsorted(grid.searchsorted(own)))

        for kind in (1, 0):
            own = range(kind, len(totals), 2)
            roots = [Interval(each, 0, len(ends[each]) - 1, totals[each]) for each in own]
            for series, low, high, rows, _ in (yield from cells.refined(values, roots)):
                counts[series, ends[series][high]] = rows
                if kind:
                    merged[series // 2, low:high] = True
                    ends[series - 1] = np.flatnonzero(~merged[series // 2])
        return counts.reshape(-1, 2, len(grid) + 1), merged


def round_times(horizon: float) -> np.ndarray:
    """From 0, in steps of 1, 2 or 5 times a power of ten."""
    rough = max(horizon, 1e-200) / _LEAST_STEPS if horizon else 1
    power = floor(log10(rough))
    step = max(each for each in (1, 2, 5) if each == 1 or each * 10.0**power <= rough)
    steps = range(ceil(horizon / (step * 10.0**power)) + 2)
    return np.array([float(f"{step * each}e{power}") for each in steps])


def curve(grid: np.ndarray, counts: np.ndarray, merged: np.ndarray) -> dict[str, Any]:
    """With Greenwood's standard error, and 95% bands on the log(-log) scale."""
    leaving = counts.sum(axis=0)
    at = np.flatnonzero(leaving[:-1])
    at_risk, (censored, died) = leaving[::-1].cumsum()[::-1][at], counts[:, at]
    survival = np.cumprod(1 - died / at_risk)
    variance = np.cumsum(died / at_risk / np.maximum(at_risk - died, 1))
    inner = (survival > 0) & (survival < 1)
    stretch = np.exp(_Z * np.sqrt(variance) / -np.log(np.where(inner, survival, 0.5)))
    columns = {"time": grid[at], "at_risk": at_risk, "events": died, "censored": censored}
    columns |= {"survival": survival, "se": survival * np.sqrt(variance)}
    columns |= {"lower": survival**stretch, "upper": survival ** (1 / stretch)}
    return {
        "rows": int(counts.sum()),
        "events": int(counts[1].sum()),
        "median": next(iter(grid[at][survival <= 0.5 + 1e-12].tolist()), None),
        "merged_times": grid[merged[:-1]].tolist(),
        "points": {name: column.tolist() for name, column in columns.items()},
    }


class KaplanMeier(DescriptiveModel):
    roles = ("time", "event")

    def asks(self, schema: Schema) -> Schema:
        """The groups are the formula's one term, or `by`, and are categories in any case."""
        if not (formula := schema.derivation.formula):
            check_outcome(self.name, schema, Rows({}))
        assert formula is not None
        by = [self.by] if self.by else []
        named = (each.node.value for each in schema.derivation.named if each.node.kind == "column")
        return schema.knowing(
            formula=" + ".join([str(schema.formula), *(f"`{each}`" for each in by)]),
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
