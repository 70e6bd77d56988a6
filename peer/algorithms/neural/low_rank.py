"""A large matrix as two thin factors of small integers: a truncated SVD, rounded.

Training moves a wide layer along few directions, so the factors take a fraction of the bytes that
its entries would. Matrices here are in units of the payload's step.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import sqrt

import numpy as np

from peer.beliefs.meanfield import bounded
from peer.beliefs.parcel import InvalidParcel, Parcel

_NARROWEST = 512
_SIDE_A_RANK = 8
# The factors' step is at most this many of the payload's, and this share of their typical entry.
_STEP, _RELATIVE_STEP = 2.0, 1.0
_LARGEST_CODE = 127


@dataclass(frozen=True)
class Factors:
    """The matrix is `left.T @ diag(scales) @ right`."""

    left: np.ndarray
    scales: np.ndarray
    right: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray) -> Factors | None:
        """None if a direction left out may be stronger than the noise of rounding each entry."""
        rows, columns = matrix.shape
        left, strengths, right = _leading(matrix, min(rows, columns) // _SIDE_A_RANK)
        # Stochastic rounding adds noise of variance 1/6; this is that noise's spectral norm.
        if not strengths.min() <= sqrt(1 / 6) * (sqrt(rows) + sqrt(columns)):
            return None
        typical = np.linalg.norm(strengths) / sqrt(len(strengths) * (rows + columns))
        step = min(_STEP, _RELATIVE_STEP * float(typical))
        # A direction so weak that nearly all its entries would round to zero is dropped.
        kept = strengths > step * sqrt(max(rows, columns)) / 4
        left_codes, left_steps = _rounded(left[kept], step / strengths[kept])
        right_codes, right_steps = _rounded(right[kept], step / strengths[kept])
        return cls(left_codes, strengths[kept] * left_steps * right_steps, right_codes)

    def pack(self) -> Parcel:
        return Parcel(arrays=vars(self))

    @classmethod
    def unpack(cls, parcel: Parcel, rows: int, columns: int) -> Factors:
        """Raises InvalidParcel."""
        scales = bounded(parcel, "scales", (None,), 0, 1e24)
        if len(scales) > min(rows, columns) // _SIDE_A_RANK:
            raise InvalidParcel("a matrix has too many factors")
        left = parcel.array("left", (len(scales), rows), np.int8)
        return cls(left, scales, parcel.array("right", (len(scales), columns), np.int8))


def is_large(rows: int, columns: int) -> bool:
    return min(rows, columns) >= _NARROWEST


def _leading(matrix: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The leading singular triplets, vectors as rows, by one step of subspace iteration.

    It starts from the longest rows. Products go through small Gram matrices, as QR would be slow.
    """
    longest = np.argsort(np.einsum("ij,ij->i", matrix, matrix), kind="stable")[-rank:]
    basis = _orthonormal(matrix[longest])[0]
    basis = _orthonormal((basis @ matrix.T) @ matrix)[0]
    left, strengths, rotation = _orthonormal(basis @ matrix.T)
    return left, strengths, rotation @ basis


def _orthonormal(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The SVD `rotation.T @ diag(strengths) @ basis` of a few long rows, in the reverse order."""
    exact = vectors.astype(float)
    squares, rotation = np.linalg.eigh(exact @ exact.T)
    strengths = np.sqrt(squares.clip(min=0))
    inverse = np.divide(1, strengths, np.zeros_like(strengths), where=squares > 1e-12 * squares[-1])
    basis = ((rotation * inverse).T @ exact).astype(np.float32)
    return basis, strengths.astype(np.float32), rotation.T.astype(np.float32)


def _rounded(vectors: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's codes and its step, which is widened where a code would not fit a byte."""
    steps = np.maximum(steps, np.abs(vectors).max(1) / _LARGEST_CODE)
    return np.rint(vectors / steps[:, None]).astype(np.int8), steps
