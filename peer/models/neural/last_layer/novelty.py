"""How unlike the rows learned from a row is: by its features' leverage, and by a table's ranges.

Features are scaled to unit length first, since a network answers faintly to what it does not know.
A maximum is no sum, so thresholds and ranges come from the totals of histograms.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import floor

import numpy as np

from peer.beliefs.meanfield import bounded
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models.neural.last_layer.low_rank import Inverse, LowRank

# A direction that no row has counts as if this much of a row had it.
RIDGE = 0.1
_MARKED = 0.01  # of ordinary rows
LEVERAGE_EDGES = np.exp(np.arange(-22, 2.5, 0.02))
RANGE_EDGES = np.concatenate([[-1e30], np.sinh(np.arange(-63.5, 64) / 8), [1e30]])
# A number may leave its range by this share of the range's width.
_MARGIN = 0.25


def unit_length(features: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", features, features))
    return np.asarray(features / np.maximum(lengths, 1e-30)[:, None])


def leverage_counts(leverages: np.ndarray) -> np.ndarray:
    """The rows up to each edge, and above the one before it."""
    bins = np.searchsorted(LEVERAGE_EDGES[:-1], leverages)
    return np.bincount(bins, minlength=len(LEVERAGE_EDGES))


def threshold_of(trained: np.ndarray, held_out: np.ndarray) -> float:
    """From the counts of the rows in the cross-products, and of validation rows.

    The former are many, but lower their own leverage. The latter give a conformal quantile.
    """

    def quantile(counts: np.ndarray) -> int:
        above = np.cumsum(counts[::-1])[::-1]
        allowed = max(floor(_MARKED * (above[0] + 1)) - 1, 0)
        return max(int((above > allowed).sum()) - 1, 0)

    return float(LEVERAGE_EDGES[max(quantile(trained), quantile(held_out))])


def range_counts(numbers: np.ndarray) -> np.ndarray:
    """Of shape (rows, columns): each column's rows between each two edges."""
    size, columns = len(RANGE_EDGES) - 1, numbers.shape[1]
    bins = np.searchsorted(RANGE_EDGES[1:-1], numbers) + size * np.arange(columns)
    return np.bincount(bins.ravel(), minlength=size * columns).reshape(columns, size)


def ranges_of(counts: np.ndarray) -> np.ndarray:
    """Shape (2, columns): edges below and above all rows."""
    used = counts > 0.5
    return np.array([RANGE_EDGES[used.argmax(1)], RANGE_EDGES[-1 - used[:, ::-1].argmax(1)]])


@dataclass(frozen=True)
class Novelty:
    products: LowRank  # of unit-length features
    ranges: np.ndarray  # of a table's numbers, as the module gets them
    threshold: float = 1.0

    @cached_property
    def _inverse(self) -> Inverse:
        return self.products.inverse(1.0, RIDGE)

    def leverages(self, features: np.ndarray) -> np.ndarray:
        return self._inverse.leverage(unit_length(features))

    def leverages_left_out(self, features: np.ndarray) -> np.ndarray:
        """Of rows in the `products`, as if each were not, by Sherman and Morrison's formula.

        A row lowers its own leverage only through the leading directions, not the diagonal.
        """
        inverse = self._inverse
        own = np.square(unit_length(features) * inverse.root @ inverse.basis) @ inverse.shrunk
        return np.asarray(self.leverages(features) / (1 - own.clip(max=1 / (1 + RIDGE))))

    def of(self, features: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """A squared distance for each row, which is above 1 if the row is unfamiliar."""
        low, high = self.ranges
        outside = np.maximum(low - numbers, numbers - high) / (high - low)
        by_range = np.square((outside + 0.5) / (_MARGIN + 0.5)).max(1, initial=0)
        return np.asarray(np.maximum(self.leverages(features) / self.threshold, by_range))

    def pack(self) -> Parcel:
        arrays = {"ranges": self.ranges, "threshold": np.array([self.threshold])}
        return self.products.pack() | Parcel(arrays=arrays)

    @classmethod
    def unpack(cls, parcel: Parcel, size: int, columns: int) -> Novelty:
        least, most = LEVERAGE_EDGES[0] / 2, 2 * LEVERAGE_EDGES[-1]
        threshold = bounded(parcel, "threshold", (1,), least, most, np.float64)
        ranges = parcel.array("ranges", (2, columns))
        if not (ranges[0] < ranges[1]).all():
            raise InvalidParcel("a column's range is empty")
        return cls(LowRank.unpack(parcel, size), ranges, float(threshold[0]))
