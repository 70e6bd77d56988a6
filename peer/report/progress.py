"""A bar for reads that take a while, or plain lines where there is no terminal."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from peer.data.progress import listener
from peer.report.terminal import console, printable

_QUIET_SECONDS = 0.5
_LINE_SECONDS = 2.0


@contextmanager
def reading_bar() -> Iterator[None]:
    out = console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    # Without a thread to refresh it, the process may still fork.
    bar = Progress(*columns, console=out, transient=True, auto_refresh=False, redirect_stdout=False)
    task, shown_at = bar.add_task("", total=1), 0.0

    def show(name: str, share: float) -> None:
        nonlocal shown_at
        shown_at = shown_at or time.monotonic()
        waited, text = time.monotonic() - shown_at, printable(f"Reading {name}")
        if out.is_terminal and waited >= _QUIET_SECONDS:
            bar.update(task, description=text, completed=share)
            bar.refresh() if bar.live.is_started else exits.enter_context(bar)
        elif not out.is_terminal and waited >= _LINE_SECONDS:
            shown_at = time.monotonic()
            out.print(f"{text}: {share:.0%}", soft_wrap=True)

    with ExitStack() as exits:
        exits.callback(listener.reset, listener.set(show))
        yield
