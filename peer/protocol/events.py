"""What can happen to a study's node (`Event`), and to an agent's links (`LinkEvent`)."""

from dataclasses import dataclass

from peer.protocol.jobs import Outcome
from peer.protocol.messages import Control, Message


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
class ControlReceived:
    neighbour: str
    message: Control


@dataclass(frozen=True, slots=True)
class ChannelOpened:
    """Nothing sent on an earlier channel to this neighbour may be delivered after this."""

    neighbour: str


@dataclass(frozen=True, slots=True)
class ChannelClosed:
    """`may_reopen` if its link broke, since a neighbour that is alive dials again at once."""

    neighbour: str
    may_reopen: bool


@dataclass(frozen=True, slots=True)
class Heard:
    """The answer to `Watch`."""

    neighbour: str


@dataclass(frozen=True, slots=True)
class Received:
    """`message` is None for a piece of a long one, which shows that the transfer is alive."""

    neighbour: str
    message: Message | None
    channel: int = 0


@dataclass(frozen=True, slots=True)
class Computed:
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Served:
    neighbour: str
    payload: bytes | None


@dataclass(frozen=True, slots=True)
class Saved:
    """A failed save does not stop the node: neighbours can supply what a crash then loses."""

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
    | ChannelOpened
    | ChannelClosed
    | Heard
    | Received
    | Computed
    | Served
    | Saved
    | Instructed
    | NeighboursChanged
)
LinkEvent = LinkOpened | LinkClosed | Received | ControlReceived | TimerFired
