"""One agent's view of a study, and the outcome that such views make without any rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from peer.catalogue import model_class, names_code
from peer.data.rows import Site
from peer.data.sources import Dataset
from peer.membership.members import AgentId, Member
from peer.membership.network import Network
from peer.models.neural.architecture import import_factory
from peer.models.own import OWN, Own, OwnPosterior
from peer.models.scoring import score
from peer.study.outcome import Outcome
from peer.study.plan import Plan, algorithm_of
from peer.study.reports import AgentReport
from peer.study.results import SavedPosterior
from peer.study.settings import Settings, parse
from peer.study.sources import Reader
from peer.study.study import Study
from peer.study.submission import Body


class StudyRun(Body):
    name: str
    digest: str
    keys: dict[str, Any]  # of the settings, spelt out
    links: dict[AgentId, tuple[AgentId, ...]]
    notes: tuple[str, ...]
    seconds: float  # from its start at this agent to the last change
    is_shared: bool  # all agents end with one model
    is_stream: bool = False
    report: AgentReport
    others: dict[str, AgentReport] = Field(default_factory=dict)  # as each last told all members


class View(Body):
    state: str  # as in `Dossier.state`
    why: str = ""
    sites: tuple[str, ...] = ()
    absences: tuple[str, ...] = ()  # a sentence on each site that takes no part
    absent: dict[str, str] = Field(default_factory=dict)  # as in `Dossier`
    problem: str | None = None  # only for the site itself
    run: StudyRun | None = None  # if it runs here, and the caller may have its result


def plan_of(view: View, network: Network, own: Mapping[str, Any]) -> Plan:
    """With no rows, and no code loaded. `own` are the caller's options, such as its timeout."""
    run = view.run
    assert run is not None
    members = {name: Member(neighbours=others) for name, others in run.links.items()}
    network = Network.of({}, name=network.name, members=members)
    settings = Settings({**parse(run.keys, folder=None).keys, **own}).with_network(network)
    learning, schema = settings.learning, settings.schema
    model = (model_class(learning.model) if learning.model else Own).of(
        settings.keys, name=learning.model or OWN
    )
    study = Study(schema, model, algorithm_of(settings), learning.seed, learning.rounds)
    study = replace(study, name=run.name, is_stream=run.is_stream)
    study = study.under_masks(learning.privacy == "masked")
    study = replace(study, min_rows=learning.min_rows or 1, lockstep=bool(learning.lockstep))
    sites = {name: Site(name, schema.no_rows()) for name in members}
    bare = (each for each in view.absences if each.partition(" takes no")[0] not in view.absent)
    notes = (*run.notes, *(f"{each}." for each in bare))
    return Plan(settings, network, study, sites, None, notes)


def scored(outcome: Outcome, model: str | None = None) -> Outcome:
    """On the caller's own rows `test`, if it names some. Only the code `model` is run."""
    plan, best = outcome.plan, outcome.best_informed
    if plan.run.test is None or best is None:
        return outcome
    if not model and (
        isinstance(best.posterior, OwnPosterior) or names_code(plan.study.model.name)
    ):
        note = "--test needs the study's code, which runs here only if you name it with --model."
        return replace(outcome, plan=replace(plan, notes=(*plan.notes, note)))
    notes, columns = list(plan.notes), replace(plan.study.schema.columns, site=None)
    reader = Reader(plan.settings, factory=model and import_factory(model))
    test, agents = reader.test_rows(Dataset((), columns), None, notes), dict(outcome.agents)
    assert test is not None
    for name, each in agents.items():
        if each.posterior:
            posterior = SavedPosterior(each.posterior, columns).with_model(model).posterior
            agents[name] = replace(each, posterior=posterior, test=score(posterior, test))
    return replace(outcome, plan=replace(plan, test=test, notes=tuple(notes)), agents=agents)


def reports_of(runs: Sequence[StudyRun]) -> dict[str, AgentReport]:
    """Each member's own answer, or else its last progress with the estimates of one that agrees."""
    live = {run.report.id: run.report for run in runs}
    told = {name: each for run in runs for name, each in run.others.items() if name not in live}
    agreeing = {each.agreement: each for each in live.values() if each.agreement}
    for name, report in told.items():
        if same := agreeing.get(report.agreement):
            told[name] = replace(report, coefficients=same.coefficients, contrast=same.contrast)
    known = told | live
    return {name: known[name] for name in runs[0].links if name in known}
