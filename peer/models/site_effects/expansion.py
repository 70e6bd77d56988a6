"""A site's log-likelihood to second order at its own intercept, for Laplace's approximation."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.models.generalised.coordinates import PRIOR_SD
from peer.models.generalised.newton import TOLERANCE, SiteLikelihood, find_mode
from peer.models.generalised.site import Expansion
from peer.models.site_effects.estimation import Search

# Of the intercept, for the derivative of the site's weight.
_STEP = 1e-5
# Times the pooled precision: so much that no site's rows move a coefficient.
_HELD = 1e8
# A cap on the intercept's variance: at a site with one outcome, Laplace's correction diverges.
_WIDEST = 3.0


@dataclass(frozen=True)
class Cavity:
    """All that is known of a site's coefficients without its rows, in the pooled coordinates."""

    precision: np.ndarray
    shift: np.ndarray
    # The intercept's variance ratio, and the dispersion, if the intercept is integrated out.
    ratio: float = 0.0
    dispersion: float = 1.0

    @classmethod
    def of(cls, precision: np.ndarray, shift: np.ndarray, search: Search, scale: float) -> Cavity:
        """From what is known of the shared coefficients."""
        ratio = site_ratio(search)
        gain = precision[0] * ratio / (1 + ratio * precision[0, 0])
        widened = precision - np.outer(gain, precision[0]), shift - gain * shift[0]
        return cls(*widened, ratio if search.kind == "random" else 0.0, scale)

    @classmethod
    def holding(cls, point: np.ndarray, pooled: np.ndarray, search: Search, scale: float) -> Cavity:
        """Holds the shared coefficients at `point`, and leaves the site only its intercept."""
        held = _HELD * pooled.diagonal()
        held[0] = 1 / (site_ratio(search) + 1 / held[0])
        return cls(np.diag(held), held * point, search.ratio * (search.kind == "random"), scale)

    def tilt(self, weight: float) -> float:
        """The conditional variance of the site's intercept."""
        return min(self.dispersion * self.ratio / (1 + self.ratio * weight), _WIDEST)


def site_ratio(search: Search) -> float:
    """A fixed intercept has the prior of any level, which keeps it finite."""
    return search.ratio if search.kind == "random" else PRIOR_SD**2


@dataclass(frozen=True)
class OwnExpansion:
    own: SiteLikelihood
    cavity: Cavity
    point: np.ndarray
    found: Expansion

    @classmethod
    def at_mode(cls, own: SiteLikelihood, cavity: Cavity, start: np.ndarray) -> OwnExpansion:
        return cls(own, cavity, *find_mode(own, cavity.precision, cavity.shift, start))

    def tilted(self) -> Expansion:
        """With the gradient of Laplace's log-determinant, which is not quadratic, in the score."""
        row = self.found.information[0]
        if not (variance := self.cavity.tilt(row[0])):
            return self.found
        moved = self.own.expand(self.point + _STEP * np.eye(len(self.point))[0]).information[0]
        return replace(self.found, score=self.found.score - variance / 2 * (moved - row) / _STEP)

    def holds(self, own: SiteLikelihood, cavity: Cavity, point: np.ndarray) -> bool:
        """Whether it is still good under a new cavity. `point` is its own, in their coordinates."""
        weight, to_site = self.found.information[0, 0], own.to_site
        # The tilt moves the site's score by at most half its variance times the weight.
        change = abs(cavity.tilt(weight) - self.cavity.tilt(weight)) * weight
        precision = cavity.precision + to_site.T @ self.found.information @ to_site
        pull = to_site.T @ self.found.score + cavity.shift - cavity.precision @ point
        step = Gaussian.from_natural(precision, pull).mean
        precision = precision / min(cavity.dispersion, 1)
        near = step @ precision @ step < TOLERANCE**2 or own.is_small(step, precision, TOLERANCE)
        return bool(near and change < TOLERANCE * max(cavity.dispersion, 1))
