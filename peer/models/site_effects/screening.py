"""The first stage of site effects: a few numbers that tell whether more need be summed at all.

Free intercepts explain between Q and Q / (1 - s) of the residuals. Q is the weighted sum of the
sites' squared mean residuals, and s the largest share of any term's variance that is between sites.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from peer.models.site_effects.blurring import OwnNoise
from peer.models.site_effects.conflicts import explained
from peer.models.site_effects.estimation import MATERIAL, Criteria, Search, tail
from peer.models.site_effects.sums import SiteMeans, Whitening

# The sd, in units of chi-square, of the noise of all sites but one if none passes the guard alone.
_NOISE = 2.0


class Screen(NamedTuple):
    """Sums over sites."""

    rows: float
    sites: float
    guarded: float  # the sites whose guard is on
    small: float  # those whose rows do not pass it alone
    one_class: float  # the rows of sites with one class
    squares: float  # Q
    between: float  # the shares of all terms' variances that are between sites, on whitened axes
    explained: float  # by each site's own slopes

    @classmethod
    def of(
        cls, frame: Whitening, gram: np.ndarray, rows: int, one_class: bool, rules: Criteria
    ) -> Screen:
        site = SiteMeans.of_gram(frame, gram)
        products = site.weighted(site.weights)
        axes = np.linalg.qr(frame.intercepts)[0]
        between = products[:-1, :-1].trace() - (axes.T @ products[:-1, :-1] @ axes).trace()
        counts = rows, 1, rules.guard.is_on, 0, rows * one_class
        return cls(*counts, products[-1, -1], between, explained(gram, site))

    def blurred(self, own: OwnNoise, frame: Whitening, weight: float, members: int) -> Screen:
        """Each sum is an equation about a small site's few rows, unless the site adds noise."""
        noise = own.random("screen").normal(size=4)
        noise[1:3] *= _NOISE / max(members - 1, 1) ** 0.5
        dispersion = frame.pooled.dispersion.value
        leverage = len(frame.root) * weight / self.rows / np.square(frame.intercepts).sum()
        return self._replace(
            small=1,
            one_class=self.one_class + noise[0] * own.floor,
            squares=self.squares + noise[1] * dispersion,
            between=self.between + noise[2] * leverage,
            explained=self.explained + noise[3] * own.floor * dispersion,
        )

    @property
    def has_one_class(self) -> bool:
        """Whether most rows are at such sites."""
        return self.one_class > self.rows / 2

    def search(self, frame: Whitening, rules: Criteria) -> Search:
        """Done, with the pooled fit, if the exact test could not end otherwise."""
        equations, size = frame.pooled.likelihood.equations, len(frame.root)
        if rules.asked == "none" or self.sites < 2:
            return Search("none", done=True)
        if not self.guarded:
            return Search()
        most, dispersion = (self.sites - 1) * equations, frame.pooled.dispersion
        degrees = most - max(self.between, 0)  # the mean of Q
        is_testable = degrees > 0.1 and most < frame.degrees
        p_value = tail(self.squares, degrees, dispersion) if is_testable else -1.0
        pooled = Search("none", p_value=p_value, done=True)
        if equations > 1 or (self.has_one_class and rules.asked == "auto"):
            return pooled
        # What chance puts between sites is spread over all terms, up to the Marchenko-Pastur edge.
        chance, edge = most * (size - 1) / self.rows, (most**0.5 + size**0.5) ** 2 / self.rows
        share = min(max(self.between, 0), max(self.between - chance, 0) + edge)
        if rules.asked != "auto" or share >= 1 or not is_testable:
            return Search()
        # Hausman's contrast has one degree of freedom, and is made only where the share matters.
        degrees = 1 if share > MATERIAL / (1 + MATERIAL) else most
        # The pooled dispersion includes what the intercepts would explain.
        bound = self.squares / (1 - share)
        left = 1 - (bound / dispersion.value - most) / dispersion.degrees_of_freedom
        is_alike = left > 0 and tail(bound / left, degrees, dispersion) >= rules.level
        return pooled if is_alike else Search()
