"""The integers modulo 2^(48 limbs), in which masks cancel exactly.

A vector has the shape (elements, limbs), with the lowest limb first. A limb is exact in a float64,
an int64 holds the sum of one from every member, and it is sent as six bytes.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil, floor, log2

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.membership.members import MOST_MEMBERS
from peer.totals.double_double import DoubleDouble
from peer.totals.encoding import EXACT, Encoding

BITS = 48
LIMB = (1 << BITS) - 1


def _fraction_bits(encoding: Encoding) -> int:
    return -floor(log2(encoding.resolution))


def limbs(encoding: Encoding) -> int:
    """Of a ring with room, in fixed point, for a sign and for an addend from every member."""
    return ceil((1 + log2(MOST_MEMBERS * encoding.largest) + _fraction_bits(encoding)) / BITS)


LIMBS = limbs(EXACT)


def reduced(limbs: np.ndarray) -> np.ndarray:
    """Of a sum of vectors. Without the carries, the limbs would tell more than the total."""
    carried = np.array(limbs, np.int64, order="F")
    for at in range(1, carried.shape[1]):
        carried[:, at] += carried[:, at - 1] >> BITS
    return np.ascontiguousarray(carried & LIMB)


def from_bytes(noise: bytes, shape: tuple[int, int]) -> np.ndarray:
    """Eight bytes make a limb."""
    return np.frombuffer(noise, "<i8").reshape(shape) & LIMB


def uniform(shape: tuple[int, int]) -> np.ndarray:
    return from_bytes(secrets.token_bytes(8 * shape[0] * shape[1]), shape)


def from_integers(numbers: Iterable[int]) -> np.ndarray:
    limbs = [[number >> BITS * at & LIMB for at in range(LIMBS)] for number in numbers]
    return np.array(limbs, np.int64).reshape(-1, LIMBS)


def to_integers(vector: np.ndarray) -> list[int]:
    return [sum(limb << BITS * at for at, limb in enumerate(each)) for each in vector.tolist()]


def encode(numbers: DoubleDouble, encoding: Encoding = EXACT) -> np.ndarray:
    encoding.require(numbers)
    vector = np.zeros((len(numbers.high), limbs(encoding)), np.int64)
    for part in (numbers.high, numbers.low):
        rest = np.ldexp(part, _fraction_bits(encoding))
        for at in reversed(range(vector.shape[1])):
            digit = np.rint(np.ldexp(rest, -BITS * at))
            vector[:, at] += digit.astype(np.int64)
            rest = rest - np.ldexp(digit, BITS * at)
    return reduced(vector)


def decode(vector: np.ndarray, encoding: Encoding = EXACT) -> DoubleDouble:
    signs, point = np.where(vector[:, -1] >> (BITS - 1), -1, 1), _fraction_bits(encoding)
    sizes = reduced(vector * signs[:, None])
    total = DoubleDouble.of(np.zeros(len(vector)))
    for at in range(vector.shape[1]):
        total += DoubleDouble.of(np.ldexp(sizes[:, at] * signs, BITS * at - point))
    return total


def packed(vector: np.ndarray) -> np.ndarray:
    """Shape (elements, limbs, 3), of 16 bits each."""
    return np.ascontiguousarray(np.ascontiguousarray(vector, "<i8")[..., None].view("<u2")[..., :3])


def unpacked(words: np.ndarray) -> np.ndarray:
    wide = np.zeros((*words.shape[:2], 4), "<u2")
    wide[..., :3] = words
    return wide.view("<i8")[..., 0]


@dataclass(frozen=True)
class RingArithmetic:
    """On `packed` vectors."""

    shape: tuple[int, int]

    def read(self, signed: Parcel) -> np.ndarray:
        return signed.array("values", (*self.shape, 3), np.uint16)

    def add(self, sums: Sequence[np.ndarray]) -> np.ndarray:
        return packed(reduced(sum(map(unpacked, sums[1:]), unpacked(sums[0]))))
