"""Secret noise in a site's sums, for a study in which some site's rows cannot pass the guard alone.

The pooled cross-products less those within sites are the products of the sites' means, which few
sites do not hide. So every site perturbs both parts, since one site's exact sums and the total
would give the other's. Within the site, rows get random weights with a mean of 1, as in the
Bayesian bootstrap. Its means get the noise of a few rows, and a weight that allows for that.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from peer.data.rows import Rows
from peer.data.shards import digest
from peer.models.design import blocks, offsets_of, weights_of
from peer.models.moments import row_weights
from peer.models.site_effects.sums import SiteMeans, Whitening
from peer.seeds import secret_generator
from peer.totals.guard import DEFAULT_FLOOR, Guard


@dataclass(frozen=True)
class OwnNoise:
    """Unknown to other sites, and the same again for the same rows, so repeats show no more."""

    rows: Rows
    guard: Guard
    secret: str = field(repr=False)

    @cached_property
    def is_needed(self) -> bool:
        return self.guard.objection(self.rows) is not None

    @property
    def floor(self) -> int:
        return max(self.guard.min_rows, DEFAULT_FLOOR)

    def random(self, *purpose: object) -> np.random.Generator:
        return secret_generator(self._secret, purpose)

    @cached_property
    def _secret(self) -> str:
        return digest(self.rows) + self.secret


@dataclass(frozen=True)
class Blur:
    """`sites` and `rows` are the network's. `has_counts` if the target is of events."""

    own: OwnNoise
    frame: Whitening
    sites: int
    rows: float
    has_counts: bool

    @cached_property
    def _weight(self) -> float:
        """Of all rows."""
        return float(np.square(self.frame.intercepts).sum() / self.frame.intercepts.shape[1])

    @cached_property
    def _hiding(self) -> float:
        """The weight of the rows, or events, that the noise is worth. It hides their number too."""
        row = max(self._weight / self.rows, self.has_counts)
        return float(self.own.floor * row * self.own.random("size").uniform(1, 3))

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        design, rows = self.frame.pooled.coefficients.design, self.own.rows
        return ((at, design.matrix(rows[at])) for at in blocks(len(rows), len(design.terms)))

    @cached_property
    def _variances(self) -> np.ndarray:
        """By leverage, so that each term, however rare, has the noise of `floor` rows."""
        root = self.frame.root
        lengths = np.concatenate([np.square(each @ root).sum(axis=1) for _, each in self._blocks()])
        share = len(root) / len(lengths) / max(self.sites - 1, 1)
        leverages = np.maximum(lengths * self._weight / self.rows, share)
        return np.asarray(np.minimum(self.own.floor * leverages, 1))

    @cached_property
    def weights(self) -> np.ndarray:
        return self.own.random("weights").gamma(1 / self._variances, self._variances)

    def least_squares(self) -> np.ndarray:
        """A linear model's Gram under those weights."""
        rows, mean = self.own.rows, self.frame.pooled.coefficients.belief.mean
        weights = self.weights * weights_of(rows) * row_weights(len(rows), self.own.guard.half_life)
        target, gram = np.asarray(rows.target) - offsets_of(rows), np.zeros((len(mean) + 1,) * 2)
        for at, matrix in self._blocks():
            part = np.column_stack([matrix @ self.frame.root, target[at] - matrix @ mean])
            gram += (part.T * weights[at]) @ part
        return gram

    def means(
        self, exact: SiteMeans, point: np.ndarray, dispersion: float, purpose: object
    ) -> SiteMeans:
        """The noise in the terms moves them along the regression at `point`, so as to bias none."""
        weight, terms, target = exact.weights[0], exact.means[0, :-1], exact.means[0, -1]
        intercept, (of_terms, of_target, blurred) = self.frame.intercepts[:, 0], self._of(weight)
        noise = self.own.random("means", purpose).normal(size=len(terms) + 1)
        across = noise[:-1] - intercept * (noise[:-1] @ intercept) / self._weight
        moved = self._without_rare(terms + across * of_terms**0.5)
        target += (moved - terms) @ point + noise[-1] * (of_target * dispersion) ** 0.5
        return SiteMeans(np.array([blurred]), np.append(moved, target)[None])

    def _of(self, weight: float) -> tuple[float, float, float]:
        """The variances of the noise in a site's terms and target, and the weight that is left.

        Only the target's mean depends on the events, so the terms get the noise of mere rows.
        """
        variance, row = self._hiding / weight**2, self._weight / self.rows
        of_terms = variance * row / max(row, self.has_counts) / self._weight
        return of_terms, variance, 1 / ((1 + self._variances.mean()) / weight + variance)

    def false_information(self, exact: SiteMeans, ratio: float) -> float:
        """What the noise in the terms seems to tell of each slope, times a secret factor."""
        of_terms, _, weight = self._of(float(exact.weights[0]))
        factor = self.own.random("information").gamma(10, 0.1) * self._has_means
        return float(of_terms * weight / (1 + ratio * weight) * factor)

    @property
    def _has_means(self) -> bool:
        return len(self.own.rows) >= 2 * self.own.floor

    def _without_rare(self, terms: np.ndarray) -> np.ndarray:
        """Noise cannot hide a rare value, so that is left out. A constant term gets no noise."""
        if not self._has_means:
            return self.frame.intercepts[:, 0] / self._weight
        usual = np.median(next(self._blocks())[1], axis=0)
        others = sum((matrix != usual).sum(axis=0) for _, matrix in self._blocks())
        means = np.linalg.solve(self.frame.root.T, terms)
        return np.asarray(np.where(others < self.own.floor, usual, means) @ self.frame.root)

    def added_variances(self, exact: SiteMeans, influence: np.ndarray) -> np.ndarray:
        """What the rows' weights add to the variance of `influence` times the scores within sites.

        In units of the dispersion. Each has a secret factor, so as to be no exact equation.
        """
        lengths = (
            np.square((matrix @ self.frame.root - exact.means[0, :-1]) @ influence.T).T
            @ self._variances[at]
            for at, matrix in self._blocks()
        )
        factors = self.own.random("variances").gamma(10, 0.1, len(influence))
        return np.asarray(sum(lengths) * factors * exact.weights[0] / len(self.own.rows))

    def intercept(
        self, exact: SiteMeans, point: np.ndarray, ratio: float, dispersion: float
    ) -> list[float]:
        """The site's score for the average intercept, its information, and its noise's variance.

        That is one equation, whose noise of `floor` rows the sites can share between them.
        """
        random, row = self.own.random("intercept"), self._weight / self.rows
        variance = self.own.floor * row / (1 + ratio * row) ** 2 / max(self.sites - 1, 1)
        weight = float(exact.shrunk(ratio)[0]) * random.gamma(100, 0.01)
        score = weight * float(exact.means[0] @ np.append(-point, 1))
        return [score + random.normal(0, (variance * dispersion) ** 0.5), weight, variance]

    def scores(self, dispersion: float) -> np.ndarray:
        """For a site's term of the sandwich. With more sites than terms they hide each other."""
        size = len(self.frame.root)
        variance = self._hiding / self._weight * min(size / max(self.sites - 1, 1), 1) * dispersion
        return self.own.random("scores").normal(0, variance**0.5, size)
