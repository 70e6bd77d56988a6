"""The one subscription that a node may hold, and how long it waits for whom.

Patience is earned by answering, however late. A neighbour that never answers earns none, and is
asked less and less often, so it cannot keep an agent from the others.
"""

from __future__ import annotations

from dataclasses import dataclass

from peer.protocol.neighbour import Link, Neighbour

_MOST_PATIENCE_SECONDS = 600.0
# A neighbour is shunned for at most this many times the shortest patience.
_MOST_SHUNNING = 16


@dataclass(slots=True)
class Subscription:
    number: int
    name: str
    neighbour: Neighbour
    link: Link
    progress_at: float
    longest_wait: float = 0.0

    @property
    def stalls_at(self) -> float:
        return self.progress_at + self.neighbour.patience

    def progressed(self, now: float) -> None:
        self.longest_wait, self.progress_at = max(self.longest_wait, now - self.progress_at), now

    def answered(self, least_patience: float) -> None:
        self.link.stalls_in_a_row, self.link.unanswered_since = 0, None
        if self.longest_wait < self.neighbour.patience / 4:
            self.neighbour.patience = max(self.neighbour.patience / 2, least_patience)

    def stalled(self, least_patience: float, now: float) -> None:
        link = self.link
        self.neighbour.stalls += 1
        link.shunned_until = now + least_patience * min(link.stalls_in_a_row**2, _MOST_SHUNNING)
        link.stalls_in_a_row += 1
        # Its news is still to be had, so the network must not be judged to be at rest.
        link.considered = 0
        if link.unanswered_since is None:
            link.unanswered_since = self.progress_at


def forgive(neighbour: Neighbour, link: Link, now: float) -> bool:
    """For a payload that no subscription awaits. Returns whether it is a late answer."""
    if link.unanswered_since is None:
        return False
    needed = 2 * (now - link.unanswered_since)
    neighbour.patience = min(max(neighbour.patience, needed), _MOST_PATIENCE_SECONDS)
    link.shunned_until, link.stalls_in_a_row, link.unanswered_since = None, 0, None
    return True
