"""An agent's results: its progress for all members, and its posterior for those entitled."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from peer.beliefs.parcel import InvalidParcel
from peer.errors import BaygoError
from peer.membership.credentials import OPERATOR, Identity, Role
from peer.models.posterior import Posterior
from peer.models.site_effects.posterior import at_new_site
from peer.storage import parcel_bytes, write_atomically
from peer.study.files import plain
from peer.study.register import PROGRESS, Dossier, Progress
from peer.study.reports import AgentReport
from peer.study.results import SavedPosterior
from peer.study.study import FOUNDING
from peer.study.view import StudyRun, View

if TYPE_CHECKING:
    from peer.runtime.study_host import Part, StudyHost
    from peer.runtime.study_runner import StudyRunner

# How long a study must have been still before its progress is told. A live stream never is.
_STILL_SECONDS, _STREAM_STILL_SECONDS = 0.1, 2.0
_PROBLEM_SECONDS = 0.5
_KEPT_VIEWS = {True: "stopped.json", False: "stopped-for-others.json"}
_KEPT_POSTERIORS = {True: "result.safetensors", False: "result-for-others.safetensors"}


def is_at_rest(report: AgentReport) -> bool:
    return report.phase == "finished" or (
        report.phase == "idle" and (bool(report.problems) or not report.pending)
    )


class StudyResults:
    def __init__(self, host: StudyHost) -> None:
        self._host, self._agent = host, host.agent
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._told: dict[str, tuple[str, AgentReport]] = {}
        self._closed = False

    def watch(self, id: str, runner: StudyRunner) -> None:
        seconds = _STREAM_STILL_SECONDS if runner.study.is_stream else _STILL_SECONDS

        def put_off() -> None:
            if self._closed:
                return
            if timer := self._timers.get(id):
                timer.cancel()
            self._timers[id] = asyncio.get_running_loop().call_later(
                seconds, partial(self._tell_progress, id, runner)
            )

        runner.on_change = put_off
        put_off()
        if runner.study.is_stream or id == FOUNDING:
            self._watch_problems(id, runner)

    def tell_failure(self, id: str, problem: str) -> None:
        """For a study that has not started here. Its first progress takes the place of this."""
        self._told.pop(id, None)
        report = replace(AgentReport.idle(self._agent.id), problems=(problem,))
        with suppress(InvalidParcel):  # the store is full
            self._host.publish(PROGRESS, id, Progress(digest="", report=report))

    def troubled(self, study: str) -> tuple[str, ...]:
        """The sites that last told of a problem with it."""
        runner, parts = self._agent.studies.get(study), self._host.parts.items()
        id = next((id for id, part in parts if runner and part.runner is runner), FOUNDING)
        told = self._host.register.dossiers.get(id, Dossier(id)).progress
        return tuple(sorted(name for name, each in told.items() if each.report.problems))

    def _watch_problems(self, id: str, runner: StudyRunner) -> None:
        """Polls, since a stall raises no event and a live stream never comes to rest."""

        def look() -> None:
            name = runner.study.name
            if not self._closed and self._agent.studies.get(name) is runner:
                report = _for_all(self._agent.report(name))
                if bool(report.problems) != (self._agent.id in self.troubled(name)):
                    self._publish(id, runner, report)
                self._watch_problems(id, runner)

        asyncio.get_running_loop().call_later(_PROBLEM_SECONDS, look)

    def close(self) -> None:
        self._closed = True
        for timer in self._timers.values():
            timer.cancel()

    def _tell_progress(self, id: str, runner: StudyRunner) -> None:
        del self._timers[id]
        if self._agent.studies.get(runner.study.name) is not runner:
            return
        report = _for_all(self._agent.report(runner.study.name))
        if (is_at_rest(report) or report.problems) and self._told.get(id) != _news_in(
            runner, report
        ):
            self._publish(id, runner, report)

    def _publish(self, id: str, runner: StudyRunner, report: AgentReport) -> None:
        self._told[id] = _news_in(runner, report)
        with suppress(InvalidParcel):  # the store is full, and callers still get the report
            self._host.publish(PROGRESS, id, Progress(digest=runner.study.digest, report=report))

    def find(self, reference: str) -> tuple[Dossier, Part | None, StudyRunner | None]:
        register = self._host.register
        if reference == FOUNDING and FOUNDING not in self._agent.studies:
            names = list(dict.fromkeys(each.submission.name for each in register.studies))
            if len(names) != 1:
                which = f"say which study, with --study: {', '.join(names)[:500]}"
                raise BaygoError(which if names else "no study has been submitted")
            reference = names[0]
        if reference == FOUNDING:
            runner = self._agent.runner()
            return register.dossiers.get(FOUNDING, Dossier(FOUNDING)), None, runner
        if (dossier := register.find(reference)) is None:
            raise BaygoError(f"{self._agent.id} knows of no study {reference}")
        part = self._host.parts.get(dossier.id)
        return dossier, part, part.runner if part else None

    def view(self, reference: str, caller: Identity) -> View:
        dossier, part, runner = self.find(reference)
        me, removed = self._agent.id, self._agent.network.removed
        view, is_own = View(state="running"), caller == Identity(Role.AGENT, me)
        if dossier.document:
            state, why = dossier.state(removed)
            study, absences = dossier.submission, dossier.absences(removed)
            view = View(
                state=state,
                why=why,
                sites=study.sites,
                absences=tuple(absences),
                absent=dossier.absent(removed),
                problem=part.problem if part and is_own else None,
            )
        is_whole = is_own or caller == OPERATOR
        run = self._run(runner, part, is_whole) if runner else None
        if part and dossier.is_stopped and (kept := part.folder / _KEPT_VIEWS[is_whole]).exists():
            run = StudyRun.model_validate_json(kept.read_bytes())
        if run is None or not self._may_fetch(dossier, run, caller):
            return view
        progress = dossier.progress.items()
        told = {n: each.report for n, each in progress if each.digest in (run.digest, "")}
        return view.model_copy(update={"run": run.model_copy(update={"others": told})})

    async def fetch(self, reference: str, caller: Identity) -> tuple[View, bytes]:
        """The posterior as a file's content, with the view that describes it. It is logged."""
        dossier, part, runner = self.find(reference)
        posterior = (await runner.result())[0] if runner else None
        view = self.view(reference, caller)
        if view.run is None or self.find(reference)[2] is not runner:
            return view.model_copy(update={"run": None}), b""  # it has stopped or started again
        is_own = caller == Identity(Role.AGENT, self._agent.id)
        if runner:
            content = await _packed(runner, posterior, is_own)
        else:
            assert part is not None
            content = await asyncio.to_thread((part.folder / _KEPT_POSTERIORS[is_own]).read_bytes)
        if content:
            name = dossier.submission.name if dossier.document else FOUNDING
            facts = {"kind": "result", "bytes": len(content), "to": str(caller)}
            await asyncio.to_thread(self._host.audit.append, "release", name, **facts)
        return view, content

    async def keep(self, part: Part) -> None:
        """So that a stopped study's result can still be fetched."""
        assert part.runner is not None
        posterior, _ = await part.runner.result()
        runs = {name: self._run(part.runner, part, whole) for whole, name in _KEPT_VIEWS.items()}
        for is_own, name in _KEPT_POSTERIORS.items():
            content = await _packed(part.runner, posterior, is_own)
            await asyncio.to_thread(write_atomically, part.folder / name, content)
        for name, run in runs.items():
            await asyncio.to_thread(write_atomically, part.folder / name, run.encode())

    def _run(self, runner: StudyRunner, part: Part | None, is_whole: bool) -> StudyRun:
        """Unless it `is_whole`, without what the guard says of this site's rows."""
        study, graph = runner.study, self._agent.network.neighbours
        report, status = self._agent.report(study.name), runner.participant.learner.status
        if not is_whole:
            notes = tuple(note for note in status.notes if note not in status.own_notes)
            report = report.for_members()
            report = replace(report, notes=notes, problems=_for_all(report).problems, metrics=None)
        members = runner.roster.members
        agreement = part.agreement if part else None
        links = agreement.links if agreement else graph
        keys = {key: value for key, value in study.keys.items() if value is not None}
        keys = {key: value for key, value in keys.items() if key not in study.algorithm.private}
        keys |= {"algorithm": study.algorithm.name, "seed": study.seed, "lockstep": study.lockstep}
        return StudyRun(
            name=study.name,
            digest=study.digest,
            keys=plain(keys | {"min_rows": study.min_rows}),
            links={n: tuple(o for o in links.get(n, ()) if o in members) for n in members},
            notes=agreement.notes if agreement else (),
            seconds=runner.seconds,
            is_shared=study.algorithm.asynchronous,
            is_stream=study.is_stream,
            report=report,
        )

    def _may_fetch(self, dossier: Dossier, run: StudyRun, caller: Identity) -> bool:
        """Where the agents end with models of their own, a site gets no other site's."""
        allowed = [OPERATOR, Identity(Role.AGENT, self._agent.id)]
        allowed += [dossier.submitter] if dossier.document else []
        return caller in allowed or (run.is_shared and caller.agent in run.links)


async def _packed(runner: StudyRunner, posterior: Posterior | None, is_own: bool) -> bytes:
    if posterior is None:
        return b""
    if runner.study.masked and not is_own:
        posterior = at_new_site(posterior)  # its own intercept would unmask the site
    saved = SavedPosterior.of(posterior, runner.study.schema, ())
    return await asyncio.to_thread(lambda: parcel_bytes(saved.without_frozen().pack()))


def _news_in(runner: StudyRunner, report: AgentReport) -> tuple[str, AgentReport]:
    """The report without its byte counts, which heartbeats change all the time."""
    seen = {name: replace(each, bytes=0) for name, each in report.neighbours.items()}
    return runner.study.digest, replace(report, neighbours=seen)


def _for_all(report: AgentReport) -> AgentReport:
    """What every member may see: no estimates, and no notes, which may quote a row."""
    report = report.for_members()
    problem = f"{report.id} has a problem with this study, which `baygo status` shows there"
    seen = {n: replace(each, kl=None, problem=None) for n, each in report.neighbours.items()}
    return AgentReport(
        **{name: getattr(report, name) for name in _PUBLIC},
        coefficients={},
        quality={},
        notes=(),
        neighbours=seen,
        problems=(problem,) * bool(report.problems),
    )


_PUBLIC = (
    *("id", "rows", "rounds", "phase", "following", "published"),
    *("missing", "pending", "agreement", "passed", "left_out", "rows_in_all", "is_masked"),
)
