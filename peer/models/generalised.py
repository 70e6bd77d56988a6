"""Logistic and Poisson regression on evidence records, by Laplace propagation.

A site's record holds its moments and the second-order expansion of its log-likelihood, at the mode
of that likelihood times the cavity: the prior and the other sites' expansions. Once every site
expands at the same point, that point is the pooled mode and the sum is the Laplace approximation.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from peer.beliefs.gaussian import Gaussian, fold, folded_size, unfold
from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Labels, Rows, concatenate, merge_levels
from peer.models.coefficients import Coefficients, recentred
from peer.models.design import Design, Layout, used_levels
from peer.models.evidence import Evidence, Fit, Groups
from peer.models.generalised_posterior import GeneralisedPosterior
from peer.models.likelihoods import Expansion, expand
from peer.models.moments import Moments, check_values, means_of, merge, values_size

# On the log-odds or log-rate, for the intercept at the mean and for one sd of a feature.
PRIOR_SD = 100.0
# A site is expanded again when the posterior has moved this many sds from its point.
STALE_SDS = 0.01
_MOST_NEWTON_STEPS = 50


@dataclass(frozen=True)
class _Header:
    """After the moments come the misfit, the shift and the folded curvature, for `basis`."""

    layout: Layout
    classes: tuple[str, ...]  # of this site's rows
    basis: tuple[str, ...]  # all the classes that the site knew of

    @property
    def size(self) -> int:
        return _equations(self.basis) * (len(self.layout.terms) + 1)


@lru_cache(maxsize=1024)
def _parse(header: str) -> _Header:
    try:
        features, classes, basis = json.loads(header)
        return _Header(Layout.from_json(features), merge_levels([classes]), merge_levels([basis]))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidParcel("a record's header is malformed") from error


@dataclass(frozen=True)
class _Frame:
    """What the sites' moments decide: the coefficients that there are, and their prior."""

    moments: Moments
    design: Design
    classes: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def prior(self) -> np.ndarray:
        scale = np.append(1, self.moments.scale[self.design.kept])
        return np.tile((scale / PRIOR_SD) ** 2, _equations(self.classes))

    def to_sites(self, layout: Layout, centres: np.ndarray) -> np.ndarray:
        """For sites with this layout, the matrices from these coefficients to each site's own."""
        positions, kept = layout.positions_in(self.design.layout), self.design.kept
        wide = np.zeros((len(centres), len(self.design.layout.terms)))
        wide[:, positions] = centres
        maps = np.zeros((len(centres), len(positions) + 1, len(kept) + 1))
        maps[:, 0, 0], maps[:, 0, 1:] = 1, wide[:, kept] - self.design.centre
        maps[:, 1:, 1:] = positions[:, None] == kept
        equations = _equations(self.classes)
        return maps if equations == 1 else np.kron(np.eye(equations), maps)

    def natural(self, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
        """Precision and shift of the prior and of those expansions that are for these classes."""
        precision, shift = np.diag(self.prior), np.zeros(len(self.prior))
        for text, values in groups.items():
            header = _parse(text)
            if _folded(header.basis) == _folded(self.classes):
                maps = self.to_sites(header.layout, means_of(header.layout, values)[:, :-1])
                start = values_size(header.layout) + 1
                curvatures = unfold(values[:, start + header.size :], header.size)
                stacked = maps.reshape(-1, len(shift))
                precision += stacked.T @ (curvatures @ maps).reshape(stacked.shape)
                shift += values[:, start : start + header.size].ravel() @ stacked
        return precision, shift


class Generalised:
    def __init__(self, layout: Layout, poisson: bool, half_life: float | None = None) -> None:
        self._layout = layout
        self._poisson = poisson
        self._half_life = half_life
        self._own: tuple[Rows, Moments] | None = None
        self._expanded_at: tuple[_Frame, np.ndarray] | None = None

    def add(self, rows: Rows) -> None:
        moments = Moments.of(rows, self._half_life)
        if self._own is not None:
            rows = concatenate([self._own[0], rows])
            moments = self._own[1].followed_by(moments, self._half_life)
        self._own = rows, moments

    def evidence(self, others: Groups) -> Evidence:
        assert self._own is not None
        rows, moments = self._own
        classes = used_levels(rows.target) if isinstance(rows.target, Labels) else ()
        sites = [*_sites(others), (_Header(moments.layout, classes, ()), moments.values()[None])]
        frame, design = self._frame(sites), Design.whole(moments.layout, moments.mean[:-1])
        to_own = frame.to_sites(moments.layout, design.centre[None])[0]
        shape = _equations(frame.classes), len(design.terms)

        def likelihood(point: np.ndarray) -> Expansion:
            at = (to_own @ point).reshape(shape)
            return expand(rows, design, frame.classes, at, self._half_life)

        point, found = _mode(likelihood, to_own, *frame.natural(others), self._start(frame))
        self._expanded_at = frame, point
        shift = found.gradient + found.curvature @ (to_own @ point)
        values = [moments.values(), [found.misfit], shift, fold(found.curvature)]
        header = json.dumps([moments.layout.to_json(), classes, frame.classes])
        return Evidence(header, np.concatenate(values))

    def _start(self, frame: _Frame) -> np.ndarray:
        flat = np.zeros(len(frame.prior))
        flat[0] = np.log(frame.moments.mean[-1] + 1 / frame.moments.weight) if self._poisson else 0
        last = self._last_point(frame.design, frame.classes)
        return flat if last is None else last

    def _last_point(self, design: Design, classes: tuple[str, ...]) -> np.ndarray | None:
        """The point of the last expansion in the given coordinates, if they have the same terms."""
        if self._expanded_at is None:
            return None
        frame, point = self._expanded_at
        if (frame.design.terms, frame.classes) != (design.terms, classes):
            return None
        return recentred(point, design.centre - frame.design.centre)

    def is_stale(self, fit: Fit) -> bool:
        assert isinstance(fit.posterior, GeneralisedPosterior)
        coefficients = fit.posterior.coefficients
        last = self._last_point(coefficients.design, fit.posterior.classes)
        if last is None:
            return True
        moved = np.linalg.solve(coefficients.belief.root, coefficients.belief.mean - last)
        return bool(moved @ moved > STALE_SDS**2)

    def check(self, header: str, values: np.ndarray) -> None:
        parsed = _parse(header)
        if parsed.layout.kinds != self._layout.kinds or bool(parsed.classes) == self._poisson:
            raise InvalidParcel("a record is about other features or another target")
        start, size = values_size(parsed.layout), parsed.size
        if values.shape[1] != start + 1 + size + folded_size(size):
            raise InvalidParcel("a record has the wrong length")
        check_values(parsed.layout, values[:, :start])
        if (np.einsum("sii->si", unfold(values[:, start + 1 + size :], size)) < 0).any():
            raise InvalidParcel("a record has a negative precision")

    def fit(self, groups: Groups) -> Fit:
        frame = self._frame(_sites(groups))
        belief = Gaussian.from_natural(*frame.natural(groups))
        coefficients = Coefficients(frame.design, belief, frame.classes[1:] or ("",))
        quality, notes = {}, frame.notes + _separation(coefficients, frame.prior)
        if self._poisson and (freedom := frame.moments.weight - len(belief.mean)) > 0:
            misfit = sum(
                values[:, values_size(header.layout)].sum() for header, values in _sites(groups)
            )
            quality["dispersion"] = dispersion = float(misfit / freedom)
            if dispersion > 1.2 + 4 * np.sqrt(2 / freedom):
                notes += (
                    f"the counts vary {dispersion:.1f} times more than a Poisson model allows, so "
                    f"its intervals are {dispersion**0.5:.1f} times too narrow",
                )
        return Fit(GeneralisedPosterior(coefficients, frame.classes), coefficients, quality, notes)

    def _frame(self, sites: list[tuple[_Header, np.ndarray]]) -> _Frame:
        moments = merge(self._layout, [(header.layout, values) for header, values in sites])
        design, notes = moments.design()
        classes = merge_levels([header.classes for header, _ in sites])
        if len(classes) == 1:
            notes += (f"every row has the class {classes[0]}, so there is nothing to tell apart",)
            classes += (f"{classes[0]} (any other class)",)
        return _Frame(moments, design, classes, notes)


def _sites(groups: Groups) -> list[tuple[_Header, np.ndarray]]:
    return [(_parse(header), values) for header, values in groups.items()]


def _equations(classes: tuple[str, ...]) -> int:
    return max(len(classes) - 1, 1)


def _folded(classes: tuple[str, ...]) -> list[str]:
    return [name.casefold() for name in classes]


def _mode(
    likelihood: Callable[[np.ndarray], Expansion],
    to_own: np.ndarray,
    precision: np.ndarray,
    shift: np.ndarray,
    point: np.ndarray,
) -> tuple[np.ndarray, Expansion]:
    """Newton's method on the likelihood times the cavity, halving any step that does not gain."""
    found = likelihood(point)
    for _ in range(_MOST_NEWTON_STEPS):
        pull = shift - precision @ point
        gradient = to_own.T @ found.gradient + pull
        step = Gaussian.from_natural(precision + to_own.T @ found.curvature @ to_own, gradient).mean
        if step @ gradient < (STALE_SDS / 10) ** 2:
            break
        # So close to the mode that the gain could be lost in rounding, the full step is safe.
        near = step @ gradient < STALE_SDS**2
        for _ in range(60):
            tried = likelihood(point + step)
            if near or tried.value - found.value + step @ (pull - precision @ step / 2) >= 0:
                break
            step = step / 2
        point, found = point + step, tried
    return point, found


def _separation(coefficients: Coefficients, prior: np.ndarray) -> tuple[str, ...]:
    """Names what the prior alone holds back: without it the estimate would go on growing."""
    belief = coefficients.belief
    sizes = np.abs(belief.mean) * np.sqrt(prior) * PRIOR_SD
    held = np.abs(belief.covariance @ (prior * belief.mean)) > 0.01 * np.abs(belief.mean)
    held &= (sizes > 4) & (np.arange(len(held)) % len(coefficients.design.terms) > 0)
    return tuple(
        f"{coefficients.names[position]} separates the target: its estimate is bounded only by the "
        "prior, and should not be read as an effect"
        for position in np.flatnonzero(held & (sizes > sizes[held].max(initial=0) / 4))
    )
