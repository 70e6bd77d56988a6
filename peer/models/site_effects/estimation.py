"""From the sums to the shared effects, the spread between sites, and the choice of a model.

The spread is found by restricted maximum likelihood, with Fisher scoring. Each
step needs the sums at one variance ratio, so it can be a stage.
"""

from __future__ import annotations

from functools import cached_property
from threading import Event
from typing import NamedTuple

import numpy as np

from peer.models.likelihoods.base import Dispersion
from peer.models.site_effects.sums import Sums, Whitening
from peer.totals.guard import Guard

# A direction with less than this share of its information within sites is constant within them.
_CONSTANT = 1e-8
# A coefficient is compared between two fits if its variance differs by more than this share.
MATERIAL = 0.1
_DISAGREEMENT = 0.01
# With fewer sites to estimate the spread from, that test has no power. Random intercepts must
# then leave every slope within this many standard errors of the fixed ones'.
_FEW_DEGREES, _NEGLIGIBLE_SHIFT = 10, 0.25
# From so many on, a generalised model's likelihood is not restricted, which is the usual practice.
_MANY_DEGREES = 50
# The search ends when a step is under this many standard errors.
_TOLERANCE = 2e-3
_MOST_STEPS = 60


class Criteria(NamedTuple):
    asked: str  # auto, none, random or fixed
    level: float  # of the test that makes `auto` leave the pooled fit
    clustered: bool = False
    guard: Guard = Guard()  # this site's
    masked: bool = False
    members: int = 1
    secret: str = ""  # keys this site's noise
    is_small: Event | None = None  # as in `Disclosure`


class Search(NamedTuple):
    """`kind` goes from test, through compare if `auto` must choose, to none, random or fixed."""

    kind: str = "test"
    ratio: float = 0.0
    p_value: float = -1.0  # of equal intercepts; negative where there is no test
    steps: int = 0
    last: float = 0.0  # step of the ratio
    rate: float = 1.0
    done: bool = False

    @property
    def has_intercepts(self) -> bool:
        return self.kind in ("random", "fixed")


def tail(statistic: float, degrees: float, dispersion: Dispersion) -> float:
    """The p-value of a sum of squares: by F where the dispersion was estimated, else chi-square."""
    from scipy.special import chdtrc, fdtrc

    scaled = max(statistic, 0.0) / dispersion.value
    if np.isfinite(dispersion.degrees_of_freedom):
        return float(fdtrc(degrees, dispersion.degrees_of_freedom, scaled / degrees))
    return float(chdtrc(degrees, scaled))


class Within:
    """The regression with a free intercept at each site."""

    def __init__(self, frame: Whitening, sums: Sums) -> None:
        self.frame, self.sums = frame, sums
        self.gram = sums.within + frame.prior
        values, vectors = np.linalg.eigh(sums.within[:-1, :-1])
        varying, self.constant = vectors[:, values > _CONSTANT], vectors[:, values <= _CONSTANT]
        self.covariance = _inverse_on(self.gram[:-1, :-1], varying)
        self.point = self.covariance @ self.gram[:-1, -1]
        # What the sites' intercepts add to the pooled model, and take from its residuals.
        self.degrees = round(sums.traces[0]) - self.constant.shape[1]
        self.explained = float(sums.between[0, -1, -1] + self.point @ self.gram[:-1, -1])

    @property
    def is_testable(self) -> bool:
        return 0 < self.degrees < self.frame.degrees

    @cached_property
    def dispersion(self) -> Dispersion:
        left = max(self.frame.chi_square - self.explained, 1e-14 * self.frame.chi_square)
        return self.frame.dispersion(left, self.frame.degrees - self.degrees)

    @cached_property
    def varies(self) -> np.ndarray:
        """Which coefficients the rows within sites determine."""
        root = self.frame.root
        between = np.square(root @ self.constant).sum(axis=1)
        return np.asarray(between <= 1e-6 * np.square(root).sum(axis=1))

    @cached_property
    def slopes(self) -> np.ndarray:
        return np.asarray(self.frame.root[self.varies])

    def contrast(self, point: np.ndarray, covariance: np.ndarray) -> float:
        """Hausman's test of a more efficient fit, a coefficient at a time, with Bonferroni."""
        own, other = (
            ((self.slopes @ each) * self.slopes).sum(axis=1)
            for each in (self.covariance, covariance)
        )
        if not (compared := own > (1 + MATERIAL) * other).any():
            return 1.0
        squares = (self.slopes[compared] @ (self.point - point)) ** 2 / (own - other)[compared]
        return float(compared.sum() * tail(squares.max(), 1, self.dispersion))


class Solution:
    """With `fixed`, the sites' means decide only what does not vary within sites."""

    def __init__(self, within: Within, sums: Sums, ratio: float, fixed: bool) -> None:
        frame, size = within.frame, len(within.point)
        self.ratio, self.frame = ratio, frame
        gram = within.gram + sums.between[1]
        precision, first = gram[:-1, :-1], within.covariance * fixed
        second = _inverse_on(precision, within.constant if fixed else np.eye(size))
        carried = np.eye(size) - second @ precision
        # The estimate is this matrix times the scores within and between sites.
        self.influence = np.hstack([carried @ first + second, second])
        self.point = self.influence @ np.append(within.gram[:-1, -1], sums.between[1, :-1, -1])
        self.covariance = carried @ first @ carried.T + second

        residual = np.append(-self.point, 1)
        # With random intercepts it has their penalty too.
        self.deviance = float(residual @ (within.gram if fixed else gram) @ residual)
        squared, cubed = sums.between[2], sums.between[3, :-1, :-1]
        self._by_ratio = second @ squared[:-1, :-1] @ second
        if len(sums.constants) and within.degrees >= _MANY_DEGREES:
            second = np.zeros_like(second)
        leverage = second @ squared[:-1, :-1]
        trace = float(sums.traces[1] - leverage.trace())
        information = (
            sums.traces[2] - 2 * np.vdot(second, cubed) + np.vdot(leverage, leverage.T)
        ) / 2
        self._offset = 0.0  # how fast the estimate of the noise falls as the ratio grows
        if len(sums.constants):
            used = within.degrees if fixed else min(ratio * trace, within.degrees)
            self.dispersion = frame.dispersion(float(sums.constants[0]), frame.degrees - used)
        elif fixed:
            self.dispersion = within.dispersion
        else:
            left = max(self.deviance, 1e-14 * frame.chi_square)
            self.dispersion = frame.dispersion(left, frame.degrees)
            self._offset = trace / self.dispersion.degrees_of_freedom
            information -= trace * self._offset / 2
        self.information = max(float(information), 1e-6 * float(sums.traces[2]))
        score = (residual @ squared @ residual / self.dispersion.value - trace) / 2
        self.step = max(float(score / self.information), -ratio)

    def allow_for_noise(self, totals: np.ndarray, within: Within, between: np.ndarray) -> None:
        """`totals` are of a `Blur`'s `intercept`, `false_information` and `added_variances`.

        The weights in `between` allow for the noise in the sites' means already.
        """
        (score, information, noise, false), root = totals[:4], self.frame.root
        step, (inner, outer) = self.frame.intercepts[:, 0], np.hsplit(self.influence, 2)
        # The terms were moved along the regression within sites, whose error thus counts again.
        slopes = np.eye(len(step)) - np.outer(step, step) / (step @ step)
        again, gram = inner + abs(false) * outer @ slopes @ within.covariance, within.gram[:-1, :-1]
        self.covariance = self.covariance + again @ gram @ again.T - inner @ gram @ inner.T
        blurred = 1 / float(step @ between[:-1, :-1] @ step)
        if information > 0 and (variance := (1 + abs(noise) / information) / information) < blurred:
            self.point = self.point + step * score / information
            self.covariance = self.covariance + np.outer(step, step) * (variance - blurred)
        shares = totals[4:].clip(0) / ((root @ self.covariance) * root).sum(axis=1)
        widened = np.linalg.solve(root, root * np.sqrt(1 + shares)[:, None])
        self.covariance = widened @ self.covariance @ widened.T

    def degrees(self, contrasts: np.ndarray) -> np.ndarray:
        """Satterthwaite's, for each row: they allow for the error in the estimated spread."""
        variance, slope = (
            ((contrasts @ each) * contrasts).sum(axis=1)
            for each in (self.covariance, self._by_ratio)
        )
        inverse = (slope / variance - self._offset) ** 2 / (2 * self.information)
        least = max(1 / self.dispersion.degrees_of_freedom, 1e-9)
        return np.asarray(1 / (inverse + least * bool(self._offset)).clip(least, max(least, 1)))


def tested(within: Within, rules: Criteria, one_class: bool) -> Search:
    """The first step, from the sums at a ratio of 0. `one_class`: most sites hold only one."""
    if not within.is_testable or rules.asked == "none":
        return Search("none", done=True)
    # The pooled fit is at zero, unless the sums are blurred.
    whole = within.sums.gram + within.frame.prior
    covariance = np.linalg.inv(whole[:-1, :-1])
    point = covariance @ whole[:-1, -1]
    explained = within.explained - float(point @ whole[:-1, -1])
    p_value = tail(explained, within.degrees, within.dispersion)
    if within.frame.pooled.likelihood.equations > 1 or (one_class and rules.asked == "auto"):
        return Search("none", p_value=p_value, done=True)
    # Intercepts that go with a feature do the harm, and the contrast has more power against those.
    if rules.asked == "auto" and rules.level <= min(p_value, within.contrast(point, covariance)):
        return Search("none", p_value=p_value, done=True)
    # Henderson's third method, which does not need the pooled slopes to be right.
    traces = within.sums.traces
    excess = explained / within.dispersion.value - within.degrees
    ratio = max(excess, 0.0) / max(float(traces[1] - traces[4]), 1e-12)
    return Search("compare" if rules.asked == "auto" else rules.asked, ratio, p_value)


def advanced(search: Search, within: Within, sums: Sums) -> tuple[Search, Solution]:
    """From the sums at the search's ratio. It stays there once it is done."""
    found = Solution(within, sums, search.ratio, search.kind == "fixed")
    if search.kind == "compare":
        if within.degrees < _FEW_DEGREES:
            disagree = _shift(within, found) > _NEGLIGIBLE_SHIFT
        else:
            disagree = within.contrast(found.point, found.covariance) < _DISAGREEMENT
        return search._replace(kind="fixed" if disagree else "random"), found
    if abs(found.step) * found.information**0.5 < _TOLERANCE or search.steps >= _MOST_STEPS:
        return search._replace(steps=search.steps + 1, done=True), found
    swings = found.step * search.last < 0 and abs(found.step) > abs(search.last) / 2
    rate = search.rate / 2 if swings else search.rate
    ratio = search.ratio + rate * found.step
    return search._replace(ratio=ratio, steps=search.steps + 1, last=found.step, rate=rate), found


def _shift(within: Within, random: Solution) -> float:
    """How far random intercepts move a coefficient from fixed ones, in standard errors."""
    variances = ((within.slopes @ within.covariance) * within.slopes).sum(axis=1)
    moves = (within.slopes @ (within.point - random.point)) ** 2 / variances
    return float(moves.max(initial=0) / within.dispersion.value) ** 0.5


def _inverse_on(matrix: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The inverse within the span of orthonormal columns. Rounding may have left it singular."""
    values, vectors = np.linalg.eigh(basis.T @ matrix @ basis)
    axes = basis @ vectors
    return np.asarray(axes / np.maximum(values, 1e-15) @ axes.T)
