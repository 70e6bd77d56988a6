"""DuckDB, shut off from everything but the one open file that it is given."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

from peer.errors import BaygoError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


@contextmanager
def connect(name: str) -> Iterator[DuckDBPyConnection]:
    """A private database whose errors are reported against the source `name`.

    Queries take no parameters, because binding one makes DuckDB import pandas. They hold
    no user's text either: files go by descriptor and columns by position.
    """
    import duckdb

    settings: dict[str, str | bool | int | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": "",
        "threads": 1,
        "async_threads": 0,  # Each would reserve 70 MiB of address space.
    }
    try:
        with duckdb.connect(config=settings) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection
    except duckdb.OutOfMemoryException:
        raise MemoryError from None
    except duckdb.Error as error:
        # Its line numbers count from the start of a block, and its advice is for SQL.
        lines = str(error).partition("\n\n")[0].splitlines()[:3]
        cause = " ".join(line[:200] for line in lines if "CSV Error on Line" not in line)
        raise BaygoError(f"{name} cannot be read. {cause}") from None


def descriptor(file: IO[bytes]) -> str:
    """An SQL literal for an open file. Its real path might be taken for a pattern or a URL."""
    return f"'/dev/fd/{file.fileno()}'"


@contextmanager
def piped(data: bytes) -> Iterator[IO[bytes]]:
    """The reading end of a pipe that holds `data`. Unlike a temporary file, it needs no disk."""
    outlet, inlet = os.pipe()

    def write(pipe: IO[bytes]) -> None:
        with pipe:
            pipe.write(data)

    with ThreadPoolExecutor(1) as thread, open(outlet, "rb") as pipe:
        written = thread.submit(write, open(inlet, "wb"))  # noqa: SIM115
        try:
            yield pipe
        finally:
            # A reader that stops at an error must not cause a SIGPIPE.
            while pipe.read(1 << 16):
                pass
        written.result()
