"""A whole network in one process, on a virtual clock, through the real node, learner and codec."""

from __future__ import annotations

import heapq
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import inf

from peer.algorithms.rule import Instruction
from peer.membership.documents import Document, Key
from peer.membership.gossip import Gossip
from peer.protocol import effects, events
from peer.protocol.handshake import Hello
from peer.protocol.jobs import Stepped
from peer.protocol.messages import Control, Heartbeat, Message
from peer.protocol.multiplexer import Effects, Multiplexer
from peer.protocol.settings import NodeSettings
from peer.study.deadline import Deadline
from peer.study.outcome import AgentOutcome, Outcome, Watcher
from peer.study.participant import Participant
from peer.study.plan import Plan
from peer.study.reports import AgentReport, Ending, judge
from peer.study.study import FOUNDING
from peer.wire.frames import GRPC_PREFIX_BYTES, FrameReader, encode_frame
from peer.wire.parcels import decode_parcel, encode_parcel

_LATENCY_SECONDS = 0.002
_JOB_SECONDS = 0.0002
_ROW_SECONDS = 2e-5
_REDIAL_SECONDS = 0.5


@dataclass(frozen=True)
class Faults:
    """What may happen to each message. Unequal delays reorder them.

    What opens and closes a channel is only delayed, and stays in order, as the protocol requires.
    """

    loss: float = 0.0
    duplication: float = 0.0
    delay_seconds: float = 0.0


@dataclass(eq=False)
class _Process:
    """An agent, from its start to its crash."""

    id: str
    core: Multiplexer
    gossip: Gossip
    studies: dict[str, Participant] = field(default_factory=dict)
    timer: float = inf


class Simulation:
    """The same plan, faults and schedule give the same run, bit for bit.

    With `faults`, checkpoints are kept too, so that agents can crash and return.
    """

    def __init__(self, plan: Plan, faults: Faults | None = None) -> None:
        self.plan = plan
        self.now = 0.0
        self.agents: dict[str, Participant] = {}  # those that run, in the founding study
        self.sent: Counter[tuple[str, str]] = Counter()  # bytes, by sender and receiver
        # Called with the sender, the receiver and each message sent.
        self.tap: Callable[[str, str, Message | Control], None] | None = None
        # Called after each step of an agent's learner.
        self.on_step: Callable[[Participant], None] | None = None
        self._faults = faults
        self._timing = NodeSettings(resend_seconds=None if faults is None else 0.5)
        self._rosters = plan.network.rosters()
        self._random = random.Random(plan.study.seed)
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._links: dict[tuple[str, str], int] = {}
        self._cut: Collection[str] = ()
        self._stirred: set[str] = set()  # whose `earlier` reports are out of date
        self._processes: dict[str, _Process] = {}
        self._added: dict[str, dict[str, Plan]] = {name: {} for name in self._rosters}
        self._checkpoints: dict[str, dict[str, bytes]] = {name: {} for name in self._rosters}
        self._documents: dict[str, dict[Key, Document]] = {name: {} for name in self._rosters}
        self._in_order: dict[tuple[str, str], deque[bytes]] = {}
        self._reader = FrameReader(lambda channel: 0)  # no message is cut into chunks here
        for name in self._rosters:
            self.start(name)

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (moment, next(self._order), action))

    def run_until(self, moment: float) -> None:
        while self._queue and self._queue[0][0] <= moment:
            self.now, _, action = heapq.heappop(self._queue)
            action()
        self.now = moment

    def run(self, watcher: Watcher | None = None, plan: Plan | None = None) -> Outcome:
        """Until the founding study, or that of `plan`, ends or times out on the real clock."""
        plan = plan or self.plan
        network, study = plan.network, plan.study.name
        deadline, ending = Deadline(plan.run.timeout, time.monotonic()), None
        reports: dict[str, AgentReport] = {}
        while ending is None:
            self.run_until(
                max(self.now + 5 * _LATENCY_SECONDS, self._queue[0][0] if self._queue else 0)
            )
            reports = self.reports(study, reports)
            self._stirred.clear()
            ending = judge(plan, reports, network.members.keys() - reports.keys())
            if watcher:
                watcher(self.now, reports)
            deadline.note(plan.study, reports, time.monotonic())
            if ending is None and deadline.has_passed(time.monotonic()):
                ending = Ending.TIMEOUT
        results = {name: self.participant(name, study).learner.result() for name in reports}
        agents = {n: AgentOutcome(each, *results[n]) for n, each in self.reports(study).items()}
        return Outcome(plan, ending, round(self.now, 6), self.sent.total(), agents)

    def participant(self, name: str, study: str) -> Participant:
        return self._processes[name].studies[study]

    def gossip(self, name: str) -> Gossip:
        return self._processes[name].gossip

    def reports(
        self, study: str = FOUNDING, earlier: Mapping[str, AgentReport] = {}
    ) -> dict[str, AgentReport]:
        """Their bytes are those of the links, which all studies share."""
        running = (self._processes[name] for name in self._rosters if name in self._processes)
        unchanged = earlier.keys() - self._stirred
        return {
            each.id: earlier[each.id] if each.id in unchanged else self._report(each.studies[study])
            for each in running
            if study in each.studies
        }

    def _report(self, agent: Participant) -> AgentReport:
        report = agent.report()
        for other, neighbour in report.neighbours.items():
            neighbour.bytes = self.sent[agent.id, other]
        return report

    def start(self, name: str) -> None:
        core = Multiplexer(name, self._timing, FOUNDING)
        self._processes[name] = process = _Process(name, core, self._open_gossip(name))
        for plan in (self.plan, *self._added[name].values()):
            self._start_study(process, plan)
        self.agents[name] = process.studies[FOUNDING]
        for other in self._rosters[name].neighbours:
            self.at(self.now, partial(self._dial, name, other))

    def crash(self, name: str, wipe: bool = False) -> None:
        del self.agents[name], self._processes[name]
        if wipe:
            self._checkpoints[name].clear()
            self._documents[name].clear()
        for other in self._rosters[name].neighbours:
            self._hang_up(name, other)

    def add_study(self, name: str, plan: Plan) -> None:
        """The agent `name` holds it from now on, among the members of `plan.network`."""
        if plan.study.name in (FOUNDING, *self._added[name]):
            raise ValueError(f"{name} holds the study {plan.study.name} already")
        self._added[name][plan.study.name] = plan
        if process := self._processes.get(name):
            self._start_study(process, plan)

    def remove_study(self, name: str, study: str) -> None:
        del self._added[name][study]
        if process := self._processes.get(name):
            del process.studies[study]
            self._perform_all(process, process.core.remove(study, self.now))

    def partition(self, side: Collection[str]) -> None:
        """Silently cuts the edges between `side` and the rest. An empty side heals."""
        self._cut = side

    def instruct(self, name: str, instruction: Instruction, study: str = FOUNDING) -> None:
        process = self._processes[name]
        self._tell(process, study, process.studies[study], events.Instructed(instruction))

    def _open_gossip(self, name: str) -> Gossip:
        stored = self._documents[name]
        gossip = Gossip(
            name,
            self._rosters[name].keyring,
            lambda neighbour, message: self._send(name, neighbour, message, 0),
            lambda *rejected: self.agents[name].learner.rejections.add(*rejected),
            lambda document: stored.update({document.key: document}),
        )
        for document in stored.values():
            gossip.restore(document)
        return gossip

    def _start_study(self, process: _Process, plan: Plan) -> None:
        name, study = process.id, plan.study.name
        if study == FOUNDING:
            # Its channel is open from the start, with no specification to compare.
            agent, specification = Participant(plan, self._rosters[name], self._timing), "{}"
        else:
            roster = self.plan.network.roster(name, plan.network.members)
            agent = Participant(plan, roster, self._timing)
            specification = agent.specification()
        self._load(agent)
        process.studies[study] = agent
        self._perform_all(process, process.core.add(study, agent.node, specification, self.now))

    def _load(self, agent: Participant) -> None:
        if checkpoint := self._checkpoints[agent.id].get(agent.study.name):
            agent.restore(decode_parcel(checkpoint, 1 << 31))

    def _handle(self, name: str, event: events.LinkEvent) -> None:
        process = self._processes[name]
        self._perform_all(process, process.core.handle(event, self.now))
        process.gossip.handle(event)

    def _tell(self, process: _Process, study: str, agent: Participant, event: events.Event) -> None:
        if self._processes.get(process.id) is process and process.studies.get(study) is agent:
            self._perform_all(process, process.core.handle_for(study, event, self.now))

    def _ring(self, process: _Process) -> None:
        if self._processes.get(process.id) is process and process.timer <= self.now:
            process.timer = inf
            self._handle(process.id, events.TimerFired())

    def _perform_all(self, process: _Process, todo: Effects) -> None:
        self._stirred.add(process.id)
        for study, effect in todo:
            if isinstance(effect, effects.Send):
                self._send(process.id, effect.neighbour, effect.message, effect.channel)
            elif isinstance(effect, effects.Disconnect):
                self.at(self.now, partial(self._hang_up, process.id, effect.neighbour))
            else:
                agent = process.studies[study]
                event, seconds = self._work(study, agent, effect)
                self.at(self.now + seconds, partial(self._tell, process, study, agent, event))
        if (deadline := process.core.deadline()) < process.timer:
            process.timer = max(deadline, self.now)
            self.at(process.timer, partial(self._ring, process))

    def _work(
        self, study: str, agent: Participant, effect: effects.Effect
    ) -> tuple[events.Event, float]:
        """What comes of it, and after how many seconds."""
        match effect:
            case effects.Compute(job):
                outcome, seconds = agent.learner.run(job), _JOB_SECONDS
                if isinstance(outcome, Stepped):
                    seconds += outcome.rows_processed * _ROW_SECONDS
                    if self.on_step:
                        self.on_step(agent)
                return events.Computed(outcome), seconds
            case effects.Serve(neighbour, build):
                return events.Served(neighbour, build()), _JOB_SECONDS
            case effects.Save(rounds) if self._faults is not None:
                self._checkpoints[agent.id][study] = encode_parcel(agent.state(rounds))
        return events.Saved(), _JOB_SECONDS

    def _send(self, sender: str, receiver: str, message: Message | Control, channel: int) -> None:
        frame = encode_frame(message, channel)
        self.sent[sender, receiver] += len(frame) + GRPC_PREFIX_BYTES
        if self.tap:
            self.tap(sender, receiver, message)
        link, faults = self._links.get((sender, receiver)), self._faults
        if isinstance(message, Control) and not isinstance(message, Heartbeat):
            queue = self._in_order[sender, receiver]
            queue.append(frame)
            deliver, copies = partial(self._deliver_oldest, sender, receiver, link, queue), 1
        else:
            deliver, copies = partial(self._deliver, sender, receiver, link, frame), 1
            if faults:
                draw = self._random.random
                copies = (draw() >= faults.loss) + (draw() < faults.duplication)
        for _ in range(copies):
            delay = self._random.random() * faults.delay_seconds if faults else 0
            self.at(self.now + _LATENCY_SECONDS + delay, deliver)

    def _deliver(self, sender: str, receiver: str, link: int | None, frame: bytes) -> None:
        if link and link == self._links.get((sender, receiver)) and self._joined(sender, receiver):
            channel, message = self._reader.feed(frame)
            assert not isinstance(message, Hello)
            if isinstance(message, Control):
                self._handle(receiver, events.ControlReceived(sender, message))
            else:
                self._handle(receiver, events.Received(sender, message, channel))

    def _deliver_oldest(
        self, sender: str, receiver: str, link: int | None, queue: deque[bytes]
    ) -> None:
        """As TCP would: it tries again until a partition heals or the link is given up."""
        if (
            link
            and link == self._links.get((sender, receiver))
            and not self._joined(sender, receiver)
        ):
            again = partial(self._deliver_oldest, sender, receiver, link, queue)
            self.at(self.now + _REDIAL_SECONDS, again)
        else:
            self._deliver(sender, receiver, link, queue.popleft())

    def _joined(self, one: str, other: str) -> bool:
        return (one in self._cut) == (other in self._cut)

    def _dial(self, one: str, other: str) -> None:
        if (one, other) in self._links or one not in self.agents or other not in self.agents:
            return
        if not self._joined(one, other):
            self.at(self.now + _REDIAL_SECONDS, partial(self._dial, one, other))
            return
        self._links[one, other] = self._links[other, one] = next(self._order) + 1
        self._in_order[one, other], self._in_order[other, one] = deque(), deque()
        self._handle(one, events.LinkOpened(other))
        self._handle(other, events.LinkOpened(one))

    def _hang_up(self, one: str, other: str) -> None:
        for end, far in ((one, other), (other, one)):
            if self._links.pop((end, far), None) and end in self.agents:
                self._handle(end, events.LinkClosed(far))
        self.at(self.now + _REDIAL_SECONDS, partial(self._dial, one, other))
