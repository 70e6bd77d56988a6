"""Where a site expands its likelihood: the mode of its own rows times the cavity."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.models.generalised.coordinates import Coordinates, for_classes
from peer.models.generalised.site import Expansion, WeightedRows
from peer.models.likelihoods.base import Likelihood

# If no row's predictor is further than d from where it was expanded, and the posterior has moved
# m sds, the sds are off by at most d / 2 of themselves and the means by d m / 2 sds. A site is
# expanded again when d or d m is over this.
TOLERANCE = 0.01
_MOST_NEWTON_STEPS = 100
_MOST_HALVINGS = 80
# Log-odds that vary by this much over the rows hint at separation, and a site may `extrapolate`.
_SEPARATION_SD = 10.0
_STRETCH = 1.25
_TRUST_RADIUS = 1.0  # in log-odds; half the size of the starting point, if that is more


@dataclass(frozen=True)
class SiteLikelihood:
    """The likelihood of a site's rows, as a function of a point in the pooled coordinates."""

    site: WeightedRows
    coordinates: Coordinates
    likelihood: Likelihood

    @cached_property
    def to_site(self) -> np.ndarray:
        matrix = self.coordinates.to_site(self.site.moments.layout, self.site.design.centre)
        return for_classes(np.eye(self.coordinates.equations), self.site.on_axes(matrix))

    @property
    def share(self) -> float:
        return self.site.moments.weight / self.coordinates.moments.weight

    def expand(self, point: np.ndarray) -> Expansion:
        return self.site.expand(self.likelihood, self.to_site @ point)

    def size_of(self, point: np.ndarray) -> float:
        """The root mean square of its predictors."""
        return float(
            np.sqrt(abs(point @ self.coordinates.metric @ point) / self.coordinates.equations)
        )

    def largest_move(self, step: np.ndarray) -> float:
        return self.site.largest_move(self.to_site @ step)

    def is_small(self, step: np.ndarray, precision: np.ndarray, tolerance: float) -> bool:
        sds = np.sqrt(abs(step @ precision @ step))
        # The expected information is not the Hessian, which leaves an error of the first order.
        if not self.likelihood.canonical and sds > tolerance:
            return False
        return bool(self.largest_move(step) * max(sds, 1) <= tolerance)

    def has_information(self, recorded: np.ndarray, point: np.ndarray, pooled: np.ndarray) -> bool:
        """If all sites pass, the `pooled` precision is off by at most twice the tolerance."""
        exact = self.expand(point).information
        if exact.shape != recorded.shape:
            return False
        exact, error = (self.to_site.T @ each @ self.to_site for each in (exact, exact - recorded))
        allowed = TOLERANCE * (exact + pooled * self.share)
        try:
            np.linalg.cholesky([allowed + error, allowed - error])
        except np.linalg.LinAlgError:
            return False
        return True


def find_mode(
    own: SiteLikelihood,
    precision: np.ndarray,
    shift: np.ndarray,
    point: np.ndarray,
    nearby: bool = False,
) -> tuple[np.ndarray, Expansion]:
    """Fisher scoring on the likelihood times the cavity, halving any step that does not gain.

    With `nearby` it stops at the edge of a trust region about `point`.
    """
    start, found = point, own.expand(point)
    radius = max(_TRUST_RADIUS, own.size_of(start) / 2) if nearby else np.inf
    for _ in range(_MOST_NEWTON_STEPS):
        pull = shift - precision @ point
        information = precision + own.to_site.T @ found.information @ own.to_site
        newton = Gaussian.from_natural(information, own.to_site.T @ found.score + pull)
        step = newton.mean
        # A dispersion below 1 narrows the sds that the step is measured in.
        dispersion = own.likelihood.dispersion(found.chi_square, own.site.moments.weight)
        done = own.is_small(step, information / min(dispersion.value, 1), TOLERANCE / 10)
        if done or is_rounding(4 * step, newton.covariance, information, point):
            break
        for _ in range(_MOST_HALVINGS):
            tried = own.expand(point + step)
            gain = tried.log_likelihood - found.log_likelihood
            # A step this short is sure to gain, even where rounding hides it.
            if gain + step @ (pull - precision @ step / 2) >= 0 or own.largest_move(step) < 0.5:
                break
            step = step / 2
        else:
            break
        point, found = point + step, tried
        if (distance := own.size_of(point - start)) > radius:
            point = start + (point - start) * (radius / distance)
            return point, own.expand(point)
    return point, found


def extrapolate(
    own: SiteLikelihood, point: np.ndarray, found: Expansion
) -> tuple[np.ndarray, Expansion] | None:
    """A line search outwards: the best multiple of `point` if all sites' rows were like these.

    Under separation the other sites' quadratics hold the mode back, and a sweep of the whole
    network gains under one unit of log-odds at the rows nearest the boundary.
    """
    coordinates, ahead = own.coordinates, None
    if not own.likelihood.categorical or point @ coordinates.metric @ point < _SEPARATION_SD**2:
        return None
    while True:
        tried = own.expand(further := _STRETCH * point)
        cost = (further @ coordinates.prior @ further - point @ coordinates.prior @ point) / 2
        gain = tried.log_likelihood - found.log_likelihood
        # Unless the classes are separated, the log-likelihood levels off below 0.
        if gain < -0.1 * found.log_likelihood or not gain / own.share > cost:
            return ahead
        point, found = ahead = further, tried


def is_rounding(
    step: np.ndarray, covariance: np.ndarray, precision: np.ndarray, point: np.ndarray
) -> bool:
    """Whether the step is within the error of solving for the mode in floating point."""
    error = 8 * np.finfo(float).eps * np.abs(covariance) @ (np.abs(precision) @ np.abs(point))
    return bool((np.abs(step) <= error).all())
