"""How a linear model's addends, and a generalised one's, become Gram matrices in a frame."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np

from peer.models.design import Design, Layout
from peer.models.evidence import Fit
from peer.models.generalised.model import Laplace
from peer.models.generalised.records import Header, constants_of, parse_header
from peer.models.likelihoods.base import Dispersion
from peer.models.linear import parse_layout
from peer.models.moments import Moments
from peer.models.regression import RegressionPosterior
from peer.models.site_effects.reporting import OwnGram
from peer.models.site_effects.sums import Whitening
from peer.totals.double_double import DoubleDouble

# Noise under this share of the terms' sizes is rounding error, in which there is nothing to test.
_ROUNDING = 1e-13


class Family(Protocol):
    def frame(self, fit: Fit) -> Whitening | None:
        """None if the pooled fit has no residuals to test, or has a problem."""

    def intercept_rows(
        self, fit: Fit, frame: Whitening, header: str, addends: np.ndarray
    ) -> np.ndarray:
        """Of each site's Gram, from the high parts of the addends: much quicker than `gram`."""

    def gram(self, fit: Fit, frame: Whitening, header: str, addend: DoubleDouble) -> OwnGram: ...

    def has_one_class(self, header: str) -> bool: ...


@dataclass
class LeastSquares:
    weighted: bool
    _last: tuple[DoubleDouble, Moments, np.ndarray] | None = None

    def frame(self, fit: Fit) -> Whitening | None:
        pooled = fit.posterior
        assert isinstance(pooled, RegressionPosterior)
        coefficients, (noise, degrees) = pooled.coefficients, pooled.dispersion
        mean, size = coefficients.belief.mean, len(coefficients.names)
        signal = np.abs(np.linalg.solve(coefficients.belief.root, mean)).max() * noise**0.5
        sizes = np.abs(mean[1:]) @ np.abs(coefficients.design.centre) + signal
        if degrees <= 0 or fit.problems or noise**0.5 < _ROUNDING * sizes:
            return None
        prior = np.zeros((size + 1, size + 1))
        if np.isinf(degrees):
            return Whitening(pooled, prior, 0.0, 1e15, lambda *_: Dispersion(noise))
        return Whitening(pooled, prior, noise * degrees, degrees, pooled.likelihood.dispersion)

    def intercept_rows(
        self, fit: Fit, frame: Whitening, header: str, addends: np.ndarray
    ) -> np.ndarray:
        layout = parse_layout(header)
        # The first row of the folded cross-products follows the count of rows.
        sums = addends[:, 1 : len(layout.terms) + 3]
        return self._in_frame(frame, layout, sums)[:, None]

    def gram(self, fit: Fit, frame: Whitening, header: str, addend: DoubleDouble) -> OwnGram:
        if self._last is None or self._last[0] is not addend:
            moments = Moments.read(parse_layout(header), addend)
            factor = moments.products.factor(np.arange(len(moments.mean)))
            factor[:, 1:] += factor[:, :1] * moments.mean
            self._last = addend, moments, factor
        _, moments, factor = self._last
        rows = self._in_frame(frame, moments.layout, factor)
        return OwnGram(rows.T @ rows, moments.rows if self.weighted else moments.weight)

    def has_one_class(self, header: str) -> bool:
        return False

    def _in_frame(self, frame: Whitening, layout: Layout, rows: np.ndarray) -> np.ndarray:
        """Of rows over 1, the layout's terms and the target."""
        coefficients = frame.pooled.coefficients
        terms = _centred(coefficients.design, layout, rows[:, :-1])
        return np.column_stack([terms @ frame.root, rows[:, -1] - terms @ coefficients.belief.mean])


class Expansions:
    def frame(self, fit: Fit) -> Whitening | None:
        assert isinstance(fit, Laplace)
        pooled, prior = fit.posterior, fit.coordinates.prior
        degrees = fit.coordinates.moments.weight - len(prior)
        if degrees <= 0 or fit.problems or pooled.dispersion.value < _ROUNDING:
            return None
        chi_square = fit.quality.get("dispersion", 0.0) * degrees
        gram = in_frame(fit, prior, np.zeros(len(prior)), 0.0)
        gram[-1, -1] = 0.0
        return Whitening(pooled, gram, chi_square, degrees, pooled.likelihood.dispersion)

    def intercept_rows(
        self, fit: Fit, frame: Whitening, header: str, addends: np.ndarray
    ) -> np.ndarray:
        assert isinstance(fit, Laplace)
        parsed, coefficients = parse_header(header), frame.pooled.coefficients
        equations = fit.coordinates.equations
        if parsed.basis != fit.coordinates.classes:
            grams = (self.gram(fit, frame, header, DoubleDouble.of(each)) for each in addends)
            return np.array([frame.intercepts.T @ each.gram[:-1] for each in grams])
        rows, shifts = _intercept_places(header, addends.shape[1])
        sums = addends[:, rows].reshape(-1, len(parsed.layout.terms) + 1)
        terms = _centred(coefficients.design, parsed.layout, sums).reshape(
            len(addends), equations, -1
        )
        scores = addends[:, shifts] - terms @ coefficients.belief.mean
        return np.concatenate([terms @ frame.root, scores[..., None]], axis=-1)

    def gram(self, fit: Fit, frame: Whitening, header: str, addend: DoubleDouble) -> OwnGram:
        parsed = parse_header(header)
        weight = Moments.read(parsed.layout, addend).weight
        return OwnGram(self.total(fit, [(parsed, addend)]), weight)

    def total(self, fit: Fit, totals: list[tuple[Header, DoubleDouble]]) -> np.ndarray:
        assert isinstance(fit, Laplace)
        precision, shift = fit.coordinates.natural(totals)
        precision -= fit.coordinates.prior
        return in_frame(fit, precision, shift, constants_of(totals).deviance)

    def has_one_class(self, header: str) -> bool:
        return len(parse_header(header).classes) == 1


def in_frame(
    fit: Laplace, information: np.ndarray, shift: np.ndarray, deviance: float
) -> np.ndarray:
    """The Gram of a quadratic in the pooled coordinates, which has this deviance at zero."""
    root, gram = fit.mode.root, np.zeros((len(shift) + 1,) * 2)
    score = shift - information @ fit.mode.mean
    gram[-1, -1] = deviance - (shift + score) @ fit.mode.mean
    gram[:-1, :-1] = root.T @ information @ root
    gram[:-1, -1] = gram[-1, :-1] = score @ root
    return gram


def _centred(design: Design, layout: Layout, sums: np.ndarray) -> np.ndarray:
    """From sums of 1 and a site's terms to those of the design's."""
    wide = np.zeros((len(sums), len(design.layout.terms)))
    wide[:, layout.positions_in(design.layout)] = sums[:, 1:]
    return np.column_stack([sums[:, 0], wide[:, design.kept] - sums[:, :1] * design.centre])


@lru_cache(maxsize=256)
def _intercept_places(header: str, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Where an addend has the intercepts' rows of the precision, and their shifts."""
    parsed = parse_header(header)
    places, width = (
        parsed.expansion(DoubleDouble.of(np.arange(length))),
        len(parsed.layout.terms) + 1,
    )
    return places.precision.high[::width].astype(int), places.shift.high[::width].astype(int)
