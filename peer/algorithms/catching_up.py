"""Keeps an agent restored from a backup from overwriting a later record of its own.

A version counter advances to the next multiple of a step, which grows as the agent catches up with
the network. So what it publishes before then has a lower version than any record published by a
caught-up agent, and the network's copy wins.
"""

from __future__ import annotations

from collections.abc import Collection

STEP_ALONE, STEP_LINKED, STEP_CAUGHT_UP = 1, 1 << 16, 1 << 30
# Neighbours may have older state too, so an agent waits for what is held this many links away.
FULL_DEPTH = 4


class CatchUp:
    """An agent's depth is 1 more than the least of its neighbours', as in a synchroniser."""

    def __init__(self) -> None:
        self._depths: dict[str, int] = {}  # of each neighbour whose records have all been merged
        self._offered: dict[str, int] = {}

    def depth(self, neighbours: Collection[str]) -> int:
        depths = (self._depths.get(name, -1) + 1 for name in neighbours)
        return min([*depths, FULL_DEPTH])

    def step(self, neighbours: Collection[str]) -> int:
        if self.depth(neighbours) == FULL_DEPTH:
            return STEP_CAUGHT_UP
        return STEP_LINKED if self._depths else STEP_ALONE

    def offered(self, neighbour: str, depth: int) -> None:
        """Called when the neighbour's summary shows no later record of this site."""
        self._offered[neighbour] = depth

    def merged(self, neighbour: str) -> None:
        """Called once all the records in that summary are held here."""
        if neighbour in self._offered:
            self._depths[neighbour] = max(
                self._depths.get(neighbour, 0), self._offered.pop(neighbour)
            )
