"""Double-double arrays: about 32 significant digits, each number the sum of two float64s.

Cross-products square a design's condition number, so twice the digits keep all that a QR
factorisation of the rows would. `np.longdouble` is only a float64 on some platforms.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

_SPLITTER = 2.0**27 + 1


@dataclass(frozen=True)
class DoubleDouble:
    """`high` is the nearest float64, and `low` the remainder."""

    high: np.ndarray
    low: np.ndarray

    @classmethod
    def of(cls, exact: np.ndarray) -> DoubleDouble:
        return cls(np.array(exact, dtype=float), np.zeros(np.shape(exact)))

    @classmethod
    def joined(cls, *vectors: DoubleDouble) -> DoubleDouble:
        return cls(*map(np.concatenate, zip(*((v.high, v.low) for v in vectors), strict=True)))

    def __getitem__(self, index: Any) -> DoubleDouble:
        return DoubleDouble(self.high[index], self.low[index])

    def __setitem__(self, index: Any, other: DoubleDouble) -> None:
        self.high[index], self.low[index] = other.high, other.low

    def __add__(self, other: DoubleDouble) -> DoubleDouble:
        high, error = _two_sum(self.high, other.high)
        return _normalised(high, error + (self.low + other.low))

    def __mul__(self, factor: np.ndarray | float) -> DoubleDouble:
        high = self.high * factor
        (a, b), (c, d) = _halves(self.high), _halves(factor)
        return _normalised(high, (((a * c - high) + a * d + b * c) + b * d) + self.low * factor)

    def transposed(self) -> DoubleDouble:
        return DoubleDouble(self.high.mT, self.low.mT)

    def sum(self) -> DoubleDouble:
        """Over the first axis, by error-free extraction."""
        if len(self.high) == 1:
            return self[0]
        room = 2.0 ** (len(self.high).bit_length() + 2)
        grid = _power_of_two(np.abs(self.high).max(axis=0)) * room
        first = (self.high + grid) - grid
        rest, grid = self.high - first, grid * (room * 2.0**-53)
        second, also = (rest + grid) - grid, (self.low + grid) - grid
        third = (rest - second) + (self.low - also)
        high, error = _two_sum(first.sum(axis=0), (second + also).sum(axis=0))
        return _normalised(high, error + third.sum(axis=0))

    def premultiplied(self, matrix: np.ndarray, sizes: np.ndarray) -> DoubleDouble:
        """matrix' @ self, for two matrices. `sizes` are those of this one's rows, roughly."""
        scale = _power_of_two(sizes)[:, None]
        scaled = DoubleDouble(self.high / scale, self.low / scale)
        return _product(_slices(DoubleDouble.of(matrix * scale), 3), _slices(scaled, 6))


def gram(factor: np.ndarray) -> DoubleDouble:
    """factor' @ factor."""
    slices = _slices(DoubleDouble.of(factor), 3)
    return _product(slices, slices)


def _slices(matrix: DoubleDouble, count: int) -> list[np.ndarray]:
    """Parts of each column with so few bits that BLAS multiplies them without rounding.

    This is the Ozaki scheme. Three parts hold a float64.
    """
    bits = (53 - (3 * len(matrix.high)).bit_length()) // 2
    grid = _power_of_two(np.abs(matrix.high).max(axis=0)) * (1.5 * 2.0**52)
    rest, low, slices = matrix.high, matrix.low, []
    for number in range(count):
        grid = grid * 2.0**-bits
        slices.append((rest + grid) - grid)
        rest = rest - slices[-1]
        if 0 < number < count - 2:
            rest, low = _two_sum(rest, low)
    return slices


def _product(left: list[np.ndarray], right: list[np.ndarray]) -> DoubleDouble:
    """The products of slices are added in order of size. Those of one size add exactly."""
    high, low = left[0].T @ right[0], np.zeros(())
    for order in range(1, max(len(right), 5)):
        pairs = [(at, order - at) for at in range(len(left)) if 0 <= order - at < len(right)]
        part = sum(left[one].T @ right[other] for one, other in pairs)
        high, error = _two_sum(high, part)
        low = low + error
    return _normalised(high, low)


def _two_sum(one: Any, other: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rounded sum and its exact error (Knuth)."""
    total = one + other
    share = total - one
    return total, (one - (total - share)) + (other - share)


def _normalised(high: np.ndarray, low: np.ndarray) -> DoubleDouble:
    return DoubleDouble(*_two_sum(high, low))


def _halves(number: Any) -> tuple[Any, Any]:
    """Two numbers of 26 bits, whose products are exact (Veltkamp)."""
    scaled = _SPLITTER * number
    high = scaled - (scaled - number)
    return high, number - high


def _power_of_two(sizes: np.ndarray) -> np.ndarray:
    """The next above each size. Scaling by it is exact."""
    return np.ldexp(1.0, np.frexp(sizes)[1])
