"""Keeps an agent with older state from publishing over a later record of its own, unseen.

Its version counter goes to the next multiple of a step that grows as it catches up with the
network. A record made in small steps therefore loses to one made in large steps, and the agent
gets that one back.
"""

from __future__ import annotations

from collections.abc import Collection

STEP_ALONE, STEP_LINKED, STEP_CAUGHT_UP = 1, 1 << 16, 1 << 30
# Neighbours may have older state too, so an agent waits for what is held this many links away.
FULL_DEPTH = 4


class CatchUp:
    """An agent's depth is 1 more than the least of its neighbours', as in a synchroniser."""

    def __init__(self) -> None:
        self._depths: dict[str, int] = {}  # of each neighbour, when it last had nothing more
        self._offered: dict[str, int] = {}

    def depth(self, neighbours: Collection[str]) -> int:
        depths = (self._depths.get(name, -1) + 1 for name in neighbours)
        return min([*depths, FULL_DEPTH])

    def step(self, neighbours: Collection[str]) -> int:
        if self.depth(neighbours) == FULL_DEPTH:
            return STEP_CAUGHT_UP
        return STEP_LINKED if self._depths else STEP_ALONE

    def offered(self, neighbour: str, depth: int) -> None:
        """Its summary shows no later record of this site."""
        self._offered[neighbour] = depth

    def merged(self, neighbour: str) -> None:
        """All that it offered is held here."""
        if neighbour in self._offered:
            self._depths[neighbour] = max(
                self._depths.get(neighbour, 0), self._offered.pop(neighbour)
            )
