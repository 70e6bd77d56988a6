"""A node's side of its links: liveness, the stream of summaries, and serving subscribers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from math import inf

from peer.protocol.effects import Disconnect, Effect, Send, Serve
from peer.protocol.events import Served
from peer.protocol.jobs import Published
from peer.protocol.messages import Heartbeat, Message, Payload, Subscribe, Summary, Unsubscribe
from peer.protocol.neighbour import Link, Liveness, Neighbour
from peer.protocol.settings import NodeSettings

# Summaries in flight on a link. gRPC would buffer megabytes of stale ones for a slow reader.
WINDOW = 4

_NOTHING = Published(b"", lambda neighbour, request: None)


@dataclass(frozen=True, slots=True)
class _Edition:
    sequence: int
    round: int
    published: Published


class Links:
    """Appends what must be done to `effects`. Neighbours are always visited in sorted order."""

    def __init__(self, settings: NodeSettings, effects: list[Effect]) -> None:
        self.neighbours: dict[str, Neighbour] = {}
        self._settings = settings
        self._effects = effects
        self._editions: list[_Edition] = []
        # In lockstep a neighbour can be one round behind, and still needs that round's edition.
        self._keep = 2 if settings.lockstep else 1

    @property
    def sequence(self) -> int:
        return self._editions[-1].sequence if self._editions else 0

    def open_links(self) -> dict[str, Link]:
        return {name: state.link for name, state in self.neighbours.items() if state.link}

    def reachable(self) -> tuple[str, ...]:
        states = self.neighbours.items()
        return tuple(name for name, state in states if state.liveness is not Liveness.DOWN)

    def set_neighbours(self, names: Iterable[str], now: float) -> None:
        deadline, patience = now + self._settings.join_seconds, self._settings.stall_seconds
        self.neighbours = {
            name: self.neighbours.get(name) or Neighbour(deadline, patience)
            for name in sorted(names)
        }

    def opened(self, name: str, now: float) -> None:
        neighbour = self.neighbours[name]
        neighbour.awaited_until = None
        neighbour.link = Link(last_heard_at=now, last_sent_at=now)
        self._stream(name, neighbour.link, now)

    def broke(self, name: str, now: float) -> None:
        """Lockstep waits for a redial, or a link that gives way to its twin would cost a round."""
        self.closed(name)
        if self._settings.lockstep:
            self.neighbours[name].awaited_until = now + 2 * self._settings.heartbeat_seconds

    def closed(self, name: str) -> None:
        self.neighbours[name].link = None
        self.neighbours[name].divergence = None

    def send(self, name: str, message: Message, now: float) -> None:
        if link := self.neighbours[name].link:
            link.last_sent_at = now
            self._effects.append(Send(name, message))

    def publish(self, published: Published | None, round: int, now: float) -> None:
        if published is None:
            if not self._settings.lockstep:
                return
            # The neighbours wait for every round's edition, news or not.
            published = self._editions[-1].published if self._editions else _NOTHING
        self._editions.append(_Edition(self.sequence + 1, round, published))
        del self._editions[: -self._keep]
        for name, link in self.open_links().items():
            self._stream(name, link, now)

    def receive(self, name: str, link: Link, message: Message | None, now: float) -> bool:
        """Returns whether there is reason to select again."""
        link.last_heard_at = now
        if news := link.shunned_until is not None and now >= link.shunned_until:
            link.shunned_until = None
        match message:
            case Summary():
                news |= link.remember(message, self._keep)
                self._confirm(name, link, message.heard, now)
                if link.heard - link.acknowledged >= WINDOW // 2:
                    self._beat(name, link, now)
            case Heartbeat():
                self._confirm(name, link, message.heard, now)
            case Subscribe() if message.subscription > link.newest_subscription:
                link.newest_subscription, link.wanted = message.subscription, message
                self._serve(name)
            case Unsubscribe() if link.wanted and link.wanted.subscription == message.subscription:
                link.wanted = None
        return news

    def served(self, event: Served, now: float) -> None:
        neighbour = self.neighbours[event.neighbour]
        serving, neighbour.serving = neighbour.serving, None
        if serving and serving[0] is neighbour.link:
            # One who has given up gets an empty payload, and so learns how long to wait.
            (link, request), body = serving, b""
            if link.wanted is request:
                link.wanted, body = None, event.payload or b""
            self.send(event.neighbour, Payload(request.subscription, body), now)
        self._serve(event.neighbour)

    def deadline(self) -> float:
        return min(map(self._due, self.neighbours.values()), default=inf)

    def expire(self, now: float) -> bool:
        """Does what is due. Returns whether a neighbour went down."""
        before = self.reachable()
        for name, neighbour in self.neighbours.items():
            link = neighbour.link
            if now < self._due(neighbour):
                continue
            if link is None:
                neighbour.awaited_until = None
            elif now >= link.last_heard_at + self._settings.silence_seconds:
                self.closed(name)
                self._effects.append(Disconnect(name))
            elif now >= self._resend_due(link):
                link.sent, link.unconfirmed = 0, []
                self._stream(name, link, now)
            else:
                self._beat(name, link, now)
        return self.reachable() != before

    def _due(self, neighbour: Neighbour) -> float:
        if (link := neighbour.link) is None:
            return inf if neighbour.awaited_until is None else neighbour.awaited_until
        return min(
            link.last_heard_at + self._settings.silence_seconds,
            link.last_sent_at + self._settings.heartbeat_seconds,
            self._resend_due(link),
        )

    def _resend_due(self, link: Link) -> float:
        wait = self._settings.resend_seconds
        # A lockstep neighbour may hold our newest edition and yet lack the one before it.
        doubtful = link.unconfirmed or (self._settings.lockstep and link.sent)
        return link.streamed_at + wait if wait is not None and doubtful else inf

    def _stream(self, name: str, link: Link, now: float) -> None:
        for edition in self._editions:
            if edition.sequence > link.sent and len(link.unconfirmed) < WINDOW:
                link.sent, link.acknowledged, link.streamed_at = edition.sequence, link.heard, now
                link.unconfirmed.append(edition.sequence)
                summary = Summary(link.sent, edition.round, link.heard, edition.published.summary)
                self.send(name, summary, now)

    def _confirm(self, name: str, link: Link, heard: int, now: float) -> None:
        link.unconfirmed = [sequence for sequence in link.unconfirmed if sequence > heard]
        self._stream(name, link, now)

    def _beat(self, name: str, link: Link, now: float) -> None:
        link.acknowledged = link.heard
        self.send(name, Heartbeat(link.heard), now)

    def _serve(self, name: str) -> None:
        """One payload at a time is built for a neighbour, however often it asks."""
        neighbour = self.neighbours[name]
        link = neighbour.link
        if not link or not (request := link.wanted) or neighbour.serving or not self._editions:
            return
        of_round = (edition for edition in self._editions if edition.round == request.round)
        edition = next(of_round, self._editions[-1])
        neighbour.serving = link, request
        self._effects.append(Serve(name, partial(edition.published.serve, name, request.body)))
