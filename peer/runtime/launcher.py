"""Starts one process for each agent, restarts those that die, and reads their reports.

It is no coordinator: nothing that it hears from one agent goes to another.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import socket
import struct
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from peer.errors import BaygoError
from peer.limits import reserve_descriptors
from peer.models.posterior import unpack_posterior
from peer.runtime.forks import DESCRIPTORS_AN_AGENT, MOST_PROCESSES, warm_up
from peer.runtime.staging import Staged, stage
from peer.study.deadline import Deadline
from peer.study.outcome import AgentOutcome, Outcome, Watcher
from peer.study.plan import Plan
from peer.study.reports import AgentReport, Ending, is_complete, judge
from peer.wire.parcels import decode_parcel

log = logging.getLogger(__name__)

MOST_RESTARTS = 5
# An agent reports at least this often. One that does not is frozen, and is treated as dead.
ALIVE_SECONDS = 3.0
_FROZEN_SECONDS = 30.0
_START_SECONDS = 120.0
_RESULT_SECONDS = 120.0
_STOP_SECONDS = 5.0
# Reports from before a restart can make a network look stuck for a moment.
_STUCK_SECONDS = 1.0
# The first byte of what an agent writes to its launcher.
REPORT, RESULT, ERROR = b"r", b"p", b"e"


def launch(plan: Plan, watcher: Watcher | None = None, started: float | None = None) -> Outcome:
    """Call from the main thread. `started` is the `time.monotonic()` to count seconds from."""
    started = time.monotonic() if started is None else started
    if len(plan.sites) > MOST_PROCESSES:
        raise BaygoError(f"run starts at most {MOST_PROCESSES} processes: use simulate for more")
    reserve_descriptors(
        DESCRIPTORS_AN_AGENT * len(plan.sites), f"a run of {len(plan.sites)} agents"
    )
    warm_up(plan.spelt_out())
    deadline = Deadline(plan.run.timeout, time.monotonic())
    with tempfile.TemporaryDirectory(prefix="baygo-") as folder:
        cluster = _Cluster(stage(plan, Path(folder)))
        try:
            for name in plan.network.members:
                cluster.start(name)
            while True:
                ending = _await_ending(plan, cluster, watcher, started, deadline)
                seconds, late = time.monotonic() - started, ending is Ending.TIMEOUT
                results, whole = cluster.results(_STOP_SECONDS if late else _RESULT_SECONDS)
                # Reports are of different moments, so agents may have had news on its way.
                told = {name: each.report for name, each in results.items()}
                has_moved = ending is Ending.CONVERGED and not is_complete(told, told)
                if late or (whole and not has_moved):
                    break
                if whole and deadline.has_passed(time.monotonic()):
                    ending = Ending.TIMEOUT
                    break
        finally:
            cluster.stop(saving=plan.run.out is not None)
    agents = {name: results[name] for name in plan.network.members if name in results}
    sent = cluster.earlier_bytes + sum(report.bytes for report in cluster.reports.values())
    return Outcome(plan, ending, round(seconds, 3), sent, agents)


def _await_ending(
    plan: Plan, cluster: _Cluster, watcher: Watcher | None, started: float, deadline: Deadline
) -> Ending:
    moving_at = time.monotonic()
    while True:
        ending, now = judge(plan, cluster.reports, cluster.gone), time.monotonic()
        if ending is None:
            moving_at = now
        elif ending is not Ending.STUCK or now > moving_at + _STUCK_SECONDS:
            return ending
        deadline.note(plan.study, cluster.reports, now)
        if deadline.has_passed(now):
            return Ending.TIMEOUT
        cluster.listen()
        if watcher:
            watcher(time.monotonic() - started, cluster.reports)


def _agent_main(staged: Staged, name: str, pipe: Connection) -> None:
    from peer.runtime.launched import run_for_launcher  # the launcher itself needs no gRPC

    run_for_launcher(staged, name, pipe)


@dataclass
class _Child:
    name: str
    process: BaseProcess
    grace: float = _START_SECONDS  # until it must have been heard from


class _Cluster:
    def __init__(self, staged: Staged) -> None:
        self.reports: dict[str, AgentReport] = {}
        self.gone: set[str] = set()
        self.earlier_bytes = 0  # sent by agents that have died since
        self._staged = staged
        self._children: dict[Connection, _Child] = {}
        self._deaths: Counter[str] = Counter()
        self._results: dict[str, AgentOutcome] = {}

    def start(self, name: str) -> None:
        context = multiprocessing.get_context("forkserver")
        ours, theirs = context.Pipe()
        process = context.Process(target=_agent_main, args=(self._staged, name, theirs), name=name)
        # An agent that freezes half-way through a message must not freeze the launcher too.
        with socket.socket(fileno=os.dup(ours.fileno())) as end:
            limit = struct.pack("ll", int(_FROZEN_SECONDS), 0)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        with theirs:
            try:
                process.start()
            except (EOFError, ConnectionError):
                raise BaygoError(
                    f"cannot start {name}: raise the limit on memory or processes (ulimit -v, -u)"
                ) from None
        self._children[ours] = _Child(name, process)

    def listen(self) -> None:
        before = time.monotonic()
        ready = wait(list(self._children), timeout=0.1)
        # Capped, since a launcher that was suspended along with its agents must not blame them.
        waited = min(time.monotonic() - before, 0.2)
        for child in self._children.values():
            child.grace -= waited
        for pipe in ready:
            assert isinstance(pipe, Connection)
            self._children[pipe].grace = _FROZEN_SECONDS
            try:
                self._receive(self._children[pipe].name, pipe.recv_bytes())
            except (EOFError, OSError):
                self._reap(pipe)
        for pipe in [pipe for pipe, child in self._children.items() if child.grace < 0]:
            log.warning("%s has stopped answering", self._children[pipe].name)
            self._reap(pipe)

    def results(self, patience: float) -> tuple[dict[str, AgentOutcome], bool]:
        """Also returns whether nobody died meanwhile. If one did, the run has not ended yet."""
        deadline, deaths, self._results = time.monotonic() + patience, self._deaths.total(), {}
        asked = list(self._children)
        for pipe in asked:
            with suppress(OSError):
                pipe.send_bytes(RESULT)
        while time.monotonic() < deadline and any(
            pipe in self._children and self._children[pipe].name not in self._results
            for pipe in asked
        ):
            self.listen()
        return self._results, deaths == self._deaths.total()

    def stop(self, saving: bool) -> None:
        """Agents get time for a last checkpoint only if their state outlives the run."""
        deadline = time.monotonic() + _STOP_SECONDS * saving
        for pipe, child in self._children.items():
            if not saving:
                child.process.kill()  # before it sees its pipe close, and begins to save
            pipe.close()
        for child in self._children.values():
            child.process.join(max(deadline - time.monotonic(), 0))
            child.process.kill()
        for child in self._children.values():
            child.process.join()

    def _receive(self, name: str, message: bytes) -> None:
        kind, body = message[:1], message[1:]
        if kind == ERROR:
            raise BaygoError(body.decode())
        if kind == REPORT:
            self.reports[name] = AgentReport.from_json(body.decode())
            return
        result = decode_parcel(body, 1 << 31)
        packed = result.part("posterior")
        posterior = unpack_posterior(packed) if packed.facts else None
        self._results[name] = AgentOutcome(self.reports[name], posterior, result.fact("test", dict))

    def _reap(self, pipe: Connection) -> None:
        child = self._children.pop(pipe)
        pipe.close()
        child.process.join(_STOP_SECONDS * (child.grace >= 0))
        child.process.kill()
        child.process.join()
        if last := self.reports.pop(child.name, None):
            self.earlier_bytes += last.bytes
        self._deaths[child.name] += 1
        if self._deaths[child.name] > MOST_RESTARTS:
            log.warning("%s died (status %s), and is given up", child.name, child.process.exitcode)
            self.gone.add(child.name)
        else:
            log.warning("%s died (status %s), and is restarted", child.name, child.process.exitcode)
            self.start(child.name)
