"""A node's side of its channels: the stream of summaries, and serving subscribers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from math import inf

from peer.protocol.effects import Effect, Send, Serve, Watch
from peer.protocol.events import Served
from peer.protocol.jobs import Published
from peer.protocol.messages import Ack, Message, Payload, Subscribe, Summary, Unsubscribe
from peer.protocol.neighbour import Channel, Liveness, Neighbour
from peer.protocol.settings import NodeSettings

# Summaries in flight on a channel. gRPC would buffer megabytes of stale ones for a slow reader.
WINDOW = 4

_NOTHING = Published(b"", lambda neighbour, request: None)


@dataclass(frozen=True, slots=True)
class _Publication:
    sequence: int
    round: int
    published: Published


class Channels:
    """Appends what must be done to `effects`. Neighbours are always visited in sorted order."""

    def __init__(self, settings: NodeSettings, effects: list[Effect]) -> None:
        self.neighbours: dict[str, Neighbour] = {}
        self._settings = settings
        self._effects = effects
        self._publications: list[_Publication] = []
        # In lockstep a neighbour can be one round behind, and still needs that round's publication.
        self._keep = 2 if settings.lockstep else 1

    @property
    def sequence(self) -> int:
        return self._publications[-1].sequence if self._publications else 0

    def open_channels(self) -> dict[str, Channel]:
        return {name: state.channel for name, state in self.neighbours.items() if state.channel}

    def reachable(self) -> tuple[str, ...]:
        states = self.neighbours.items()
        return tuple(name for name, state in states if state.liveness is not Liveness.DOWN)

    def set_neighbours(self, names: Iterable[str], now: float) -> None:
        deadline, timeout = now + self._settings.join_seconds, self._settings.stall_seconds
        self.neighbours = {
            name: self.neighbours.get(name) or Neighbour(deadline, timeout)
            for name in sorted(names)
        }

    def opened(self, name: str, now: float) -> None:
        neighbour = self.neighbours[name]
        neighbour.awaited_until = None
        neighbour.channel = Channel()
        self._stream(name, neighbour.channel, now)

    def closed(self, name: str, may_reopen: bool, now: float) -> None:
        """Lockstep waits for a redial, or two agents that dial at once would lose a round."""
        neighbour = self.neighbours[name]
        neighbour.channel, neighbour.divergence = None, None
        if may_reopen and self._settings.lockstep:
            neighbour.awaited_until = now + 2 * self._settings.heartbeat_seconds

    def send(self, name: str, message: Message) -> None:
        if self.neighbours[name].channel:
            self._effects.append(Send(name, message))

    def end_backoff(self, name: str, now: float) -> bool:
        """For a sign of life. A frozen neighbour gives none, and so is not asked again."""
        channel = self.neighbours[name].channel
        if channel is None or channel.backoff_until is None:
            return False
        if now < channel.backoff_until:
            self._effects.append(Watch(name))
            return False
        channel.backoff_until = None
        return True

    def publish(self, published: Published | None, round: int, now: float) -> None:
        if published is None:
            if not self._settings.lockstep:
                return
            # The neighbours wait for every round's publication, news or not.
            published = self._publications[-1].published if self._publications else _NOTHING
        self._publications.append(_Publication(self.sequence + 1, round, published))
        del self._publications[: -self._keep]
        for name, channel in self.open_channels().items():
            self._stream(name, channel, now)

    def receive(self, name: str, channel: Channel, message: Message | None, now: float) -> bool:
        """Returns whether there is reason to select again."""
        news = False
        match message:
            case Summary():
                # A repeat shows that the sender has had no acknowledgement.
                repeated = message.sequence == channel.heard
                news = channel.remember(message, self._keep)
                self._confirm(name, channel, message.heard, now)
                # As late as it can be, since our own next summary would say the same.
                if repeated or channel.heard - channel.acknowledged >= WINDOW - 1:
                    channel.acknowledged = channel.heard
                    self.send(name, Ack(channel.heard))
            case Ack():
                self._confirm(name, channel, message.heard, now)
            case Subscribe() if message.subscription > channel.newest_subscription:
                channel.newest_subscription, channel.wanted = message.subscription, message
                self._serve(name)
            case Unsubscribe(number) if channel.wanted and channel.wanted.subscription == number:
                channel.wanted = None
        return news

    def served(self, event: Served) -> None:
        neighbour = self.neighbours[event.neighbour]
        serving, neighbour.serving = neighbour.serving, None
        if serving and serving[0] is neighbour.channel:
            # A subscriber that has timed out gets an empty payload, to set its timeout by.
            (channel, request), body = serving, b""
            if channel.wanted is request:
                channel.wanted, body = None, event.payload or b""
            self.send(event.neighbour, Payload(request.subscription, body))
        self._serve(event.neighbour)

    def deadline(self) -> float:
        if self._settings.resend_seconds is None:  # asked at every event, so kept quick
            awaited = [each.awaited_until for each in self.neighbours.values() if not each.channel]
            return min((until for until in awaited if until is not None), default=inf)
        return min(map(self._due, self.neighbours.values()), default=inf)

    def expire(self, now: float) -> bool:
        """Does what is due. Returns whether a neighbour went down."""
        before = self.reachable()
        for name, neighbour in self.neighbours.items():
            channel = neighbour.channel
            if now < self._due(neighbour):
                continue
            if channel is None:
                neighbour.awaited_until = None
            else:
                channel.sent, channel.unconfirmed = 0, []
                self._stream(name, channel, now)
        return self.reachable() != before

    def _due(self, neighbour: Neighbour) -> float:
        if (channel := neighbour.channel) is None:
            return inf if neighbour.awaited_until is None else neighbour.awaited_until
        wait = self._settings.resend_seconds
        # A lockstep neighbour may hold our newest publication and yet lack the one before it.
        doubtful = channel.unconfirmed or (self._settings.lockstep and channel.sent)
        return channel.streamed_at + wait if wait is not None and doubtful else inf

    def _stream(self, name: str, channel: Channel, now: float) -> None:
        for publication in self._publications:
            if publication.sequence > channel.sent and len(channel.unconfirmed) < WINDOW:
                channel.sent, channel.streamed_at = publication.sequence, now
                channel.acknowledged = channel.heard
                channel.unconfirmed.append(publication.sequence)
                body = publication.published.summary
                self.send(name, Summary(channel.sent, publication.round, channel.heard, body))

    def _confirm(self, name: str, channel: Channel, heard: int, now: float) -> None:
        channel.unconfirmed = [sequence for sequence in channel.unconfirmed if sequence > heard]
        self._stream(name, channel, now)

    def _serve(self, name: str) -> None:
        """One payload at a time is built for a neighbour, however often it asks."""
        neighbour = self.neighbours[name]
        channel = neighbour.channel
        request = channel and channel.wanted
        if not channel or not request or neighbour.serving or not self._publications:
            return
        of_round = (each for each in self._publications if each.round == request.round)
        publication = next(of_round, self._publications[-1])
        neighbour.serving = channel, request
        self._effects.append(Serve(name, partial(publication.published.serve, name, request.body)))
