"""Where a site expands its likelihood: the mode of its own rows times the cavity."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.data.rows import Labels, Rows
from peer.models.design import Design, feature_of
from peer.models.generalised.frame import Frame
from peer.models.generalised.header import (
    equations,
)
from peer.models.likelihoods import Expansion, expand
from peer.models.moments import Moments

# If no row's predictor is further than d from where it was expanded, and the posterior has moved
# m sds, the sds are off by at most d / 2 of themselves and the means by d m / 2 sds. A site is
# expanded again when d or d m is over this.
TOLERANCE = 0.01
_MOST_NEWTON_STEPS = 100
_MOST_HALVINGS = 80
# Log-odds that vary by this much over the rows hint at separation, and a site may then `leap`.
_STEEP = 10.0
_STRETCH = 1.25


@dataclass(frozen=True)
class OwnRows:
    """This site's rows in a frame: their likelihood, and how far a step moves their predictors."""

    rows: Rows
    moments: Moments
    extent: np.ndarray  # the furthest that a row is from the mean, in each term
    frame: Frame
    half_life: float | None
    design: Design
    to_own: np.ndarray

    def expansion(self, point: np.ndarray) -> Expansion:
        return expand(self.rows, self.design, self.frame.classes, self._at(point), self.half_life)

    def is_small(self, step: np.ndarray, precision: np.ndarray, tolerance: float) -> bool:
        sds = np.sqrt(abs(step @ precision @ step))
        return bool(self.reach(step) * max(sds, 1) <= tolerance)

    def curves_as(self, recorded: np.ndarray, point: np.ndarray, precision: np.ndarray) -> bool:
        """If all sites pass, the pooled precision is off by at most twice the tolerance."""
        exact = self.expansion(point).curvature
        if exact.shape != recorded.shape:
            return False
        exact, error = (self.to_own.T @ each @ self.to_own for each in (exact, exact - recorded))
        allowed = TOLERANCE * (exact + precision * self.moments.weight / self.frame.moments.weight)
        try:
            np.linalg.cholesky([allowed + error, allowed - error])
        except np.linalg.LinAlgError:
            return False
        return True

    def reach(self, step: np.ndarray) -> float:
        """No row's predictor moves further. The second bound serves for correlated features."""
        moved = self._at(step)
        slopes, scatter = moved[:, 1:], self.moments.scatter[:-1, :-1]
        at_mean = moved[:, 0] + slopes @ (self.moments.mean[:-1] - self.design.centre)
        in_all = np.sqrt(np.abs(np.einsum("ei,ei->e", slopes @ scatter, slopes)))
        return float((np.abs(at_mean) + np.minimum(np.abs(slopes) @ self.extent, in_all)).max())

    def _at(self, point: np.ndarray) -> np.ndarray:
        return np.reshape(self.to_own @ point, (equations(self.frame.classes), -1))


def extent_of(rows: Rows, moments: Moments) -> np.ndarray:
    ends: list[tuple[float, float]] = []
    for name, levels in moments.layout.features:
        column = feature_of(rows, name)
        ends += [(0, 1)] * len(levels or ()) if isinstance(column, Labels) else [_ends(column)]
    return np.asarray(np.abs(np.reshape(ends, (-1, 2)) - moments.mean[:-1, None]).max(axis=1))


def _ends(column: np.ndarray) -> tuple[float, float]:
    return column.min(), column.max()


def find_mode(
    own: OwnRows, precision: np.ndarray, shift: np.ndarray, point: np.ndarray
) -> tuple[np.ndarray, Expansion]:
    """Newton's method on the likelihood times the cavity, halving any step that does not gain."""
    found = own.expansion(point)
    for _ in range(_MOST_NEWTON_STEPS):
        pull = shift - precision @ point
        curvature = precision + own.to_own.T @ found.curvature @ own.to_own
        newton = Gaussian.from_natural(curvature, own.to_own.T @ found.gradient + pull)
        step = newton.mean
        done = own.is_small(step, curvature, TOLERANCE / 10)
        if done or is_rounding(4 * step, newton.covariance, curvature, point):
            break
        for _ in range(_MOST_HALVINGS):
            tried = own.expansion(point + step)
            gain = tried.value - found.value + step @ (pull - precision @ step / 2)
            # A step this short is sure to gain, even where rounding hides it.
            if gain >= 0 or own.reach(step) < 0.5:
                break
            step = step / 2
        point, found = point + step, tried
    return point, found


def leap(own: OwnRows, point: np.ndarray, found: Expansion) -> tuple[np.ndarray, Expansion] | None:
    """The multiple of `point` that would be best if all sites' rows were like these, if larger.

    Under separation the other sites' quadratics hold the mode back, and a sweep of the whole
    network gains under one unit of log-odds at the rows nearest the boundary.
    """
    frame, ahead = own.frame, None
    if not frame.classes or point @ frame.metric @ point < _STEEP**2:
        return None
    copies = frame.moments.weight / own.moments.weight
    while True:
        tried = own.expansion(further := _STRETCH * point)
        cost = (further @ frame.prior @ further - point @ frame.prior @ point) / 2
        # Unless the classes are separated, the log-likelihood levels off below 0.
        if tried.value < 0.9 * found.value or copies * (tried.value - found.value) <= cost:
            return ahead
        point, found = ahead = further, tried


def is_rounding(
    step: np.ndarray, covariance: np.ndarray, precision: np.ndarray, point: np.ndarray
) -> bool:
    """Whether the step is within the error of solving for the mode in floating point."""
    error = 8 * np.finfo(float).eps * np.abs(covariance) @ (np.abs(precision) @ np.abs(point))
    return bool((np.abs(step) <= error).all())
