"""Cox regression in which each site has its own baseline hazard.

The partial likelihood is then a sum over sites, which the generalised models' Newton steps take as
it is. Their intercept cancels from it, so it stays at its prior and is not reported.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.coefficients import Coefficients
from peer.models.design import Layout
from peer.models.evidence import EvidenceModel, Fit, OpenTotals, Totals
from peer.models.generalised.model import Generalised, Laplace
from peer.models.generalised.records import parse_totals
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

    name = "cox"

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
        ratio = self.mean(log)
        return Numbers(
            ratio, ratio * np.sqrt(variance), *map(self.mean, (log - width, log + width))
        )


@dataclass(frozen=True, kw_only=True)
class CoxPosterior(RegressionPosterior):
    """Its estimates are log hazard ratios. `log_likelihood` is the partial one, at the mode."""

    log_likelihood: float
    events: int

    def estimates(self) -> dict[str, Estimate]:
        return dict(list(super().estimates().items())[1:])

    def pack(self) -> Parcel:
        facts = {"kind": "cox", "log_likelihood": self.log_likelihood, "events": self.events}
        return self.coefficients.pack() | Parcel(facts)


def unpack_posterior(parcel: Parcel) -> CoxPosterior:
    if len((coefficients := Coefficients.unpack(parcel)).equations) != 1:
        raise InvalidParcel("a Cox model has one equation")
    return _posterior(
        coefficients, parcel.fact("log_likelihood", float), parcel.fact("events", int)
    )


def _posterior(coefficients: Coefficients, log_likelihood: float, count: int) -> CoxPosterior:
    parts = coefficients, ProportionalHazards(), Dispersion()
    return CoxPosterior(*parts, log_likelihood=log_likelihood, events=count)


class Cox(Generalised):
    def add(self, rows: Rows) -> None:
        # As the target, the events are counted with the moments.
        super().add(replace(rows, target=events(rows)))
        assert self._site is not None
        self._site = RiskSets.of(self._site)

    def is_stale(self, fit: Fit) -> bool:
        assert isinstance(fit, Laplace)
        unbounded = unbounded_directions(fit.mode.root[1:, 1:], fit.coordinates.prior[1:, 1:])
        return super().is_stale(replace(fit, posterior=replace(fit.posterior, unbounded=unbounded)))

    def fit(self, totals: Totals) -> Fit:
        fit = super().fit(totals)
        assert isinstance(fit, Laplace)
        coordinates, mode, coefficients = fit.coordinates, fit.mode, fit.posterior.coefficients
        count = round(coordinates.moments.mean[-1] * coordinates.moments.weight)
        constant = sum(header.chi_square(total) for header, total in parse_totals(totals))
        value = float(mode.mean @ (fit.precision + coordinates.prior) @ mode.mean - constant) / 2
        root = coefficients.belief.root.copy()
        root[0] = _PINNED * np.eye(len(root))[0]
        pinned = replace(coefficients, belief=Gaussian(coefficients.belief.mean, root))
        return replace(
            fit,
            posterior=_posterior(pinned, value, count),
            quality={"events": count, "log_likelihood": value},
            notes=coordinates.notes + (_unbounded(fit) if count else ("no row has the event",)),
        )


def _unbounded(fit: Laplace) -> tuple[str, ...]:
    """A note on each term that owes most of its variance to the prior."""
    directions = unbounded_directions(fit.mode.root[1:, 1:], fit.coordinates.prior[1:, 1:])
    if directions is None:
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
