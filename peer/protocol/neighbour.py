"""What a node knows about one neighbour."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from peer.protocol.messages import Subscribe, Summary


class Liveness(StrEnum):
    AWAITED = "awaited"  # within the time allowed for starting, or in lockstep for a redial
    UP = "up"
    DOWN = "down"


@dataclass(slots=True)
class Channel:
    """One study's share of one link. Sequence numbers mean nothing across channels."""

    summaries: list[Summary] = field(default_factory=list)  # the newest few, oldest first
    acknowledged: int = 0  # the newest of theirs that we have confirmed
    considered: int = 0  # the newest of theirs that the learner has seen
    sent: int = 0  # the newest of ours that went out
    unconfirmed: list[int] = field(default_factory=list)  # ours, in flight
    streamed_at: float = 0.0
    backoff_until: float | None = None  # after a stall; ends with its first frame after this
    stalls_in_a_row: int = 0
    unanswered_since: float | None = None  # of the subscriptions that were dropped as stalled
    refused_at: int | None = None  # their summary when they last had no payload to give
    newest_subscription: int = 0
    wanted: Subscribe | None = None  # their open subscription to us

    @property
    def heard(self) -> int:
        return self.summaries[-1].sequence if self.summaries else 0

    @property
    def worth_asking(self) -> bool:
        return self.backoff_until is None and self.refused_at != self.heard

    def remember(self, summary: Summary, keep: int) -> bool:
        """Files a summary by sequence, so an old or repeated one never replaces a newer one."""
        if any(held.sequence == summary.sequence for held in self.summaries):
            return False
        self.summaries = sorted([*self.summaries, summary], key=lambda held: held.sequence)[-keep:]
        return summary.sequence >= self.summaries[0].sequence

    def summary_of(self, round: int) -> Summary | None:
        return next((held for held in self.summaries if held.round == round), None)

    def skipped(self, round: int) -> bool:
        """Whether the neighbour is past `round` and has no summary of it, as after a restart."""
        if not self.summaries or self.summaries[-1].round <= round:
            return False
        # Else its previous publication is still on the way, and may be the one.
        return self.heard == 1 or self.summaries[0].sequence == self.heard - 1


@dataclass(slots=True)
class Neighbour:
    awaited_until: float | None
    timeout: float  # seconds that a subscription may go without progress
    channel: Channel | None = None
    serving: tuple[Channel, Subscribe] | None = None  # the request whose payload is being built
    divergence: float | None = None
    selections: int = 0
    stalls: int = 0

    @property
    def liveness(self) -> Liveness:
        if self.channel is not None:
            return Liveness.UP
        return Liveness.DOWN if self.awaited_until is None else Liveness.AWAITED
