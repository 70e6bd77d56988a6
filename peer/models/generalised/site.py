"""A site's rows, and their log-likelihood to second order."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer.data.rows import Rows
from peer.models.design import Design, blocks, offsets_of, weights_of
from peer.models.generalised.records import Constants, Quadratic
from peer.models.likelihoods.base import Likelihood
from peer.models.moments import Moments
from peer.totals.cross_products import ILL_CONDITIONED
from peer.totals.double_double import DoubleDouble


@dataclass(frozen=True)
class Expansion:
    """At one point, over a site's principal axes."""

    at: np.ndarray
    log_likelihood: float
    score: np.ndarray
    information: np.ndarray
    chi_square: float


@dataclass(frozen=True)
class WeightedRows:
    """Numbers are centred at the site's means. Levels are not, so a rare one keeps its digits."""

    rows: Rows
    weights: np.ndarray
    moments: Moments

    @cached_property
    def design(self) -> Design:
        layout = self.moments.layout
        return Design.whole(layout, self.moments.mean[:-1] * layout.numeric)

    @cached_property
    def _axes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """To the principal axes of nearly collinear numbers, and back.

        Cross-products along those axes are as exact as a QR factor, and as cheap as any.
        """
        products = self.moments.products
        numeric = np.flatnonzero(self.moments.layout.numeric & products.varies[:-1])
        sd = np.sqrt(products.scatter.diagonal()[numeric])
        values, vectors = np.linalg.eigh(products.scatter[numeric][:, numeric] / sd / sd[:, None])
        if values.min(initial=1) > ILL_CONDITIONED:
            return None
        there, back = np.eye(len(self.design.terms)), np.eye(len(self.design.terms))
        block = np.ix_(1 + numeric, 1 + numeric)
        there[block], back[block] = vectors / sd[:, None], vectors.T * sd
        return there, back

    def on_axes(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients if self._axes is None else self._axes[1] @ coefficients

    def expand(self, likelihood: Likelihood, at: np.ndarray) -> Expansion:
        equations, width = likelihood.equations, len(self.design.terms)
        value, chi_square = 0.0, 0.0
        score, information = np.zeros((equations, width)), np.zeros((equations, width) * 2)
        for block in blocks(len(self.rows), width * equations + 1):
            some = self.rows[block]
            weights = self.weights[block] * weights_of(some)
            assert some.target is not None
            matrix, response = self.design.matrix(some), likelihood.response(some.target)
            matrix = matrix if self._axes is None else matrix @ self._axes[0]
            predictors = at.reshape(equations, width) @ matrix.T + offsets_of(some)
            mean = likelihood.mean(predictors)
            value += float(likelihood.log_likelihood(response, predictors, mean) @ weights)
            chi_square += float(likelihood.chi_square(response, mean) @ weights)
            score += (likelihood.score(response, mean) * weights) @ matrix
            for one in range(equations):
                working = likelihood.weights(mean, one) * weights
                products = (working[:, None] * matrix.T).reshape(-1, len(matrix)) @ matrix
                information[one:, :, one] += products.reshape(-1, width, width)
                information[one, :, one + 1 :] = information[one + 1 :, :, one].transpose(2, 0, 1)
        square = information.reshape(at.size, at.size)
        return Expansion(at, value, score.ravel(), (square + square.T) / 2, min(chi_square, 1e90))

    def about_origin(self, found: Expansion) -> Quadratic:
        shift = found.score + found.information @ found.at
        quadratic = Quadratic(DoubleDouble.of(found.information), DoubleDouble.of(shift))
        if self._axes is not None:
            quadratic = quadratic.transformed(self._axes[1])
        return quadratic.translated(self.design.centre)

    def constants(self, likelihood: Likelihood, found: Expansion) -> Constants:
        assert self.rows.target is not None
        weights = self.weights * weights_of(self.rows)
        kernel, whole = likelihood.saturated(self.rows.target)
        at_zero = found.log_likelihood - (found.score + found.information @ found.at / 2) @ found.at
        deviance = np.clip(2 * (np.sum(kernel * weights) - at_zero), -1e90, 1e90)
        outcome = weights @ likelihood.outcome(self.rows.target)
        return Constants(self.moments.rows, deviance, np.sum(whole * weights), outcome)

    def largest_move(self, step: np.ndarray) -> float:
        """A bound on how far a step on the axes moves any row's predictors."""
        moved = step.reshape(-1, len(self.design.terms))
        moved = moved if self._axes is None else moved @ self._axes[0].T
        slopes = moved[:, 1:]
        at_mean = moved[:, 0] + slopes @ (self.moments.mean[:-1] - self.design.centre)
        # The root of the sum of squares is the closer bound for correlated features.
        in_all = np.linalg.norm(slopes @ self._factor.T, axis=1)
        return float((np.abs(at_mean) + np.minimum(np.abs(slopes) @ self._extent, in_all)).max())

    @cached_property
    def _factor(self) -> np.ndarray:
        return self.moments.products.factor(np.arange(len(self.moments.layout.terms)))[:, 1:]

    @cached_property
    def _extent(self) -> np.ndarray:
        """The furthest that a row is from the mean, in each term."""
        ends: list[tuple[float, float]] = []
        layout = self.moments.layout
        for (positions, values), width in zip(
            layout.entries(self.rows), layout.widths, strict=True
        ):
            low, high = np.min(values), np.max(values)
            ends += [(min(low, 0), max(high, 0)) if np.ndim(positions) else (low, high)] * width
        distances = np.abs(np.reshape(ends, (-1, 2)) - self.moments.mean[:-1, None])
        return np.asarray(distances.max(axis=1))
