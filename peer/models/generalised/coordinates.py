"""The coefficients that the pooled moments call for, their prior, and the total over them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from peer.beliefs.gaussian import qr_factor
from peer.data.spelling import level_positions, merge_levels
from peer.models.coefficients import recentred
from peer.models.design import Design, Layout
from peer.models.generalised.records import POWERS, ParsedTotals, Quadratic
from peer.models.moments import Moments, pooled
from peer.totals.cross_products import ILL_CONDITIONED
from peer.totals.double_double import DoubleDouble

# On the log-odds or log-rate, of a level or of one unit of a feature's scale. A wider prior would
# only make a separated target take longer to settle.
PRIOR_SD = 100.0
# The intercept is at the features' means, which an outlier can move far from every other row.
INTERCEPT_SD = 1e5
# An outlier inflates an sd too, so a scale is at most this many times the usual size of a value.
_USUAL_SIZES = 4.0


@dataclass(frozen=True)
class Coordinates:
    """A point is the centred design's coefficients, for each equation in turn.

    Where the numeric features are nearly collinear, it is over whitened features instead.
    """

    moments: Moments
    design: Design
    classes: tuple[str, ...]
    notes: tuple[str, ...]
    scale: np.ndarray  # of each of the design's terms
    covariance_root: np.ndarray  # upper triangular: of the numeric terms, and 1 for the others

    @classmethod
    def of(cls, order: Layout, totals: ParsedTotals) -> Coordinates:
        moments = pooled(order, (Moments.read(header.layout, total) for header, total in totals))
        design, factor, notes = moments.design()
        classes = merge_levels([header.classes for header, _ in totals])
        if len(classes) == 1:
            notes += (f"every row has the class {classes[0]}, so there is nothing to tell apart",)
        scale = np.minimum(moments.scale, _USUAL_SIZES * _usual_sizes(moments.layout, totals))
        root = np.diag(np.append(1, moments.scale[design.kept]))
        numeric = 1 + np.flatnonzero(moments.layout.numeric[design.kept])
        if moments.rows > len(design.kept) and len(numeric) > 1:
            root[numeric[:, None], numeric] = qr_factor(factor[:, numeric]) / moments.weight**0.5
        return cls(
            moments, design, basis_of(classes), notes, np.append(1, scale[design.kept]), root
        )

    @property
    def equations(self) -> int:
        return max(len(self.classes) - 1, 1)

    @cached_property
    def _sds(self) -> np.ndarray:
        return np.append(1, self.moments.scale[self.design.kept])

    @cached_property
    def _whitening(self) -> np.ndarray | None:
        inverse = np.linalg.inv(self.covariance_root)
        inflation = ((self._sds[:, None] * inverse) ** 2).sum(axis=1).max()
        return inverse if inflation * ILL_CONDITIONED > 1 else None

    def to_coefficients(self, points: np.ndarray) -> np.ndarray:
        """Along the first axis. Being triangular, it keeps a covariance's root so."""
        return points if self._whitening is None else _each(self._whitening, points)

    def to_point(self, coefficients: np.ndarray) -> np.ndarray:
        if self._whitening is None:
            return coefficients
        return _each(self.covariance_root, coefficients)

    def moved(self, point: np.ndarray, source: Coordinates) -> np.ndarray | None:
        """A point of other coordinates in these, if they have the same terms."""
        if (source.design.terms, source.classes) != (self.design.terms, self.classes):
            return None
        shift = self.design.centre - source.design.centre
        return self.to_point(recentred(source.to_coefficients(point), shift))

    @cached_property
    def metric(self) -> np.ndarray:
        """The squared size of a point, on the scale of the predictor.

        It has the features' correlations, so that x beside x^2 does not count as large.
        """
        root = self.covariance_root * (self.scale / self._sds)
        root = root if self._whitening is None else root @ self._whitening
        return for_classes(np.eye(self.equations), root.T @ root)

    @cached_property
    def prior(self) -> np.ndarray:
        # An outlier moves a mean by up to an sd, and the intercept with it by a slope times that.
        intercept_sd = max(INTERCEPT_SD, PRIOR_SD * (self._sds / self.scale).max())
        return prior_precision(self.metric, len(self.design.terms), intercept_sd)

    def to_site(self, layout: Layout, centre: np.ndarray) -> np.ndarray:
        """The matrix from one equation of a point to coefficients of all of a site's terms."""
        positions, kept = layout.positions_in(self.design.layout), self.design.kept
        wide = np.zeros(len(self.design.layout.terms))
        wide[positions] = centre
        matrix = np.zeros((len(positions) + 1, len(kept) + 1))
        matrix[0, 0], matrix[0, 1:] = 1, wide[kept] - self.design.centre
        matrix[1:, 1:] = positions[:, None] == kept
        return matrix if self._whitening is None else matrix @ self._whitening

    def natural(self, totals: ParsedTotals) -> tuple[np.ndarray, np.ndarray]:
        """Precision and shift of the prior times the sites' expansions."""
        precision, shift = self.prior.copy(), np.zeros(len(self.prior))
        for basis in dict.fromkeys(header.basis for header, _ in totals):
            if (contrasts := _contrasts(basis, self.classes)) is None:
                continue
            alike = [(header, total) for header, total in totals if header.basis == basis]
            found = self._summed(alike, len(contrasts)).translated(-self.design.centre)
            if self._whitening is not None:
                found = found.transformed(self._whitening)
            if basis == self.classes:
                precision, shift = precision + found.precision.high, shift + found.shift.high
            else:
                to_basis = for_classes(contrasts, np.eye(len(self.design.terms)))
                precision += to_basis.T @ found.precision.high @ to_basis
                shift += found.shift.high @ to_basis
        return precision, shift

    def _summed(self, totals: ParsedTotals, equations: int) -> Quadratic:
        """Over the design's terms, about the origin."""
        width = len(self.design.layout.terms) + 1

        def places(terms: np.ndarray) -> tuple[Any, Any]:
            """In the shift and in the precision. Slices, where they will do, are much quicker."""
            if np.array_equal(terms, np.arange(width - 1)):
                return slice(None), slice(None)
            at = (np.arange(equations)[:, None] * width + np.append(0, 1 + terms)).ravel()
            return at, np.ix_(at, at)

        precision = DoubleDouble.of(np.zeros((equations * width, equations * width)))
        shift = DoubleDouble.of(np.zeros(equations * width))
        for header, total in totals:
            at, block = places(header.layout.positions_in(self.design.layout))
            part = header.expansion(total)
            precision[block] += part.precision
            shift[at] += part.shift
        kept, block = places(self.design.kept)
        return Quadratic(precision[block], shift[kept])

    def are_outdated(self, totals: ParsedTotals) -> bool:
        """Whether some sites expanded their likelihood for other classes than these."""
        every = [*range(len(self.classes))]
        return any(sorted(level_positions(h.basis, self.classes)) != every for h, _ in totals)


def basis_of(classes: tuple[str, ...]) -> tuple[str, ...]:
    """A single class is modelled against any other."""
    return (*classes, f"{classes[0]} (any other class)") if len(classes) == 1 else classes


def prior_precision(
    metric: np.ndarray, width: int, intercept_sd: float = INTERCEPT_SD
) -> np.ndarray:
    precision = metric / PRIOR_SD**2
    intercepts = np.arange(0, len(precision), width)
    precision[intercepts, intercepts] = intercept_sd**-2
    return precision


def for_classes(contrasts: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The Kronecker product. numpy's own takes several times as long."""
    product = contrasts[:, None, :, None] * matrix[None, :, None, :]
    return np.reshape(product, (len(contrasts) * len(matrix), -1))


def _each(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    equations = points.reshape(len(points) // len(matrix), len(matrix), -1)
    return np.reshape(matrix @ equations, points.shape)


def _usual_sizes(layout: Layout, totals: ParsedTotals) -> np.ndarray:
    """The Lehmer mean of |x|. Its low powers make it robust to outliers and to values near zero."""
    sums = np.zeros((len(POWERS), len(layout.terms)))
    for header, total in totals:
        sums[:, header.layout.positions_in(layout)] += header.power_sums(total)
    ratio = np.divide(sums[1], sums[0], out=np.ones(len(layout.terms)), where=sums[0] > 0)
    return np.asarray(ratio.clip(1e-11, 1e11) ** (1 / (POWERS[1] - POWERS[0])))


@lru_cache(maxsize=256)
def _contrasts(basis: tuple[str, ...], classes: tuple[str, ...]) -> np.ndarray | None:
    """From the log-odds of `classes` against their first to those of `basis` against its first.

    None if the basis has a class that there no longer is.
    """
    if not classes:
        return np.eye(1)
    if len(basis) < 2 or -1 in (positions := level_positions(basis, classes)):
        return None
    picked = np.eye(len(classes))[positions, 1:]
    return np.asarray(picked[1:] - picked[0])
