"""Recognising a log file by its content, after it has been renamed, copied or compressed."""

from __future__ import annotations

import gzip
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, cast
from zlib import crc32

import numpy as np

from peer.data.formats.delimited import BLOCK_BYTES
from peer.data.formats.files import GZIP, first_bytes, reading

# How much of each end of the part already read is compared at every look at a file.
_WITNESS_BYTES = 4096
# Rows that agree in this much information do not agree by chance.
_SIGNIFICANT_BITS = 40.0


class OpenFile:
    """Held open, so that it stays the same file whatever happens to its name."""

    def __init__(self, path: Path, name: str) -> None:
        self._descriptor: int | None = None
        self.name, self.magic = name, first_bytes(path, name)
        with reading(name):
            self._descriptor = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def stat(self) -> os.stat_result:
        return os.fstat(cast(int, self._descriptor))

    def open(self) -> IO[bytes]:
        file = open(cast(int, self._descriptor), "rb", buffering=0, closefd=False)  # noqa: SIM115
        file.seek(0)
        return cast(IO[bytes], gzip.open(file)) if self.magic.startswith(GZIP) else file

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        with reading(self.name), self.open() as file:
            file.seek(start)
            while start < end and (block := file.read(min(BLOCK_BYTES, end - start))):
                start += len(block)
                yield block

    def checksum(self, start: int, end: int, so_far: int = 0) -> int:
        for block in self.blocks(start, end):
            so_far = crc32(block, so_far)
        return so_far

    def witness(self, end: int) -> int:
        """A checksum of both ends of the first `end` bytes."""
        size = min(end, _WITNESS_BYTES)
        return self.checksum(end - size, end, self.checksum(0, size))

    def first_lines(self, count: int) -> tuple[int, ...]:
        """Checksums of the complete lines that follow the first, which may be a header."""
        start = self.padding()
        lines = next(self.blocks(start, start + BLOCK_BYTES), b"").split(b"\n", count + 1)
        return tuple(crc32(line.strip()) for line in lines[1:-1])

    def padding(self) -> int:
        """The leading zeros that a writer leaves when its file is truncated under it."""
        zeros = 0
        for block in self.blocks(0, 1 << 62):
            zeros += len(block) - len(rest := block.lstrip(b"\0"))
            if rest:
                break
        return zeros


def neighbours_of(path: Path) -> dict[Path, os.stat_result]:
    """The other files in its folder, oldest first."""
    found = {}
    with suppress(OSError):
        for other in path.parent.iterdir():
            with suppress(OSError):
                if other != path and other.is_file():
                    found[other] = other.stat()
    return dict(sorted(found.items(), key=lambda each: (each[1].st_mtime_ns, each[0])))


def is_rotation_of(path: Path, other: Path) -> bool:
    """As log.csv.1, log.csv-20240131, log.1.csv or log-2024-01-31.csv, also with .gz.

    log-2.csv is not one: it is as likely to be another site's.
    """
    stem, suffix, stamp = re.escape(path.stem), re.escape(path.suffix), r"\d[-\d_.T:]*"
    forms = rf"{suffix}[-._]{stamp}|\.{stamp}{suffix}|[-_](?=(\d\D?){{6}}){stamp}{suffix}"
    return re.fullmatch(rf"{stem}({forms})(\.gz)?", other.name) is not None


def lacks_most(known: tuple[int, ...], lines: tuple[int, ...]) -> bool:
    """Whether more of the `known` lines are gone than mending a bad one would explain."""
    return (Counter(known) - Counter(lines)).total() > max(1, len(known) // 2)


def common_runs(known: tuple[int, ...], hashes: np.ndarray) -> tuple[bool, int | None]:
    """Whether `hashes` share a significant run with `known`, and where one that ends `known` ends.

    A run's information is its rows' surprisal under their frequencies in `known`.
    """
    if not known:
        return False, None
    _, kinds, counts = np.unique(known, return_inverse=True, return_counts=True)
    bits = np.log2(len(known) / counts[kinds])
    # Of a few rows that all differ, a third is enough.
    enough = (
        min(_SIGNIFICANT_BITS, bits.sum() / 3)
        if len(counts) == len(known) > 1
        else _SIGNIFICANT_BITS
    )
    scores, shared = np.zeros(len(hashes) + 1), False
    for value, worth in zip(known, bits.tolist(), strict=True):
        scores[1:] = np.where(hashes == value, scores[:-1] + worth, 0)
        shared = shared or bool(scores.max() >= enough)
    return shared, int(scores.argmax()) if scores.max() >= enough else None
