"""Fisher scoring with step halving, in stages: every site expands at the same point.

The first total is of the moments, which fix the coordinates. Each later one is of the rows, the
log-likelihood, Pearson's chi-square and the expansion at the state's "point". The state also keeps
the best point so far, with its log-posterior and its total, from which the posterior is made.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from peer.beliefs.gaussian import Gaussian, folded_size
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models.evidence import TotalModel
from peer.models.generalised.coordinates import Coordinates, basis_of
from peer.models.generalised.newton import SiteLikelihood, is_rounding
from peer.models.generalised.records import CONSTANTS, POWERS, Header, describe, power_sums
from peer.models.generalised.site import WeightedRows
from peer.models.likelihoods.base import Likelihood
from peer.models.moments import addend_size, check_moments
from peer.models.size import Shape
from peer.models.staged import checked_total, with_total
from peer.totals.double_double import DoubleDouble
from peer.totals.records import addends_of, to_record

# The stages end when the next step would be shorter than this many posterior sds.
_TOLERANCE = 1e-4
_MOST_STEPS = 200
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
            point = np.zeros(len(coordinates.prior))
            point[0] = self.likelihood.start(coordinates.moments.mean[-1])
            return state | Parcel({"steps": 0}, {"point": point})
        coordinates, point = self._coordinates(state), state.arrays["point"]
        value = float(total.high[1] - point @ coordinates.prior @ point / 2)
        best = state.facts.get("log_posterior", -np.inf)
        if improved := value >= best - _ROUNDING * abs(best):
            joined = DoubleDouble.joined(self._moments(state), total[2:])
            state |= with_total(self._header.text, joined, final=False)
            state |= Parcel({"log_posterior": value}, {"best": point})
        kept, origin = checked_total(self.model, self._header.text, state), state.arrays["best"]
        precision, shift = coordinates.natural([(self._header, kept)])
        mode = Gaussian.from_natural(precision, shift)
        step = mode.mean - origin if improved else (point - origin) / 2
        degrees = coordinates.moments.weight - len(point)
        dispersion = self.likelihood.dispersion(self._header.chi_square(kept), degrees).value
        small = step @ precision @ step < _TOLERANCE**2 * min(dispersion, 1)
        done = bool(small) or is_rounding(step, mode.covariance, precision, origin)
        facts = {"steps": (steps := state.facts["steps"] + 1), "final": done}
        if steps >= _MOST_STEPS and not done:
            facts |= {"final": True, "converged": False}
        return state | Parcel(facts, {"point": origin + step})

    def check(self, state: Parcel) -> None:
        shape = state.array("point", (len(self._coordinates(state).prior),)).shape
        if (
            state.fact("steps", int)
            or {"log_posterior", "final"} & state.facts.keys()
            or "total" in state.arrays
        ):
            state.array("best", shape)
            state.fact("log_posterior", float)
            checked_total(self.model, self._header.text, state)

    def _moments(self, state: Parcel) -> DoubleDouble:
        return addends_of(state.array("moments", (2 * self.length(Parcel()),))[None])[0]

    def _coordinates(self, state: Parcel) -> Coordinates:
        if bool(self.shape.classes) != self.likelihood.categorical:
            raise InvalidParcel("the sites' targets do not suit the model")
        moments, layout = self._moments(state), self.shape.layout
        check_moments(layout, moments.high[None, : addend_size(layout)])
        return Coordinates.of(layout, [(self._header, moments)])
