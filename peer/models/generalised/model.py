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
from peer.models.design import Design, Layout, used_levels
from peer.models.evidence import Evidence, Fit, Groups
from peer.models.generalised.frame import Frame
from peer.models.generalised.header import (
    Header,
    Records,
    log_sizes,
    parse_groups,
    parse_header,
)
from peer.models.generalised.newton import (
    TOLERANCE,
    OwnRows,
    extent_of,
    find_mode,
    is_rounding,
    leap,
)
from peer.models.generalised.posterior import GeneralisedPosterior
from peer.models.moments import Moments

# Rows that weigh less than 2^-this are let go, so that an endless stream takes bounded memory.
_HALF_LIVES = 40
# With more coefficients, a summary has their variances alone: one goes out after every round.
_MOST_CORRELATED = 10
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
        self._held = rows, moments, extent_of(rows, moments)
        sizes = log_sizes(rows, moments.layout, self._half_life)
        self._described = np.concatenate([moments.values(), sizes])

    def evidence(self, others: Groups) -> Evidence:
        assert self._held is not None
        moments, records = self._held[1], parse_groups(others)
        unexpanded = Header(moments.layout, self._classes, ()), self._described[None]
        frame = Frame.of(self._layout, [*records, unexpanded])
        own = self._own(frame)
        point, found = find_mode(own, *frame.natural(records), self._start(frame, bool(others)))
        if self._leaps < _MOST_LEAPS and (ahead := leap(own, point, found)):
            (point, found), self._leaps = ahead, self._leaps + 1
        self._expanded_at, self._curvature = (frame, point), found.curvature
        header = Header(moments.layout, self._classes, frame.classes)
        return header.record(self._described, found, own.to_own @ point)

    def is_stale(self, fit: Fit) -> bool:
        assert isinstance(fit, _Laplace)
        if (last := self._last_point(fit.frame)) is None:
            return True
        moved = fit.mode.mean - last
        if is_rounding(moved, fit.mode.covariance, fit.precision, last):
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

    def _own(self, frame: Frame) -> OwnRows:
        assert self._held is not None
        rows, moments, extent = self._held
        centre = moments.mean[:-1] * moments.layout.numeric
        to_own = frame.to_site(Header(moments.layout, self._classes, frame.classes), centre)
        assert to_own is not None
        design = Design.whole(moments.layout, centre)
        return OwnRows(rows, moments, extent, frame, self._half_life, design, to_own)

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
