"""What the protocol core asks its driver to do."""

from collections.abc import Callable
from dataclasses import dataclass

from peer.protocol.jobs import Job
from peer.protocol.messages import Control, Message


@dataclass(frozen=True, slots=True)
class Send:
    """The multiplexer fills in `channel`, the neighbour's number for the study."""

    neighbour: str
    message: Message | Control
    channel: int = 0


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


@dataclass(frozen=True, slots=True)
class Watch:
    """For the multiplexer: answer with `Heard` at this neighbour's next frame, of any study."""

    neighbour: str


Effect = Send | Compute | Serve | Save | Disconnect | Watch
