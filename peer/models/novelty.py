"""How far a row lies from those that a regression learned from: its Mahalanobis distance."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer.beliefs.gaussian import fold, folded_size, unfold
from peer.beliefs.parcel import Parcel
from peer.data.rows import Rows
from peer.models.design import Layout, blocks
from peer.models.moments import Moments

# Added to each variance, as a share of it. Nearly collinear columns differ mostly by outliers.
_RIDGE = 0.01
# An ordinary row may have this many times the mean squared distance. Two columns: 4 sds.
_TIMES_THE_MEAN = 8
# The share of rows that skewed columns may put beyond the limit.
_TAIL = 0.01


@dataclass(frozen=True)
class Extent:
    """The mean and covariance of the numbers in a design: of x, for the terms x and x:level.

    Levels are ignored: a rare one has a wide interval already, and a new one no prediction.
    """

    layout: Layout
    rows: float
    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(cls, moments: Moments, rows: float) -> Extent:
        """`rows` is their effective number."""
        layout = moments.layout
        starts, chosen = np.cumsum([0, *layout.widths]), _numeric_products(layout)
        # A row has a value in one term of each product, so their sum is that value. Last: target.
        mean = np.add.reduceat(moments.mean, starts)[chosen]
        half = np.add.reduceat(moments.products.scatter, starts)[chosen]
        scatter = np.add.reduceat(half.T, starts)[chosen]
        varies = np.logical_or.reduceat(moments.products.varies, starts)[chosen]
        return cls(layout, rows, mean, scatter * np.outer(varies, varies) / moments.weight)

    def novelty(self, rows: Rows) -> np.ndarray | None:
        """The squared distance over its limit. None if there were too few rows to set one."""
        if self._whitening is None:
            return None
        found, chosen = np.zeros(len(rows)), _numeric_products(self.layout)
        for block in blocks(len(rows), len(chosen)) if chosen else ():
            values = [each for _, each in self.layout.entries(rows[block])]
            gaps = np.column_stack([values[at] for at in chosen]) - self.mean
            found[block] = np.square(gaps @ self._whitening).sum(axis=1)
        return found

    @cached_property
    def _whitening(self) -> np.ndarray | None:
        """A matrix that takes the rows at the limit to length 1. It ignores constant columns."""
        from scipy.special import gammainccinv

        varies = self.covariance.diagonal() > 0
        mean, covariance = self.mean[varies], self.covariance[np.ix_(varies, varies)]
        variances = covariance.diagonal()
        # Codes such as 0 and 1, or 1 and 2, are levels too: scale them as if neither were rare.
        binary = np.isclose(variances, mean % 1 * (-mean % 1), rtol=1e-9, atol=0)
        sd = np.sqrt(np.where(binary, 0.25, variances))
        correlation = covariance / sd / sd[:, None]
        values = np.linalg.eigvalsh(correlation).clip(0)
        dimensions = float((values / (values + _RIDGE)).sum())
        if self.rows <= dimensions + 2:
            return None
        # Totals do not show skew. But an amount whose sd nears its mean must have it, so each
        # column may reach as far as the gamma distribution with its two moments does.
        shape = (mean**2 / variances)[~binary].clip(1e-6, 1e6)
        reach = (gammainccinv(shape, _TAIL / max(len(mean), 2)) - shape) ** 2 / shape
        limit = max(_TIMES_THE_MEAN * max(dimensions, 2), dimensions + reach.max(initial=0))
        # By this much new rows lie further out than those learned from (Hotelling's T-squared).
        limit *= (self.rows + 1) / (self.rows - dimensions - 2)
        np.fill_diagonal(correlation, 1)
        values, vectors = np.linalg.eigh(correlation)
        whitening = np.zeros((len(self.mean), len(mean)))
        whitening[varies] = vectors / np.sqrt((values.clip(0) + _RIDGE) * limit) / sd[:, None]
        return whitening

    def pack(self) -> Parcel:
        arrays = {"mean": self.mean, "covariance": fold(self.covariance)}
        return Parcel({"rows": float(self.rows)}, arrays).under("extent")

    @classmethod
    def unpack(cls, parcel: Parcel, layout: Layout) -> Extent | None:
        if not (part := parcel.part("extent")).facts:
            return None
        width = len(_numeric_products(layout))
        covariance = unfold(part.array("covariance", (folded_size(width),)), width)
        return cls(layout, part.fact("rows", float), part.array("mean", (width,)), covariance)


def _numeric_products(layout: Layout) -> list[int]:
    """The first of the layout's products that has each set of numbers in it."""
    numbers = {name.casefold() for name, levels in layout.features if levels is None}
    first: dict[frozenset[str], int] = {}
    for at, term in enumerate(layout.products):
        first.setdefault(frozenset(name.casefold() for name, _ in term) & numbers, at)
    return [at for names, at in first.items() if names]
