"""Reading several tables at once, in threads, since DuckDB parses without the GIL."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextvars import copy_context
from threading import Event

from peer.data import progress
from peer.data.formats.cells import Sheet, Table
from peer.limits import usable_cores

# Each thread holds a block and its parser, and about a quarter of its work needs the GIL.
_MOST_THREADS = 4
_PROGRESS_SECONDS = 0.1


def read_all(tables: Sequence[Table], requests: Sequence[Mapping[int, bool]]) -> list[Sheet]:
    """Progress and errors come in the tables' order, as if they were read in turn."""
    if (threads := min(len(tables), usable_cores(), _MOST_THREADS)) < 2:
        return [table.read(request) for table, request in zip(tables, requests, strict=True)]
    shares, is_over = [0.0] * len(tables), Event()

    def read(at: int) -> Sheet:
        def note(name: str, share: float) -> None:
            if is_over.is_set():
                raise CancelledError  # so that an error or Ctrl-C waits for one block at most
            shares[at] = share

        progress.listener.set(note)
        return tables[at].read(requests[at])

    pool = ThreadPoolExecutor(threads)
    try:
        reads = [pool.submit(copy_context().run, read, at) for at in range(len(tables))]
        for at, each in enumerate(reads):
            while not wait([each], _PROGRESS_SECONDS).done:
                progress.tell(tables[at].name, shares[at])
            each.result()
        return [each.result() for each in reads]
    finally:
        is_over.set()
        pool.shutdown(cancel_futures=True)
