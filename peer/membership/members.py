"""The members of a network, as one agent sees them."""

from __future__ import annotations

from dataclasses import dataclass

MOST_MEMBERS = 20_000


@dataclass(frozen=True)
class Roster:
    """One agent's place in the network. All the tuples are sorted."""

    me: str
    neighbours: tuple[str, ...]
    members: tuple[str, ...]
    removed: tuple[str, ...] = ()
