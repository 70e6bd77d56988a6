"""The coordinates in which the sites' expansions add up, and the prior on them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from peer.data.spelling import level_positions, merge_levels
from peer.models.design import Design, Layout
from peer.models.generalised.header import Header, Records, equations
from peer.models.moments import Moments, merge

# On the log-odds or log-rate, of a level or of one unit of a feature's scale. A wider prior would
# only make a separated target take longer to settle.
PRIOR_SD = 100.0
# The intercept is at the features' means, which an outlier can move far from every other row.
INTERCEPT_SD = 1e5
# An outlier inflates an sd too, so a scale is at most this many times the usual size of a value.
_USUAL_SIZES = 4.0


@dataclass(frozen=True)
class Frame:
    """What the sites' moments decide: the coefficients that there are, and their prior."""

    moments: Moments
    design: Design
    classes: tuple[str, ...]
    notes: tuple[str, ...]
    scale: np.ndarray  # of each term in the design but the intercept

    @classmethod
    def of(cls, order: Layout, records: Records) -> Frame:
        moments = merge(order, [(header.layout, values) for header, values in records])
        design, notes = moments.design()
        classes = merge_levels([header.classes for header, _ in records])
        if len(classes) == 1:
            notes += (f"every row has the class {classes[0]}, so there is nothing to tell apart",)
            classes += (f"{classes[0]} (any other class)",)
        sizes = np.zeros((2, len(moments.layout.terms)))
        for header, values in records:
            sizes[:, header.layout.positions_in(moments.layout)] += header.log_sizes(values)
        usual = np.exp((sizes[1] / np.maximum(sizes[0], 1e-100)).clip(-100, 100))
        scale = np.minimum(moments.scale, _USUAL_SIZES * usual)
        return cls(moments, design, classes, notes, scale[design.kept])

    @cached_property
    def metric(self) -> np.ndarray:
        """The squared size of a vector of coefficients, on the scale of the predictor.

        It has the features' correlations, so that x beside x^2 does not count as large.
        """
        moments, kept = self.moments, self.design.kept
        variances = np.diag(np.append(1, self.scale**2))
        if moments.rows > len(kept):
            numeric = moments.layout.numeric[kept]
            both = numeric & numeric[:, None] & ~np.eye(len(kept), dtype=bool)
            ratio = self.scale / moments.scale[kept]
            covariances = moments.scatter[kept][:, kept] / moments.weight
            variances[1:, 1:] += both * covariances * ratio * ratio[:, None]
        return _for_classes(np.eye(equations(self.classes)), variances)

    @cached_property
    def prior(self) -> np.ndarray:
        """The precision."""
        precision = self.metric / PRIOR_SD**2
        intercepts = np.arange(0, len(precision), len(self.design.terms))
        precision[intercepts, intercepts] = INTERCEPT_SD**-2
        return precision

    def to_site(self, header: Header, centre: np.ndarray) -> np.ndarray | None:
        """The matrix from these coefficients to those of a site with this header and centre.

        None if the site counted on a class that there no longer is.
        """
        if (contrasts := _contrasts(header.basis, self.classes)) is None:
            return None
        positions, kept = header.layout.positions_in(self.design.layout), self.design.kept
        wide = np.zeros(len(self.design.layout.terms))
        wide[positions] = centre
        matrix = np.zeros((len(positions) + 1, len(kept) + 1))
        matrix[0, 0], matrix[0, 1:] = 1, wide[kept] - self.design.centre
        matrix[1:, 1:] = positions[:, None] == kept
        return _for_classes(contrasts, matrix)

    def natural(self, records: Records) -> tuple[np.ndarray, np.ndarray]:
        """Precision and shift of the prior times the sites' expansions."""
        precision, shift = self.prior.copy(), np.zeros(len(self.prior))
        centre = np.zeros(len(self.design.layout.terms))
        centre[self.design.kept] = self.design.centre
        for header, values in records:
            shared = centre[header.layout.positions_in(self.design.layout)] * header.layout.numeric
            if (to_sites := self.to_site(header, shared)) is not None:
                curvature, pull = header.summed(values, shared)
                precision += to_sites.T @ curvature @ to_sites
                shift += pull @ to_sites
        return precision, shift

    def outdated(self, records: Records) -> int:
        """How many sites expanded their likelihood for other classes than these."""
        return sum(
            len(values)
            for header, values in records
            if sorted(level_positions(header.basis, self.classes)) != [*range(len(self.classes))]
        )


@lru_cache(maxsize=256)
def _contrasts(basis: tuple[str, ...], classes: tuple[str, ...]) -> np.ndarray | None:
    """From the log-odds of `classes` against their first to those of `basis` against its first."""
    if not classes:
        return np.eye(1)
    if len(basis) < 2 or -1 in (positions := level_positions(basis, classes)):
        return None
    picked = np.eye(len(classes))[positions, 1:]
    return np.asarray(picked[1:] - picked[0])


def _for_classes(contrasts: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """The Kronecker product with each matrix. numpy's own takes several times as long."""
    if contrasts.size == 1 and contrasts.item() == 1:
        return matrices
    product = contrasts[:, None, :, None] * matrices[..., None, :, None, :]
    return np.reshape(product, (*matrices.shape[:-2], len(contrasts) * matrices.shape[-2], -1))
