"""What can happen to a node."""

from dataclasses import dataclass

from peer.protocol.jobs import Outcome
from peer.protocol.messages import Message


@dataclass(frozen=True, slots=True)
class Started:
    pass


@dataclass(frozen=True, slots=True)
class TimerFired:
    pass


@dataclass(frozen=True, slots=True)
class LinkOpened:
    """Nothing sent on an earlier link to this neighbour may be delivered after this."""

    neighbour: str


@dataclass(frozen=True, slots=True)
class LinkClosed:
    neighbour: str


@dataclass(frozen=True, slots=True)
class Received:
    """`message` is None for a piece of a long one, which shows that the transfer is alive."""

    neighbour: str
    message: Message | None


@dataclass(frozen=True, slots=True)
class Computed:
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Served:
    neighbour: str
    payload: bytes | None


@dataclass(frozen=True, slots=True)
class Saved:
    """The save has ended, well or not: versions heal a lost one, so a full disk stops nobody."""

    failed: bool = False


@dataclass(frozen=True, slots=True)
class Instructed:
    """The site has something for the learner, such as more rows."""

    instruction: object


@dataclass(frozen=True, slots=True)
class NeighboursChanged:
    neighbours: tuple[str, ...]


Event = (
    Started
    | TimerFired
    | LinkOpened
    | LinkClosed
    | Received
    | Computed
    | Served
    | Saved
    | Instructed
    | NeighboursChanged
)
