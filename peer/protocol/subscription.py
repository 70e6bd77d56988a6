"""The one subscription that a node may hold, with an adaptive timeout and quadratic backoff.

A late answer raises the neighbour's timeout. A neighbour that never answers keeps the shortest one
and is asked less and less often, so it cannot keep an agent from the others.
"""

from __future__ import annotations

from dataclasses import dataclass

from peer.protocol.neighbour import Channel, Neighbour

_MOST_TIMEOUT_SECONDS = 600.0
# The longest backoff, as a multiple of the shortest timeout.
_MOST_BACKOFF = 16


@dataclass(slots=True)
class Subscription:
    number: int
    name: str
    neighbour: Neighbour
    channel: Channel
    progress_at: float
    longest_wait: float = 0.0

    @property
    def stalls_at(self) -> float:
        return self.progress_at + self.neighbour.timeout

    def progressed(self, now: float) -> None:
        self.longest_wait, self.progress_at = max(self.longest_wait, now - self.progress_at), now

    def answered(self, least_timeout: float) -> None:
        self.channel.stalls_in_a_row, self.channel.unanswered_since = 0, None
        if self.longest_wait < self.neighbour.timeout / 4:
            self.neighbour.timeout = max(self.neighbour.timeout / 2, least_timeout)

    def stalled(self, least_timeout: float, now: float) -> None:
        channel = self.channel
        self.neighbour.stalls += 1
        channel.backoff_until = now + least_timeout * min(channel.stalls_in_a_row**2, _MOST_BACKOFF)
        channel.stalls_in_a_row += 1
        # Its news is still to be had, so the network must not be judged to be at rest.
        channel.considered = 0
        if channel.unanswered_since is None:
            channel.unanswered_since = self.progress_at


def allow_for_late_answer(neighbour: Neighbour, channel: Channel, now: float) -> bool:
    """For a payload that no subscription awaits. Returns whether it is a late answer."""
    if channel.unanswered_since is None:
        return False
    needed = 2 * (now - channel.unanswered_since)
    neighbour.timeout = min(max(neighbour.timeout, needed), _MOST_TIMEOUT_SECONDS)
    channel.backoff_until, channel.stalls_in_a_row, channel.unanswered_since = None, 0, None
    return True
