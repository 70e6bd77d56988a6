"""One agent on real sockets: its server, links and metrics, and the studies that share them."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable, Collection, Coroutine, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, Self

from peer.algorithms.rejections import Rejections
from peer.errors import BaygoError
from peer.membership.credentials import Credentials, Identity, Role
from peer.membership.members import Roster
from peer.membership.network import Network
from peer.membership.signing import Keyring
from peer.models.posterior import Posterior
from peer.protocol import effects, events
from peer.protocol.multiplexer import Effects, Multiplexer
from peer.protocol.settings import NodeSettings
from peer.runtime.auditor import Auditor
from peer.runtime.intake import Intake
from peer.runtime.membership import Membership
from peer.runtime.metrics import Metrics, Readings
from peer.runtime.peer_connections import PeerConnections
from peer.runtime.services import add_services
from peer.runtime.site_service import SiteService
from peer.runtime.study_host import StudyHost
from peer.runtime.study_runner import StudyRunner
from peer.runtime.study_service import StudyService
from peer.runtime.transport import open_server
from peer.storage import file_name
from peer.study.offer import SiteOffer
from peer.study.participant import Participant
from peer.study.plan import Plan
from peer.study.reports import AgentReport
from peer.study.settings import Settings
from peer.study.study import FOUNDING, Study

log = logging.getLogger(__name__)

LIVE_KEYS = ("members", "removed", "edges", "signed_list", "feed")


class Agent:
    """Serves from `async with` until the block is left. `state` is its folder on disk.

    `plan` has the founding study, which the network file names; a bare, linked network has none.
    With `rows_are_fixed` a plan's rows always replace the site's record, as in `baygo run`.
    With an `offer` it takes part in submitted studies, and keeps an audit log.
    `certificates` are those that the launcher has just issued, and stand in for a signed list.
    """

    def __init__(
        self,
        plan: Plan | Network,
        id: str,
        state: Path,
        *,
        timing: NodeSettings | None = None,
        rows_are_fixed: bool = False,
        offer: SiteOffer | None = None,
        certificates: Mapping[Identity, bytes] | None = None,
    ) -> None:
        self.id, self.network = id, plan.network if isinstance(plan, Plan) else plan
        self._state, self._timing = state, timing or NodeSettings()
        identity, folder = Identity(Role.AGENT, id), self.network.credentials
        self._credentials = None if self.network.insecure else Credentials.load(folder, identity)
        # Records are sealed with the TLS key, since it survives a loss of the state folder.
        self._key = None if rows_are_fixed else self._credentials.key if self._credentials else b""
        self.membership = Membership(
            id,
            self.network,
            Keyring(self.network.name, self._credentials, certificates or {}),
            None if rows_are_fixed else state,
            lambda name, message: self._connections.send(name, "", message),
            lambda name, what, error: self._rejections.add(name, what, error),
        )
        self.gossip, self.network = self.membership.gossip, self.membership.network
        if id not in self.network.members:
            raise BaygoError(f"{id} has been removed from the network")
        self.studies: dict[str, StudyRunner] = {}
        if isinstance(plan, Plan):
            roster = self._roster(plan.study)
            self.studies[FOUNDING] = StudyRunner(plan, roster, state, self._timing, self._key)
        self.changed = asyncio.Event()  # set whenever a report may have changed
        self._core = Multiplexer(id, self._timing, FOUNDING if self.studies else None)
        self._metrics = Metrics(id, self._readings)
        self._metrics_url: str | None = None
        self._timer: tuple[float, asyncio.TimerHandle] | None = None
        self._exits = AsyncExitStack()
        self._running = False
        self.host = StudyHost(self, offer, state) if offer else None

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

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` for as long as the agent does. Its failure is the agent's."""

        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        self._exits.callback(task.cancel)

    async def add_study(
        self, plan: Plan, folder: Path | None = None, auditor: Auditor | None = None
    ) -> StudyRunner:
        """Starts or resumes it among the members of `plan.network`, over this agent's links.

        If it fails later, it alone stops, and its report says why.
        """
        name = plan.study.name
        if name in ("", FOUNDING) or name in self.studies:
            raise BaygoError(f"{self.id} cannot take another study under the name {name!r}")
        if self.id not in plan.sites:
            raise BaygoError(f"{self.id} is not among the sites of the study {name}")
        roster = self._roster(plan.study, plan.network.neighbours)
        folder = folder or self._state / "studies" / file_name(name)
        runner = await asyncio.to_thread(StudyRunner, plan, roster, folder, self._timing, self._key)
        await asyncio.to_thread(runner.load)
        if not self._running:
            await runner.stop()
            raise BaygoError(f"{self.id} has stopped")
        self.studies[name], runner.auditor = runner, auditor
        self._start_study(name, polls=bool(plan.settings.streams.given()))
        self.set_links(name, runner.links)  # the members may have changed meanwhile
        return runner

    def set_links(self, study: str, links: Mapping[str, Collection[str]]) -> None:
        """Says who is now in an added study."""
        (runner := self.runner(study)).links = links
        runner.set_roster(self._roster(runner.study, links))

    async def remove_study(self, name: str) -> None:
        """Saves it, and frees all that it holds. Adding it again resumes it."""
        if name == FOUNDING:
            raise BaygoError(f"the study that the network file names runs as long as {self.id}")
        if self.runner(name).failure is None:
            self._drive(self._core.remove, name)
        await self.studies.pop(name).stop()

    def runner(self, study: str = FOUNDING) -> StudyRunner:
        if study not in self.studies:
            others = ", ".join(self.studies)[:500]
            hint = f": --study takes {others}" if others else ""
            raise BaygoError(f"{self.id} does not hold the study {study}{hint}")
        return self.studies[study]

    @property
    def keyring(self) -> Keyring:
        return self.gossip.keyring

    @property
    def study(self) -> Study:
        return self.runner().study

    @property
    def participant(self) -> Participant:
        return self.runner().participant

    @property
    def intake(self) -> Intake:
        return self.runner().intake

    async def posterior(self, study: str = FOUNDING) -> Posterior | None:
        return await self.runner(study).posterior()

    async def result(self, study: str = FOUNDING) -> tuple[Posterior | None, dict[str, float]]:
        return await self.runner(study).result()

    def report(self, study: str = FOUNDING) -> AgentReport:
        """The founding study counts all bytes on the links; another, only its messages' bodies."""
        is_bare = study == FOUNDING and study not in self.studies
        report = self._connections.report() if is_bare else self.runner(study).report()
        for name, neighbour in report.neighbours.items():
            total = self._connections.traffic[name].sent.total()
            neighbour.bytes = total if study == FOUNDING else self.studies[study].sent[name]
            shut = self._connections.problems.get(name)
            shut = shut or (None if is_bare else self._core.problem(study, name))
            neighbour.problem = shut or neighbour.problem
        if self._credentials and (reminder := self._credentials.reminder(self.id)):
            report.notes += (reminder,)
        report.metrics = self._metrics_url
        report.problems += self.membership.problems()
        return report

    def status(self, study: str = FOUNDING) -> AgentReport:
        """The report with what grows with the network: its members and their version vector."""
        report = replace(self.report(study), members=tuple(sorted(self.network.members)))
        if runner := self.studies.get(study):
            versions = tuple(map(int, runner.participant.learner.status.versions))
            report = replace(report, members=runner.roster.members, versions=versions)
        report.troubled = self.host.results.troubled(study) if self.host else ()
        return self.membership.describe(report)

    def update(self, settings: Settings) -> None:
        """Takes over the members, edges and feed of `settings`; the rest needs a restart."""
        network = settings.network
        if network.name != self.network.name:
            raise BaygoError(f"the file is of the network {network.name}, not {self.network.name}")
        if self.id in network.removed:
            raise BaygoError(f"{self.id} has been removed from the network")
        if self.id not in network.members:
            raise BaygoError(f"{self.id} is no longer among the members")
        founding = self.studies.get(FOUNDING)
        linked = network.linked(founding.study.seed if founding else settings.learning.seed)
        live = {key: getattr(linked, key) for key in LIVE_KEYS if key != "feed"}
        self.membership.read_file(self.network.model_copy(update=live))
        if founding:
            founding.intake.feed = settings.streams.feed

    def _follow_members(self) -> None:
        if not self._running:
            return
        if self.id not in self.membership.network.members:
            # A moment later, so that whoever brought the list gets an answer.
            removal = BaygoError(f"{self.id} has been removed from the network")
            self._exits.callback(self._loop.call_later(0.2, self._fail, removal).cancel)
            return
        self.network, founding = self.membership.network, self.studies.get(FOUNDING)
        for runner in self.studies.values():
            links = None if runner is founding else runner.links
            runner.set_roster(self._roster(runner.study, links))
        if self.host:
            self.host.review()
        self._connections.connect(self.network, self.keyring)

    def _roster(self, study: Study, links: Mapping[str, Collection[str]] | None = None) -> Roster:
        # A network has one founding study for life, but another study's name could be used again.
        scope = FOUNDING if study.name == FOUNDING else f"{study.name} {study.digest}"
        keyring = replace(self.keyring, study=scope)
        roster = replace(self.network.roster(self.id, links), keyring=keyring)
        if links is None or study.algorithm.asynchronous:
            return roster
        # A synchronous algorithm's result depends on the graph, so it keeps the study's own links.
        return replace(
            roster, neighbours=tuple(n for n in roster.neighbours if n in links[self.id])
        )

    async def _start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._failed: asyncio.Future[None] = self._loop.create_future()
        member, founding = self.network.members[self.id], self.studies.get(FOUNDING)
        if founding:
            specification = founding.participant.specification()
            self._rejections = founding.participant.learner.rejections
        else:
            specification = json.dumps({"network": self.network.name})
            self._rejections = Rejections(self.id)
        self._connections = PeerConnections(
            self.id, specification, self.keyring, self._on_link, self._limit_on, self._rejections
        )
        server = await self._open_server(member.bind) if member.bind else None
        # Only an agent that has never run exits when its neighbours' settings differ.
        self._connections.established = bool(founding and founding.load())
        self._exits.push_async_callback(self._stop)
        self._metrics_url, stop_metrics = self._metrics.serve(member.metrics)
        self._exits.push_async_callback(asyncio.to_thread, stop_metrics)
        self._running = True
        if self.host:
            self.host.start(founding)
            self._exits.push_async_callback(self.host.close)
        if founding:
            self._start_study(FOUNDING, polls=True)
        self.membership.start(self._follow_members)
        self._connections.connect(self.network, self.keyring)
        if self._key is not None:
            self.spawn(self.membership.exchange_lists(self._connections.unlinked))
        if server:
            await server.start()

    async def _open_server(self, address: str) -> Any:
        server = open_server(address, self._credentials, self.membership.gate)
        self._exits.push_async_callback(server.stop, None)
        server.add_generic_rpc_handlers([self._connections.handler()])
        site = SiteService(self.id, self._credentials is not None, self.runner, self.status)
        studies = StudyService(self.host) if self.host else None
        await add_services(server, self.membership.service, site, studies)
        return server

    def _start_study(self, name: str, polls: bool) -> None:
        runner = self.studies[name]
        handle = partial(self._drive, self._core.handle_for, name)
        fail = self._fail if name == FOUNDING else partial(self._study_failed, name)
        runner.start(handle, self._metrics.observe, fail, polls and self._key is not None)
        participant = runner.participant
        self._drive(self._core.add, name, participant.node, participant.specification())

    async def _stop(self) -> None:
        self._running = False
        if self._timer:
            self._timer[1].cancel()
        await self._connections.close()
        await self.membership.stored()
        # A newcomer that was turned away keeps nothing, so that it can start again set up right.
        turned_away = FOUNDING if self._connections.rejected.done() else None
        await asyncio.gather(*(each.stop(n != turned_away) for n, each in self.studies.items()))

    def _on_link(self, event: events.LinkEvent) -> None:
        self._drive(self._core.handle, event)
        try:
            if self._running:
                self.gossip.handle(event)
        except Exception as error:
            self._fail(error)

    def _drive(self, call: Callable[..., Effects], *arguments: object) -> None:
        """Calls the protocol core with the time, and carries out its effects."""
        if not self._running:
            return
        now = self._loop.time()
        try:
            for study, effect in call(*arguments, now):
                self._perform(study, effect)
        except Exception as error:
            # gRPC or a timer would swallow it, and leave an agent that looks alive and is not.
            self._fail(error)
        self.changed.set()
        if (deadline := self._core.deadline()) < (self._timer[0] if self._timer else inf):
            if self._timer:
                self._timer[1].cancel()
            # uvloop's timers count whole milliseconds, and one that fired early would spin.
            self._timer = deadline, self._loop.call_later(deadline - now + 0.002, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._drive(self._core.handle, events.TimerFired())

    def _perform(self, study: str, effect: effects.Effect) -> None:
        match effect:
            case effects.Send(neighbour, message, channel):
                if study != FOUNDING and (body := getattr(message, "body", b"")):
                    self.studies[study].sent[neighbour] += len(body)
                self._connections.send(neighbour, study, message, channel)
            case effects.Disconnect(neighbour):
                log.info("%s has heard nothing from %s, and counts it as down", self.id, neighbour)
                self._connections.hang_up(neighbour)
            case _:
                self.studies[study].perform(effect)

    def _limit_on(self, neighbour: str, channel: int) -> int:
        runner = self.studies.get(self._core.study_on(neighbour, channel) or "")
        return runner.limit if runner else 0

    def _study_failed(self, name: str, error: BaseException) -> None:
        trace = None if isinstance(error, BaygoError) else error
        log.error("%s has stopped the study %s: %s", self.id, name, error, exc_info=trace)
        self._drive(self._core.remove, name)

    def _fail(self, error: BaseException) -> None:
        for runner in self.studies.values():
            runner.failure = runner.failure or error
        if not self._failed.done():
            self._failed.set_exception(error)

    def _readings(self) -> Readings:
        """Called on the metrics thread; the state belongs to the event loop."""

        async def take() -> Readings:
            return Readings(
                {name: self.report(name) for name in self.studies},
                self.report().neighbours,
                self._connections.traffic,
                len(self.network.members),
                self._connections.refusals + self.membership.gate.refusals,
                sum(runner.checkpoints.failures for runner in self.studies.values()),
                self._credentials.expires.timestamp() if self._credentials else None,
                len(asyncio.all_tasks()),
                {name: runner.predicted.copy() for name, runner in self.studies.items()},
            )

        return asyncio.run_coroutine_threadsafe(take(), self._loop).result(timeout=30)
