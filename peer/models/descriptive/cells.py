"""Counts in cells that the sites cut as finely as the guard allows, without counting a finer one.

A cell passes if it has no rows or at least `min_rows`, in every sum that a member can form. Sites
vote on that before they count. In the open each judges its own rows. Under masks each judges the
others' rows, from a probe: a total that shows whether they have any, and a lower bound on how many,
made by taking secret geometric noise off the count.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from peer.models.descriptive.procedure import ProceduralModel, Procedure, Request

# Where an interval is cut. If a cut is refused, the next is tried. Times and sizes trail off to the
# right, where a cut leaves too few rows.
_FRACTIONS = (1 / 2, 1 / 4, 3 / 4, 1 / 8, 3 / 8, 1 / 16, 1 / 32, 1 / 64)
# With the guard off nothing is refused, and an interval is cut into this many at once.
_PARTS = 16
_MOST_ROUNDS = 32
# A yes is sent as a whole number of up to this many bits, so that a total does not count the yeses.
_YES_BITS = 36
# A site tells its floor by the first of these that is as high.
_FLOORS = np.concatenate([np.arange(1, 101), 100 * 2 ** np.arange(1, 30)])
MOST_GROUPS = 50
# The group of the rows whose level no site has announced.
RARE = "(rare levels)"


class Interval(NamedTuple):
    """The rows of one series whose values, whole numbers, are from `low` to `high`."""

    series: int
    low: int
    high: int
    rows: int
    refusals: int = 0


@dataclass(frozen=True)
class GuardedCounts:
    """What all sites know of each other. `min_rows` is the highest of their floors."""

    model: ProceduralModel
    sites: int
    rows: int
    min_rows: int

    @classmethod
    def agreed(cls, model: ProceduralModel) -> Procedure[GuardedCounts]:
        def own() -> np.ndarray:
            floor = _FLOORS[:-1].searchsorted(model.disclosure.min_rows)
            return np.append([1, len(model.rows)], np.arange(len(_FLOORS)) == floor)

        total = (yield Request((2 + len(_FLOORS),), own)).round().astype(int)
        return cls(model, int(total[0]), int(total[1]), int(_FLOORS[total[2:] > 0].max()))

    def approved(
        self, own: Callable[[], np.ndarray], proposals: np.ndarray, name: object, noisy: bool = True
    ) -> Procedure[np.ndarray]:
        """Whether all of each proposal's cells pass. `own` counts them; `proposals` says whose."""
        least, count = self.min_rows, int(proposals.max(initial=-1)) + 1
        if least == 1 or not count:
            return np.ones(count, dtype=bool)

        def yes(which: np.ndarray, step: str) -> np.ndarray:
            sizes = 2 ** self.model.random(name, step).uniform(0, _YES_BITS, len(which))
            return np.asarray(np.floor(sizes) * which)

        def probe() -> np.ndarray:
            # The pieces of all sites but one add up to a geometric variable whose mean is `least`.
            random, counts, piece = self.model.random(name), own(), 1 / max(self.sites - 1, 1)
            noise = random.negative_binomial(piece, 1 / (1 + least), len(counts))
            return np.stack([counts - noise * noisy, yes(counts > 0, "any")])

        masked = self.model.disclosure.masked
        probed = (yield Request((2, len(proposals)), probe)) if masked else None

        def vetoes() -> np.ndarray:
            at_least, some = (own(),) * 2 if probed is None else probed - probe()
            refused = np.bincount(proposals, (some > 0.5) & (at_least < least - 0.5), count)
            return yes(refused > 0, "veto")

        return np.asarray((yield Request((count,), vetoes)) < 0.5)

    def refined(
        self,
        values: Callable[[int], np.ndarray],
        intervals: Sequence[Interval],
        wanted: Callable[[Sequence[Interval]], set[Interval]] = set,
    ) -> Procedure[list[Interval]]:
        """Cuts the `wanted` intervals again and again, and drops those without rows.

        `values` gives the site's own in a series, sorted.
        """

        def counts(parts: Sequence[Interval]) -> np.ndarray:
            found: list[np.ndarray] = [np.zeros(0)]
            for series, alike in groupby(parts, lambda each: each.series):
                ends = values(series).searchsorted([(each.low, each.high + 1) for each in alike])
                found.append(ends[:, 1] - ends[:, 0])
            return np.concatenate(found)

        intervals = [each for each in intervals if each.rows]
        for _ in range(_MOST_ROUNDS):
            cuts = {each: parts for each in sorted(wanted(intervals)) if (parts := self._cut(each))}
            if not cuts:
                break
            cells = [part for parts in cuts.values() for part in parts]
            numbers = np.repeat(np.arange(len(cuts)), [len(parts) for parts in cuts.values()])
            passed = yield from self.approved(partial(counts, cells), numbers, cells)
            cells = [cell for cell, number in zip(cells, numbers, strict=True) if passed[number]]
            totals = (yield Request((len(cells),), partial(counts, cells))) if cells else ()
            done = {each for each, passes in zip(cuts, passed, strict=True) if passes}
            refused = (each._replace(refusals=each.refusals + 1) for each in cuts.keys() - done)
            rows = zip(cells, map(round, np.asarray(totals).tolist()), strict=True)
            found = (Interval(*cell[:3], count) for cell, count in rows if count > 0)
            intervals = sorted([*(e for e in intervals if e not in cuts), *refused, *found])
        return intervals

    def _cut(self, interval: Interval) -> list[Interval]:
        """Its parts in the next proposal, if there is one. No cut is proposed twice."""
        series, low, high, rows, refusals = interval
        width = high - low + 1
        if self.min_rows > 1:
            # Each refusal says a little of where the rows are, which matters if they are few.
            fractions = _FRACTIONS[: rows // self.min_rows]
            places = [*dict.fromkeys(max(int(width * each), 1) for each in fractions)]
            places = places[refusals : refusals + 1]
        else:
            places = sorted({width * part // _PARTS for part in range(_PARTS)} - {0})
        if width == 1 or not places:
            return []
        edges = zip([0, *places], [*places, width], strict=True)
        return [Interval(series, low + start, low + end - 1, 0) for start, end in edges]
