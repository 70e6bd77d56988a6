"""One study's rounds of adapt, publish, select and combine, with no I/O, clock or randomness.

The multiplexer feeds `Node.handle` events, passes on the effects that it returns, and sends
`TimerFired` no later than `Node.deadline()`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import StrEnum
from math import inf

from peer.protocol import events
from peer.protocol.channels import Channels
from peer.protocol.effects import Compute, Effect, Save, Watch
from peer.protocol.jobs import GatheringExpired, Select, Selected, Step, Stepped
from peer.protocol.messages import Message, Payload, Subscribe, Unsubscribe
from peer.protocol.settings import NodeSettings
from peer.protocol.subscription import Subscription, allow_for_late_answer


class Phase(StrEnum):
    COMPUTING = "computing"
    SAVING = "saving"
    SUBSCRIBED = "subscribed"
    IDLE = "idle"
    GATHERING = "gathering"  # as reports call an idle node whose learner puts off news
    FINISHED = "finished"  # has run its rounds, and only serves


class Node:
    def __init__(self, neighbours: Iterable[str], settings: NodeSettings, rounds: int = 0) -> None:
        self.rounds = rounds  # completed; the one in progress is `rounds + 1`
        self.phase = Phase.COMPUTING
        self.following: str | None = None
        self._settings = settings
        self._effects: list[Effect] = []
        self.channels = Channels(settings, self._effects)
        self._first_neighbours = tuple(neighbours)
        self._instructions: list[object] = []
        self._subscription: Subscription | None = None
        self._subscriptions = 0
        self._unpublished: Stepped | None = None
        self._applying = False
        self._has_work = False
        self._has_news = False
        self._save_at = self._gathers_until = inf

    @property
    def resting(self) -> bool:
        return self.phase in (Phase.IDLE, Phase.FINISHED)

    @property
    def has_instructions(self) -> bool:
        """Whether something from the site has yet to take effect."""
        return bool(self._instructions) or self._applying

    def handle(self, event: events.Event, now: float) -> list[Effect]:
        self._apply(event, now)
        self._drop_failed_subscription(now)
        if now >= self._gathers_until:
            self._gathers_until = inf
            self._instructions.append(GatheringExpired())
        if self.resting and now >= self._save_at:
            self._save()
        elif self.phase is Phase.IDLE:
            self._advance()
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def deadline(self) -> float:
        stalls_at = self._subscription.stalls_at if self._subscription else inf
        saves_at = self._save_at if self.resting else inf
        return min(self.channels.deadline(), stalls_at, saves_at, self._gathers_until)

    def _apply(self, event: events.Event, now: float) -> None:
        known = self.channels.neighbours
        match event:
            case events.Received(name, message) if name in known:
                self._receive(name, message, now)
            case events.Computed(Stepped() as stepped):
                self._stepped(stepped, now)
            case events.Computed(Selected() as selected):
                self._selected(selected, now)
            case events.Served(name) if name in known:
                self.channels.served(event)
            case events.Saved(failed):
                if failed:
                    self._save_at = now + self._settings.save_seconds
                self._publish(now)
            case events.TimerFired():
                self._has_news |= self.channels.expire(now)
            case events.ChannelOpened(name) if name in known:
                self.channels.opened(name, now)
            case events.ChannelClosed(name, may_reopen) if name in known:
                self.channels.closed(name, may_reopen, now)
                self._has_news = True
            case events.Heard(name) if name in known:
                self._has_news |= self.channels.end_backoff(name, now)
            case events.Instructed(instruction) if not self._finished():
                self._instructions.append(instruction)
            case events.NeighboursChanged(names):
                self.channels.set_neighbours(names, now)
                self._has_news = True
            case events.Started():
                self.channels.set_neighbours(self._first_neighbours, now)
                self._step(ended=None, heard={})

    def _receive(self, name: str, message: Message | None, now: float) -> None:
        neighbour = self.channels.neighbours[name]
        if (channel := neighbour.channel) is None:
            return
        self._has_news |= self.channels.receive(name, channel, message, now)
        held = self._subscription
        if held and held.channel is channel and message is None:
            held.progressed(now)
        elif isinstance(message, Payload):
            if held and held.channel is channel and message.subscription == held.number:
                self._take(held, message.body, now)
            else:
                self._has_news |= allow_for_late_answer(neighbour, channel, now)

    def _take(self, held: Subscription, body: bytes, now: float) -> None:
        held.progressed(now)
        held.answered(self._settings.stall_seconds)
        if body or self._settings.lockstep:
            self._subscription = None
            self._end_round({held.name: body})
        else:
            held.channel.refused_at = held.channel.considered
            self._select_again()

    def _advance(self) -> None:
        """Takes the next step of a round, if there is reason to and nobody to wait for."""
        summaries = self._of_this_round() if self._settings.lockstep else self._latest()
        if summaries is None:
            return
        if self._settings.follows:
            self._has_news = False
            self._compute(Select(self.rounds + 1, self.channels.reachable(), summaries))
        else:
            self._end_round(summaries)

    def _latest(self) -> dict[str, bytes] | None:
        channels = {n: each for n, each in self.channels.open_channels().items() if each.summaries}
        if self._settings.follows:
            ready = self._has_news
        else:
            fresh = any(channel.heard > channel.considered for channel in channels.values())
            ready = fresh or self._has_work or not self.channels.reachable()
        if not ready and not self._instructions:
            return None
        for channel in channels.values():
            if channel.backoff_until is None:
                channel.considered = channel.heard
        return {n: each.summaries[-1].body for n, each in channels.items() if each.worth_asking}

    def _of_this_round(self) -> dict[str, bytes] | None:
        channels, current = self.channels.open_channels(), self.rounds + 1
        rounds = [channel.summaries[-1].round for channel in channels.values() if channel.summaries]
        if max(rounds, default=0) > current + 1:
            # The others went on while this agent was away, so it joins the round that they are in.
            self.rounds = max(rounds) - 1
            self._step(ended=None, heard={})
            return None
        summaries = {}
        needs_all = self._settings.needs_all
        for name in self.channels.neighbours if needs_all else self.channels.reachable():
            summary = channels[name].summary_of(current) if name in channels else None
            if summary is not None:
                summaries[name] = summary.body
            elif not (name in channels and channels[name].skipped(current)):
                return None
        return summaries

    def _selected(self, selected: Selected, now: float) -> None:
        for each, state in self.channels.neighbours.items():
            state.divergence = selected.divergences.get(each, state.divergence)
        name, self.phase = selected.neighbour, Phase.IDLE
        if name is None:
            if selected.has_work or self._instructions or self._settings.lockstep:
                self._end_round({})
            else:
                self.following = None
        elif (neighbour := self.channels.neighbours.get(name)) and neighbour.channel:
            neighbour.selections += 1
            self._subscriptions += 1
            self._subscription = Subscription(
                self._subscriptions, name, neighbour, neighbour.channel, now
            )
            self.phase, self.following = Phase.SUBSCRIBED, name
            request = Subscribe(self._subscriptions, self.rounds + 1, selected.request)
            self.channels.send(name, request)

    def _drop_failed_subscription(self, now: float) -> None:
        if (held := self._subscription) is None:
            return
        neighbour = self.channels.neighbours.get(held.name)
        if neighbour and neighbour.channel is held.channel:
            if now < held.stalls_at:
                return
            held.stalled(self._settings.stall_seconds, now)
            self.channels.send(held.name, Unsubscribe(held.number))
            self._effects.append(Watch(held.name))
        self._select_again()

    def _select_again(self) -> None:
        self._subscription, self.following = None, None
        self.phase, self._has_news = Phase.IDLE, True

    def _end_round(self, heard: Mapping[str, bytes]) -> None:
        self.rounds += 1
        self._step(self.rounds, heard)

    def _step(self, ended: int | None, heard: Mapping[str, bytes]) -> None:
        begins = None if self._finished() else self.rounds + 1
        reachable = self.channels.reachable()
        self._compute(Step(ended, begins, reachable, heard, tuple(self._instructions)))
        self._applying, self._instructions = bool(self._instructions), []

    def _stepped(self, stepped: Stepped, now: float) -> None:
        self._has_work, self._has_news = stepped.has_work, True
        self._unpublished, self._applying = stepped, False
        gathers_until = min(self._gathers_until, now + self._settings.gather_seconds)
        self._gathers_until = gathers_until if stepped.gathering else inf
        self._save_at = min(self._save_at, now + self._settings.save_seconds)
        if now >= self._save_at or (stepped.published and stepped.published.save_first):
            self._save()
        else:
            self._publish(now)

    def _publish(self, now: float) -> None:
        if self._unpublished is not None:
            self.channels.publish(self._unpublished.published, self.rounds + 1, now)
            self._unpublished = None
        self.phase = Phase.FINISHED if self._finished() else Phase.IDLE

    def _finished(self) -> bool:
        return self._settings.rounds is not None and self.rounds >= self._settings.rounds

    def _save(self) -> None:
        self.phase, self._save_at = Phase.SAVING, inf
        self._effects.append(Save(self.rounds))

    def _compute(self, job: Step | Select) -> None:
        self.phase = Phase.COMPUTING
        self._effects.append(Compute(job))
