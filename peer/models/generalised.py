"""Logistic and Poisson regression on evidence records, by Laplace propagation.

A site's record holds its moments and the second-order expansion of its log-likelihood, at the mode
of that likelihood times the cavity: the prior and the other sites' expansions. Once every site
expands at the same point, that point is the pooled mode and the sum is the Laplace approximation.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import ceil

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Labels, Rows, concatenate, merge_levels
from peer.models.coefficients import Coefficients, recentred
from peer.models.design import Design, Layout, feature_of, used_levels
from peer.models.evidence import Evidence, Fit, Groups
from peer.models.generalised_frame import (
    Frame,
    Header,
    Records,
    equations,
    log_sizes,
    parse_groups,
    parse_header,
)
from peer.models.generalised_posterior import GeneralisedPosterior
from peer.models.likelihoods import Expansion, expand
from peer.models.moments import Moments

# If no row's predictor is further than d from where it was expanded, and the posterior has moved
# m sds, the sds are off by at most d / 2 of themselves and the means by d m / 2 sds. A site is
# expanded again when d or d m is over this.
TOLERANCE = 0.01
# Rows that weigh less than 2^-this are let go, so that an endless stream takes bounded memory.
_HALF_LIVES = 40
# With more coefficients, a summary has their variances alone: one goes out after every round.
_MOST_CORRELATED = 10
_MOST_NEWTON_STEPS = 100
_MOST_HALVINGS = 80
# Log-odds that vary by this much over the rows hint at separation, and a site may then `_leap`.
_STEEP = 10.0
_STRETCH = 1.25
# A leap is a guess. After this many a site expands at its mode, so the result is not changed.
_MOST_LEAPS = 3
# A posterior within this many sds of a site's point is worth a pass over the rows to check.
_NEAR_SDS = 0.1


@dataclass(frozen=True)
class _Laplace(Fit):
    frame: Frame = field(kw_only=True)
    mode: Gaussian = field(kw_only=True)
    precision: np.ndarray = field(kw_only=True)
    separated: bool = field(kw_only=True)


@dataclass(frozen=True)
class _Own:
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


class Generalised:
    def __init__(self, layout: Layout, poisson: bool, half_life: float | None = None) -> None:
        self._layout = layout
        self._poisson = poisson
        self._half_life = half_life
        self._held: tuple[Rows, Moments, np.ndarray] | None = None
        self._described = np.zeros(0)
        self._classes: tuple[str, ...] = ()
        self._expanded_at: tuple[Frame, np.ndarray] | None = None
        self._curvature = np.zeros((0, 0))  # at the last expansion, in the site's own terms
        self._leaps = 0
        self._framed: tuple[list[tuple[Header, bytes]], Frame] | None = None

    def add(self, rows: Rows) -> None:
        moments = Moments.of(rows, self._half_life)
        if isinstance(rows.target, Labels):
            self._classes = merge_levels([self._classes, used_levels(rows.target)])
        if self._held is not None:
            rows = concatenate([self._held[0], rows])
            moments = self._held[1].followed_by(moments, self._half_life)
        if self._half_life:
            rows = rows[-min(ceil(_HALF_LIVES * self._half_life), len(rows)) :]
        self._held = rows, moments, _extent(rows, moments)
        sizes = log_sizes(rows, moments.layout, self._half_life)
        self._described = np.concatenate([moments.values(), sizes])

    def evidence(self, others: Groups) -> Evidence:
        assert self._held is not None
        moments, records = self._held[1], parse_groups(others)
        unexpanded = Header(moments.layout, self._classes, ()), self._described[None]
        frame = Frame.of(self._layout, [*records, unexpanded])
        own = self._own(frame)
        point, found = _mode(own, *frame.natural(records), self._start(frame, bool(others)))
        if self._leaps < _MOST_LEAPS and (ahead := _leap(own, point, found)):
            (point, found), self._leaps = ahead, self._leaps + 1
        self._expanded_at, self._curvature = (frame, point), found.curvature
        header = Header(moments.layout, self._classes, frame.classes)
        return header.record(self._described, found, own.to_own @ point)

    def is_stale(self, fit: Fit) -> bool:
        assert isinstance(fit, _Laplace)
        if (last := self._last_point(fit.frame)) is None:
            return True
        moved = fit.mode.mean - last
        if _is_rounding(moved, fit.mode.covariance, fit.precision, last):
            return False
        own = self._own(fit.frame)
        if own.is_small(moved, fit.precision, TOLERANCE):
            return False
        # Under separation that bound is set by rows far from the boundary, which weigh nothing.
        near = fit.separated and moved @ fit.precision @ moved < _NEAR_SDS**2
        return not (near and own.curves_as(self._curvature, fit.mode.mean, fit.precision))

    def check(self, header: str, values: np.ndarray) -> None:
        parsed = parse_header(header)
        if parsed.layout.kinds != self._layout.kinds or bool(parsed.classes) == self._poisson:
            raise InvalidParcel("a record is about other features or another target")
        if bool(parsed.basis) == self._poisson:
            raise InvalidParcel("a record is for another model")
        parsed.check(values)

    def fit(self, groups: Groups) -> Fit:
        records = parse_groups(groups)
        frame = self._frame_of(records)
        precision, shift = frame.natural(records)
        mode = Gaussian.from_natural(precision, shift)
        coefficients = Coefficients(frame.design, mode, frame.classes[1:] or ("",))
        quality, notes = _dispersion(frame, records) if self._poisson else ({}, ())
        separated, blamed = _separation(coefficients, frame)
        notes = frame.notes + notes + blamed
        if outdated := frame.outdated(records):
            notes += (f"the classes have changed, and {outdated} of the sites have yet to refresh",)
        posterior = GeneralisedPosterior(
            coefficients, frame.classes, frame.metric if separated else None
        )
        told = coefficients
        if len(shift) > _MOST_CORRELATED:
            told = replace(told, belief=Gaussian(mode.mean, np.diag(mode.covariance.diagonal())))
        return _Laplace(
            posterior,
            told,
            quality,
            notes,
            frame=frame,
            mode=mode,
            precision=precision,
            separated=separated,
        )

    def _own(self, frame: Frame) -> _Own:
        assert self._held is not None
        rows, moments, extent = self._held
        centre = moments.mean[:-1] * moments.layout.numeric
        to_own = frame.to_site(Header(moments.layout, self._classes, frame.classes), centre)
        assert to_own is not None
        design = Design.whole(moments.layout, centre)
        return _Own(rows, moments, extent, frame, self._half_life, design, to_own)

    def _frame_of(self, records: Records) -> Frame:
        """A refresh leaves a site's moments as they were, so most fits have the last frame."""
        described = [(header, header.described(values).tobytes()) for header, values in records]
        if self._framed is None or self._framed[0] != described:
            self._framed = described, Frame.of(self._layout, records)
        return self._framed[1]

    def _start(self, frame: Frame, resume: bool) -> np.ndarray:
        if resume and (last := self._last_point(frame)) is not None:
            return last
        flat = np.zeros(len(frame.prior))
        flat[0] = np.log(frame.moments.mean[-1] + 1 / frame.moments.weight) if self._poisson else 0
        return flat

    def _last_point(self, now: Frame) -> np.ndarray | None:
        """The point of the last expansion in the given frame, if that has the same terms."""
        if self._expanded_at is None:
            return None
        then, point = self._expanded_at
        if (then.design.terms, then.classes) != (now.design.terms, now.classes):
            return None
        return recentred(point, now.design.centre - then.design.centre)


def _extent(rows: Rows, moments: Moments) -> np.ndarray:
    ends: list[tuple[float, float]] = []
    for name, levels in moments.layout.features:
        column = feature_of(rows, name)
        ends += [(0, 1)] * len(levels or ()) if isinstance(column, Labels) else [_ends(column)]
    return np.asarray(np.abs(np.reshape(ends, (-1, 2)) - moments.mean[:-1, None]).max(axis=1))


def _ends(column: np.ndarray) -> tuple[float, float]:
    return column.min(), column.max()


def _mode(
    own: _Own, precision: np.ndarray, shift: np.ndarray, point: np.ndarray
) -> tuple[np.ndarray, Expansion]:
    """Newton's method on the likelihood times the cavity, halving any step that does not gain."""
    found = own.expansion(point)
    for _ in range(_MOST_NEWTON_STEPS):
        pull = shift - precision @ point
        curvature = precision + own.to_own.T @ found.curvature @ own.to_own
        newton = Gaussian.from_natural(curvature, own.to_own.T @ found.gradient + pull)
        step = newton.mean
        done = own.is_small(step, curvature, TOLERANCE / 10)
        if done or _is_rounding(4 * step, newton.covariance, curvature, point):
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


def _leap(own: _Own, point: np.ndarray, found: Expansion) -> tuple[np.ndarray, Expansion] | None:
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


def _is_rounding(
    step: np.ndarray, covariance: np.ndarray, precision: np.ndarray, point: np.ndarray
) -> bool:
    """Whether the step is within the error of solving for the mode in floating point."""
    error = 8 * np.finfo(float).eps * np.abs(covariance) @ (np.abs(precision) @ np.abs(point))
    return bool((np.abs(step) <= error).all())


def _dispersion(frame: Frame, records: Records) -> tuple[dict[str, float], tuple[str, ...]]:
    if (freedom := frame.moments.weight - len(frame.prior)) <= 0:
        return {}, ()
    dispersion = float(sum(header.misfits(values).sum() for header, values in records) / freedom)
    note = (
        f"the counts vary {dispersion:.1f} times more than a Poisson model allows, so its "
        f"intervals are {abs(dispersion) ** 0.5:.1f} times too narrow"
    )
    return {"dispersion": dispersion}, (note,) * bool(dispersion > 1.2 + 4 * np.sqrt(2 / freedom))


def _separation(coefficients: Coefficients, frame: Frame) -> tuple[bool, tuple[str, ...]]:
    """Whether an estimate would go on growing without the prior, and a note on the largest such."""
    belief = coefficients.belief
    sizes = np.abs(belief.mean) * np.sqrt(frame.metric.diagonal())
    held = np.abs(belief.covariance @ (frame.prior @ belief.mean)) > 0.01 * np.abs(belief.mean)
    held &= sizes > 4
    slopes = held & (np.arange(len(held)) % len(frame.design.terms) > 0)
    return bool(held.any()), tuple(
        f"{coefficients.names[position]} separates the target: its estimate is bounded only by the "
        "prior, and should not be read as an effect"
        for position in np.flatnonzero(slopes & (sizes > sizes[slopes].max(initial=0) / 4))
    )
