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
class Heartbeat:
    """A sign of life, which acknowledges summaries up to `heard`."""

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


Message = Summary | Heartbeat | Subscribe | Payload | Unsubscribe
