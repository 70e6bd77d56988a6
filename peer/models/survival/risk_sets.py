"""One stratum's Cox partial likelihood to second order, with Efron's method for ties.

Rows are in falling order of time, and at one time the censored come first. So a risk set is a
prefix of the rows that ends with its events, and all sums over risk sets are running sums. For the
k-th of d tied events, counted from 0, the tied rows have the weight 1 - k / d.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from peer.models.design import blocks, offsets_of
from peer.models.generalised.site import Expansion, WeightedRows
from peer.models.likelihoods.base import Likelihood
from peer.models.survival.outcome import events, times

# The risk sets of one block differ by less than exp() of this, so one factor scales them all.
_LOG_RANGE = 300


@dataclass(frozen=True)
class RiskSets(WeightedRows):
    @classmethod
    def of(cls, site: WeightedRows) -> RiskSets:
        order = np.lexsort((events(site.rows), -times(site.rows)))
        return cls(site.rows[order], site.weights, site.moments)

    @cached_property
    def _ties(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows with events; and of each tie among them, the first row and the size."""
        died = np.flatnonzero(events(self.rows))
        firsts = np.flatnonzero(np.diff(times(self.rows)[died], prepend=-1))
        return died, died[firsts], np.diff(firsts, append=len(died))

    def expand(self, likelihood: Likelihood, at: np.ndarray) -> Expansion:
        (died, starts, counts), width = self._ties, len(at)
        score, information = np.zeros(width), np.zeros((width, width))
        if not len(died):
            return Expansion(at, 0.0, score, information, 0.0)
        ends = starts + counts
        predictors = np.concatenate([self._matrix(each) @ at for each in blocks(ends[-1], width)])
        predictors = predictors[: ends[-1]] + offsets_of(self.rows[: ends[-1]])
        log_sums = np.append(-np.inf, np.logaddexp.accumulate(predictors))
        log_risk = log_sums[ends]

        tie = np.repeat(np.arange(len(ends)), counts)
        removed = (died - starts[tie]) / counts[tie]
        # Each event's denominator, as a share of its whole risk set's.
        share = 1 - removed + removed * np.exp(log_sums[starts] - log_risk)[tie]
        value = float((predictors[died] - log_risk[tie] - np.log(share)).sum())

        # Each row's expected events: its hazard ratio times the baseline's cumulative hazard.
        log_hazard = np.log(np.bincount(tie, 1 / share)) - log_risk
        log_hazard = np.logaddexp.accumulate(log_hazard[::-1])[::-1]
        expected = np.exp(predictors + np.repeat(log_hazard, np.diff(ends, prepend=0)))
        spared = np.bincount(tie, removed / share)
        expected[died] -= np.exp(predictors[died] - log_risk[tie]) * spared[tie]
        residuals = -expected
        residuals[died] += 1

        # An event's mean row mixes the running sums after and before its tie, with these weights.
        after, before = (1 - removed) / share, removed / share
        both, mixed, prior = (np.bincount(tie, p) for p in (after**2, after * before, before**2))
        carried, carried_scale = np.zeros(width), -np.inf
        for ties in self._blocks(ends, log_risk, width):
            first, scale = ends[ties.start - 1] if ties.start else 0, log_risk[ties.stop - 1]
            matrix = self._matrix(block := slice(first, ends[ties.stop - 1]))
            score += residuals[block] @ matrix
            information += (matrix.T * expected[block]) @ matrix
            sums = np.empty((len(matrix) + 1, width), order="F")
            sums[0] = carried * np.exp(carried_scale - scale)
            np.multiply(matrix, np.exp(predictors[block] - scale)[:, None], out=sums[1:])
            np.cumsum(sums, axis=0, out=sums)
            carried, carried_scale = sums[-1], scale
            factor = np.exp(scale - log_risk[ties])[:, None]
            whole, rest = sums[ends[ties] - first] * factor, sums[starts[ties] - first] * factor
            information -= (whole.T * both[ties] + rest.T * 2 * mixed[ties]) @ whole
            information -= (rest.T * prior[ties]) @ rest
        return Expansion(at, value, score, (information + information.T) / 2, 0.0)

    def _matrix(self, block: slice) -> np.ndarray:
        """Measured from the row that is in every risk set, so that what is constant is zero."""
        matrix = self.design.matrix(self.rows[block]) - self.design.matrix(self.rows[:1])
        return matrix if self._axes is None else matrix @ self._axes[0]

    @staticmethod
    def _blocks(ends: np.ndarray, log_risk: np.ndarray, width: int) -> Iterator[slice]:
        """Of the distinct times of events."""
        size = next(blocks(1, width)).stop
        cuts = np.flatnonzero(np.diff(ends // size + log_risk // _LOG_RANGE)) + 1
        return (slice(*pair) for pair in pairwise([0, *cuts.tolist(), len(ends)]))
