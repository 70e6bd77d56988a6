"""The totals that score a fit: each class counted in bins of risk, cut as the guard allows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from peer.data.rows import Rows
from peer.models.descriptive.cells import GuardedCounts
from peer.models.descriptive.procedure import Disclosure, ProceduralModel, Procedure, Request
from peer.models.design import Layout
from peer.models.evidence import Fit
from peer.models.regression import RegressionPosterior
from peer.models.validation.deletion import log_odds
from peer.models.validation.scores import KINDS, Scores, grouped
from peer.totals.moments import central_moments

# The finest bins, which hold about equal shares of the rows. With the guard off all are counted.
_GRID = 1024
# Where a bin is cut in each round of votes, as a share of its width.
_FRACTIONS = (1 / 2, 1 / 2, 1 / 2, 1 / 2, 1 / 4, 3 / 4, 1 / 2, 1 / 2)


class Binning(ProceduralModel):
    def __init__(self, rows: Rows, disclosure: Disclosure, fit: Fit) -> None:
        super().__init__(rows, disclosure)
        self._fit = fit

    def procedure(self, layout: Layout) -> Procedure[Fit]:
        fit, posterior = self._fit, self._fit.posterior
        assert isinstance(posterior, RegressionPosterior)
        agreed = yield from GuardedCounts.agreed(self)
        if len(posterior.classes) != 2 or fit.problems:
            return replace(fit, notes=(*fit.notes, "an AUC needs a fit of two classes"))
        found = yield from self._scores(agreed, posterior)
        if not found:
            note = "there is no AUC: a class has too few rows for the guard"
            return replace(fit, notes=(*fit.notes, note))
        return replace(fit, posterior=replace(posterior, validation=found))

    def _scores(
        self, agreed: GuardedCounts, posterior: RegressionPosterior
    ) -> Procedure[dict[str, Scores]]:
        kinds = KINDS[: agreed.sites]

        @cache
        def events() -> np.ndarray:
            assert self.rows.target is not None
            return posterior.likelihood.response(self.rows.target)[0].astype(int)

        def classes() -> np.ndarray:
            return np.bincount(events(), minlength=2)

        if not (yield from agreed.approved(classes, np.zeros(2, int), "classes", False))[0]:
            return {}
        if not (whole := (yield Request((2,), classes))).all():
            return {}
        predictors = cache(lambda: log_odds(posterior, self.rows, agreed.sites)[: len(kinds)])
        sums = yield Request((2,), lambda: np.array([(p := predictors()[0]).sum(), p @ p]))
        mean, variance = central_moments(whole.sum(), *sums)

        @cache
        def places() -> np.ndarray:
            standard = (predictors() - mean) / (np.sqrt(variance) + 1e-9)
            places = ((1 + np.tanh(standard * 0.8)) / 2 * _GRID).clip(0, _GRID - 1e-6)
            return np.asarray(places + _GRID * np.arange(len(kinds))[:, None])

        def counts(starts: np.ndarray) -> np.ndarray:
            cells = 2 * (starts.searchsorted(places(), "right") - 1) + events()
            return np.bincount(cells.ravel(), minlength=2 * len(starts)).reshape(-1, 2)

        def risks(starts: np.ndarray) -> np.ndarray:
            cells = starts.searchsorted(places().ravel(), "right") - 1
            return np.bincount(cells, (1 + np.tanh(predictors().ravel() / 2)) / 2, len(starts))

        def within(edges: np.ndarray, bins: np.ndarray) -> np.ndarray:
            """If rows fill a bin evenly, its AUC is a half plus the gap of the classes' means."""
            at = edges.searchsorted(places(), "right") - 1
            position = (places() - edges[at]) / np.diff(edges, append=len(kinds) * _GRID)[at]
            signed = bins[at, 1 - events()] * (2 * events() - 1) * (position - 0.5)
            return np.asarray(signed.sum(axis=1) / whole.prod())

        edges = yield from _cuts(agreed, counts, len(kinds), mean)
        bins = (yield Request((len(edges), 2), partial(counts, edges))).round()
        orders = yield Request((len(kinds),), partial(within, edges, bins))
        starts, bins = edges[bins.any(axis=1)], bins[bins.any(axis=1)]
        parts = [np.flatnonzero(starts // _GRID == kind) for kind in range(len(kinds))]
        firsts = np.concatenate([part[grouped(bins[part])] for part in parts])
        expected = yield Request((len(firsts),), partial(risks, starts[firsts]))
        groups = np.column_stack([np.add.reduceat(bins, firsts), expected])
        return {
            kind: Scores(bins[part], groups[np.isin(firsts, part)], order)
            for kind, part, order in zip(kinds, parts, orders.tolist(), strict=True)
        }


def _cuts(
    agreed: GuardedCounts, counts: Callable[[np.ndarray], np.ndarray], kinds: int, name: object
) -> Procedure[np.ndarray]:
    """Where each bin starts. The grids of the two kinds lie end to end."""
    if agreed.min_rows == 1:
        return np.arange(kinds * _GRID)

    def beside(cuts: np.ndarray, finer: np.ndarray) -> np.ndarray:
        """Both classes on both sides of each cut."""
        return np.asarray(
            counts(finer)[finer.searchsorted(cuts)[:, None] - np.array([1, 0])].ravel()
        )

    starts, refused = _GRID * np.arange(kinds), np.zeros(0, int)
    for fraction in _FRACTIONS:
        cuts = starts + (np.diff(starts, append=kinds * _GRID) * fraction).astype(int)
        cuts = np.setdiff1d(cuts, np.append(starts, refused))
        own, proposals = partial(beside, cuts, np.union1d(starts, cuts)), np.arange(len(cuts))
        passed = yield from agreed.approved(own, proposals.repeat(4), (name, cuts.tolist()))
        starts, refused = np.union1d(starts, cuts[passed]), np.append(refused, cuts[~passed])
    return starts
