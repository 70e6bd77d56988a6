"""Fisher scoring with step halving, in stages: every site expands at the same point.

The first total is of the moments, which fix the coordinates. Each later one is of the rows, the
log-likelihood, Pearson's chi-square and the expansion at the state's "point". The state also keeps
the best point so far, with its log-posterior and its total, from which the posterior is made.

The guard allows few rows only a few points, so the steps start near the mode and end early.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from peer.beliefs.gaussian import Gaussian, folded_size
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models.evidence import TotalModel
from peer.models.generalised.coordinates import Coordinates, basis_of
from peer.models.generalised.newton import SiteLikelihood, is_rounding
from peer.models.generalised.records import (
    CONSTANTS,
    POWERS,
    Header,
    constants_of,
    describe,
    power_sums,
)
from peer.models.generalised.site import WeightedRows
from peer.models.likelihoods.base import Likelihood, LogLink
from peer.models.moments import addend_size, check_moments
from peer.models.size import Shape
from peer.models.staged import checked_total, with_total
from peer.totals.double_double import DoubleDouble
from peer.totals.records import addends_of, to_record

# The stages end when the next step would be shorter than this many posterior sds.
_TOLERANCE = 1e-4
# Newton's last step needs no further total if it is under this many sds and moves the predictors by
# under this much. The sds are then off by half that share, and the means by half the product.
_LAST_STEP, _LAST_MOVE = 0.02, 5e-4
_MOST_STEPS = 200
# Shares of the starting slopes, tried in turn while expected counts overshoot by this factor.
_STARTS, _MOST_OVERSHOOT = (1, 1 / 3, 1 / 9, 0), 4
# The most that a start's predictors vary, as an sd.
_WIDEST_START = 2.0
# A site whose sums are this large reports a log-likelihood so low that the step is halved.
_OVERFLOW = 1e90
# The share of a log-likelihood that may be rounding error.
_ROUNDING = 1e-13


@dataclass(frozen=True)
class NewtonStages:
    model: TotalModel
    shape: Shape
    likelihood: Likelihood
    site: WeightedRows | None
    half_life: float | None

    @cached_property
    def _header(self) -> Header:
        return Header(*self.shape, basis_of(self.shape.classes))

    def length(self, state: Parcel) -> int:
        if not state.arrays:
            return addend_size(self.shape.layout) + len(POWERS) * len(self.shape.layout.terms)
        return 3 + self._header.size + folded_size(self._header.size) + CONSTANTS

    def addend(self, state: Parcel) -> DoubleDouble:
        assert self.site is not None
        site = replace(self.site, moments=self.site.moments.widened(self.shape.layout))
        if not state.arrays:
            return describe(site.moments, power_sums(site.rows, self.shape.layout, self.half_life))
        likelihood = replace(self.likelihood, classes=self._header.basis)
        own = SiteLikelihood(site, self._coordinates(state), likelihood)
        found = own.expand(state.arrays["point"])
        head = DoubleDouble.of(np.array([site.moments.rows, found.log_likelihood]))
        parts = found.chi_square, site.about_origin(found), site.constants(likelihood, found)
        addend = self._header.addend(head, *parts).values
        if not (np.abs(addend.high) <= _OVERFLOW).all():
            addend = DoubleDouble.of(np.zeros(self.length(state)))
            addend.high[:2] = site.moments.rows, -_OVERFLOW
        return addend

    def advance(self, state: Parcel, total: DoubleDouble) -> Parcel:
        if not state.arrays:
            coordinates = self._coordinates(state := Parcel({}, {"moments": to_record(total)}))
            return state | Parcel({"steps": 0}, {"point": self._start(coordinates, 0)})
        coordinates, point = self._coordinates(state), state.arrays["point"]
        joined, steps = (
            DoubleDouble.joined(self._moments(state), total[2:]),
            state.facts["steps"] + 1,
        )
        if "total" not in state.arrays and steps < len(_STARTS) and self._is_log_linear:
            predicted = self._header.expansion(joined).precision.high[0, 0]
            counted = constants_of([(self._header, joined)]).outcome
            if total.high[1] < -_OVERFLOW / 2 or predicted > _MOST_OVERSHOOT * counted > 0:
                return state | Parcel({"steps": steps}, {"point": self._start(coordinates, steps)})
        value = float(total.high[1] - point @ coordinates.prior @ point / 2)
        best = state.facts.get("log_posterior", -np.inf)
        if improved := value >= best - _ROUNDING * abs(best):
            state |= with_total(self._header.text, joined, final=False)
            state |= Parcel({"log_posterior": value}, {"best": point})
        kept, origin = checked_total(self.model, self._header.text, state), state.arrays["best"]
        precision, shift = coordinates.natural([(self._header, kept)])
        mode = Gaussian.from_natural(precision, shift)
        step = mode.mean - origin if improved else (point - origin) / 2
        degrees = coordinates.moments.weight - len(point)
        dispersion = self.likelihood.dispersion(self._header.chi_square(kept), degrees).value
        sds = np.sqrt(abs(step @ precision @ step) / min(dispersion, 1))
        is_last = improved and self.likelihood.canonical and sds < _LAST_STEP
        small = sds < _TOLERANCE or (is_last and step @ coordinates.metric @ step < _LAST_MOVE**2)
        done = bool(small) or is_rounding(step, mode.covariance, precision, origin)
        facts = {"steps": steps, "final": done}
        if steps >= _MOST_STEPS and not done:
            facts |= {"final": True, "converged": False}
        return state | Parcel(facts, {"point": origin + step})

    @property
    def _is_log_linear(self) -> bool:
        return isinstance(self.likelihood, LogLink) and self.likelihood.canonical

    def _start(self, coordinates: Coordinates, attempt: int) -> np.ndarray:
        """For counts, the estimate that is exact for Gaussian features (Stein's lemma)."""
        moments, start = coordinates.moments, np.zeros(len(coordinates.prior))
        start[0] = self.likelihood.start(mean := moments.mean[-1])
        if not (self._is_log_linear and mean > 0):
            return start
        factor = moments.design()[1] / moments.weight**0.5
        sds = np.linalg.norm(terms := factor[:, 1:-1], axis=0)
        slopes = np.linalg.lstsq(terms / sds, factor[:, -1] / mean)[0] / sds
        spread = float(np.linalg.norm(terms @ slopes))
        share = _STARTS[attempt] / max(spread / _WIDEST_START, 1)
        start[0], start[1:] = start[0] - (share * spread) ** 2 / 2, share * slopes
        return coordinates.to_point(start)

    def check(self, state: Parcel) -> None:
        shape = state.array("point", (len(self._coordinates(state).prior),)).shape
        is_starting = 0 <= state.fact("steps", int) < len(_STARTS) and "total" not in state.arrays
        if not is_starting or {"log_posterior", "final"} & state.facts.keys():
            state.array("best", shape)
            state.fact("log_posterior", float)
            checked_total(self.model, self._header.text, state)

    def _moments(self, state: Parcel) -> DoubleDouble:
        return addends_of(state.array("moments", (2 * self.length(Parcel()),))[None])[0]

    def _coordinates(self, state: Parcel) -> Coordinates:
        if bool(self.shape.classes) != self.likelihood.categorical:
            raise InvalidParcel("the sites' targets do not suit the model")
        return _coordinates_of(
            self._header, state.array("moments", (2 * self.length(Parcel()),)).tobytes()
        )


@lru_cache(maxsize=2)
def _coordinates_of(header: Header, record: bytes) -> Coordinates:
    """Every stage has the same."""
    moments = addends_of(np.frombuffer(record)[None])[0]
    check_moments(header.layout, moments.high[None, : addend_size(header.layout)])
    return Coordinates.of(header.layout, [(header, moments)])
