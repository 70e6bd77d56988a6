"""What `run`, `simulate` and `demo` share: plan, watch, save, and tell how it ended."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import click

from peer.config.network import Network
from peer.errors import BaygoError

if TYPE_CHECKING:
    from peer.assembly.outcome import Outcome, Watcher
    from peer.assembly.plan import Plan
    from peer.assembly.reports import AgentReport


def in_processes(network: Network) -> Callable[[Plan, Watcher], Outcome]:
    from peer.cli.main import STARTED
    from peer.runtime.forks import warm_up

    # Images without --model turn out to need torch, which must be known before the warm-up.
    if network.model or network.target or network.data == ("demo",):
        warm_up(network)

    from peer.runtime.launcher import launch

    return lambda plan, watcher: launch(plan, watcher, STARTED)


def learn(
    network: Network, engine: Callable[[Plan, Watcher], Outcome], resumes: bool = False
) -> Outcome:
    from peer.assembly.plan import plan_network
    from peer.assembly.results import claim_folders
    from peer.report.folder import save_run
    from peer.report.history import History
    from peer.report.live import live_view
    from peer.report.progress import reading_bar
    from peer.report.terminal import console, printable

    progress = console(stderr=True)
    with reading_bar():
        plan = plan_network(network)
    for note in plan.notes:
        progress.print(printable(note), soft_wrap=True)
    claim_folders(plan, resumes)
    history = History()
    with live_view(list(plan.sites), plan.network.rounds, progress) as show:

        def watch(seconds: float, reports: Mapping[str, AgentReport]) -> None:
            show(seconds, reports)
            if network.out:
                history.record(seconds, reports)

        outcome = engine(plan, watch)
    if network.out:
        save_run(outcome, history, network.out)
    return outcome


def conclude(outcome: Outcome, network: Network, as_json: bool, with_agents: bool = True) -> None:
    """Fails for an incomplete result, unless the user's own stop option ended the run."""
    from peer.assembly.reports import Ending
    from peer.report.terminal import console, print_outcome

    if outcome.complete and not any(agent.report.rows for agent in outcome.agents.values()):
        raise BaygoError(
            f"no rows were used: no site has min_rows = {network.min_rows} usable rows"
        )
    if as_json:
        click.echo(json.dumps(outcome.as_json()))
    else:
        print_outcome(outcome, console(), with_agents)
        if network.out:
            click.echo(f"The result and report.html are in {network.out}.")
    if network.until_accuracy and outcome.ending is not Ending.ACCURACY:
        click.echo(f"Not every agent reached an accuracy of {network.until_accuracy:g}.", err=True)
    if shortfall := outcome.shortfall():
        asked = outcome.ending is Ending.ACCURACY or (
            outcome.ending is Ending.ROUNDS and network.rounds
        )
        if not asked:
            raise BaygoError(shortfall)
        click.echo(shortfall, err=True)
