"""Gaussian beliefs with a full covariance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel

# Products of a few numbers within this bound cannot overflow.
LARGEST = 1e100


@dataclass(frozen=True)
class Gaussian:
    """`root` is the upper triangular U with U U' = covariance, and a positive diagonal.

    A covariance in float64 loses nearly collinear directions, which its root keeps.
    """

    mean: np.ndarray
    root: np.ndarray

    @classmethod
    def from_root(cls, mean: np.ndarray, root: np.ndarray) -> Gaussian:
        """From any matrix whose product with its transpose is the covariance, by RQ."""
        return cls(mean, qr_factor(root[::-1].T).T[::-1, ::-1])

    @classmethod
    def from_natural(cls, precision: np.ndarray, shift: np.ndarray) -> Gaussian:
        """`shift` is precision @ mean. Equilibrated, so that the units of a term do not matter."""
        scale = 1 / np.sqrt(np.maximum(np.abs(np.diag(precision)), LARGEST**-2))
        unit = (precision * scale * scale[:, None]).clip(-1, 1)
        try:
            root = scale[:, None] * np.linalg.inv(np.linalg.cholesky(unit).T)
        except np.linalg.LinAlgError:
            # Rounding among huge terms can leave a matrix that is not quite positive.
            values, vectors = np.linalg.eigh(unit)
            root = scale[:, None] * vectors / np.sqrt(np.maximum(values, 1e-15))
            return cls.from_root(root @ (shift @ root), root)
        return cls(root @ (shift @ root), root)

    @cached_property
    def covariance(self) -> np.ndarray:
        return np.asarray(self.root @ self.root.T)

    @cached_property
    def variances(self) -> np.ndarray:
        return np.asarray(np.einsum("ij,ij->i", self.root, self.root))

    @cached_property
    def precision(self) -> np.ndarray:
        precision: np.ndarray = self._whitening.T @ self._whitening
        return precision

    @cached_property
    def _whitening(self) -> np.ndarray:
        return np.linalg.inv(self.root)

    def kl(self, other: Gaussian) -> float:
        try:
            whitening = other._whitening
        except np.linalg.LinAlgError:
            return np.inf  # rounding has left it no variance in some direction
        root, gap = whitening @ self.root, whitening @ (self.mean - other.mean)
        log_ratio = -float(np.log(root.diagonal()).sum())
        return (float(np.vdot(root, root)) + float(gap @ gap) - len(gap)) / 2 + log_ratio

    @classmethod
    def pool(cls, beliefs: Sequence[Gaussian], weights: Sequence[float]) -> Gaussian:
        """Eq. 18 of the paper, with the index of the sum corrected from i to j."""
        precisions = np.array([each.precision for each in beliefs])
        shifts = np.array([each.precision @ each.mean for each in beliefs])
        return cls.from_natural(np.tensordot(weights, precisions, 1), np.array(weights) @ shifts)

    def pack(self) -> Parcel:
        return Parcel(arrays={"mean": self.mean, "root": fold(self.root)})

    @classmethod
    def unpack(cls, parcel: Parcel) -> Gaussian:
        mean = parcel.array("mean", (None,))
        folded = parcel.array("root", (folded_size(len(mean)),))
        root = np.zeros((len(mean), len(mean)))
        root[_triangle(len(mean))[0]] = folded
        largest = max(np.abs(mean).max(initial=0), np.abs(folded).max(initial=0))
        if largest >= LARGEST or (root.diagonal() <= 1 / LARGEST).any():
            raise InvalidParcel("a variance is not positive, or a number is out of range")
        return cls(mean, root)


def qr_factor(matrix: np.ndarray) -> np.ndarray:
    """The upper triangular R with R'R = matrix' matrix, and no negative diagonal entry."""
    triangle = np.asarray(np.linalg.qr(matrix, mode="r"))
    return np.asarray(triangle * np.copysign(1, triangle.diagonal())[:, None])


def folded_size(width: int) -> int:
    return width * (width + 1) // 2


def fold(matrix: np.ndarray) -> np.ndarray:
    """The upper triangle of the last two axes, row by row."""
    rows, columns = _triangle(matrix.shape[-1])[0]
    folded: np.ndarray = matrix[..., rows, columns]
    return folded


def unfold(folded: np.ndarray, width: int) -> np.ndarray:
    """The inverse of `fold`, along the last axis."""
    matrix: np.ndarray = folded.take(_triangle(width)[1], axis=-1)
    return matrix


@lru_cache(maxsize=32)
def _triangle(width: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    upper = np.triu_indices(width)
    positions = np.empty((width, width), dtype=np.intp)
    positions[upper] = positions.T[upper] = np.arange(folded_size(width))
    return upper, positions
