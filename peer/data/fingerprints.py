"""Additive multiset hashes: equal for the same rows, in any order and however they were split.

They detect accidents, not forgeries, and never leave a site as they are.
"""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from peer.data.rows import Column, Labels, Rows

MODULUS = 1 << 64


class Fingerprint(NamedTuple):
    rows: int = 0
    total: int = 0  # of the rows' hashes

    @classmethod
    def of(cls, rows: Rows) -> Fingerprint:
        return cls().plus(row_hashes(rows))

    def plus(self, hashes: np.ndarray) -> Fingerprint:
        return combined([self, Fingerprint(len(hashes), int(hashes.sum()))])


def combined(parts: Iterable[Fingerprint]) -> Fingerprint:
    rows = total = 0
    for part in parts:
        rows, total = rows + part.rows, total + part.total
    return Fingerprint(rows, total % MODULUS)


def row_hashes(rows: Rows) -> np.ndarray:
    """One for each row. Stored state depends on these values, so they must not change."""
    columns = [rows.features[name] for name in sorted(rows.features, key=str.casefold)]
    columns += [] if rows.target is None else [rows.target]
    columns += [rows.roles[role] for role in sorted(rows.roles)]
    hashes = np.zeros(len(rows), np.uint64)
    for column in columns:
        # The output function of SplitMix64.
        hashes += _bits(column) + np.uint64(0x9E3779B97F4A7C15)
        hashes = (hashes ^ (hashes >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        hashes = (hashes ^ (hashes >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        hashes ^= hashes >> np.uint64(31)
    return hashes


def _bits(column: Column) -> np.ndarray:
    if not isinstance(column, Labels) and column.ndim > 1:
        digests = (blake2b(_bits(row.ravel()).tobytes(), digest_size=8).digest() for row in column)
        return np.frombuffer(b"".join(digests), "<u8")
    if not isinstance(column, Labels):
        return (column.astype(np.float64) + 0.0).view(np.uint64)  # -0.0 becomes 0.0
    # More rows may change which spelling stands for a level, so case and punctuation are ignored.
    words = ("".join(filter(str.isalnum, each.casefold())) or each for each in column.levels)
    digests = (blake2b(word.encode(errors="replace"), digest_size=8).digest() for word in words)
    return np.asarray(np.frombuffer(b"".join(digests), "<u8")[column.codes])
