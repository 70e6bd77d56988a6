"""What neighbours say to each other. Bodies are encoded parcels, which the protocol never opens."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Summary:
    """The sender's `sequence`-th publication. `heard` acknowledges the receiver's own."""

    sequence: int
    round: int
    heard: int
    body: bytes


@dataclass(frozen=True, slots=True)
class Ack:
    """Acknowledges summaries up to `heard`."""

    heard: int


@dataclass(frozen=True, slots=True)
class Subscribe:
    """Opens a subscription. One `Payload` or an `Unsubscribe` closes it."""

    subscription: int
    round: int
    body: bytes


@dataclass(frozen=True, slots=True)
class Payload:
    """An empty `body` says that there is none to give, or that it was ready too late."""

    subscription: int
    body: bytes


@dataclass(frozen=True, slots=True)
class Unsubscribe:
    subscription: int


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """A sign of life on a link that has carried nothing else for a while."""


@dataclass(frozen=True, slots=True)
class Offer:
    """The sender holds `study`, and would receive its messages under the number `channel`."""

    study: str
    channel: int


@dataclass(frozen=True, slots=True)
class Accept:
    """As `Offer`, in answer to the receiver's number `offered`. Each end sends one."""

    study: str
    channel: int
    offered: int
    specification: str


@dataclass(frozen=True, slots=True)
class Close:
    """The sender no longer receives `study` under `channel` or any earlier number."""

    study: str
    channel: int


@dataclass(frozen=True, slots=True)
class Piece:
    """A part of a batch of signed documents. The next is sent once this is `Taken`."""

    data: bytes
    last: bool


@dataclass(frozen=True, slots=True)
class Taken:
    pass


# Between two nodes of one study. These may be lost, repeated or reordered.
Message = Summary | Ack | Subscribe | Payload | Unsubscribe
# About the link itself. Except for heartbeats, these must arrive once and in order.
Control = Heartbeat | Offer | Accept | Close | Piece | Taken
