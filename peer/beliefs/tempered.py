"""A mean-field Gaussian whose precision is `floor + fisher_scale * Fisher information`.

The Fisher information of a weight is the mean of (error of its output x its input) squared, which
is close to a factor for its row times a factor for its column. Only those factors are kept, so
the precision of a million weights takes a few thousand numbers. This is the diagonal of K-FAC
and is estimated as in Adafactor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from peer.beliefs.meanfield import LARGEST_WEIGHT, MeanField, bounded, sketch_coordinates
from peer.beliefs.parcel import Parcel

# Training, selection and payloads work at this tempering. The user's applies to the result alone.
TEMPERING = 1200.0
LOG_FISHERS = (-50.0, 20.0)
_LARGEST_STATISTIC = 1e30
# Weights are handled this many at a time, so that temporaries stay in the processor's cache.
PIECE = 1 << 15


@dataclass(frozen=True)
class Blocks:
    """The parameters as matrices, in the order of the flat vector of weights.

    A vector of Fisher factors holds, block by block, the row means and then the column means.
    `widths` are each block's prior sd, relative to the one that `floor` stands for.
    """

    shapes: tuple[tuple[int, int], ...]
    widths: tuple[float, ...]

    @classmethod
    def of(cls, shapes: Sequence[Sequence[int]], widths: Sequence[float] = ()) -> Blocks:
        matrices = [(s[0], prod(s[1:])) if len(s) > 1 else (1, prod(s)) for s in shapes]
        return cls(tuple(matrices), tuple(widths) or (1.0,) * len(shapes))

    @cached_property
    def _starts(self) -> np.ndarray:
        """Where each block begins, and the last one ends, among the weights and the factors."""
        sizes = [(0, 0), *((rows * columns, rows + columns) for rows, columns in self.shapes)]
        return np.cumsum(sizes, axis=0).T

    @property
    def size(self) -> int:
        return int(self._starts[0, -1])

    def size_without(self, blocks: Collection[int]) -> int:
        return self.size - sum(prod(self.shapes[block]) for block in blocks)

    @property
    def factors(self) -> int:
        return int(self._starts[1, -1])

    def precisions(
        self, fisher: np.ndarray, floor: float, fisher_scale: float, skipped: Collection[int] = ()
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """The precision of every weight, piece by piece, in arrays that the caller may change."""
        scaled = self._scaled(fisher, fisher_scale)
        blocks = zip(self.shapes, self.widths, *self._starts.tolist(), strict=False)
        for block, ((rows, columns), width, start, at) in enumerate(blocks):
            if block in skipped:
                continue
            # As a matrix product, row x column + 1 x floor takes one pass instead of two.
            by_row, by_column = np.ones((rows, 2), np.float32), np.empty((2, columns), np.float32)
            by_row[:, 0] = scaled[at : at + rows]
            by_column[0], by_column[1] = scaled[at + rows : at + rows + columns], floor / width**2
            stride = max(1, PIECE // max(columns, 1))
            for row in range(0, rows if columns else 0, stride):
                piece = (by_row[row : row + stride] @ by_column).ravel()
                yield slice(start + row * columns, start + row * columns + len(piece)), piece

    def matrix(self, block: int, weights: np.ndarray) -> np.ndarray:
        """A view of one block of a flat vector of weights."""
        start, end = self._starts[0, block : block + 2]
        return weights[start:end].reshape(self.shapes[block])

    def margins(
        self, block: int, fisher: np.ndarray, floor: float, fisher_scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Row and column factors whose products have the block's row and column mean precisions."""
        start, end = self._starts[1, block : block + 2]
        scaled = self._scaled(fisher, fisher_scale)[start:end]
        by_row, by_column = np.split(scaled, self.shapes[block][:1])
        least = np.float32(floor / self.widths[block] ** 2)
        row_means = least + by_row * by_column.mean()
        return row_means / row_means.mean(), least + by_column * by_row.mean()

    def precision_at(
        self, coordinates: np.ndarray, fisher: np.ndarray, floor: float, fisher_scale: float
    ) -> np.ndarray:
        block = np.searchsorted(self._starts[0], coordinates, side="right") - 1
        rows, columns = np.array(self.shapes)[block].T
        row, column = np.divmod(coordinates - self._starts[0, block], columns)
        scaled, at = self._scaled(fisher, fisher_scale), self._starts[1, block]
        floors = (floor / np.square(self.widths)).astype(np.float32)[block]
        precision: np.ndarray = scaled[at + row] * scaled[at + rows + column] + floors
        return precision

    def _scaled(self, fisher: np.ndarray, fisher_scale: float) -> np.ndarray:
        """Factors whose products are `fisher_scale` x Fisher. Subnormal ones would be slow."""
        scaled = fisher.copy()
        for (rows, columns), at in zip(self.shapes, self._starts[1].tolist(), strict=False):
            scaled[at : at + rows] *= rows / max(scaled[at : at + rows].sum(), 1e-30)
            scaled[at + rows : at + rows + columns] *= fisher_scale
        return np.clip(scaled, 1e-15, 1e24, out=scaled)


@dataclass(frozen=True)
class Tempered:
    """`displacement` is the mean less the shared initial weights.

    `floor` is the tempered prior's precision and `fisher_scale` is tempering x all sites' rows.
    `statistics` are as in `MeanField`.
    """

    blocks: Blocks
    floor: float
    fisher_scale: float
    displacement: np.ndarray
    fisher: np.ndarray
    statistics: np.ndarray

    @classmethod
    def prior(cls, blocks: Blocks, floor: float, statistics: np.ndarray) -> Tempered:
        displacement, fisher = (
            np.zeros(blocks.size, np.float32),
            np.zeros(blocks.factors, np.float32),
        )
        return cls(blocks, floor, 0.0, displacement, fisher, statistics)

    def precisions(self, skipped: Collection[int] = ()) -> Iterator[tuple[slice, np.ndarray]]:
        return self.blocks.precisions(self.fisher, self.floor, self.fisher_scale, skipped)

    def tempered(self, factor: float) -> Tempered:
        """With `factor` times the precision."""
        return replace(self, floor=self.floor * factor, fisher_scale=self.fisher_scale * factor)

    def expanded(self, initial: np.ndarray) -> MeanField:
        precision = np.empty_like(self.displacement)
        for span, piece in self.precisions():
            precision[span] = piece
        return MeanField(initial + self.displacement, precision, self.statistics)

    def sketch(self, seed: int, key: int) -> MeanField:
        chosen = sketch_coordinates(self.blocks.size, seed, key)
        precision = self.blocks.precision_at(chosen, self.fisher, self.floor, self.fisher_scale)
        return MeanField(self.displacement[chosen], precision)

    def pooled(self, other: Tempered, weight: float) -> Tempered:
        """The log-linear pool with `weight` on `other`: each mean counts by its precision."""
        displacement = np.empty_like(self.displacement)
        ours = self.blocks.precisions(self.fisher, *self._times(1 - weight))
        theirs = self.blocks.precisions(other.fisher, *self._times(weight))
        for (span, total), (_, share) in zip(ours, theirs, strict=True):
            total += share
            share /= total
            share *= np.subtract(other.displacement[span], self.displacement[span], out=total)
            np.add(self.displacement[span], share, out=displacement[span])
        return self._blended(other, weight, displacement)

    def averaged(self, other: Tempered, weight: float) -> Tempered:
        """The plain average, with `weight` on `other` and its gain."""
        blended = self._blended(
            other, weight, _between(self.displacement, other.displacement, weight)
        )
        return replace(blended, fisher_scale=other.fisher_scale)

    def _times(self, weight: float) -> tuple[float, float]:
        return self.floor * weight, self.fisher_scale * weight

    def _blended(self, other: Tempered, weight: float, displacement: np.ndarray) -> Tempered:
        fisher = _between(self.fisher, other.fisher, weight)
        statistics = _between(self.statistics, other.statistics, weight)
        return replace(self, displacement=displacement, fisher=fisher, statistics=statistics)

    def pack(self) -> Parcel:
        arrays = {"shift": self.displacement, "fisher": self.fisher, "statistics": self.statistics}
        return Parcel(arrays=arrays)

    def unpack(self, parcel: Parcel) -> Tempered:
        """A belief over the same network as this one. Raises InvalidParcel."""
        return replace(
            self,
            displacement=bounded(
                parcel, "shift", self.displacement.shape, -LARGEST_WEIGHT, LARGEST_WEIGHT
            ),
            fisher=bounded(parcel, "fisher", self.fisher.shape, 0, 2 * np.exp(LOG_FISHERS[1])),
            statistics=self.read_statistics(parcel),
        )

    def read_statistics(self, parcel: Parcel) -> np.ndarray:
        limits = -_LARGEST_STATISTIC, _LARGEST_STATISTIC
        return bounded(parcel, "statistics", self.statistics.shape, *limits, np.float64)


def _between(start: np.ndarray, end: np.ndarray, weight: float) -> np.ndarray:
    """Exact where the two are equal, so that agreeing agents do not drift."""
    result: np.ndarray = end - start
    result *= weight
    result += start
    return result
