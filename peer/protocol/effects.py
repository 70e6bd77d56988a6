"""What a node asks its driver to do."""

from collections.abc import Callable
from dataclasses import dataclass

from peer.protocol.jobs import Job
from peer.protocol.messages import Message


@dataclass(frozen=True, slots=True)
class Send:
    neighbour: str
    message: Message


@dataclass(frozen=True, slots=True)
class Compute:
    """Answer with `Computed`."""

    job: Job


@dataclass(frozen=True, slots=True)
class Serve:
    """Call `build`, without waiting for a running `Compute`, and answer with `Served`."""

    neighbour: str
    build: Callable[[], bytes | None]


@dataclass(frozen=True, slots=True)
class Save:
    """Store the learner's state and `round`, and answer with `Saved`."""

    round: int


@dataclass(frozen=True, slots=True)
class Disconnect:
    """Close the link to a neighbour that has gone silent, and try to open another."""

    neighbour: str


Effect = Send | Compute | Serve | Save | Disconnect
