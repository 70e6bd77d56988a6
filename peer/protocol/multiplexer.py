"""The protocol core of one agent: its links, and a node for each study that shares them.

A driver feeds it events, carries out the effects that it returns, in order, and sends `TimerFired`
no later than `deadline()`. Each effect comes with its study's name, or "" if it is a link's own.

A study has a channel on a link when both ends hold it. One end sends `Offer`, and an end that holds
the study too answers `Accept`, as the first then does. An end that does not hold it keeps nothing
and says nothing: it makes its own offer if it gets the study later. Each end gives each channel a
new number, which the other's frames carry, so a late frame of a closed channel is never delivered.
The founding study, on which the hellos have agreed, has channel 0 from the start.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from math import inf

from peer.protocol import events
from peer.protocol.effects import Disconnect, Effect, Send, Watch
from peer.protocol.handshake import mismatch
from peer.protocol.messages import Accept, Close, Control, Heartbeat, Offer, Piece, Taken
from peer.protocol.node import Node
from peer.protocol.settings import NodeSettings

Effects = list[tuple[str, Effect]]


@dataclass(slots=True)
class _Ends:
    """The numbers of a channel at this end and at the far one."""

    local: int
    remote: int | None = None
    problem: str | None = None  # why it stays shut


@dataclass(slots=True)
class _Link:
    last_heard_at: float
    last_sent_at: float
    ends: dict[str, _Ends] = field(default_factory=dict)  # by study, open or not
    open: dict[int, str] = field(default_factory=dict)  # studies, by local number
    watchers: dict[str, None] = field(default_factory=dict)  # studies, as an ordered set
    numbers: Iterator[int] = field(default_factory=lambda: count(1))


class Multiplexer:
    def __init__(self, me: str, settings: NodeSettings, founding: str | None = None) -> None:
        """The `founding` study must be added before any link opens."""
        self._me = me
        self._settings = settings
        self._founding = founding
        self._nodes: dict[str, Node] = {}
        self._specifications: dict[str, str] = {}
        self._links: dict[str, _Link] = {}
        self._deadlines: dict[str, float] = {}  # of the nodes that have one
        self._links_due = inf  # no link needs a heartbeat or falls silent before this
        self._effects: Effects = []

    def add(self, study: str, node: Node, specification: str, now: float) -> Effects:
        """Starts the node. Its channels open only to neighbours with the same specification."""
        if study in self._nodes:
            raise ValueError(f"{self._me} holds the study {study} already")
        self._nodes[study], self._specifications[study] = node, specification
        return self.handle_for(study, events.Started(), now)

    def remove(self, study: str, now: float) -> Effects:
        del self._nodes[study], self._specifications[study]
        self._deadlines.pop(study, None)
        if study == self._founding:
            self._founding = None
        self._match_channels(study, now)
        return self._flush()

    def handle_for(self, study: str, event: events.Event, now: float) -> Effects:
        """For the results of a study's effects, and for what its site tells it."""
        self._tell(study, event, now)
        if isinstance(event, (events.Started, events.NeighboursChanged)):
            self._match_channels(study, now)
        return self._flush()

    def handle(self, event: events.LinkEvent, now: float) -> Effects:
        if isinstance(event, events.TimerFired):
            self._expire(now)
        elif isinstance(event, events.LinkOpened):
            self._link_opened(event.neighbour, now)
        elif isinstance(event, events.LinkClosed):
            self._link_closed(event.neighbour, True, now)
        elif link := self._links.get(event.neighbour):
            link.last_heard_at = now
            if isinstance(event, events.ControlReceived):
                self._control(event.neighbour, event.message, now)
            elif (study := link.open.get(event.channel)) is not None:
                self._tell(study, event, now)
            if link.watchers:
                watchers, link.watchers = link.watchers, {}
                for study in watchers:
                    self._tell(study, events.Heard(event.neighbour), now)
        return self._flush()

    def deadline(self) -> float:
        return min(self._links_due, *self._deadlines.values(), inf)

    def study_on(self, neighbour: str, channel: int) -> str | None:
        link = self._links.get(neighbour)
        return link.open.get(channel) if link else None

    def problem(self, study: str, neighbour: str) -> str | None:
        """Why a study has no channel on a link that is up."""
        link = self._links.get(neighbour)
        if link is None or study in link.open.values():
            return None
        ends = link.ends.get(study)
        return (ends and ends.problem) or f"{neighbour} does not hold the study {study}"

    def _flush(self) -> Effects:
        effects, self._effects = self._effects, []
        return effects

    def _tell(self, study: str, event: events.Event, now: float) -> None:
        node = self._nodes[study]
        for effect in node.handle(event, now):
            if isinstance(effect, Send):
                link = self._links[effect.neighbour]
                link.last_sent_at = now
                if channel := link.ends[study].remote:
                    effect = Send(effect.neighbour, effect.message, channel)
            elif isinstance(effect, Watch):
                self._links[effect.neighbour].watchers[study] = None
                continue
            self._effects.append((study, effect))
        if (deadline := node.deadline()) < inf:
            self._deadlines[study] = deadline
        else:
            self._deadlines.pop(study, None)

    def _send(self, name: str, message: Heartbeat | Offer | Accept | Close, now: float) -> None:
        self._links[name].last_sent_at = now
        study = "" if isinstance(message, Heartbeat) else message.study
        self._effects.append((study, Send(name, message)))

    def _link_opened(self, name: str, now: float) -> None:
        founding = self._founding if self._shares(self._founding, name) else None
        if founding is not None and name in self._links:
            # Its new channel takes the old one's place, so the node never sees the neighbour down.
            self._forget(name, founding)
        self._link_closed(name, True, now)
        self._links[name] = link = _Link(now, now)
        self._links_due = min(self._links_due, self._due(link))
        if founding is None:
            self._send(name, Close("", 0), now)
        else:
            link.ends[founding], link.open[0] = _Ends(0, 0), founding
            self._tell(founding, events.ChannelOpened(name), now)
        for study in self._nodes:
            self._match_channel(name, study, now)

    def _link_closed(self, name: str, may_reopen: bool, now: float) -> None:
        if name in self._links:
            for study in list(self._links[name].ends):
                self._shut(name, study, may_reopen, now)
            del self._links[name]

    def _shares(self, study: str | None, name: str) -> bool:
        return study in self._nodes and name in self._nodes[study].channels.neighbours

    def _match_channels(self, study: str, now: float) -> None:
        for name in self._links:
            self._match_channel(name, study, now)

    def _match_channel(self, name: str, study: str, now: float) -> None:
        """Offers or closes a channel, so that there is one just if the node has this neighbour."""
        ends, wanted = self._links[name].ends.get(study), self._shares(study, name)
        if wanted and ends is None:
            self._send(name, Offer(study, self._new_ends(name, study).local), now)
        elif ends and not wanted:
            self._forget(name, study)
            self._send(name, Close(study, ends.local), now)

    def _new_ends(self, name: str, study: str) -> _Ends:
        link = self._links[name]
        link.ends[study] = ends = _Ends(next(link.numbers))
        return ends

    def _control(self, name: str, message: Control, now: float) -> None:
        if isinstance(message, Heartbeat | Piece | Taken):
            return  # the driver hands the last two to its gossip
        link = self._links[name]
        # Channel 0 is the founding study's, whatever each end calls it.
        study = message.study or link.open.get(0, "")
        if not self._shares(study, name):
            return
        ends = link.ends.get(study)
        match message:
            case Close() if ends and ends.remote is not None and ends.remote <= message.channel:
                if ends.local in link.open:
                    self._shut(name, study, False, now)
                else:
                    # Our number stays valid, as an answer to it may be on its way.
                    ends.remote = ends.problem = None
            case Offer():
                if ends is None or ends.local in link.open:
                    self._shut(name, study, False, now)
                    ends = self._new_ends(name, study)
                self._accept(name, study, ends, message.channel, now)
            case Accept() if ends and ends.local == message.offered and ends.local not in link.open:
                self._accept(name, study, ends, message.channel, now)
                ours = self._specifications[study]
                ends.problem = mismatch(name, message.specification, self._me, ours)
                if ends.problem is None:
                    link.open[ends.local] = study
                    self._tell(study, events.ChannelOpened(name), now)

    def _accept(self, name: str, study: str, ends: _Ends, remote: int, now: float) -> None:
        if ends.remote != remote:
            ends.remote = remote
            self._send(name, Accept(study, ends.local, remote, self._specifications[study]), now)

    def _shut(self, name: str, study: str, may_reopen: bool, now: float) -> None:
        if self._forget(name, study):
            self._tell(study, events.ChannelClosed(name, may_reopen), now)

    def _forget(self, name: str, study: str) -> bool:
        """Returns whether the channel was open."""
        link = self._links[name]
        link.watchers.pop(study, None)
        ends = link.ends.pop(study, None)
        return ends is not None and link.open.pop(ends.local, None) is not None

    def _expire(self, now: float) -> None:
        for name, link in list(self._links.items()):
            if now >= link.last_heard_at + self._settings.silence_seconds:
                self._link_closed(name, False, now)
                self._effects.append(("", Disconnect(name)))
            elif now >= self._due(link):
                self._send(name, Heartbeat(), now)
        self._links_due = min(map(self._due, self._links.values()), default=inf)
        for study in [study for study, deadline in self._deadlines.items() if now >= deadline]:
            self._tell(study, events.TimerFired(), now)

    def _due(self, link: _Link) -> float:
        return min(
            link.last_heard_at + self._settings.silence_seconds,
            link.last_sent_at + self._settings.heartbeat_seconds,
        )
