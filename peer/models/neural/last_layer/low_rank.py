"""Cross-products of many features in few numbers: the leading directions, and a diagonal.

A site adds its cross-products times a test matrix that all share. The Nyström approximation follows
from the total, and the rest of the exact diagonal stands for the directions that it misses. With
no more features than the rank, it is exact.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from peer.beliefs.meanfield import bounded
from peer.beliefs.parcel import Parcel
from peer.seeds import generator

RANK = 128
# Directions this much weaker than the strongest are lost in the rounding of float32.
_RESOLUTION = 1e-7
_LARGEST = 1e15


@lru_cache(maxsize=2)
def _test_matrix(size: int) -> np.ndarray:
    if size <= RANK:
        return np.eye(size, dtype=np.float32)
    signs = 2 * generator(0, "cross-products").integers(2, size=(size, RANK)) - 1
    return (signs / np.sqrt(size)).astype(np.float32)


def sketch_shape(size: int) -> tuple[int, int]:
    return size, min(size, RANK) + 1


def sketch(features: np.ndarray) -> np.ndarray:
    """Of shape (rows, size). The diagonal is the last column. Sketches sum over rows."""
    products = features.T @ (features @ _test_matrix(features.shape[1]))
    return np.column_stack([products, np.einsum("ij,ij->j", features, features)]).astype(float)


@dataclass(frozen=True)
class LowRank:
    """The matrix `factor @ factor.T + diag(rest)`."""

    factor: np.ndarray
    rest: np.ndarray

    @classmethod
    def of(cls, total: np.ndarray) -> LowRank:
        """From the total of sketches."""
        products, diagonal = total[:, :-1], total[:, -1]
        core = _test_matrix(len(total)).T @ products
        scale = np.sqrt(np.maximum(core.diagonal(), 1e-30))
        values, vectors = np.linalg.eigh((core + core.T) / 2 / np.outer(scale, scale))
        kept = values > _RESOLUTION * max(values[-1], 1)
        factor = (products / scale) @ (vectors * kept / np.sqrt(np.where(kept, values, 1)))
        rest = np.maximum(diagonal - np.square(factor).sum(1), 0)
        return cls(factor.astype(np.float32), rest.astype(np.float32))

    def inverse(self, times: float, plus: np.ndarray | float) -> Inverse:
        """Of `times` this matrix `plus` a positive diagonal, by Woodbury's identity."""
        root = (times * self.rest.astype(float) + plus) ** -0.5
        scaled = np.sqrt(times) * root[:, None] * self.factor
        basis, values, _ = np.linalg.svd(scaled, full_matrices=False)
        return Inverse(root, basis, 1 / (1 + values**2))

    def pack(self) -> Parcel:
        return Parcel(arrays={"factor": self.factor, "rest": self.rest})

    @classmethod
    def unpack(cls, parcel: Parcel, size: int) -> LowRank:
        factor = bounded(parcel, "factor", (size, min(size, RANK)), -_LARGEST, _LARGEST)
        return cls(factor, bounded(parcel, "rest", (size,), 0, _LARGEST))


@dataclass(frozen=True)
class Inverse:
    """R (I - B diag(1 - `shrunk`) B') R, where R is diag(`root`) and B the orthonormal `basis`."""

    root: np.ndarray
    basis: np.ndarray
    shrunk: np.ndarray

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """Of vectors that lie one a row."""
        scaled = vectors * self.root
        scaled -= (scaled @ self.basis * (1 - self.shrunk)) @ self.basis.T
        return np.asarray(scaled * self.root)

    def diagonal(self) -> np.ndarray:
        return np.asarray(self.root**2 * (1 - np.square(self.basis) @ (1 - self.shrunk)))

    def leverage(self, rows: np.ndarray) -> np.ndarray:
        """Each row's quadratic form. The residual is made first, or float32 would cancel it."""
        scaled, basis = rows * self.root.astype(rows.dtype), self.basis.astype(rows.dtype)
        along = scaled @ basis
        scaled -= along @ basis.T
        return np.asarray(np.einsum("ij,ij->i", scaled, scaled) + np.square(along) @ self.shrunk)
