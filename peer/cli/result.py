from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from peer.cli.options import insecure_option, json_option, network_options, study_option
from peer.study.settings import parse

if TYPE_CHECKING:
    from peer.api.studies import Studies

# Of the options of `run`, those that say what the caller does with the result.
RESULT_OPTIONS = ("timeout", "out", "test")


@click.command("result")
@click.argument("network_path", metavar="NETWORK")
@study_option
@click.option("--id", "member", help="The member whose key to use, and whose agent to ask first.")
@click.option("--wait", is_flag=True, help="Wait until the study has ended.")
@network_options(only=RESULT_OPTIONS)
@click.option("--model", metavar="MODULE:FACTORY", help="The code of your own model, for --test.")
@insecure_option
@json_option
def command(
    network_path: str,
    study: str,
    member: str | None,
    wait: bool,
    model: str | None,
    insecure: bool | None,
    as_json: bool,
    **options: str | None,
) -> None:
    """Fetch a study's result from the agents that answer. With --out, write what `run` writes."""
    from peer.api.studies import connect

    own = {key: value for key, value in options.items() if value is not None}
    check_folder(own)
    studies = connect(network_path, member, insecure=bool(insecure))
    fetch(studies, study, wait, as_json, own | {"code": model})


def check_folder(options: Mapping[str, Any]) -> None:
    from peer.study.results import refuse_foreign

    if out := parse(options).run.out:
        refuse_foreign(out)


def fetch(
    studies: Studies, study: str, wait: bool, as_json: bool, options: Mapping[str, Any]
) -> None:
    from peer.cli.learning import conclude
    from peer.report.folder import save_run
    from peer.report.terminal import printable
    from peer.study.results import claim_folder

    outcome, history = studies.outcome(study, wait, **options)
    for note in outcome.plan.notes:
        click.echo(printable(note), err=True)
    if out := outcome.plan.run.out:
        claim_folder(outcome.plan, out)
        save_run(outcome, history, out)
    conclude(outcome, as_json)
