"""What the sites' intercepts need of the rows, as sums over sites.

To second order a site's log-likelihood is a Gram matrix over the terms and, last, the working
residual. Its intercept touches only the site's weight w and its weighted means. Integrating it out,
with a variance of `ratio` times the dispersion, leaves those means the weight w / (1 + ratio w).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from peer.beliefs.gaussian import fold, folded_size, unfold
from peer.models.likelihoods.base import Dispersion
from peer.models.regression import RegressionPosterior

# A site whose outcomes are certain has a weight that rounds to nothing.
_LEAST_WEIGHT = 1e-12


@dataclass(frozen=True)
class Whitening:
    """Coordinates in which the pooled posterior is the standard normal, at a dispersion of 1."""

    pooled: RegressionPosterior
    prior: np.ndarray  # as a Gram matrix
    chi_square: float  # Pearson's, of the pooled fit
    degrees: float  # its residual degrees of freedom
    dispersion: Callable[[float, float], Dispersion]  # from such a pair

    @cached_property
    def root(self) -> np.ndarray:
        """From these coordinates to the design's coefficients."""
        return np.asarray(self.pooled.coefficients.belief.root / self.pooled.dispersion.value**0.5)

    @cached_property
    def intercepts(self) -> np.ndarray:
        """A column for each equation: the step that adds 1 to its intercept."""
        width = len(self.pooled.coefficients.design.terms)
        return np.linalg.solve(self.root, np.eye(len(self.root))[:, ::width])

    @property
    def gram(self) -> np.ndarray:
        """Of all sites at the pooled mode, without the prior."""
        return np.asarray(np.diag([*[1.0] * len(self.root), self.chi_square]) - self.prior)


@dataclass(frozen=True)
class SiteMeans:
    """One row a site. With more than two classes, one for each principal axis of its intercepts."""

    weights: np.ndarray
    means: np.ndarray

    @classmethod
    def of(cls, frame: Whitening, sums: np.ndarray) -> SiteMeans:
        """`sums`, of shape (sites, equations, size + 1), are the intercepts' rows of each Gram."""
        weights = sums[..., :-1] @ frame.intercepts
        if sums.shape[1] > 1:
            weights, vectors = np.linalg.eigh(weights)
            sums = vectors.mT @ sums
        weights = np.maximum(weights.ravel(), _LEAST_WEIGHT)
        return cls(weights, sums.reshape(len(weights), -1) / weights[:, None])

    @classmethod
    def of_gram(cls, frame: Whitening, gram: np.ndarray) -> SiteMeans:
        return cls.of(frame, (frame.intercepts.T @ gram[:-1])[None])

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        return np.asarray((self.means.T * weights[..., None, :]) @ self.means)

    def shrunk(self, ratio: float) -> np.ndarray:
        return np.asarray(self.weights / (1 + ratio * self.weights))


@dataclass(frozen=True)
class Sums:
    gram: np.ndarray
    # The cross-products of the sites' means under w, and under the shrunk weight to powers 1 to 3.
    between: np.ndarray
    # The sums of the shrunk weights to the powers 0 to 2, of log(1 + ratio w), and of the squared
    # lengths of the terms' means under the second power.
    traces: np.ndarray
    TRACES: ClassVar[int] = 5
    # Of expansions at each site's own intercept, whose Gram ends with the deviance: Pearson's
    # chi-square and the saturated log-likelihood. Otherwise it is empty.
    constants: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(
        cls, gram: np.ndarray, sites: SiteMeans, ratio: float, constants: Sequence[float] = ()
    ) -> Sums:
        powers = sites.shrunk(ratio) ** np.arange(4)[:, None]
        between = sites.weighted(np.vstack([sites.weights, powers[1:]]))
        more = np.log1p(ratio * sites.weights).sum(), between[2, :-1, :-1].trace()
        traces = np.append(powers[:3].sum(axis=1), more)
        return cls(gram, between, traces, np.array(constants, dtype=float))

    @classmethod
    def beside_the_rest(cls, frame: Whitening, own: np.ndarray | None, sites: float) -> Sums:
        """From the pooled fit and one site's `own` Gram, if the others share an intercept."""
        grams = np.array([frame.gram] if own is None else [own, frame.gram - own])
        sums = cls.of(frame.gram, SiteMeans.of(frame, frame.intercepts.T @ grams[:, :-1]), 0.0)
        sums.traces[0] = sites * frame.intercepts.shape[1]
        return sums

    @property
    def within(self) -> np.ndarray:
        return np.asarray(self.gram - self.between[0])

    def flat(self) -> np.ndarray:
        """The matrices are symmetric, so half of each will do."""
        squares = fold(np.concatenate([self.gram[None], self.between]))
        return np.concatenate([squares.ravel(), self.traces, self.constants])

    @classmethod
    def unflat(cls, flat: np.ndarray, size: int) -> Sums:
        end = 5 * folded_size(size + 1)
        squares = unfold(flat[:end].reshape(5, -1), size + 1)
        return cls(squares[0], squares[1:], *np.split(flat[end:], [cls.TRACES]))


def scores_of(gram: np.ndarray, site: SiteMeans, ratio: float, point: np.ndarray) -> np.ndarray:
    """A site's, within and between sites. Their outer product is its term of the sandwich."""
    residual = np.append(-point, 1)
    within, between = gram - site.weighted(site.weights), site.weighted(site.shrunk(ratio))
    return np.append(within[:-1] @ residual, between[:-1] @ residual)
