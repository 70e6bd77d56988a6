"""How far a long read has come, for whoever wants to show it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

# Called with the name of the source and the share of it that has been read.
listener: ContextVar[Callable[[str, float], None] | None] = ContextVar("listener", default=None)


def tell(name: str, share: float) -> None:
    if show := listener.get():
        show(name, share)
