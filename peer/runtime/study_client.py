"""Submitting, approving and stopping studies and fetching results, with the keys at hand."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import grpc
from pydantic import ValidationError

from peer.errors import BaygoError
from peer.membership.credentials import OPERATOR, Credentials, Identity, Role
from peer.membership.documents import Document, Kind
from peer.membership.network import Network
from peer.membership.signing import Keyring
from peer.models.posterior import Posterior
from peer.protocol.handshake import is_refusal
from peer.runtime.client import Client
from peer.study.deadline import Deadline
from peer.study.outcome import AgentOutcome, Outcome, Watcher
from peer.study.plan import Plan
from peer.study.register import DECISION, KINDS, STOP, STUDY, Decision, Dossier, Register, study_id
from peer.study.reports import AgentReport, Ending, judge
from peer.study.results import load_posterior
from peer.study.settings import Run
from peer.study.submission import Submission
from peer.study.view import View, plan_of, reports_of
from peer.wire import baygo_pb2 as messages
from peer.wire.baygo_pb2_grpc import StudiesStub

T = TypeVar("T")

_ANSWER_SECONDS, _FETCH_SECONDS = 10.0, 600.0
# An agent holds its answer back for this long while it works, which spares asking often.
_WAIT_SECONDS, _PAUSE_SECONDS = 1.0, 0.05
_STRAGGLER_SECONDS, _PATIENCE_SECONDS = 3.0, 5.0
_MOST_AT_ONCE = 32


class StudyClient:
    """Acts with the key of the member `id`, or else with the operator's or the only one at hand."""

    def __init__(self, network: Network, id: str | None = None) -> None:
        if id is not None and id not in network.members:
            raise BaygoError(f"{id} is not among the members in the network file")
        self.network, self.id = network, id
        members = [Identity(Role.AGENT, name) for name in ([id] if id else network.members)]
        held = [each for each in members if self.holds(each)]
        if self.holds(OPERATOR) and not (id and held):
            self.me = OPERATOR
        elif len(held) == 1:
            self.me = held[0]
        else:
            whose = f"the key of {id}" if id else "one member's key (say which with --id)"
            raise BaygoError(f"this takes operator.key or {whose}, in {network.credentials}")

    def holds(self, identity: Identity) -> bool:
        return self.network.insecure or identity.has_key_in(self.network.credentials)

    async def newest_network(self) -> Network:
        """Members may have come and gone since the file was written."""
        self.network = await self._at_any(Client.newest_network)
        return self.network

    async def register(self, kinds: Iterable[Kind] = KINDS) -> Register:
        async def fetch(client: Client) -> Register:
            return Register(*await client.documents(*(kind.name for kind in kinds)))

        return await self._at_any(fetch)

    async def dossier(self, reference: str) -> Dossier:
        register = await self.register()
        if (found := register.find(reference)) is None:
            names = ", ".join(each.submission.name for each in register.studies)[:500]
            raise BaygoError(
                f"there is no study {reference}" + f": there are {names}" * bool(names)
            )
        return found

    async def submit(self, study: Submission) -> str:
        """Returns its reference. The same study again is no error, so a command can be repeated."""
        old = (await self.register((STUDY, STOP))).find(study.name)
        if old and not old.is_stopped:
            if old.submission.model_dump(exclude={"time"}) == study.model_dump(exclude={"time"}):
                return old.reference
            raise BaygoError(
                f"there is another study named {study.name}: give a new --name, or stop that one"
            )
        name = study_id(self.me, body := study.encode())
        await self._publish(STUDY, name, body)
        return f"{study.name}@{name}"

    async def decide(self, reference: str, approved: bool, reason: str = "") -> Dossier:
        if self.me == OPERATOR:
            whose = f"the key of {self.id}" if self.id else "--id, and that site's key"
            raise BaygoError(f"only a site decides for itself, so this takes {whose}")
        dossier, site = await self.dossier(reference), self.me.agent
        name = dossier.submission.name
        if site not in dossier.submission.sites or dossier.is_stopped:
            why = "has been stopped" if dossier.is_stopped else f"does not ask {site} to take part"
            raise BaygoError(f"the study {name} {why}")
        old = dossier.decisions.get(site)
        if old and old.approved and not approved:
            raise BaygoError(f"{site} has approved {name}: `baygo withdraw --study` takes it out")
        if approved and (answer := dossier.declined().get(site)):
            raise BaygoError(f"{site} has answered {name} for good: {answer}. Submit it again")
        if approved or site not in dossier.answers:
            body = Decision(approved=approved, by=f"the officer of {site}", reason=reason[:1000])
            await self._publish(DECISION, dossier.id, body.encode())
        return dossier

    async def stop(self, reference: str) -> Dossier:
        dossier = await self.dossier(reference)
        if self.me not in (OPERATOR, dossier.submitter):
            raise BaygoError(
                f"only the operator or {dossier.submitter} stops {dossier.submission.name}: a site "
                "leaves it with `baygo withdraw --study`"
            )
        await self._publish(STOP, dossier.id, b"{}")
        return dossier

    async def renew(self, reference: str) -> None:
        """Signs a stop, and then a study, with the key that their signer has now."""
        dossier = await self.dossier(reference)
        assert dossier.document is not None
        stopped = self.me in dossier.stoppers
        if not stopped and self.me != dossier.submitter:
            raise BaygoError(f"only {dossier.submitter} renews {dossier.submission.name}")
        if stopped:
            await self._publish(STOP, dossier.id, b"{}")
        if self.me == dossier.submitter:
            await self._publish(STUDY, dossier.id, dossier.document.body)

    async def view(
        self, agent: str, reference: str, wait: float = 0, posterior: bool = False
    ) -> tuple[View, Posterior | None]:
        request = messages.ResultRequest(study=reference, wait_seconds=wait, posterior=posterior)
        seconds = _FETCH_SECONDS if posterior else _ANSWER_SECONDS + wait
        parts = await self._client(agent).over_channel(
            lambda channel: _parts(StudiesStub(channel).Result(request, timeout=seconds))
        )
        try:
            view = View.model_validate_json(parts[0] if parts else b"")
        except ValidationError:
            raise BaygoError(f"the answer of {agent} is malformed") from None
        if view.run and view.run.report.id != agent:
            raise BaygoError(f"{agent} answers for another agent")
        return view, await asyncio.to_thread(_unpack, parts[1]) if parts[1:] and parts[1] else None

    async def audit(self, agent: str) -> list[bytes]:
        """The lines that `audit.verified` takes."""
        request = messages.AuditRequest()
        parts = await self._client(agent).over_channel(
            lambda channel: _parts(StudiesStub(channel).Audit(request, timeout=_FETCH_SECONDS))
        )
        return b"".join(parts).splitlines()

    async def outcome(
        self, reference: str, run: Run, wait: bool = False, watcher: Watcher | None = None
    ) -> Outcome:
        """As it stands, or with `wait` once it has ended or its `Deadline` has passed."""
        await self.newest_network()  # else a revoked key could answer for its site
        started, agents = time.monotonic(), self._listening()
        unstuck_at = started  # when the study was last seen without a problem
        deadline = Deadline(run.timeout, started)
        while True:
            is_last = not wait or deadline.has_passed(time.monotonic())
            views = await self._views(agents, reference, 0 if is_last else _WAIT_SECONDS)
            first = _first(views)
            is_last |= first.state in ("failed", "stopped")
            if first.run:
                is_stuck = _is_stuck(_reports(views).values(), first.run.is_stream)
            else:
                is_stuck = first.state == "complete"
            unstuck_at = unstuck_at if is_stuck else time.monotonic()
            is_last |= time.monotonic() - unstuck_at > _PATIENCE_SECONDS
            if first.run:
                agents = [name for name in self._listening() if name in first.run.links]
                plan, ending = self._judged(views, run)
                if watcher:
                    watcher(time.monotonic() - started, _reports(views))
                deadline.note(plan.study, _reports(views), time.monotonic())
                if ending or is_last:
                    silent = {*agents} - views.keys()
                    holders = [name for name, (view, _) in views.items() if view.run]
                    left = max(deadline.left(time.monotonic()), 0)
                    views = await self._views(holders, reference, left, posterior=True)
                    silent |= {*holders} - views.keys()
                    # Agents may have moved on since, so what comes with the posteriors decides.
                    if (first := _first(views)).run:
                        plan, ending = self._judged(views, run)
                        if ending or is_last:
                            break
            if is_last:
                raise BaygoError(_no_result(reference, first))
            await asyncio.sleep(_PAUSE_SECONDS)
        reports = _reports(views)
        runs = [view.run for view, _ in views.values() if view.run]
        if ending is None:
            is_late = wait and deadline.has_passed(time.monotonic())
            ending = Ending.TIMEOUT if is_late else Ending.UNFINISHED
            ending = Ending.STOPPED if first.state == "stopped" else ending
        posteriors = {name: posterior for name, (_, posterior) in views.items()}
        return Outcome(
            plan,
            ending,
            max(each.seconds for each in runs),
            sum(each.bytes for each in reports.values()),
            {name: AgentOutcome(each, posteriors.get(name)) for name, each in reports.items()},
            first.absent,
            tuple(sorted(silent)),
        )

    def _judged(self, views: _Views, run: Run) -> tuple[Plan, Ending | None]:
        plan, reports = plan_of(_first(views), self.network, run.given()), _reports(views)
        ending = judge(plan, reports)
        # Unlike the agents of a run, those of a network may yet approve or come back.
        has_problems = any(each.problems for each in reports.values())
        return plan, None if ending is Ending.STUCK and not has_problems else ending

    async def _views(
        self, agents: Sequence[str], reference: str, wait: float = 0, posterior: bool = False
    ) -> _Views:
        """An agent may take `wait` seconds to come to rest or, for a `posterior`, to send it."""
        at_once, errors = asyncio.Semaphore(_MOST_AT_ONCE), []

        async def ask(agent: str) -> tuple[View, Posterior | None] | None:
            async with at_once:
                try:
                    return await self.view(agent, reference, 0 if posterior else wait, posterior)
                except BaygoError as error:
                    errors.append(error)
                    return None

        calls = {agent: asyncio.ensure_future(ask(agent)) for agent in agents}
        waiting = set(calls.values())
        while waiting:
            done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            if any((one := each.result()) and one[0].run for each in done):
                # An agent with a result also has the others' progress, so the wait is cut short.
                rounds = 1 + len(agents) // _MOST_AT_ONCE
                seconds = (1 if posterior else rounds) * wait + rounds * _STRAGGLER_SECONDS
                await asyncio.wait(calls.values(), timeout=seconds)
                break
        answered = {name: call.result() for name, call in calls.items() if not call.cancel()}
        if not (views := {name: each for name, each in answered.items() if each}):
            # Agents that are down fail first, so the last error is the most informative.
            raise errors[-1]
        return views

    async def _publish(self, kind: Kind, name: str, body: bytes) -> None:
        credentials = None
        if not self.network.insecure:
            credentials = Credentials.load(self.network.credentials, self.me)
        keyring = Keyring(self.network.name, credentials)
        document = Document.signed(keyring, self.me, kind.name, name, body)
        await self._at_any(lambda client: client.publish(document))

    def _listening(self) -> list[str]:
        """This member's own agent first."""
        members = self.network.members
        if not (names := [name for name, each in members.items() if each.address or each.listen]):
            raise BaygoError("no member has an address, so none can be called")
        return sorted(names, key=lambda name: name != (self.id or self.me.agent))

    def _client(self, agent: str) -> Client:
        """An agent tells its own site more, such as that site's intercept."""
        own = Identity(Role.AGENT, agent)
        return Client(
            self.network, agent, caller=own if not self.id and self.holds(own) else self.me
        )

    async def _at_any(self, call: Callable[[Client], Awaitable[T]]) -> T:
        """Of one agent after another. One that hangs is given a second before the next is tried."""
        waiting, errors = set[asyncio.Future[T]](), list[str]()
        agents = self._listening()
        try:
            while agents or waiting:
                if agents:
                    waiting.add(asyncio.ensure_future(call(self._client(agents.pop(0)))))
                done, waiting = await asyncio.wait(
                    waiting,
                    timeout=1 if agents else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for each in sorted(done, key=lambda each: each.exception() is not None):
                    try:
                        return each.result()
                    except BaygoError as error:
                        errors.append(str(error))
        finally:
            for each in waiting:
                each.cancel()
        raise BaygoError(f"no agent took the call: {'; '.join(errors[:3])}")


_Views = Mapping[str, tuple[View, Posterior | None]]


def _first(views: _Views) -> View:
    """The first that has a run, if any has."""
    return min((view for view, _ in views.values()), key=lambda view: view.run is None)


def _is_stuck(reports: Collection[AgentReport], is_stream: bool) -> bool:
    """Sites go on training without one that has a problem. A stream's work never ends."""
    is_training = any(each.phase == "computing" and not each.problems for each in reports)
    return any(each.problems for each in reports) and (is_stream or not is_training)


def _reports(views: _Views) -> dict[str, Any]:
    runs = [view.run for view, _ in views.values() if view.run]
    reports = reports_of([each for each in runs if each.digest == runs[0].digest])
    return {name: _with_refusals(each) for name, each in reports.items()}


def _with_refusals(report: AgentReport) -> AgentReport:
    """Data that is missing will not come from a neighbour that is refused."""
    told = (each.problem or "" for each in report.neighbours.values() if report.missing)
    return replace(report, problems=(*report.problems, *filter(is_refusal, told)))


def _no_result(reference: str, view: View) -> str:
    name, sites = reference.partition("@")[0], ", ".join(view.sites)[:300]
    if view.state == "failed":
        return f"the study {name} cannot run: {view.why}"
    if view.state in ("waiting", "stopped"):
        return f"the study {name} has no result here: it is {view.state} {view.why}".strip()
    return (
        f"no agent that answers has a result of {name} for this key: it is at the sites ({sites}), "
        "for them, its submitter and the operator"
    )


async def _parts(call: grpc.aio.UnaryStreamCall[Any, messages.Piece]) -> list[bytes]:
    parts, data = [], bytearray()
    async for piece in call:
        data += piece.data
        if piece.last:
            parts.append(bytes(data))
            data.clear()
    return parts


def _unpack(content: bytes) -> Posterior:
    """Through a file, since safetensors reads its metadata from nothing else."""
    with TemporaryDirectory() as folder:
        (path := Path(folder, "posterior.safetensors")).write_bytes(content)
        return load_posterior(path).posterior
