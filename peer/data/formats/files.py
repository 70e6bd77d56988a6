"""Getting at a file's bytes, with every failure reported against the file."""

from __future__ import annotations

import codecs
import gzip
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import webencodings

from peer.data.values import quoted
from peer.errors import BaygoError
from peer.limits import exhausted

Opener = Callable[[], IO[bytes]]

GZIP, PARQUET, ZIP, OLD_EXCEL = b"\x1f\x8b", b"PAR1", b"PK\3\4", b"\xd0\xcf\x11\xe0"


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20].decode(errors="replace")
        raise BaygoError(
            f"{name} is not text in the encoding expected, near {quoted(near)}. Save it as "
            "'CSV UTF-8', or name its encoding, as in --encoding windows-1252."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BaygoError(f"{name} is damaged or cut short: {error}.") from None
    except OSError as error:
        raise BaygoError(f"{name} cannot be read: {error.strerror or error}.") from None


@contextmanager
def enough_memory() -> Iterator[None]:
    """Around whatever reads or cleans rows, as any of its steps may be the one that runs short."""
    try:
        yield
    except (MemoryError, ImportError, RuntimeError) as error:
        if not exhausted(error):  # Libraries and threads take memory too.
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the rows read so far.
        raise BaygoError(
            "There is not enough memory for these rows: each number takes 8 bytes, and more while "
            "it is read. Use fewer rows or --features, or allow more memory."
        ) from None


def codec_of(opener: Opener, name: str, label: str | None) -> codecs.CodecInfo:
    """The encoding that the file's byte-order mark shows, or else the one named."""
    # The WHATWG's labels are latin1 and cp1252, which people also write with a hyphen.
    given = webencodings.lookup(label := label or "utf-8") or webencodings.lookup(
        label.replace("-", "")
    )
    if given is None:
        raise BaygoError(
            f"{quoted(label)} is not a known encoding, such as windows-1252, utf-16le or shift_jis."
        )
    with reading(name), opener() as file:
        return cast(codecs.CodecInfo, webencodings.decode(file.read(4), given)[1].codec_info)


def first_bytes(path: Path, name: str) -> bytes:
    """What tells a file's format."""
    with reading(name):
        if not path.exists():
            raise BaygoError(f"{name} does not exist.")
        if not path.is_file():
            raise BaygoError(f"{name} is not a regular file. Save the table to a file first.")
        with path.open("rb") as file:
            return file.read(4)


def opener_of(path: Path, name: str) -> Opener:
    """What opens the file's content, whether or not it is gzipped."""
    if first_bytes(path, name).startswith(GZIP):
        return lambda: cast(IO[bytes], gzip.open(path))
    return lambda: path.open("rb")
