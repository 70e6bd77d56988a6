"""Gaussian beliefs with a full covariance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel

# Products of a few numbers within this bound cannot overflow.
LARGEST = 1e100


@dataclass(frozen=True)
class Gaussian:
    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def from_natural(cls, precision: np.ndarray, shift: np.ndarray) -> Gaussian:
        """`shift` is precision @ mean. Equilibrated, so that the units of a term do not matter."""
        # Rounding among huge terms can leave a matrix that is not quite positive.
        scale = 1 / np.sqrt(np.maximum(np.abs(np.diag(precision)), LARGEST**-2))
        values, vectors = np.linalg.eigh((precision * scale * scale[:, None]).clip(-1, 1))
        root = scale[:, None] * vectors / np.sqrt(np.maximum(values, 1e-15))
        return cls(root @ (shift @ root), root @ root.T)

    @cached_property
    def root(self) -> np.ndarray:
        """The lower triangular L with L L' = covariance. Raises LinAlgError."""
        return np.linalg.cholesky(self.covariance)

    @cached_property
    def precision(self) -> np.ndarray:
        inverse = np.linalg.inv(self.root)
        precision: np.ndarray = inverse.T @ inverse
        return precision

    def kl(self, other: Gaussian) -> float:
        whitened = np.linalg.solve(other.root, np.column_stack([self.root, self.mean - other.mean]))
        log_ratio = np.log(other.root.diagonal() / self.root.diagonal()).sum()
        return float((np.vdot(whitened, whitened) - len(self.mean)) / 2 + log_ratio)

    @classmethod
    def pool(cls, beliefs: Sequence[Gaussian], weights: Sequence[float]) -> Gaussian:
        """Eq. 18 of the paper, with the index of the sum corrected from i to j."""
        precisions = np.array([each.precision for each in beliefs])
        shifts = np.array([each.precision @ each.mean for each in beliefs])
        return cls.from_natural(np.tensordot(weights, precisions, 1), np.array(weights) @ shifts)

    def pack(self) -> Parcel:
        return Parcel(arrays={"mean": self.mean, "covariance": fold(self.covariance)})

    @classmethod
    def unpack(cls, parcel: Parcel) -> Gaussian:
        mean = parcel.array("mean", (None,))
        covariance = unfold(parcel.array("covariance", (folded_size(len(mean)),)), len(mean))
        variances = covariance.diagonal()
        if not ((variances > LARGEST**-2) & (variances < LARGEST**2) & (abs(mean) < LARGEST)).all():
            raise InvalidParcel("a variance is not positive, or a number is out of range")
        return cls(mean, covariance)


def folded_size(width: int) -> int:
    return width * (width + 1) // 2


def fold(matrix: np.ndarray) -> np.ndarray:
    """The upper triangle of the last two axes, row by row."""
    folded: np.ndarray = matrix[(..., *_triangle(matrix.shape[-1])[0])]
    return folded


def unfold(folded: np.ndarray, width: int) -> np.ndarray:
    """The inverse of `fold`, along the last axis."""
    matrix: np.ndarray = folded.take(_triangle(width)[1], axis=-1)
    return matrix


@cache
def _triangle(width: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    upper = np.triu_indices(width)
    positions = np.empty((width, width), dtype=np.intp)
    positions[upper] = positions.T[upper] = np.arange(folded_size(width))
    return upper, positions
