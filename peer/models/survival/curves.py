"""Kaplan-Meier curves on round times, from counts of events and censorings in intervals.

A row's time is rounded up to the end of its interval. Each group's events are cut into intervals
as finely as the guard allows, and then its censorings, never inside an interval of events: a row
that left there would be missing from the risk set of events that it outlived.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import ceil, floor, log10
from statistics import NormalDist
from typing import Any

import numpy as np

from peer.data.rows import Labels, Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.descriptive.cells import Interval, approved, refined
from peer.models.descriptive.procedure import Disclosure, ProceduralModel, Procedure, Request
from peer.models.descriptive.summary import DescriptiveModel, Summary
from peer.models.design import Feature, Layout
from peer.models.evidence import Fit
from peer.models.size import Shape
from peer.models.survival.outcome import check_outcome, events, times

# The grid ends this many sds past the mean time, since the last time is one row's own.
_SDS = 6
_LEAST_STEPS = 100
_MOST_GROUPS = 50
_Z = NormalDist().inv_cdf(0.975)


class Curves(ProceduralModel):
    def __init__(self, no_rows: Rows, disclosure: Disclosure, time: str) -> None:
        super().__init__(no_rows, disclosure)
        self._time = time

    def shape(self) -> Shape:
        labels = ((n, each) for n, each in self.rows.features.items() if isinstance(each, Labels))
        return Shape(Layout(tuple(Feature(n, self.levels(each)) for n, each in labels)), ())

    def procedure(self, layout: Layout) -> Procedure[Fit]:
        sites, rows, total = yield Request(
            (3,), lambda: np.array([1, len(self.rows), times(self.rows).sum()])
        )
        (squares,) = yield Request(
            (1,), lambda: np.square(times(self.rows) - total / rows).sum(keepdims=True)
        )
        grid, sites = round_times(total / rows + _SDS * np.sqrt(abs(squares) / rows)), round(sites)
        by, notes = next(iter(layout.features), None), list(layout.notes)
        if by and len(by.levels or ()) > _MOST_GROUPS:
            by, notes = (
                None,
                [*notes, f"{by.name} has over {_MOST_GROUPS} groups, too many to show"],
            )
        if by and not (yield from self._passes(by, sites)):
            why = "a group could have too few events or censorings"
            by, notes = None, [*notes, f"there are no curves by {by.name}: {why}"]
        if not by and not (yield from self._passes(None, sites)):
            few = f"there are fewer than {self.disclosure.min_rows} events or censorings"
            return Fit(empty := Summary({}), empty, problems=(f"no curve can be shown: {few}",))
        counts = yield from self._counts(by, grid, sites)
        names = (*(by.levels or ()), "(rare levels)") if by else ()
        whole = {
            "time": self._time,
            "step": float(grid[1]),
            "overall": curve(grid, counts.sum(axis=0)),
            "by": by and by.name,
            "groups": {n: curve(grid, c) for n, c in zip(names, counts, strict=False) if c.any()},
        }
        return Summary({"survival": whole}).as_fit(notes)

    def _series(self, by: Feature | None) -> np.ndarray:
        """Twice each row's group, and one more if it had the event."""
        groups = self.places(by.name, by.levels or ()) if by else 0
        return np.asarray(2 * groups + events(self.rows).astype(int))

    def _totals(self, by: Feature | None) -> Request:
        size = 2 * (len(by.levels or ()) + 1 if by else 1)
        return Request((size,), lambda: np.bincount(self._series(by), minlength=size))

    def _passes(self, by: Feature | None, sites: int) -> Procedure[bool]:
        shape, own = self._totals(by)
        passed = yield from approved(self, own, np.zeros(shape, int), sites, by, noisy=bool(by))
        return bool(passed[0])

    def _counts(self, by: Feature | None, grid: np.ndarray, sites: int) -> Procedure[np.ndarray]:
        """Shape (groups, 2, times + 1): censorings and events at each time, and after the last."""
        totals = (yield self._totals(by)).round().astype(int).tolist()
        counts = np.zeros((len(totals), len(grid) + 1), dtype=int)
        ends = {series: np.arange(len(grid) + 1) for series in range(len(totals))}

        @cache
        def values(series: int) -> np.ndarray:
            own = times(self.rows)[self._series(by) == series]
            return np.sort(ends[series].searchsorted(grid.searchsorted(own)))

        for kind in (1, 0):
            own = range(kind, len(totals), 2)
            roots = [Interval(each, 0, len(ends[each]) - 1, totals[each]) for each in own]
            for series, low, high, rows, _ in (yield from refined(self, values, roots, sites)):
                counts[series, ends[series][high]] = rows
                if kind:
                    ends[series - 1] = np.setdiff1d(ends[series - 1], range(low, high))
        return counts.reshape(-1, 2, len(grid) + 1)


def round_times(horizon: float) -> np.ndarray:
    """From 0, in steps of 1, 2 or 5 times a power of ten."""
    rough = max(horizon, 1e-200) / _LEAST_STEPS if horizon else 1
    power = floor(log10(rough))
    step = max(each for each in (1, 2, 5) if each == 1 or each * 10.0**power <= rough)
    steps = range(ceil(horizon / (step * 10.0**power)) + 2)
    return np.array([float(f"{step * each}e{power}") for each in steps])


def curve(grid: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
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
        "median": _first(grid[at], survival <= 0.5 + 1e-12),
        "points": {name: column.tolist() for name, column in columns.items()},
    }


def _first(values: Sequence[float] | np.ndarray, where: np.ndarray) -> float | None:
    return float(values[int(where.argmax())]) if where.any() else None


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
