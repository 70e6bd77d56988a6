"""Starts one process for each agent, restarts those that die, and reads their reports.

It is no coordinator: nothing that it hears from one agent goes to another.
"""

from __future__ import annotations

import logging
import multiprocessing
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from peer.assembly.outcome import AgentOutcome, Outcome, Watcher
from peer.assembly.plan import Plan
from peer.assembly.reports import AgentReport, Ending, judge
from peer.errors import BaygoError
from peer.models.posterior import unpack_posterior
from peer.runtime.forks import warm_up
from peer.runtime.staging import stage
from peer.wire.parcels import decode_parcel

log = logging.getLogger(__name__)

MOST_PROCESSES = 500
MOST_RESTARTS = 5
_RESULT_SECONDS = 120.0
_STOP_SECONDS = 5.0
# The first byte of what an agent writes to its launcher.
REPORT, RESULT, ERROR = b"r", b"p", b"e"


def launch(plan: Plan, watcher: Watcher | None = None, started: float | None = None) -> Outcome:
    """Call from the main thread. `started` is the `time.monotonic()` to count seconds from."""
    started = time.monotonic() if started is None else started
    if len(plan.sites) > MOST_PROCESSES:
        raise BaygoError(f"run starts at most {MOST_PROCESSES} processes: use simulate for more")
    warm_up(plan.network)
    with tempfile.TemporaryDirectory(prefix="baygo-") as folder:
        crew = _Crew(stage(plan, Path(folder)))
        try:
            for name in plan.network.members:
                crew.start(name)
            while (ending := judge(plan.network, crew.reports, crew.gone)) is None:
                if time.monotonic() - started > plan.network.timeout:
                    ending = Ending.TIMEOUT
                    break
                crew.listen()
                if watcher:
                    watcher(time.monotonic() - started, crew.reports)
            seconds = time.monotonic() - started
            results = crew.results(_STOP_SECONDS if ending is Ending.TIMEOUT else _RESULT_SECONDS)
        finally:
            crew.stop(saving=plan.network.out is not None)
    agents = {name: results[name] for name in plan.network.members if name in results}
    sent = crew.earlier_bytes + sum(report.bytes for report in crew.reports.values())
    return Outcome(plan, ending, round(seconds, 3), sent, agents)


def _agent_main(path: str, name: str, pipe: Connection) -> None:
    from peer.runtime.process import run_for_launcher  # the launcher itself needs no gRPC

    run_for_launcher(path, name, pipe)


@dataclass(frozen=True)
class _Child:
    name: str
    process: BaseProcess


class _Crew:
    def __init__(self, network_file: Path) -> None:
        self.reports: dict[str, AgentReport] = {}
        self.gone: set[str] = set()
        self.earlier_bytes = 0  # sent by agents that have died since
        self._path = str(network_file)
        self._children: dict[Connection, _Child] = {}
        self._deaths: Counter[str] = Counter()
        self._results: dict[str, AgentOutcome] = {}
        self._ending = False

    def start(self, name: str) -> None:
        context = multiprocessing.get_context("forkserver")
        ours, theirs = context.Pipe()
        process = context.Process(target=_agent_main, args=(self._path, name, theirs), name=name)
        with theirs:
            process.start()
        self._children[ours] = _Child(name, process)

    def listen(self) -> None:
        for pipe in wait(list(self._children), timeout=0.1):
            assert isinstance(pipe, Connection)
            try:
                self._receive(self._children[pipe].name, pipe.recv_bytes())
            except (EOFError, OSError):
                self._bury(pipe)

    def results(self, patience: float) -> dict[str, AgentOutcome]:
        self._ending, deadline = True, time.monotonic() + patience
        for pipe in self._children:
            with suppress(OSError):
                pipe.send_bytes(RESULT)
        while time.monotonic() < deadline and any(
            child.name not in self._results for child in self._children.values()
        ):
            self.listen()
        return self._results

    def stop(self, saving: bool) -> None:
        """Agents get time for a last checkpoint only if their state outlives the run."""
        deadline = time.monotonic() + _STOP_SECONDS * saving
        for pipe in self._children:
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

    def _bury(self, pipe: Connection) -> None:
        child = self._children.pop(pipe)
        pipe.close()
        child.process.join()
        if last := self.reports.pop(child.name, None):
            self.earlier_bytes += last.bytes
        self._deaths[child.name] += 1
        if self._deaths[child.name] > MOST_RESTARTS or self._ending:
            log.warning("%s died (status %s), and is given up", child.name, child.process.exitcode)
            self.gone.add(child.name)
        else:
            log.warning("%s died (status %s), and is restarted", child.name, child.process.exitcode)
            self.start(child.name)
