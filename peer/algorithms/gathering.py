"""How a large network spreads its first records: by a convergecast along a tree, and a broadcast.

Gossip would take some 2 log2(members) payloads at each agent, and this takes two on average. An
agent fetches from each child once that child has its own children's records. When the root has
all, it gossips as usual, and so does any agent that sees a neighbour do so.

The tree only saves work. The first agent that has waited too long for it gossips too.
"""

from __future__ import annotations

from peer.beliefs.parcel import Parcel
from peer.membership.members import Roster
from peer.totals.ledger import Ledger

# Up to so many members gossip from the start: it costs them little, and nobody waits.
MOST_GOSSIPING = 16


class Gathering:
    def __init__(self, roster: Roster) -> None:
        self._branch = roster.branch if len(roster.members) > MOST_GOSSIPING else None
        self._awaited = {roster.me, *self._branch.children} if self._branch else set()
        self.is_ending = False  # in the next round

    @property
    def is_on(self) -> bool:
        return self._branch is not None

    @property
    def is_waiting(self) -> bool:
        """For a child's records, or this site's own. Till then, there is nothing to publish."""
        return bool(self._awaited)

    def end(self) -> None:
        self._branch, self._awaited, self.is_ending = None, set(), False

    def update(self, ledger: Ledger) -> None:
        if self._branch:
            self._awaited.intersection_update(ledger.missing)
            if self.is_ending or (self._branch.is_root and not self._awaited):
                self.end()

    def mark(self) -> Parcel:
        """For this agent's summary."""
        return Parcel({"gathered": not self._awaited} if self.is_on else {})

    def is_due(self, neighbour: str, summary: Parcel) -> bool:
        """Whether the neighbour is a child whose records are all there, and not yet here."""
        return neighbour in self._awaited and summary.facts.get("gathered") is True

    def puts_off(self, neighbour: str, summary: Parcel) -> bool:
        """Whether the neighbour's news will come by the tree. It notes one that gossips."""
        if self._branch is None:
            return False
        gathered = summary.facts.get("gathered")
        self.is_ending |= gathered is None
        return gathered is not None and not (gathered and neighbour in self._branch.children)
