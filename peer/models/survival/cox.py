"""Cox regression in which each site has its own baseline hazard.

The partial likelihood is then a sum over sites, which the generalised models' Newton steps take as
it is. Their intercept cancels from it, so it stays at its prior and is not reported.
"""

from __future__ import annotations

from dataclasses import replace
from statistics import NormalDist
from typing import ClassVar

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.beliefs.parcel import Parcel
from peer.data.rows import Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models import regression
from peer.models.coefficients import Coefficients
from peer.models.design import Layout
from peer.models.evidence import EvidenceModel, Fit, OpenTotals, Totals
from peer.models.generalised.model import Generalised, Laplace
from peer.models.generalised.separation import unbounded_directions
from peer.models.glm import GeneralisedLinearModel
from peer.models.likelihoods.base import Dispersion, LogLink
from peer.models.model import ExactModel
from peer.models.posterior import Estimate, Numbers
from peer.models.regression import RegressionPosterior
from peer.models.size import Shape, too_large
from peer.models.survival.outcome import check_outcome, events
from peer.models.survival.risk_sets import RiskSets

# The sd of the intercept that is kept, so that predictions are relative to the mean row.
_PINNED = 1e-50


class ProportionalHazards(LogLink):
    """A row has no likelihood of its own: `RiskSets` has that of a whole site."""

    name, ratio = "cox", "hazard ratio"

    def start(self, mean: float) -> float:
        return 0.0

    def shifted(self, mean: np.ndarray, by: np.ndarray) -> np.ndarray:
        return mean

    def variance(self, mean: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def log_likelihood(
        self, response: np.ndarray, predictors: np.ndarray, mean: np.ndarray
    ) -> np.ndarray:
        raise NotImplementedError

    def dispersion(self, chi_square: float, degrees_of_freedom: float) -> Dispersion:
        return Dispersion()

    def predict(
        self, coefficients: Coefficients, rows: Rows, dispersion: Dispersion, level: float
    ) -> Numbers:
        """The hazard relative to that of the mean row at the same site, with its interval."""
        log, variance = coefficients.predictor(rows)
        width = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(variance)
        ratio, lower, upper = map(self.mean, (log, log - width, log + width))
        return Numbers(ratio, ratio * np.sqrt(variance), lower, upper, support="positive")


class CoxPosterior(RegressionPosterior):
    """Its estimates are log hazard ratios. Its statistics are of the partial likelihood."""

    def estimates(self) -> dict[str, Estimate]:
        return dict(list(super().estimates().items())[1:])

    def pack(self) -> Parcel:
        return super().pack() | Parcel({"kind": "cox"})


def unpack_posterior(parcel: Parcel) -> CoxPosterior:
    return CoxPosterior(**vars(regression.unpack_posterior(parcel)))


class Cox(Generalised):
    def add(self, rows: Rows) -> None:
        # As the target, the events are counted with the moments.
        super().add(replace(rows, target=events(rows)))
        assert self._site is not None
        self._site = RiskSets.of(self._site)

    def is_stale(self, fit: Fit) -> bool:
        assert isinstance(fit, Laplace)
        posterior = replace(fit.posterior, unbounded=_unbounded(fit))
        return super().is_stale(replace(fit, posterior=posterior))

    def fit(self, totals: Totals) -> Fit:
        fit = super().fit(totals)
        assert isinstance(fit, Laplace)
        found, moments = fit.posterior, fit.coordinates.moments
        belief, count = found.coefficients.belief, round(moments.mean[-1] * moments.weight)
        root = np.vstack([_PINNED * np.eye(1, len(belief.root)), belief.root[1:]])
        posterior = CoxPosterior(
            replace(found.coefficients, belief=Gaussian(belief.mean, root)),
            found.likelihood,
            found.dispersion,
            statistics=found.statistics and replace(found.statistics, parameters=len(root) - 1),
            extent=found.extent,
        )
        notes = fit.coordinates.notes + (_notes(fit) if count else ("no row has the event",))
        return replace(fit, posterior=posterior, quality={"events": count}, notes=notes)


def _unbounded(fit: Laplace) -> np.ndarray | None:
    return unbounded_directions(fit.mode.root[1:, 1:], fit.coordinates.prior[1:, 1:])


def _notes(fit: Laplace) -> tuple[str, ...]:
    """On each term that owes most of its variance to the prior."""
    if (directions := _unbounded(fit)) is None:
        return ()
    belief = fit.posterior.coefficients.belief
    loose = np.square(belief.root[1:, 1:] @ directions).sum(axis=1) > belief.variances[1:] / 2
    return tuple(
        f"{term} is bounded only by the prior, and should not be read as an effect: it does not "
        "vary within sites, or the events are all at one end of it"
        for term, is_loose in zip(fit.coordinates.design.terms[1:], loose, strict=True)
        if is_loose
    )


class CoxRegression(ExactModel):
    family: ClassVar[type[ProportionalHazards]] = ProportionalHazards
    roles, takes_terms = ("time", "event", "offset"), True
    expansions = GeneralisedLinearModel.expansions

    def check(self, schema: Schema, rows: Rows) -> None:
        super().check(schema, rows)
        check_outcome(self.name, schema, rows)
        if not rows.features:
            raise BaygoError(
                "cox needs a feature; --model kaplan-meier gives the curve of all rows"
            )
        if reason := too_large([Shape.of(rows)]):
            raise BaygoError(reason)

    def evidence_model(self, schema: Schema) -> EvidenceModel:
        return OpenTotals(Cox(Layout.of(schema.no_rows()), ProportionalHazards()))
