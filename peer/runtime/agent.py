"""One agent on real sockets: drives the node with gRPC, a compute thread and a disk."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from peer.algorithms.evidence import EvidenceRule
from peer.algorithms.rule import StreamInstruction
from peer.errors import BaygoError
from peer.models.posterior import Posterior
from peer.protocol import effects, events
from peer.protocol.jobs import Step
from peer.protocol.settings import NodeSettings
from peer.runtime.checkpoints import Checkpoints
from peer.runtime.credentials import Credentials, Identity, Role
from peer.runtime.intake import Intake
from peer.runtime.metrics import Metrics, Readings
from peer.runtime.peer_connections import SERVICE, PeerConnections
from peer.runtime.site_service import SiteService
from peer.runtime.transport import open_server
from peer.study.participant import Participant
from peer.study.plan import Plan
from peer.study.reports import AgentReport
from peer.study.settings import Settings
from peer.wire.baygo_pb2_grpc import add_SiteServicer_to_server

T = TypeVar("T")
log = logging.getLogger(__name__)

LIVE_KEYS = ("members", "removed", "edges", "feed")


class Agent:
    """Serves from `async with` until the block is left. `state` is its folder on disk.

    With `rows_are_fixed` the plan's rows always replace the site's record, as in `baygo run`.
    """

    def __init__(
        self,
        plan: Plan,
        id: str,
        state: Path,
        *,
        timing: NodeSettings | None = None,
        rows_are_fixed: bool = False,
    ) -> None:
        self.id, self.network, self.study, self._state = id, plan.network, plan.study, state
        self._settings, self._limit = plan.settings, plan.max_message_bytes
        self._site, self._rows_are_fixed = plan.sites[id], rows_are_fixed
        identity, folder = Identity(Role.AGENT, id), plan.network.credentials
        self._credentials = None if plan.network.insecure else Credentials.load(folder, identity)
        self.participant = Participant(plan, plan.network.rosters()[id], timing or NodeSettings())
        self.changed = asyncio.Event()  # set whenever the report may have changed
        self._metrics = Metrics(id, self._readings)
        self._metrics_url: str | None = None
        self._timer: tuple[float, asyncio.TimerHandle] | None = None
        self._exits = AsyncExitStack()
        self._running = False

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self._exits.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._exits.aclose()

    async def serve_forever(self) -> None:
        """Raises whatever stops the agent from going on."""
        failures = [self._failed, self._connections.rejected]
        done, _ = await asyncio.wait(failures, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    def report(self) -> AgentReport:
        if self.study.is_exact:
            self.participant.left_out = dict(self.intake.left_out)
        report = self.participant.report()
        for name, neighbour in report.neighbours.items():
            neighbour.bytes = self._connections.traffic[name].sent.total()
            neighbour.problem = self._connections.problems.get(name, neighbour.problem)
        reminder = self._credentials.reminder(self.id) if self._credentials else None
        report.notes += tuple(filter(None, (self._checkpoints.problem, reminder)))
        self.intake.describe(report)
        report.metrics = self._metrics_url
        return report

    def status(self) -> AgentReport:
        """The report with what grows with the network: its members and their version vector."""
        members, versions = sorted(self.network.members), self.participant.learner.status.versions
        return replace(self.report(), members=tuple(members), versions=tuple(map(int, versions)))

    async def posterior(self) -> Posterior | None:
        """What the agent would answer with now; None while it knows of no rows."""
        return await self._loop.run_in_executor(
            self._computer, self.participant.learner.rule.posterior
        )

    async def result(self) -> tuple[Posterior | None, dict[str, float]]:
        learner = self.participant.learner
        return learner.passed or await self._loop.run_in_executor(self._computer, learner.result)

    def update(self, settings: Settings) -> None:
        """Takes over the members, edges and feed of `settings`; the rest needs a restart."""
        network = settings.network
        if network.name != self.network.name:
            raise BaygoError(f"the file is of the network {network.name}, not {self.network.name}")
        if self.id in network.removed:
            raise BaygoError(f"{self.id} has been removed from the network")
        if self.id not in network.members:
            raise BaygoError(f"{self.id} is no longer among the members")
        before, linked = self.network.rosters()[self.id], network.linked(self.study.seed)
        live = {key: getattr(linked, key) for key in ("members", "removed", "edges")}
        self.network, self.intake.feed = self.network.model_copy(update=live), settings.streams.feed
        if (roster := self.network.rosters()[self.id]) != before:
            self._handle(events.NeighboursChanged(roster.neighbours))
            self._handle(events.Instructed(roster))
        self._connections.connect(self.network, self._limit)

    async def _start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._failed: asyncio.Future[None] = self._loop.create_future()
        exits, member = self._exits, self.network.members[self.id]
        specification, learner = self.participant.specification(), self.participant.learner
        self._connections = PeerConnections(
            self.id, specification, self._credentials, self._handle, learner.rejections
        )
        # The seal's key comes from the one secret that outlasts the state folder.
        key = self._credentials.key if self._credentials else b""
        self.intake = Intake(
            self._settings,
            self.study,
            self._site,
            self._state,
            self._instruct,
            lambda: learner.status.withdrawn,
            None if self._rows_are_fixed else key,
        )
        server = await self._open_server(member.bind) if member.bind else None
        self._checkpoints = Checkpoints(self._state, self.id, specification)
        exits.callback(self._checkpoints.close)
        # An agent that has run before is no newcomer to be turned away.
        self._connections.established = self._checkpoints.restore(self.participant.restore)
        self._metrics_url, stop_metrics = self._metrics.serve(member.metrics)
        exits.push_async_callback(asyncio.to_thread, stop_metrics)
        # Two threads, so that neighbours are served and heartbeats go out during a long step.
        self._computer = ThreadPoolExecutor(1, f"{self.id} compute")
        self._server = ThreadPoolExecutor(1, f"{self.id} serve")
        if self.study.is_exact:
            self.intake.start()
        self._running = True
        exits.push_async_callback(self._stop)
        exits.push_async_callback(asyncio.to_thread, self.intake.close)
        self._handle(events.Started())
        self._connections.connect(self.network, self._limit)
        if server:
            await server.start()
        if self.study.is_exact and not self._rows_are_fixed:
            self.spawn(self.intake.run())

    def _instruct(self, instruction: StreamInstruction) -> None:
        """Called by the intake, off the loop once that runs. It waits, so no backlog builds up."""
        take = partial(cast(EvidenceRule, self.participant.learner.rule).instruct, instruction)
        if not self._running:
            take()
            return
        self._computer.submit(take).result()
        # An empty batch makes the node take a step.
        self._loop.call_soon_threadsafe(self._handle, events.Instructed(self.intake.like))

    async def _open_server(self, address: str) -> Any:
        server = open_server(address, self._credentials)
        self._exits.push_async_callback(server.stop, None)
        server.add_generic_rpc_handlers([self._connections.handler()])
        secure = self._credentials is not None
        service = SiteService(self.id, secure, self.intake, self.status, self.posterior)
        add_SiteServicer_to_server(service, server)
        checks, names = health.aio.HealthServicer(), [SERVICE, "baygo.v1.Site"]
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        for name in names:
            await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        return server

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` for as long as the agent does. Its failure is the agent's."""
        task = asyncio.create_task(work)
        task.add_done_callback(self._check)
        self._exits.callback(task.cancel)

    async def _stop(self) -> None:
        self._running = False
        if self._timer:
            self._timer[1].cancel()
        await self._connections.close()
        self._server.shutdown(wait=False, cancel_futures=True)
        # A newcomer that was turned away saves nothing, so that it can start again set up right.
        if self._connections.rejected.done():
            await self._loop.run_in_executor(self._computer, self._checkpoints.discard)
        elif not self._failed.done():
            await self._loop.run_in_executor(
                self._computer, self._save, self.participant.node.rounds
            )
        self._computer.shutdown(wait=False)

    def _handle(self, event: events.Event) -> None:
        if not self._running:
            return
        node, now = self.participant.node, self._loop.time()
        try:
            for effect in node.handle(event, now):
                self._perform(effect)
        except Exception as error:
            # gRPC or a timer would swallow it, and leave an agent that looks alive and is not.
            self._fail(error)
        self.changed.set()
        if (deadline := node.deadline()) < (self._timer[0] if self._timer else inf):
            if self._timer:
                self._timer[1].cancel()
            # uvloop's timers count whole milliseconds, and one that rang early would spin.
            self._timer = deadline, self._loop.call_later(deadline - now + 0.002, self._ring)

    def _ring(self) -> None:
        self._timer = None
        self._handle(events.TimerFired())

    def _perform(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Send(neighbour, message):
                self._connections.send(neighbour, message)
            case effects.Compute(job):
                step = "learn" if isinstance(job, Step) else "select"
                work = partial(self.participant.learner.run, job)
                self._offload(self._computer, step, work, events.Computed)
            case effects.Serve(neighbour, build):
                self._offload(self._server, "serve", build, partial(events.Served, neighbour))
            case effects.Save(rounds):
                self._offload(self._computer, "save", partial(self._save, rounds), events.Saved)
            case effects.Disconnect(neighbour):
                log.info("%s has heard nothing from %s, and counts it as down", self.id, neighbour)
                self._connections.hang_up(neighbour)

    def _offload(
        self,
        thread: ThreadPoolExecutor,
        step: str,
        work: Callable[[], T],
        event: Callable[[T], events.Event],
    ) -> None:
        def timed() -> T:
            started = time.perf_counter()
            outcome = work()
            self._metrics.observe(step, time.perf_counter() - started)
            return outcome

        def finish(future: asyncio.Future[T]) -> None:
            if self._check(future):
                self._handle(event(future.result()))

        self._loop.run_in_executor(thread, timed).add_done_callback(finish)

    def _check(self, future: asyncio.Future[Any]) -> bool:
        error = None if future.cancelled() else future.exception()
        if error:
            self._fail(error)
        return not future.cancelled() and error is None

    def _fail(self, error: BaseException) -> None:
        if not self._failed.done():
            self._failed.set_exception(error)

    def _save(self, rounds: int) -> bool:
        """Returns whether it failed."""
        if self.participant.learner.diverged is None:
            self._checkpoints.save(self.participant.state(rounds))
        return self._checkpoints.problem is not None

    def _readings(self) -> Readings:
        """Called on the metrics thread; the state belongs to the event loop."""

        async def take() -> Readings:
            return Readings(
                self.report(),
                self._connections.traffic,
                len(self.network.members),
                self._connections.refusals,
                self._checkpoints.failures,
                self._credentials.expires.timestamp() if self._credentials else None,
                len(asyncio.all_tasks()),
            )

        return asyncio.run_coroutine_threadsafe(take(), self._loop).result(timeout=30)
