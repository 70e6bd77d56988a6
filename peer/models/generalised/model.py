"""Generalised linear models on totals, by Laplace propagation.

A site adds its moments and the second-order expansion of its log-likelihood, at the mode of that
likelihood times the cavity: the prior and the other sites' expansions. Once every site expands at
the same point, that point is the pooled mode and the total is the Laplace approximation.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import ceil

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Labels, Rows, concatenate
from peer.data.spelling import merge_levels
from peer.models.coefficients import Coefficients
from peer.models.design import Layout, used_levels
from peer.models.evidence import Addend, Fit, Totals
from peer.models.fit_statistics import FitStatistics
from peer.models.generalised.coordinates import Coordinates
from peer.models.generalised.newton import (
    TOLERANCE,
    SiteLikelihood,
    extrapolate,
    find_mode,
    is_rounding,
)
from peer.models.generalised.records import (
    Header,
    ParsedTotals,
    constants_of,
    describe,
    parse_header,
    parse_totals,
    power_sums,
)
from peer.models.generalised.separation import is_complete, separation_notes, unbounded_directions
from peer.models.generalised.site import WeightedRows
from peer.models.generalised.stages import NewtonStages
from peer.models.likelihoods.base import Likelihood
from peer.models.moments import Moments, row_weights
from peer.models.novelty import Extent
from peer.models.regression import RegressionPosterior
from peer.models.size import Shape, too_large, within_limit
from peer.totals.double_double import DoubleDouble

# Rows that weigh less than 2^-this are let go, so that an endless stream takes bounded memory.
_HALF_LIVES = 40
# With more coefficients, a summary has their variances alone: one goes out after every round.
_MOST_CORRELATED = 10
# After this many extrapolations a site expands only at its mode, so that the result is exact.
_MOST_EXTRAPOLATIONS = 3
# A posterior within this many sds of a site's point is worth a pass over the rows to check.
_NEAR_SDS = 0.1


@dataclass(frozen=True, kw_only=True)
class Laplace(Fit):
    """`mode` and `precision` are in `coordinates`, at a dispersion of 1."""

    posterior: RegressionPosterior = field(kw_only=False)
    coordinates: Coordinates
    mode: Gaussian
    precision: np.ndarray


class Generalised:
    def __init__(
        self, layout: Layout, likelihood: Likelihood, half_life: float | None = None
    ) -> None:
        self._layout = layout
        self._likelihood = likelihood
        self._half_life = half_life
        self._site: WeightedRows | None = None
        self._described = DoubleDouble.of(np.zeros(0))
        self._classes: tuple[str, ...] = ()
        self._expanded_at: tuple[Coordinates, np.ndarray] | None = None
        self._information = np.zeros((0, 0))  # of the last expansion
        self._extrapolations = 0
        self._cached: tuple[list[tuple[Header, bytes]], Coordinates] | None = None

    def add(self, rows: Rows) -> None:
        moments = Moments.of(self._likelihood.without_offsets(rows), self._half_life)
        if isinstance(rows.target, Labels):
            self._classes = merge_levels([self._classes, used_levels(rows.target)])
        if self._site is not None:
            rows = concatenate([self._site.rows, rows])
            moments = self._site.moments.followed_by(moments, self._half_life)
        if self._half_life:
            rows = rows[-min(ceil(_HALF_LIVES * self._half_life), len(rows)) :]
        self._site = WeightedRows(rows, row_weights(len(rows), self._half_life), moments)
        self._described = describe(moments, power_sums(rows, moments.layout, self._half_life))

    def addend(self, others: Totals) -> Addend:
        assert self._site is not None
        layout = self._site.moments.layout
        if too_large([Shape(layout, self._classes), *map(_shape, others)]):
            others = {}
        totals, unexpanded = parse_totals(others), Header(layout, self._classes, ())
        coordinates = Coordinates.of(self._layout, [*totals, (unexpanded, self._described)])
        own, start = self.own(coordinates), self._start(coordinates, bool(others))
        # At its own mode a site rules out the classes that it lacks, and then says nothing of them.
        # If all sites did so, nothing would tie their classes together, and they would not settle.
        lacks_classes = len(coordinates.classes) > max(len(self._classes), 2)
        point, found = find_mode(own, *coordinates.natural(totals), start, lacks_classes)
        if self._extrapolations < _MOST_EXTRAPOLATIONS and (
            ahead := extrapolate(own, point, found)
        ):
            (point, found), self._extrapolations = ahead, self._extrapolations + 1
        self._expanded_at, self._information = (coordinates, point), found.information
        header = Header(layout, self._classes, coordinates.classes)
        parts = self._site.about_origin(found), self._site.constants(own.likelihood, found)
        return header.addend(self._described, found.chi_square, *parts)

    def shape(self) -> Shape:
        return Shape(self._site.moments.layout if self._site else self._layout, self._classes)

    def in_stages(self, shape: Shape) -> NewtonStages:
        return NewtonStages(self, shape, self._likelihood, self._site, self._half_life)

    def is_stale(self, fit: Fit) -> bool:
        assert isinstance(fit, Laplace)
        if fit.problems:
            return False
        if (last := self._last_point(fit.coordinates)) is None:
            return True
        moved = fit.mode.mean - last
        if is_rounding(moved, fit.mode.covariance, fit.precision, last):
            return False
        own = self.own(fit.coordinates)
        if own.is_small(moved, fit.precision / min(fit.posterior.dispersion.value, 1), TOLERANCE):
            return False
        # Under separation that bound is set by rows far from the boundary, which weigh nothing.
        near = fit.posterior.unbounded is not None and moved @ fit.precision @ moved < _NEAR_SDS**2
        return not (near and own.has_information(self._information, fit.mode.mean, fit.precision))

    def check(self, header: str, addends: np.ndarray) -> None:
        parsed, categorical = parse_header(header), self._likelihood.categorical
        if parsed.layout.kinds != self._layout.kinds or bool(parsed.classes) != categorical:
            raise InvalidParcel("a record is about other features or another target")
        if bool(parsed.basis) != categorical:
            raise InvalidParcel("a record is for another model")
        parsed.check(addends)

    def fit(self, totals: Totals) -> Fit:
        totals, problems = within_limit(totals, _shape)
        coordinates = self._coordinates_of(parsed := parse_totals(totals))
        likelihood = replace(self._likelihood, classes=coordinates.classes)
        moments = coordinates.moments
        precision, shift = coordinates.natural(parsed)
        mode = Gaussian.from_natural(precision, shift)
        chi_square = sum(header.chi_square(total) for header, total in parsed)
        dispersion = likelihood.dispersion(chi_square, degrees := moments.weight - len(shift))
        mean, root = map(coordinates.to_coefficients, (mode.mean, mode.root))
        belief = Gaussian(mean, root * dispersion.value**0.5)
        coefficients = Coefficients(coordinates.design, belief, coordinates.classes[1:] or ("",))
        notes, unbounded = coordinates.notes + likelihood.notes(dispersion), None
        if moments.rows < len(coordinates.design.terms):
            notes += (f"{moments.rows} rows are too few to estimate {len(shift)} coefficients",)
        elif (unbounded := unbounded_directions(mode.root, coordinates.prior)) is not None:
            complete = is_complete(mode.mean, precision, coordinates.prior, len(coordinates.scale))
            notes += separation_notes(coefficients, unbounded, complete, coordinates.scale)
        constants, statistics = constants_of(parsed), None
        if coordinates.are_outdated(parsed):
            notes += ("the classes have changed, and some sites have yet to refresh",)
        elif constants.rows == moments.rows and not self._half_life:
            gain = float(mode.mean @ (precision + coordinates.prior) @ mode.mean)
            deviance = max(constants.deviance - gain, 0.0)
            value = None if likelihood.is_quasi(dispersion) else constants.saturated - deviance / 2
            statistics = FitStatistics.of(moments, len(shift), deviance, constants.outcome, value)
        extent = Extent.of(moments, moments.weight)
        return Laplace(
            RegressionPosterior(
                coefficients, likelihood, dispersion, unbounded, statistics, extent=extent
            ),
            replace(coefficients, correlated=len(shift) <= _MOST_CORRELATED),
            likelihood.quality(chi_square, degrees),
            notes,
            problems,
            coordinates=coordinates,
            mode=mode,
            precision=precision,
        )

    def own(self, coordinates: Coordinates) -> SiteLikelihood:
        assert self._site is not None
        likelihood = replace(self._likelihood, classes=coordinates.classes)
        return SiteLikelihood(self._site, coordinates, likelihood)

    def _coordinates_of(self, totals: ParsedTotals) -> Coordinates:
        """A refresh leaves a site's moments as they were, so most fits can reuse the last ones."""
        parts = ((header, header.described(total)) for header, total in totals)
        key = [(header, part.high.tobytes() + part.low.tobytes()) for header, part in parts]
        if self._cached is None or self._cached[0] != key:
            self._cached = key, Coordinates.of(self._layout, totals)
        return self._cached[1]

    def _start(self, coordinates: Coordinates, resume: bool) -> np.ndarray:
        if resume and (last := self._last_point(coordinates)) is not None:
            return last
        flat = np.zeros(len(coordinates.prior))
        flat[0] = self._likelihood.start(coordinates.moments.mean[-1])
        return flat

    def _last_point(self, now: Coordinates) -> np.ndarray | None:
        """The point of the last expansion in these coordinates, if they have the same terms."""
        if self._expanded_at is None:
            return None
        then, point = self._expanded_at
        return now.moved(point, then)


def _shape(header: str) -> Shape:
    return Shape(parse_header(header).layout, parse_header(header).classes)
