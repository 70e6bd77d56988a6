"""A whole network in one process, on a virtual clock, through the real node, learner and codec."""

from __future__ import annotations

import heapq
import random
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf

from peer.algorithms.rule import Instruction
from peer.protocol import effects, events
from peer.protocol.handshake import Hello
from peer.protocol.jobs import Stepped
from peer.protocol.messages import Message
from peer.protocol.settings import NodeSettings
from peer.study.outcome import AgentOutcome, Outcome, Watcher
from peer.study.participant import Participant
from peer.study.plan import Plan
from peer.study.reports import AgentReport, Ending, judge
from peer.wire.frames import GRPC_PREFIX_BYTES, FrameReader, encode_frame
from peer.wire.parcels import decode_parcel, encode_parcel

_LATENCY_SECONDS = 0.002
_JOB_SECONDS = 0.0002
_ROW_SECONDS = 2e-5
_REDIAL_SECONDS = 0.5


@dataclass(frozen=True)
class Faults:
    """What may happen to each message. Unequal delays reorder them."""

    loss: float = 0.0
    duplication: float = 0.0
    delay_seconds: float = 0.0


class Simulation:
    """The same plan, faults and schedule give the same run, bit for bit.

    With `faults`, checkpoints are kept too, so that agents can crash and return.
    """

    def __init__(self, plan: Plan, faults: Faults | None = None) -> None:
        self.plan = plan
        self.now = 0.0
        self.agents: dict[str, Participant] = {}
        self.sent: Counter[tuple[str, str]] = Counter()  # bytes, by sender and receiver
        # Called with the sender, the receiver and each message sent.
        self.tap: Callable[[str, str, Message], None] | None = None
        # Called after each step of an agent's learner.
        self.on_step: Callable[[Participant], None] | None = None
        self._faults = faults
        self._rosters = plan.network.rosters()
        self._random = random.Random(plan.study.seed)
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._links: dict[tuple[str, str], int] = {}
        self._cut: Collection[str] = ()
        self._timers: dict[Participant, float] = {}
        self._checkpoints: dict[str, bytes] = {}
        self._reader = FrameReader(plan.max_message_bytes)
        for name in self._rosters:
            self.start(name)

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (moment, next(self._order), action))

    def run_until(self, moment: float) -> None:
        while self._queue and self._queue[0][0] <= moment:
            self.now, _, action = heapq.heappop(self._queue)
            action()
        self.now = moment

    def run(self, watcher: Watcher | None = None) -> Outcome:
        """Until the run ends, or its timeout has passed on the real clock."""
        network = self.plan.network
        deadline, ending = time.monotonic() + self.plan.run.timeout, None
        while ending is None:
            self.run_until(
                max(self.now + 5 * _LATENCY_SECONDS, self._queue[0][0] if self._queue else 0)
            )
            reports = self.reports()
            ending = judge(self.plan, reports, network.members.keys() - reports.keys())
            if watcher:
                watcher(self.now, reports)
            if ending is None and time.monotonic() > deadline:
                ending = Ending.TIMEOUT
        agents = {
            name: AgentOutcome(reports[name], *self.agents[name].learner.result())
            for name in reports
        }
        return Outcome(self.plan, ending, round(self.now, 6), self.sent.total(), agents)

    def reports(self) -> dict[str, AgentReport]:
        reports = {
            name: self.agents[name].report() for name in self._rosters if name in self.agents
        }
        for name, report in reports.items():
            for other, neighbour in report.neighbours.items():
                neighbour.bytes = self.sent[name, other]
        return reports

    def start(self, name: str) -> None:
        timing = NodeSettings(resend_seconds=None if self._faults is None else 0.5)
        agent = Participant(self.plan, self._rosters[name], timing)
        if name in self._checkpoints:
            agent.restore(decode_parcel(self._checkpoints[name], 1 << 31))
        self.agents[name] = agent
        self._handle(agent, events.Started())
        for other in self._rosters[name].neighbours:
            self.at(self.now, partial(self._dial, name, other))

    def crash(self, name: str, wipe: bool = False) -> None:
        self._timers.pop(self.agents.pop(name), None)
        if wipe:
            self._checkpoints.pop(name, None)
        for other in self._rosters[name].neighbours:
            self._hang_up(name, other)

    def partition(self, side: Collection[str]) -> None:
        """Silently cuts the edges between `side` and the rest. An empty side heals."""
        self._cut = side

    def instruct(self, name: str, instruction: Instruction) -> None:
        self._handle(self.agents[name], events.Instructed(instruction))

    def _handle(self, agent: Participant, event: events.Event) -> None:
        if self.agents.get(agent.id) is not agent:
            return
        for effect in agent.node.handle(event, self.now):
            self._perform(agent, effect)
        if (deadline := max(agent.node.deadline(), self.now)) < self._timers.get(agent, inf):
            self._timers[agent] = deadline
            self.at(deadline, partial(self._ring, agent))

    def _ring(self, agent: Participant) -> None:
        if self._timers.get(agent, inf) <= self.now:
            del self._timers[agent]
            self._handle(agent, events.TimerFired())

    def _perform(self, agent: Participant, effect: effects.Effect) -> None:
        match effect:
            case effects.Send(neighbour, message):
                self._send(agent.id, neighbour, message)
            case effects.Compute(job):
                outcome, seconds = agent.learner.run(job), _JOB_SECONDS
                if isinstance(outcome, Stepped):
                    seconds += outcome.rows_processed * _ROW_SECONDS
                    if self.on_step:
                        self.on_step(agent)
                self._later(agent, events.Computed(outcome), seconds)
            case effects.Serve(neighbour, build):
                self._later(agent, events.Served(neighbour, build()), _JOB_SECONDS)
            case effects.Save(rounds):
                if self._faults is not None:
                    self._checkpoints[agent.id] = encode_parcel(agent.state(rounds))
                self._later(agent, events.Saved(), _JOB_SECONDS)
            case effects.Disconnect(neighbour):
                self.at(self.now, partial(self._hang_up, agent.id, neighbour))

    def _later(self, agent: Participant, event: events.Event, seconds: float) -> None:
        self.at(self.now + seconds, partial(self._handle, agent, event))

    def _send(self, sender: str, receiver: str, message: Message) -> None:
        frame = encode_frame(message)
        self.sent[sender, receiver] += len(frame) + GRPC_PREFIX_BYTES
        if self.tap:
            self.tap(sender, receiver, message)
        deliver = partial(
            self._deliver, sender, receiver, self._links.get((sender, receiver)), frame
        )
        if (faults := self._faults) is None:
            self.at(self.now + _LATENCY_SECONDS, deliver)
            return
        draw = self._random.random
        for _ in range((draw() >= faults.loss) + (draw() < faults.duplication)):
            self.at(self.now + _LATENCY_SECONDS + draw() * faults.delay_seconds, deliver)

    def _deliver(self, sender: str, receiver: str, link: int | None, frame: bytes) -> None:
        if link and link == self._links.get((sender, receiver)) and self._joined(sender, receiver):
            message = self._reader.feed(frame)
            assert not isinstance(message, Hello)
            self._handle(self.agents[receiver], events.Received(sender, message))

    def _joined(self, one: str, other: str) -> bool:
        return (one in self._cut) == (other in self._cut)

    def _dial(self, one: str, other: str) -> None:
        if (one, other) in self._links or one not in self.agents or other not in self.agents:
            return
        if not self._joined(one, other):
            self.at(self.now + _REDIAL_SECONDS, partial(self._dial, one, other))
            return
        self._links[one, other] = self._links[other, one] = next(self._order) + 1
        self._handle(self.agents[one], events.LinkOpened(other))
        self._handle(self.agents[other], events.LinkOpened(one))

    def _hang_up(self, one: str, other: str) -> None:
        for end, far in ((one, other), (other, one)):
            if self._links.pop((end, far), None) and end in self.agents:
                self._handle(self.agents[end], events.LinkClosed(far))
        self.at(self.now + _REDIAL_SECONDS, partial(self._dial, one, other))
