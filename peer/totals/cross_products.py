"""Weighted cross-products about the origin: the sufficient statistics of means and covariances.

A matrix of them is over a constant 1 and then the columns. It holds the weight, the sums and the
sums of products, so those of different sites simply add.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer.beliefs.gaussian import fold, qr_factor, unfold
from peer.totals.double_double import DoubleDouble, gram

# Differences under this share of a number's size are rounding: programs write 15 digits.
_ROUNDING = 1e-14
# Eigenvalues of a correlation matrix below this have lost too many of a float64's digits.
ILL_CONDITIONED = 1e-6


@dataclass(frozen=True)
class CrossProducts:
    """Shape (..., 1 + columns, 1 + columns). Leading axes hold separate sets of columns."""

    matrix: DoubleDouble

    @classmethod
    def of(cls, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> CrossProducts:
        """Of blocks of rows and their weights, through a QR factor that is updated by each."""
        factor, centre, weight = None, np.zeros(0), 0.0
        for rows, weights in blocks:
            if factor is None:
                # Measured from one of the rows, a constant column centres to exactly zero.
                centre = rows[-1] + (rows - rows[-1]).mean(axis=0)
                factor = np.zeros((0, 1 + len(centre)))
            stacked = np.ones((len(factor) + len(rows), 1 + len(centre)), order="F")
            stacked[: len(factor)] = factor
            np.subtract(rows, centre, out=stacked[len(factor) :, 1:])
            stacked[len(factor) :] *= np.sqrt(weights)[:, None]
            factor, weight = qr_factor(stacked), weight + weights.sum()
        assert factor is not None
        return cls.from_factor(weight, centre, factor)

    @classmethod
    def from_factor(cls, weight: float, centre: np.ndarray, factor: np.ndarray) -> CrossProducts:
        """`factor` has the cross-products of 1 and the columns less `centre`."""
        centred = gram(factor)
        centred[0, 0] = DoubleDouble.of(np.array(weight))
        return cls(translated(centred, centre))

    @classmethod
    def from_moments(
        cls, weight: float | np.ndarray, mean: np.ndarray, scatter: np.ndarray
    ) -> CrossProducts:
        """`scatter` is the sum of products about the mean, with shape (..., columns, columns)."""
        centred = np.zeros((*mean.shape[:-1], mean.shape[-1] + 1, mean.shape[-1] + 1))
        centred[..., 0, 0], centred[..., 1:, 1:] = weight, scatter
        return cls(translated(DoubleDouble.of(centred), mean))

    @classmethod
    def unfolded(cls, folded: DoubleDouble, columns: int) -> CrossProducts:
        return cls(unfolded(folded, 1 + columns))

    def folded(self) -> DoubleDouble:
        return folded(self.matrix)

    @property
    def weight(self) -> float:
        return float(self.matrix.high.flat[0])

    @cached_property
    def mean(self) -> np.ndarray:
        return self.matrix.high[..., 0, 1:] / self.matrix.high[..., 0, :1]

    @cached_property
    def _centred(self) -> DoubleDouble:
        return translated(self.matrix, -self.mean)

    @property
    def scatter(self) -> np.ndarray:
        return self._centred.high[..., 1:, 1:]

    @cached_property
    def rounding(self) -> np.ndarray:
        """For each column, the length of a change that is only rounding."""
        squares = np.abs(np.einsum("...ii->...i", self.matrix.high)[..., 1:])
        return _ROUNDING * np.sqrt(squares) + 1e-90

    @cached_property
    def varies(self) -> np.ndarray:
        return np.asarray(np.einsum("...ii->...i", self.scatter) > self.rounding**2)

    def factor(self, columns: np.ndarray) -> np.ndarray:
        """A square F with the cross-products of 1 and these columns less their means.

        It is as exact as a QR factor of the rows, and can stand in for them in least squares.
        """
        used = np.append(0, 1 + np.flatnonzero(self.varies[columns]))
        positions = np.append(0, 1 + columns)[used]
        factor = np.zeros((1 + len(columns), 1 + len(columns)))
        # A ridge far below the data's rounding, and above that of the sums, keeps it definite.
        ridge = np.diag(np.append(0, self.rounding / 10)[positions] ** 2)
        products = self._centred[positions[:, None], positions] + DoubleDouble.of(ridge)
        factor[: len(used), used] = _square_root(products)
        return factor


def collinear(factor: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Which columns are, but for `rounding`, combinations of the columns before them.

    The rounding is added as a ridge. It makes up most of the residual of just those columns.
    """
    triangle = qr_factor(np.vstack([factor, np.diag(rounding)]))
    return np.asarray(((rounding[:, None] * np.linalg.inv(triangle)) ** 2).sum(axis=0) > 0.5)


def translated(products: DoubleDouble, offset: np.ndarray, groups: int = 1) -> DoubleDouble:
    """The cross-products after `offset` is added to the columns, in each of equal `groups`."""
    once = translated_sums(products, offset[..., None, :], groups).transposed()
    twice = translated_sums(once, offset[..., None, :], groups)
    # Mirrored entries were rounded differently, and `_square_root` needs exact symmetry.
    return unfolded(folded(twice), twice.high.shape[-1])


def translated_sums(sums: DoubleDouble, offset: np.ndarray, groups: int = 1) -> DoubleDouble:
    """The same for weighted sums of 1 and the columns, which lie along the last axis."""
    width = offset.shape[-1] + 1
    padded = np.concatenate([np.zeros((*offset.shape[:-1], 1)), offset], axis=-1)
    if groups == 1:
        return sums + sums[..., :1] * padded
    return sums + sums[..., np.arange(groups * width) // width * width] * np.tile(padded, groups)


def folded(matrix: DoubleDouble) -> DoubleDouble:
    return DoubleDouble(fold(matrix.high), fold(matrix.low))


def unfolded(vector: DoubleDouble, width: int) -> DoubleDouble:
    return DoubleDouble(unfold(vector.high, width), unfold(vector.low, width))


def _square_root(products: DoubleDouble) -> np.ndarray:
    """F with F'F = products, by an eigendecomposition whose weak directions are refined.

    In the basis of the float64 eigenvectors the matrix is nearly diagonal, so rounding its
    entries there loses nothing. Only the weak eigenvectors need a product in higher precision.
    """
    scale = np.sqrt(products.high.diagonal())
    values, vectors = np.linalg.eigh((products.high / scale / scale[:, None]).clip(-1, 1))
    factor = np.sqrt(values.clip(0))[:, None] * vectors.T
    if count := int((values < ILL_CONDITIONED).sum()):
        weak = vectors[:, :count]
        exact = products.premultiplied(weak / scale[:, None], scale).high / scale @ vectors
        coupling = exact[:, count:] / np.sqrt(values[count:])
        # Of two mirrored entries, the one in the weaker vector's row has the smaller error.
        within = np.triu(exact[:, :count]) + np.triu(exact[:, :count], 1).T
        factor[count:] += coupling.T @ weak.T
        factor[:count] = _pivoted_cholesky(within - coupling @ coupling.T) @ weak.T
    return np.asarray(factor * scale)


def _pivoted_cholesky(matrix: np.ndarray) -> np.ndarray:
    """F with F'F = matrix. It stops where only rounding is left, which may be negative."""
    factor, left = np.zeros_like(matrix), matrix.diagonal().copy()
    for row in range(len(matrix)):
        if left[pivot := left.argmax()] <= 1e-32:
            break
        root = np.sqrt(left[pivot])
        entries = matrix[pivot] - factor[:row, pivot] @ factor[:row]
        factor[row] = (entries / root).clip(-root, root)
        left -= factor[row] ** 2
    return factor
