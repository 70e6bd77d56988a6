"""Seals: how a site can tell, even after losing its state, whether it has all of a record's rows.

A seal is a keyed hash (BLAKE2b) of the fingerprint of all the site's rows. It travels with the
record. Other members lack the key, so they cannot test a guess against it.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterator
from hashlib import blake2b
from itertools import chain, combinations, islice
from typing import NamedTuple

import numpy as np

from peer.data.fingerprints import MODULUS, Fingerprint, row_hashes
from peer.data.rows import Rows

# Tags for a record that was published without a seal, of which only the count is known.
AT_LEAST, EXACTLY = 0, 1
# Limits on the search for a seal's rows. Past them a site reports rows as lost that it may have.
_RECENT_FILE_ROWS = 1 << 20
_MOST_TRIES = 10_000


class Seal(NamedTuple):
    rows: int
    tag: int
    file_rows: int | None = None  # how many are from the site's file, where that is known


class RowLog:
    """Running hashes of a site's rows: row by row for its file, and batch by batch for the rest."""

    def __init__(self, key: bytes) -> None:
        self._key = blake2b(key, person=b"baygo seal").digest()
        self._file_totals = array("Q", [0])  # after `_first` rows, and after each further one
        self._first = 0
        self._kept: dict[int, int] = {0: 0}  # earlier totals that are still needed
        self._batch_rows, self._batch_totals = array("Q", [0]), array("Q", [0])

    @property
    def rows(self) -> int:
        return self._file_rows + self._batch_rows[-1]

    @property
    def _file_rows(self) -> int:
        return self._first + len(self._file_totals) - 1

    def append(self, rows: Rows) -> None:
        totals = row_hashes(rows).cumsum() + np.uint64(self._file_totals[-1])
        self._file_totals.frombytes(totals.tobytes())

    def add_batch(self, rows: Rows) -> None:
        self._batch_rows.append(self._batch_rows[-1] + len(rows))
        self._batch_totals.append((self._batch_totals[-1] + Fingerprint.of(rows).total) % MODULUS)

    def trim(self, needed: Collection[Seal]) -> None:
        """Bounds the memory that a long file takes, unless a seal could end anywhere in it."""
        surplus = len(self._file_totals) - _RECENT_FILE_ROWS
        unplaced = (seal.file_rows is None and seal.tag > EXACTLY for seal in needed)
        if surplus < _RECENT_FILE_ROWS or any(unplaced):
            return
        for end in (seal.file_rows or 0 for seal in needed):
            if (total := self._file_total(end)) is not None:
                self._kept[end] = total
        del self._file_totals[:surplus]
        self._first += surplus

    def local_seal(self, with_file: bool = True) -> Seal:
        """For a checkpoint. It has no key, and so outlasts a renewal of the agent's."""
        end = self._file_rows if with_file else 0
        rows, total = end + self._batch_rows[-1], self._file_totals[-1] * with_file
        return Seal(rows, _hash(b"", rows, total + self._batch_totals[-1]), end)

    def public_seal(self) -> tuple[int, int]:
        """For a record. The count is encrypted, since it includes rows that are held back."""
        tag = _hash(self._key, self.rows, self._file_totals[-1] + self._batch_totals[-1])
        return self.rows ^ _hash(self._key, tag), tag

    def opened(self, public: tuple[int, int], rows: int) -> Seal:
        """The seal of a record of so many rows."""
        count, tag = public
        return Seal(count ^ _hash(self._key, tag), tag) if tag else Seal(rows, AT_LEAST)

    def covers(self, seal: Seal) -> bool:
        """Whether the seal's rows are the first so many of the file and some of the batches."""
        if self.rows < seal.rows or seal.tag == AT_LEAST:
            return self.rows >= seal.rows
        key = self._key if seal.file_rows is None else b""
        for rows, total in self._later_batches(seal):
            end = seal.rows - self._batch_rows[-1] + rows
            if seal.tag == EXACTLY and end == self._file_rows:
                return True
            start = self._file_total(end)
            if start is not None and seal.tag == _hash(
                key, seal.rows, start + self._batch_totals[-1] - total
            ):
                return True
        return False

    def _file_total(self, rows: int) -> int | None:
        if self._first <= rows <= self._file_rows:
            return self._file_totals[rows - self._first]
        return self._kept.get(rows)

    def _later_batches(self, seal: Seal) -> Iterator[tuple[int, int]]:
        """The rows and total of each set of batches that may have come after the seal was made.

        They are the newest, unless lost batches were sent again after or among them.
        """
        rows, totals = self._batch_rows, self._batch_totals
        ends = range(len(rows) - 1, -1, -1)[:_MOST_TRIES]

        def run(start: int, end: int) -> tuple[int, int]:
            return rows[end] - rows[start], totals[end] - totals[start]

        yield from (run(start, ends[0]) for start in ends)
        starts = {rows[start]: start for start in ends}
        for file_rows in {self._file_rows, seal.file_rows or 0}:
            count = rows[-1] + file_rows - seal.rows
            yield from (run(starts[at], end) for end in ends if (at := rows[end] - count) in starts)
        yield from islice((run(start, end) for end, start in combinations(ends, 2)), _MOST_TRIES)
        singles = [run(end - 1, end) for end in ends if end]
        sets = chain.from_iterable(combinations(singles, size) for size in range(2, len(singles)))
        for chosen in islice(sets, _MOST_TRIES):
            yield sum(count for count, _ in chosen), sum(total for _, total in chosen)


def _hash(key: bytes, *numbers: int) -> int:
    message = b"".join((number % MODULUS).to_bytes(8, "little") for number in numbers)
    return int.from_bytes(blake2b(message, digest_size=8, key=key).digest(), "little")
