"""Takes an agent through each submitted study: approval, its answer, the run and the stop.

What to do follows from the signed documents alone, so a restart or a late document needs no case
of its own: `_advance` is called again.
"""

from __future__ import annotations

import asyncio
import json
import logging
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peer.beliefs.parcel import InvalidParcel
from peer.errors import BaygoError, Declined
from peer.membership.credentials import Identity, Role
from peer.membership.documents import Document, Kind
from peer.runtime.auditor import Auditor
from peer.runtime.checkpoints import Checkpoints
from peer.runtime.study_results import StudyResults
from peer.storage import file_name, write_atomically
from peer.study.agreement import Agreement
from peer.study.audit import AuditLog
from peer.study.offer import SiteOffer
from peer.study.overlap import Scope
from peer.study.register import (
    ANSWER,
    DECISION,
    KINDS,
    MOST_REASON_CHARACTERS,
    PROGRESS,
    Decision,
    Dossier,
    Register,
    SiteAnswer,
)
from peer.study.study import FOUNDING
from peer.study.submission import Body

if TYPE_CHECKING:
    from peer.runtime.agent import Agent
    from peer.runtime.study_runner import StudyRunner

log = logging.getLogger(__name__)

# Open totals give partial results, so after this long they start without the sites yet to answer.
GRACE_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_REFUSAL, _WITHDRAWN = "refusal", "withdrawn"
_WITHHELD = "its rows do not suit the study; `baygo study show --id` tells the site itself why"


@dataclass
class Part:
    """This agent's part in one study."""

    folder: Path
    runner: StudyRunner | None = None
    agreement: Agreement | None = None
    since: float | None = None  # when it was first ready to start
    problem: str | None = None  # for the site alone: it may quote a row
    changed: bool = False
    task: asyncio.Task[None] | None = None
    told: set[str] = field(default_factory=set)
    pause: float = _FIRST_PAUSE_SECONDS  # before the next try, after a failure

    def has(self, event: str) -> bool:
        """Whether the site's approval, or rejection, is in its audit log."""
        return (self.folder / event).exists()


class StudyHost:
    """Made before the agent starts."""

    def __init__(self, agent: Agent, offer: SiteOffer, state: Path) -> None:
        self.register, self.offer, self.audit = Register(), offer, AuditLog(state)
        self.parts: dict[str, Part] = {}
        self.agent, self.state = agent, state
        self.results = StudyResults(self)
        self._me = Identity(Role.AGENT, agent.id)
        # One table is read at a time, which bounds the memory that a restart takes.
        self._reading = asyncio.Lock()
        self._closed = False
        self._lock: Checkpoints | None = None
        for kind in KINDS:
            agent.gossip.register(kind, self._on_document)

    def start(self, founding: StudyRunner | None) -> None:
        """Before anything is sent. A founding study's checkpoints lock the state folder."""
        if founding is None:
            self._lock = Checkpoints(self.state, self.agent.id, "{}")
            return
        approval = "starting its agent on the network file"
        founding.auditor = Auditor(self.audit, founding.study, approval=approval)
        self.results.watch(FOUNDING, founding)

    def review(self) -> None:
        """After a change to the members, whose removal a study may be waiting for."""
        for dossier in self.register.studies:
            self._schedule(dossier)

    async def close(self) -> None:
        self._closed = True
        self.results.close()
        tasks = [part.task for part in self.parts.values() if part.task]
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._lock:
            self._lock.close()

    def publish(self, kind: Kind, name: str, body: Body) -> None:
        if not self._closed:
            self.agent.gossip.publish(kind.name, name, body.encode())

    def _on_document(self, document: Document) -> None:
        dossier = self.register.take(document)
        if dossier.document and document.kind != PROGRESS.name:
            self._schedule(dossier)

    def _schedule(self, dossier: Dossier) -> None:
        folder = self.state / "studies" / file_name(f"{dossier.submission.name}-{dossier.id}")
        part = self.parts.setdefault(dossier.id, Part(folder))
        part.changed = True
        if part.task is None and not self._closed:
            part.task = asyncio.create_task(self._attend(dossier, part))

    async def _attend(self, dossier: Dossier, part: Part) -> None:
        try:
            while part.changed and not self._closed:
                part.changed = False
                await self._advance(dossier, part)
        except Exception as error:
            # No study may stop the agent. A full disk or a file that is away may come right.
            part.problem = str(error)
            is_expected = isinstance(error, BaygoError | OSError | InvalidParcel)
            self._tell(dossier, f"cannot go on: {error}", logging.WARNING, not is_expected)
            self._later(dossier, part.pause)
            part.pause = min(2 * part.pause, _LONGEST_PAUSE_SECONDS)
        finally:
            part.task = None

    def _later(self, dossier: Dossier, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._schedule, dossier)

    async def _advance(self, dossier: Dossier, part: Part) -> None:
        study, removed = dossier.submission, self.agent.network.removed
        if dossier.is_stopped:
            if part.runner:
                await self.results.keep(part)
                await self._record(dossier, "stop")
            await self._leave(part)
            self._tell(dossier, "is stopped")
            return
        assert dossier.document is not None
        self._tell(dossier, f"has come from {dossier.submitter}")
        # What a revoked key submitted goes on only where it has begun.
        if not (self.agent.gossip.is_current(dossier.document) or part.folder.exists()):
            return
        if self.agent.id in study.sites:
            await self._answer(dossier, part)
        if awaited := dossier.awaited(removed):
            if self.agent.id in awaited and self.agent.id not in dossier.decisions:
                self._tell(dossier, "waits for `baygo study approve` or `reject` at this site")
            starts_early = study.algorithm.is_exact(study.model) and not study.is_masked
            if self.agent.id in awaited or not starts_early:
                return
            if part.since is None:
                part.since = asyncio.get_running_loop().time()
                self._later(dossier, GRACE_SECONDS + 0.01)
            if asyncio.get_running_loop().time() < part.since + GRACE_SECONDS:
                return
        try:
            agreement = dossier.agreement(removed)
        except BaygoError as error:
            self._tell(dossier, f"cannot run: {error}", logging.WARNING)
            await self._leave(part)
        else:
            await self._run(dossier, part, agreement)

    async def _answer(self, dossier: Dossier, part: Part) -> None:
        """Opens the table for its rows only under an approval that bears this site's own key."""
        me, study, gossip = self.agent.id, dossier.submission, self.agent.gossip
        decision, answer = dossier.decisions.get(me), dossier.answers.get(me)
        signed = gossip.find(DECISION.name, dossier.id, self._me)
        # After a change of key, only what the site's own disk confirms is signed again.
        if decision and signed and not gossip.is_current(signed):
            if decision.approved and part.has("rejection"):
                decision = Decision(approved=False, by=f"the officer of {me}")
            if part.has("approval" if decision.approved else "rejection"):
                self.publish(DECISION, dossier.id, decision)
            else:
                decision = None
        if answer and part.has(_REFUSAL if answer.declined else "approval"):
            self.publish(ANSWER, dossier.id, answer)
        if answer and answer.declined and part.has(_REFUSAL):
            part.problem = part.problem or (part.folder / _REFUSAL).read_text("utf-8", "replace")
        if answer and (answer.declined or part.has("approval")):
            return
        try:
            if decision is None and (rule := await asyncio.to_thread(self._rule_for, dossier)):
                if gossip.find(DECISION.name, dossier.id, self._me) != signed:
                    return  # the officer has decided meanwhile
                self.publish(DECISION, dossier.id, decision := Decision(approved=True, by=rule))
            if decision is None:
                return
            if not part.has(event := "approval" if decision.approved else "rejection"):
                who = {"by": decision.by, "submitter": str(dossier.submitter)}
                await self._record(dossier, event, **who, columns=study.columns)
                await asyncio.to_thread(_mark, part.folder / event)
                self._tell(dossier, f"has the {event} of {decision.by}")
            if not decision.approved or answer:
                return
            async with self._reading:
                reading = await asyncio.to_thread(self.offer.read, study)
        except BaygoError as error:
            await self._decline(dossier, part, error)
            return
        answer = SiteAnswer(reading=reading)
        columns = [*study.named_columns, *(reading.found.get("features") or ())]
        facts = {"columns": list(dict.fromkeys(columns)), "bytes": len(answer.encode())}
        await self._record(dossier, "release", kind="names and kinds of columns", **facts)
        self.publish(ANSWER, dossier.id, answer)

    def _rule_for(self, dossier: Dossier) -> str | None:
        study, policy = dossier.submission, self.offer.policy
        data_set = self.offer.data_set(study)
        needs_header = not study.columns and any(rule.columns is not None for rule in policy.rules)
        header = self.offer.header(study) if needs_header else ()
        return policy.approval(study, dossier.submitter, data_set, header)

    async def _decline(self, dossier: Dossier, part: Part, error: BaygoError) -> None:
        """Only the reason of a `Declined` leaves: any other may quote a row."""
        reason = str(error)[:MOST_REASON_CHARACTERS] if isinstance(error, Declined) else _WITHHELD
        part.problem = str(error)
        self._tell(dossier, f"is declined: {error}", logging.WARNING)
        await self._record(dossier, "refusal", reason=reason)
        await asyncio.to_thread(_mark, part.folder / _REFUSAL, part.problem)
        reading = dossier.answers.get(self.agent.id, SiteAnswer()).reading
        wanted, names = dossier.submission.data_set, self.offer.names
        has_data = wanted in names if wanted else bool(names)
        self.publish(
            ANSWER, dossier.id, SiteAnswer(reading=reading, declined=reason, has_data=has_data)
        )

    async def _run(self, dossier: Dossier, part: Part, agreement: Agreement) -> None:
        me, study, old = self.agent.id, dossier.submission, part.agreement
        is_due = old.sites != agreement.sites if old else not any(part.folder.glob("*/"))
        if me in agreement.sites and is_due and part.has("approval"):
            try:
                self._require_safe_sites(dossier)
            except Declined as error:
                await self._leave(part)
                await self._decline(dossier, part, error)
                return
        # An asynchronous study goes on when only its members change. Any other change restarts it.
        links = None if study.algorithm.asynchronous else agreement.links
        if part.runner and old and me in agreement.links:
            same_role = (me in old.sites) == (me in agreement.sites)
            if same_role and old.keys == agreement.keys and links in (None, old.links):
                part.agreement = agreement
                self.agent.set_links(study.name, agreement.links)
                return
        await self._leave(part)
        takes_part, decision = me in agreement.sites, dossier.decisions.get(me)
        if me not in agreement.links or (takes_part and not part.has("approval")):
            return
        if study.name in self.agent.studies:
            raise BaygoError("another study of this name runs here: stop one of them")
        own = dossier.answers[me].reading if takes_part else None
        content = json.dumps([dossier.id, agreement.keys, links], sort_keys=True).encode()
        digest = blake2b(content, digest_size=16).hexdigest()
        folder = part.folder / (digest[:12] if takes_part else f"{digest[:12]}-relay")
        is_new = not folder.exists()
        if is_new and any(part.folder.glob(f"*/{_WITHDRAWN}")):
            await asyncio.to_thread(_mark, folder / _WITHDRAWN)
        try:
            async with self._reading:
                plan = await asyncio.to_thread(
                    self.offer.plan, study, agreement, own, digest, folder
                )
            approval = {"study_hash": dossier.id, "approval": decision and decision.by}
            auditor = Auditor(self.audit, plan.study, **approval) if own else None
            part.runner = await self.agent.add_study(plan, folder, auditor)
        except BaygoError as error:
            if not takes_part:
                self.results.tell_failure(dossier.id, f"{me} cannot relay the study: {error}")
            if self._closed or not (is_new and takes_part):
                raise
            await self._decline(dossier, part, error)
            return
        part.agreement, part.problem = agreement, part.problem if part.has(_REFUSAL) else None
        self.results.watch(dossier.id, part.runner)
        self._tell(dossier, f"runs on {len(plan.sites[me].rows):,} rows here")
        for note in getattr(plan.sites[me].rows.store, "notes", ()):
            self._tell(dossier, f"reads {note}")

    def _require_safe_sites(self, dossier: Dossier) -> None:
        removed = self.agent.network.removed
        others = [Scope.of(each, removed) for each in self.register.studies if each is not dossier]
        if founding := self.agent.studies.get(FOUNDING):
            alone = founding.participant.learner.status.alone
            others.append(Scope.of_founding(founding.study, alone))
        own = Scope.of(dossier, removed)
        for other in others:
            own.require_safe_beside(other, self.agent.id)

    async def _leave(self, part: Part) -> None:
        if runner := part.runner:
            part.runner = part.agreement = None
            await self.agent.remove_study(runner.study.name)
            # Another study may be waiting for the name.
            self.review()

    async def _record(self, dossier: Dossier, event: str, **facts: Any) -> None:
        name = dossier.submission.name
        await asyncio.to_thread(self.audit.append, event, name, study_hash=dossier.id, **facts)

    def _tell(
        self, dossier: Dossier, news: str, level: int = logging.INFO, trace: bool = False
    ) -> None:
        if news not in (told := self.parts[dossier.id].told):
            told.add(news)
            name = dossier.submission.name
            log.log(level, "%s: the study %s %s", self.agent.id, name, news, exc_info=trace)


def _mark(path: Path, text: str = "") -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, text.encode(errors="replace"), durable=path.name == _WITHDRAWN)
