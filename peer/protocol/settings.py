"""How a node paces its rounds, and how an agent judges its neighbours."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeSettings:
    follows: bool = True  # one payload a round; otherwise the summaries of all are combined
    lockstep: bool = False  # wait each round for every neighbour that is not down
    needs_all: bool = False  # in lockstep, wait even for a neighbour that is down
    rounds: int | None = None

    # An idle link carries one heartbeat each way in this time, however many studies it has.
    heartbeat_seconds: float = 2.0
    # Longer survives longer pauses, but is also how long lockstep waits for a frozen neighbour.
    silence_seconds: float = 10.0
    # How long a neighbour may take to start before it counts as down. It can still join later.
    join_seconds: float = 30.0
    # How long a large network may wait for its first records to come along a tree.
    gather_seconds: float = 10.0
    # A subscription without progress is dropped after this. A neighbour whose answer then comes
    # late is given longer, so that a slow link or a slow build gets through in the end.
    stall_seconds: float = 2.0
    # For links that lose messages. A gRPC stream loses none while it is open.
    resend_seconds: float | None = None
    # The most work that a crash costs. What must never be lost is saved at once.
    save_seconds: float = 2.0
