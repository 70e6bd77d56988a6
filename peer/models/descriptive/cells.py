"""Counts in cells that the sites cut as finely as the guard allows, without showing a finer one.

A cell passes if it has no rows or at least `min_rows`, in every sum that a member can form. Sites
vote on that before they count. In the open each judges its own rows. Under masks each judges the
others' rows, from a probe: a total that shows whether they have any, and a lower bound on how many,
made by taking secret geometric noise off the count. So a refused cell's count stays unknown.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from peer.models.descriptive.procedure import ProceduralModel, Procedure, Request

# Where an interval is cut. If a cut is refused, the next is tried.
_FRACTIONS = (1 / 2, 1 / 4, 3 / 4, 1 / 8)
# With the guard off nothing is refused, and an interval is cut into this many at once.
_PARTS = 16
_MOST_ROUNDS = 24
# A yes is sent as a whole number of up to this many bits, so that a total does not count the yeses.
_YES_BITS = 36


class Interval(NamedTuple):
    """The rows of one series whose values, whole numbers, are from `low` to `high`."""

    series: int
    low: int
    high: int
    rows: int
    refusals: int = 0


def approved(
    model: ProceduralModel,
    own: Callable[[], np.ndarray],
    proposals: np.ndarray,
    sites: int,
    purpose: object,
    noisy: bool = True,
) -> Procedure[np.ndarray]:
    """Whether all of each proposal's cells pass. `own` counts them, and `proposals` says whose."""
    least, count = model.disclosure.min_rows, int(proposals.max(initial=-1)) + 1
    if least == 1 or not count:
        return np.ones(count, dtype=bool)

    def yes(which: np.ndarray, step: str) -> np.ndarray:
        sizes = 2 ** model.random(purpose, step).uniform(0, _YES_BITS, len(which))
        return np.asarray(np.floor(sizes) * which)

    def probe() -> np.ndarray:
        # The pieces of all sites but one add up to a geometric variable whose mean is `least`.
        random, counts = model.random(purpose, "noise"), own()
        noise = random.negative_binomial(1 / max(sites - 1, 1), 1 / (1 + least), len(counts))
        return np.stack([counts - noise * noisy, yes(counts > 0, "any")])

    probed = (yield Request((2, len(proposals)), probe)) if model.disclosure.masked else None

    def vetoes() -> np.ndarray:
        at_least, some = (own(), own()) if probed is None else probed - probe()
        refused = np.bincount(proposals, (some > 0.5) & (at_least < least - 0.5), count)
        return yes(refused > 0, "veto")

    return np.asarray((yield Request((count,), vetoes)) < 0.5)


def refined(
    model: ProceduralModel,
    values: Callable[[int], np.ndarray],
    intervals: Sequence[Interval],
    sites: int,
    wanted: Callable[[Sequence[Interval]], set[Interval]] = set,
    purpose: str = "",
) -> Procedure[list[Interval]]:
    """Cuts the `wanted` intervals again and again. `values` gives a series' own, sorted.

    Intervals without rows are dropped.
    """

    def counts(parts: Sequence[Interval]) -> np.ndarray:
        ends = (values(each.series).searchsorted((each.low, each.high + 1)) for each in parts)
        return np.array([last - first for first, last in ends], dtype=float)

    intervals = [each for each in intervals if each.rows]
    for _ in range(_MOST_ROUNDS):
        chosen = wanted(intervals)
        cuts = {
            each: parts
            for each in intervals
            if each in chosen and (parts := _cut(each, model.disclosure.min_rows > 1))
        }
        if not cuts:
            break
        cells = [part for parts in cuts.values() for part in parts]
        numbers = np.repeat(np.arange(len(cuts)), [len(parts) for parts in cuts.values()])
        passed = yield from approved(
            model, partial(counts, cells), numbers, sites, (purpose, cells)
        )
        cells = [cell for cell, number in zip(cells, numbers, strict=True) if passed[number]]
        totals = (yield Request((len(cells),), partial(counts, cells))) if cells else ()
        done = {each for each, passes in zip(cuts, passed, strict=True) if passes}
        kept = (
            each._replace(refusals=each.refusals + (each in cuts))
            for each in intervals
            if each not in done
        )
        found = (cell._replace(rows=round(n)) for cell, n in zip(cells, totals, strict=True))
        intervals = sorted([*kept, *(each for each in found if each.rows > 0)])
    return intervals


def _cut(interval: Interval, guarded: bool) -> list[Interval]:
    """Its parts in the next proposal, if there is one. No cut is proposed twice."""
    series, low, high, _, refusals = interval
    width = high - low + 1
    if guarded:
        places = [*dict.fromkeys(max(int(width * each), 1) for each in _FRACTIONS)][refusals:][:1]
    else:
        places = sorted({width * part // _PARTS for part in range(_PARTS)} - {0})
    if width == 1 or not places:
        return []
    edges = zip([0, *places], [*places, width], strict=True)
    return [Interval(series, low + start, low + end - 1, 0) for start, end in edges]
