"""The integers modulo 2^(48 limbs), in which masks cancel exactly.

A vector has the shape (elements, limbs), with the lowest limb first. A limb is exact in a float64,
so it fits a record, and an int64 holds the sum of one from every member.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable

import numpy as np

from peer.beliefs.parcel import InvalidParcel
from peer.totals.double_double import DoubleDouble

BITS = 48
LIMB = (1 << BITS) - 1
# Fixed point from 2^-308 to 2^315: room for 20,000 addends up to 1e90, and 32 digits of 1e-60.
LIMBS, _FRACTION_BITS, _LARGEST = 13, 308, 1e90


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


def encode(numbers: DoubleDouble) -> np.ndarray:
    if not (np.abs(numbers.high) <= _LARGEST).all():
        raise InvalidParcel(f"masked totals hold sums up to {_LARGEST:g}: rescale the columns")
    limbs = np.zeros((len(numbers.high), LIMBS), np.int64)
    for part in (numbers.high, numbers.low):
        rest = np.ldexp(part, _FRACTION_BITS)
        for at in reversed(range(LIMBS)):
            digit = np.trunc(np.ldexp(rest, -BITS * at))
            limbs[:, at] += digit.astype(np.int64)
            rest = rest - np.ldexp(digit, BITS * at)
    return reduced(limbs)


def decode(vector: np.ndarray) -> DoubleDouble:
    signs = np.where(vector[:, -1] >> (BITS - 1), -1, 1)
    sizes = reduced(vector * signs[:, None])
    total = DoubleDouble.of(np.zeros(len(vector)))
    for at in range(LIMBS):
        total += DoubleDouble.of(np.ldexp(sizes[:, at] * signs, BITS * at - _FRACTION_BITS))
    return total
