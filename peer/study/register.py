"""The signed documents about studies, and what follows from them.

A study's document is named by a hash of its origin and content, and all the others by that hash.
So an approval holds for just what the officer saw, and a study cannot be changed.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from typing import Annotated, TypeVar

from pydantic import AfterValidator, Field, ValidationError

from peer.beliefs.parcel import InvalidParcel
from peer.errors import BaygoError
from peer.membership.credentials import OPERATOR, Identity, Role
from peer.membership.documents import Document, Kind
from peer.study.agreement import Agreement, Reading, agree
from peer.study.reports import AgentReport, is_complete
from peer.study.submission import Body, Submission

B = TypeVar("B", bound=Body)

MOST_REASON_CHARACTERS = 1000
_MOST_STUDIES = 10_000
_Text = Annotated[
    str,
    Field(max_length=MOST_REASON_CHARACTERS),
    AfterValidator(lambda text: "".join(c if c.isprintable() else "?" for c in text)),
]


class Decision(Body):
    """A site's approval or rejection, under its own key."""

    approved: bool
    by: _Text  # its officer, or the rule of its policy
    reason: _Text = ""


class SiteAnswer(Body):
    """What a site found in its table once it had approved, or why it cannot take part."""

    reading: Reading | None = None
    declined: _Text = ""
    has_data: bool = True  # offers the data set at all


class Stop(Body):
    pass


class Progress(Body):
    """A site's report when it last came to rest, for those who cannot call it."""

    digest: str  # of the study as it was agreed; empty from a relay that cannot start it
    report: AgentReport


def study_id(origin: Identity, body: bytes) -> str:
    return blake2b(json.dumps(origin.uri).encode() + body, digest_size=16).hexdigest()


def _read(kind: type[B], document: Document) -> B:
    try:
        body = kind.model_validate_json(document.body)
        if isinstance(body, Submission):
            if document.name != study_id(document.origin, document.body):
                raise BaygoError("its name is not its hash")
            body.settings  # noqa: B018
    except (ValidationError, RecursionError):
        raise InvalidParcel(f"the {document.kind} of {document.origin} is malformed") from None
    except BaygoError as error:
        raise InvalidParcel(f"the study of {document.origin} is refused: {error}") from None
    return body


def _kind(name: str, body: type[Body], most_bytes: int, *roles: Role) -> Kind:
    return Kind(name, (Role.AGENT, *roles), most_bytes, _MOST_STUDIES, partial(_read, body))


STUDY = _kind("study", Submission, 8 << 20, Role.OPERATOR)
DECISION = _kind("decision", Decision, 16 << 10)
ANSWER = _kind("answer", SiteAnswer, 4 << 20)
STOP = _kind("stop", Stop, 16, Role.OPERATOR)
PROGRESS = _kind("progress", Progress, 4 << 20)
# The study comes last, so that an agent which starts knows all about it before it acts.
KINDS = (DECISION, ANSWER, STOP, PROGRESS, STUDY)


@dataclass
class Dossier:
    """All that is known of one study. Documents come in any order, so the study may be absent."""

    id: str
    document: Document | None = None
    _submission: Submission | None = None
    decisions: dict[str, Decision] = field(default_factory=dict)
    answers: dict[str, SiteAnswer] = field(default_factory=dict)
    progress: dict[str, Progress] = field(default_factory=dict)
    stoppers: set[Identity] = field(default_factory=set)
    needs_renewal: bool = False  # the key of the study, or of its stop, no longer counts
    _agreed: tuple[object, Agreement] | None = None  # with what it was worked out from

    @property
    def submission(self) -> Submission:
        assert self._submission is not None
        return self._submission

    @property
    def submitter(self) -> Identity:
        assert self.document is not None
        return self.document.origin

    @property
    def reference(self) -> str:
        """Tells it from another study of the same name."""
        return f"{self.submission.name}@{self.id[:12]}"

    @property
    def is_stopped(self) -> bool:
        return not self.stoppers.isdisjoint((OPERATOR, self.submitter))

    def declined(self, removed: Collection[str] = ()) -> dict[str, str]:
        """The sites that will not take part, and why."""
        found = {}
        for site in self.submission.sites:
            answer, decision = self.answers.get(site), self.decisions.get(site)
            if answer and not (answer.reading and not answer.declined):
                found[site] = answer.declined or "it gave no reason"
            elif not answer and decision and not decision.approved:
                found[site] = "it has rejected the study" + f" ({decision.reason})" * bool(
                    decision.reason
                )
            elif not answer and site in removed:
                found[site] = "it has been removed from the network"
        return found

    def awaited(self, removed: Collection[str] = ()) -> list[str]:
        heard = self.answers.keys() | self.declined(removed).keys()
        return [site for site in self.submission.sites if site not in heard]

    def agreement(self, removed: Collection[str] = ()) -> Agreement:
        """Among the sites that have not declined. Raises BaygoError."""
        listed, declined = self.submission.sites, self.declined(removed)
        # The reading of a site that declined later is kept, so that the others need not restart.
        readings = {n: each.reading for n, each in self.answers.items() if each.reading}
        readings = {name: each for name, each in readings.items() if name in listed}
        sites = [name for name in listed if name not in declined]
        if self._agreed is None or self._agreed[0] != (readings, sites):
            self._agreed = (readings, sites), agree(self.submission, readings, sites)
        return self._agreed[1]

    def absences(self, removed: Collection[str] = ()) -> list[str]:
        return [f"{n} takes no part: {why}" for n, why in self.declined(removed).items()]

    def absent(self, removed: Collection[str] = ()) -> dict[str, str]:
        """The sites without which a result is not whole: all that were named, or have the data."""
        bare = {
            n for n, each in self.answers.items() if not (each.has_data or self.submission.chosen)
        }
        return {name: why for name, why in self.declined(removed).items() if name not in bare}

    def state(self, removed: Collection[str] = ()) -> tuple[str, str]:
        """One of waiting, failed, running, complete and stopped, and what more there is to say."""
        if self.is_stopped:
            return "stopped", ""
        if awaited := self.awaited(removed):
            return "waiting", f"for {', '.join(awaited)[:500]}"
        try:
            members = [name for name in self.agreement(removed).links if name not in removed]
        except BaygoError as error:
            return "failed", ". ".join([str(error), *self.absences(removed)[:20]])
        reports = {n: each.report for n, each in self.progress.items() if n in members}
        if troubled := sorted(name for name, each in reports.items() if each.problems):
            return "running", f"with a problem at {', '.join(troubled)[:500]}"
        finished = [each.phase == "finished" for each in reports.values()]
        over = is_complete(members, reports) or (all(finished) and len(reports) == len(members))
        absent = ", ".join(self.absent(removed))[:500]
        return "complete" if over else "running", absent and f"without {absent}"


class Register:
    def __init__(self, documents: Iterable[Document] = (), lapsed: Iterable[Document] = ()) -> None:
        """`lapsed` are those of the documents whose key is revoked or replaced."""
        self.dossiers: dict[str, Dossier] = {}
        for document in documents:
            with suppress(InvalidParcel):
                self.take(document)
        for document in lapsed:
            if document.kind in (STUDY.name, STOP.name):
                self.dossiers[document.name].needs_renewal = True

    def take(self, document: Document) -> Dossier:
        """One whose signature has been checked. Raises InvalidParcel."""
        dossier = self.dossiers.setdefault(document.name, Dossier(document.name))
        site = document.origin.agent
        match document.kind:
            case STUDY.name:
                dossier._submission, dossier.document = _read(Submission, document), document
            case DECISION.name:
                dossier.decisions[site] = _read(Decision, document)
            case ANSWER.name:
                dossier.answers[site] = _read(SiteAnswer, document)
            case PROGRESS.name:
                dossier.progress[site] = _read(Progress, document)
            case STOP.name:
                dossier.stoppers.add(document.origin)
        return dossier

    @property
    def studies(self) -> list[Dossier]:
        """The oldest first."""
        known = (each for each in self.dossiers.values() if each.document)
        return sorted(known, key=lambda each: (each.submission.time.timestamp(), each.id))

    def find(self, reference: str) -> Dossier | None:
        """By NAME or NAME@HASH. A stopped study's name passes to the next that takes it."""
        name, _, start = reference.partition("@")
        named = [s for s in self.studies if s.submission.name == name and s.id.startswith(start)]
        if len(live := [each for each in named if not each.is_stopped]) > 1:
            both = " or ".join(each.reference for each in live[:10])
            raise BaygoError(f"{len(live)} studies are named {name}: say {both}")
        return (live or named)[-1] if named else None
