"""A site's check of its own rows against the rest of the network: its Gram against the total."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from peer.models.likelihoods.base import Dispersion
from peer.models.site_effects.estimation import Within, tail
from peer.models.site_effects.sums import SiteMeans, Sums

# Every site checks, and on a stream again and again.
_LEVEL = 1e-6
# With fewer rows the chi-square approximation fails so far out in its tail.
_LEAST_ROWS = 20
# Slopes of its own must explain this much of the site's chi-square, which is about 1 a row.
_MATERIAL_SHARE = 0.05
# An intercept or a noise sd that is out by this many noise sds, log-odds or times.
_MATERIAL_SIZE = 2.0
_ROUNDING = 1e-10


def explained(gram: np.ndarray, site: SiteMeans) -> float:
    """By a site's own slopes. The sum over sites shows how much all the slopes differ."""
    return _explained(gram - site.weighted(site.weights))[0]


@dataclass(frozen=True)
class Check:
    """`all_explained` gives the sum of `explained` over the sites, and may take a while."""

    within: Within
    dispersion: Dispersion
    gram: np.ndarray
    site: SiteMeans
    rows: float
    all_explained: Callable[[], float]
    masked: bool  # the note then has no number, as all members read it

    def conflict(self) -> str | None:
        """What is amiss, as the end of a sentence about the site."""
        if self.rows < _LEAST_ROWS or self.within.frame.degrees < self.rows:
            return None
        own = self.gram - self.site.weighted(self.site.weights)
        return self._slopes(own) or self._noise(own) or self._level()

    def _slopes(self, own: np.ndarray) -> str | None:
        """Chow's test, in the directions in which both the site's rows and the others' vary."""
        information, inverse = own[:-1, :-1], self.within.covariance
        score = own[:-1, -1] - information @ self.within.point
        variance = information - information @ inverse @ information
        statistic, degrees = _quadratic_form(variance, score)
        material = statistic > _MATERIAL_SHARE * self.rows * self.dispersion.value
        if not (material and tail(statistic, degrees, self.dispersion) < _LEVEL):
            return None
        # A faulty site pulls the rest away from every sound one, but accounts for most of the harm.
        whole = self.all_explained() - self.within.point @ self.within.gram[:-1, -1]
        if statistic < whole * min(0.6, 3 / self.within.sums.traces[0]):
            return None
        back = np.linalg.inv(self.within.frame.root)
        variances = ((variance @ back) * back).sum(axis=0)
        usable = variances > _ROUNDING * np.square(back).sum(axis=0)
        squares = np.where(usable, (score @ back) ** 2, 0) / np.where(usable, variances, 1)
        term = self.within.frame.pooled.coefficients.names[int(squares.argmax())]
        return f"has other slopes than the rest of the network, most of all for {term}"

    def _noise(self, own: np.ndarray) -> str | None:
        if np.isinf(self.dispersion.degrees_of_freedom):
            return None
        # Each side has slopes of its own, so that a third site's fault cannot count as noise.
        (fitted, rank), rest = _explained(own), self.within.sums.within - own
        squares, degrees = own[-1, -1] - fitted, self.rows - 1 - rank
        left = self.within.frame.degrees - self.within.degrees - self.rows + 1
        if min(degrees, left) < 1 or squares / degrees < self.within.dispersion.value:
            return None
        others = max(rest[-1, -1] - _explained(rest)[0], 1e-12 * squares) / left
        if (times := (squares / degrees / others) ** 0.5) < _MATERIAL_SIZE:
            return None
        if tail(squares, degrees, Dispersion(others, left)) >= _LEVEL:
            return None
        much = "far more noise than" if self.masked else f"{times:.2g} times the noise of"
        return f"has {much} the rest of the network"

    def _level(self) -> str | None:
        """Flags an outlying intercept, but only if the other sites' intercepts agree."""
        frame, sums = self.within.frame, self.within.sums
        if self.within.degrees < 3 or tail(self.within.explained, 1, self.dispersion) >= _LEVEL:
            return None
        gram, mean = sums.gram - self.gram, self.site.means[0]
        pooled = gram + frame.prior
        covariance = np.linalg.pinv(pooled[:-1, :-1], _ROUNDING, hermitian=True)
        point = covariance @ pooled[:-1, -1]
        gap = mean[-1] - mean[:-1] @ point
        square = gap**2 / (1 / self.site.weights[0] + mean[:-1] @ covariance @ mean[:-1])
        small = gap**2 < _MATERIAL_SIZE**2 * self.dispersion.value
        if small or tail(square, 1, self.dispersion) >= _LEVEL:
            return None
        between = sums.between - self.site.weighted(self.site.weights)
        rest = Within(frame, Sums(gram, between, sums.traces - 1))
        differ = rest.explained - point @ pooled[:-1, -1]
        if rest.degrees < 2 or tail(differ, rest.degrees, self.dispersion) < 1e-4:
            return None
        side = "above" if gap > 0 else "below"
        far = "far" if self.masked else f"{abs(gap):.3g}"
        return f"has an intercept {far} {side} that of the other sites, which agree"


def _explained(within: np.ndarray) -> tuple[float, int]:
    return _quadratic_form(within[:-1, :-1], within[:-1, -1])


def _quadratic_form(matrix: np.ndarray, vector: np.ndarray) -> tuple[float, int]:
    """Under the pseudo-inverse, and its rank."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > _ROUNDING
    return float(((vector @ vectors[:, kept]) ** 2 / values[kept]).sum()), int(kept.sum())
