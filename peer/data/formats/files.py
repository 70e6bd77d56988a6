"""Getting at a file's bytes, with every failure reported against the file."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from peer.data.values import quoted
from peer.errors import BaygoError

Opener = Callable[[], IO[bytes]]

GZIP, PARQUET, ZIP = b"\x1f\x8b", b"PAR1", b"PK\3\4"


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20].decode(errors="replace")
        raise BaygoError(
            f"{name} is not UTF-8 text, near {quoted(near)}. Save it as 'CSV UTF-8'."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BaygoError(f"{name} is damaged or cut short: {error}.") from None
    except OSError as error:
        raise BaygoError(f"{name} cannot be read: {error.strerror or error}.") from None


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
