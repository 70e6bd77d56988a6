from typing import Any

import click

from peer.cli.learning import conclude, in_processes, learn
from peer.cli.options import json_option, network_options, settings_from


@click.command("demo")
@network_options(only=("agents", "graph", "seed", "out", "timeout", "insecure"))
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Pumping stations, each with its own narrow conditions, learn what decides their power use.

    The data is generated, so the truth is known. It works offline.
    """
    settings = settings_from(["demo"], {**options, "model": "linear"})
    outcome = learn(settings, in_processes(settings), resumes=True)
    if not as_json:
        from peer.data.sensors import TRUTH
        from peer.report.terminal import console, plus_minus, table
        from peer.study.baseline import estimates_alone

        alone, sites = estimates_alone(outcome.plan), outcome.plan.sites
        known = [(f"{name} alone", len(sites[name].rows), each) for name, each in alone.items()]
        for agent in list(outcome.agents.values())[:1]:
            together = dict(agent.posterior.estimates()) if agent.posterior else {}
            known.append(("network", sum(count for _, count, _ in known), together))
        rows = [
            [who, count, *(plus_minus(each.get(name)) for name in TRUTH)]
            for who, count, each in known
        ]
        shown = table(["", "rows", *TRUTH], [*rows, ["truth", "", *TRUTH.values()]])
        shown.collapse_padding = True  # to fit 80 columns
        console().print("Estimates with their 95% intervals:", shown, "", sep="\n")
    conclude(outcome, as_json, with_agents=False)
