"""What the commands that learn share: plan, watch, save, and tell how it ended."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import click

from peer.errors import BaygoError
from peer.study.settings import Settings

if TYPE_CHECKING:
    from peer.study.outcome import Outcome, Watcher
    from peer.study.plan import Plan
    from peer.study.reports import AgentReport


def in_processes(settings: Settings) -> Callable[[Plan, Watcher], Outcome]:
    from peer.cli.main import STARTED
    from peer.runtime.forks import warm_up

    # Images without --model turn out to need torch, which must be known before the warm-up.
    named = settings.schema.target or settings.schema.formula
    if settings.learning.model or named or settings.sites.data == ("demo",):
        warm_up(settings)

    from peer.runtime.launcher import launch

    return lambda plan, watcher: launch(plan, watcher, STARTED)


def in_simulator(plan: Plan, watcher: Watcher) -> Outcome:
    from peer.sim.simulator import Simulation

    return Simulation(plan).run(watcher)


def learn(
    settings: Settings, engine: Callable[[Plan, Watcher], Outcome], resumes: bool = False
) -> Outcome:
    from peer.report.folder import save_run
    from peer.report.history import History
    from peer.report.live import live_view
    from peer.report.progress import reading_bar
    from peer.report.terminal import console, printable
    from peer.study.plan import plan_network
    from peer.study.results import claim_folders

    progress = console(stderr=True)
    with reading_bar():
        plan = plan_network(settings)
    for note in plan.notes:
        progress.print(printable(note), soft_wrap=True)
    claim_folders(plan, resumes)
    history = History()
    with live_view(list(plan.sites), plan.study.rounds, progress) as show:

        def watch(seconds: float, reports: Mapping[str, AgentReport]) -> None:
            show(seconds, reports)
            if settings.run.out:
                history.record(seconds, reports)

        outcome = engine(plan, watch)
    if settings.run.out:
        save_run(outcome, history, settings.run.out)
    return outcome


def conclude(outcome: Outcome, as_json: bool, with_agents: bool = True) -> None:
    """Fails for an incomplete result, unless the user's own stop option ended the run."""
    from peer.report.terminal import console, print_outcome
    from peer.study.reports import Ending

    settings = outcome.plan.settings
    if outcome.complete and not any(agent.report.rows for agent in outcome.agents.values()):
        raise BaygoError("no rows were used: no site has any that it may share")
    if as_json:
        click.echo(json.dumps(outcome.as_json()))
    else:
        print_outcome(outcome, console(), with_agents)
        if settings.run.out:
            click.echo(f"The result and report.html are in {settings.run.out}.")
    if settings.run.until_accuracy and outcome.ending is not Ending.ACCURACY:
        click.echo(
            f"Not every agent reached an accuracy of {settings.run.until_accuracy:g}.", err=True
        )
    if shortfall := outcome.shortfall():
        asked = outcome.ending is Ending.ACCURACY or (
            outcome.ending is Ending.ROUNDS and settings.learning.rounds
        )
        if not asked or (outcome.problems and outcome.plan.study.model.needs_torch):
            raise BaygoError(shortfall)
        click.echo(shortfall, err=True)
