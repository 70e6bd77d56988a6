"""One study's part of an agent: its participant, state folder, intake and threads."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeVar, cast

from peer.algorithms.evidence import EvidenceRule
from peer.algorithms.rule import StreamInstruction
from peer.membership.members import Roster
from peer.models.posterior import Posterior
from peer.protocol import effects, events
from peer.protocol.jobs import Job, Outcome, Step, Stepped
from peer.protocol.settings import NodeSettings
from peer.runtime.auditor import Auditor
from peer.runtime.checkpoints import Checkpoints
from peer.runtime.intake import Intake
from peer.runtime.worker import Worker
from peer.study.participant import Participant
from peer.study.plan import Plan
from peer.study.reports import AgentReport

T = TypeVar("T")


class StudyRunner:
    """Carries out a node's jobs and saves. Call `load`, then `start`, and at the end `stop`.

    `key` is for the site's noise and its record's seal. Without one, the plan's rows always replace
    the record.
    """

    def __init__(
        self, plan: Plan, roster: Roster, folder: Path, timing: NodeSettings, key: bytes | None
    ) -> None:
        self.study, self.roster, self.limit = plan.study, roster, plan.max_message_bytes
        self.links: Mapping[str, Collection[str]] = plan.network.neighbours
        secret = blake2b(key, person=b"baygo noise").hexdigest() if key else ""
        sites = {**plan.sites, roster.me: replace(plan.sites[roster.me], secret=secret)}
        self.participant = Participant(replace(plan, sites=sites), roster, timing)
        self.failure: BaseException | None = None
        self._folder, learner = folder, self.participant.learner
        self.intake = Intake(
            plan.settings,
            plan.study,
            plan.sites[roster.me],
            folder,
            self._instruct,
            lambda: learner.status.withdrawn,
            key,
            plan.admit_batch,
        )
        # Two threads, so that neighbours are served during a long step.
        self._computer = Worker(f"{roster.me} {plan.study.name} compute")
        self._server = Worker(f"{roster.me} {plan.study.name} serve")
        self._polling: asyncio.Task[None] | None = None
        self._started = self._stopped = False
        self.auditor: Auditor | None = None
        self.on_change: Callable[[], None] = lambda: None
        self.seconds = 0.0  # from its start to its last publication
        self.sent: Counter[str] = Counter()  # bytes of bodies, by neighbour
        self.predicted = Counter(familiar=0, unfamiliar=0)  # rows, since it started

    def load(self) -> bool:
        """Locks and reads the state folder, and blocks. Returns whether the study has run there."""
        participant = self.participant
        self.checkpoints = Checkpoints(self._folder, participant.id, participant.specification())
        try:
            has_run = self.checkpoints.restore(participant.restore)
            if self.study.takes_rows:
                self.intake.start()
        except BaseException:
            self.checkpoints.close()
            raise
        return has_run

    def start(
        self,
        handle: Callable[[events.Event], None],
        observe: Callable[[str, float], None],
        fail: Callable[[BaseException], None],
        polls: bool,
    ) -> None:
        """With `polls`, the intake looks for new rows and requests for as long as it runs."""
        self._loop, self._started = asyncio.get_running_loop(), True
        self._started_at = time.monotonic()
        self._handle, self._observe, self._fail = handle, observe, fail
        if polls and self.study.takes_rows:
            self._polling = asyncio.create_task(self.intake.run())
            self._polling.add_done_callback(self._succeeded)

    async def stop(self, keep: bool = True) -> None:
        """Waits for a running step, and saves. Without `keep`, deletes the checkpoints."""
        self._stopped = True
        if self.auditor:
            self.auditor.close()
        if self._polling:
            self._polling.cancel()
        try:
            await asyncio.to_thread(self.intake.close)
            if not keep:
                await self._compute(self.checkpoints.discard)
            elif self._started and self.failure is None:
                await self._compute(partial(self._save, self.participant.node.rounds))
        finally:
            self.checkpoints.close()
            self._server.release()
            self._computer.release()

    def perform(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Compute(job):
                step = "learn" if isinstance(job, Step) else "select"
                self._offload(self._computer, step, partial(self._run, job), events.Computed)
            case effects.Serve(neighbour, build):
                work = partial(self._serve, neighbour, build)
                self._offload(self._server, "serve", work, partial(events.Served, neighbour))
            case effects.Save(rounds):
                self._offload(self._computer, "save", partial(self._save, rounds), events.Saved)

    def tell(self, event: events.Event) -> None:
        if not self._stopped and self.failure is None:
            self._handle(event)
            self.on_change()

    def set_roster(self, roster: Roster) -> None:
        if roster != self.roster:
            self.roster = roster
            self.tell(events.NeighboursChanged(roster.neighbours))
            self.tell(events.Instructed(roster))

    def report(self) -> AgentReport:
        if self.study.takes_rows:
            self.participant.left_out = dict(self.intake.left_out)
        report = self.participant.report()
        report.notes += tuple(filter(None, [self.checkpoints.problem]))
        self.intake.describe(report)
        if self.auditor and self.auditor.problem:
            report.problems += (f"at {report.id}, {self.auditor.problem}",)
        if self.failure:
            report.problems += (f"{self.study.name} has stopped at {report.id}: {self.failure}",)
        return report

    async def posterior(self) -> Posterior | None:
        """What the agent would answer with now; None while it knows of no rows.

        As with `result`, a report describes it if it is taken before the caller next awaits.
        """
        return await self._read(self.participant.learner.rule.posterior)

    async def result(self) -> tuple[Posterior | None, dict[str, float]]:
        learner = self.participant.learner
        return learner.early_result or await self._read(learner.result)

    def _run(self, job: Job) -> Outcome:
        outcome = (learner := self.participant.learner).run(job)
        if isinstance(outcome, Stepped) and outcome.published:
            self.seconds = time.monotonic() - self._started_at
            if self.auditor:
                self.auditor.published(outcome.published, learner.status)
        return outcome

    def _serve(self, neighbour: str, build: Callable[[], bytes | None]) -> bytes | None:
        if (payload := build()) and self.auditor:
            self.auditor.served(neighbour, payload, self.participant.learner.status)
        return payload

    async def _compute(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._computer.submit(work))

    async def _read(self, work: Callable[[], T]) -> T:
        """Holds back the next job, which may change the status, until the caller next awaits."""
        loop, resumed = asyncio.get_running_loop(), threading.Event()

        def hold() -> None:
            # A loop that Ctrl-C has stopped may never resume the caller.
            while not resumed.wait(0.1) and loop.is_running():
                pass

        outcome = self._computer.submit(work)
        self._computer.submit(hold)
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            if not loop.is_closed():
                loop.call_soon(resumed.set)

    def _instruct(self, instruction: StreamInstruction) -> None:
        """Called by the intake, off the loop once that runs. It waits, so no backlog builds up."""
        take = partial(cast(EvidenceRule, self.participant.learner.rule).instruct, instruction)
        if not self._started:
            take()
            return
        self._computer.submit(take).result()
        # An empty batch makes the node take a step.
        self._loop.call_soon_threadsafe(self.tell, events.Instructed(self.intake.like))

    def _offload(
        self, worker: Worker, step: str, work: Callable[[], T], event: Callable[[T], events.Event]
    ) -> None:
        def timed() -> T:
            started = time.perf_counter()
            outcome = work()
            self._observe(step, time.perf_counter() - started)
            return outcome

        def finish(future: Future[T]) -> None:
            if self._succeeded(future):
                self.tell(event(future.result()))

        def hand_over(future: Future[T]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(finish, future)

        worker.submit(timed).add_done_callback(hand_over)

    def _succeeded(self, future: asyncio.Future[Any] | Future[Any]) -> bool:
        error = None if future.cancelled() else future.exception()
        if error and self.failure is None:
            self.failure = error
            if not self._stopped:
                self._fail(error)
                self.on_change()
        return not future.cancelled() and error is None

    def _save(self, rounds: int) -> bool:
        """Returns whether it failed."""
        if self.participant.learner.diverged is None and self.failure is None:
            self.checkpoints.save(self.participant.state(rounds))
        return self.checkpoints.problem is not None
