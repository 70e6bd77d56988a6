from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from peer.cli.options import SectionedCommand, insecure_option, json_option, network_options
from peer.cli.result import RESULT_OPTIONS, check_folder, fetch
from peer.options import flag
from peer.study.settings import groups
from peer.study.submission import SITES_OWN

if TYPE_CHECKING:
    from peer.api.studies import Studies

_OF_STUDY = {key for _, keys in groups() for key in keys} - SITES_OWN | {"graph", *RESULT_OPTIONS}


@click.group("study")
def command() -> None:
    """Put questions to a running network, and decide which ones a site answers."""


def _on_network(function: Callable[..., None]) -> Callable[..., None]:
    help = "The member whose key to use. Default: the operator, or the only member with a key here."
    function = insecure_option(click.option("--id", "member", help=help)(function))
    return click.argument("network_path", metavar="NETWORK")(function)


def _connect(network_path: str, member: str | None, insecure: bool | None) -> Studies:
    from peer.api.studies import connect

    return connect(network_path, member, insecure=bool(insecure))


def _say(lines: Iterable[str]) -> None:
    from peer.report.terminal import printable

    for line in lines:
        click.echo(printable(line))


@command.command("submit", cls=SectionedCommand)
@_on_network
@click.option("--name", required=True, help="The study's name.")
@click.option("--sites", default="", metavar="A,B", help="Who takes part. Default: all that can.")
@click.option(
    "--data-set",
    "--data",
    "data_set",
    metavar="NAME",
    help="As the sites name it. Default: each site's only one.",
)
@click.option("--wait", is_flag=True, help="Wait for the result, as --out and --test also do.")
@network_options(only=_OF_STUDY)
@json_option
def submit(
    network_path: str,
    member: str | None,
    insecure: bool | None,
    name: str,
    wait: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Sign a study and hand it to any agent. Each site then approves it, or rejects it.

    The options are those of `run`. Tables that they name are read here, and travel as values.
    """
    own = {key: value for key in RESULT_OPTIONS if (value := options.pop(key)) is not None}
    studies = _connect(network_path, member, insecure)
    check_folder(own)
    reference = studies.submit(name, **options)
    if wait or own.keys() - {"timeout"}:
        click.echo(f"Submitted {name}. Waiting for the sites.", err=True)
        fetch(studies, reference, True, as_json, own)
    elif as_json:
        click.echo(json.dumps(studies.show(reference)))
    else:
        click.echo(
            f"Submitted {name}. `baygo study show {network_path} {name}` says how it stands."
        )


@command.command("list")
@_on_network
@json_option
def list_(as_json: bool, **network: Any) -> None:
    """Show each study and how it stands."""
    from peer.report.terminal import console, table

    found = _connect(**network).list()
    if as_json:
        click.echo(json.dumps({"studies": found}))
    elif not found:
        click.echo("No study has been submitted.")
    else:
        rows = [
            [s["name"], s["hash"][:12], s["submitter"], f"{s['state']} {s['why']:.60}".strip()]
            for s in found
        ]
        console().print(table(["study", "hash", "submitter", "state"], rows))
        _say(_renewal(found))


def _renewal(studies: Iterable[dict[str, Any]]) -> list[str]:
    names = ", ".join(each["name"] for each in studies if each["needs_renewal"])
    return [
        f"Signed with a key that no longer counts, and so passed on no more: {names}. If that was "
        "no thief's doing, its signer runs `baygo study renew`."
    ] * bool(names)


@command.command("show")
@_on_network
@click.argument("name")
@json_option
def show(name: str, as_json: bool, **network: Any) -> None:
    """Say what the study asks, what would leave a site, and who has approved."""
    study = _connect(**network).show(name)
    if as_json:
        click.echo(json.dumps(study))
        return
    options = (
        f"  {flag(key)} {value if isinstance(value, str) else json.dumps(value)}"
        for key, value in study["options"].items()
    )
    _say(
        [
            f"{study['name']}@{study['hash'][:12]}, from {study['submitter']} at "
            f"{study['submitted']}: {study['state']} {study['why']}".strip(),
            f"On the data set {study['data_set'] or 'that each site offers by default'}, with",
            *options,
            "What leaves a site that approves:",
            *(f"  {line}" for line in study["leaves"]),
            "The sites:",
            *(f"  {site}: {state}" for site, state in study["sites"].items()),
            *([f"At this site: {study['problem']}"] if study["problem"] else []),
            *_renewal([study]),
        ]
    )


@command.command("approve")
@_on_network
@click.argument("name")
def approve(name: str, **network: Any) -> None:
    """Let the study use this site's rows. It takes the site's own key."""
    (studies := _connect(**network)).approve(name)
    _say([f"{studies.client.me.agent} has approved {name}."])


@command.command("reject")
@_on_network
@click.argument("name")
@click.option("--reason", default="", help="For the submitter. Every member can read it.")
def reject(name: str, reason: str, **network: Any) -> None:
    """Keep this site's rows out of the study, for good. The other sites go on."""
    (studies := _connect(**network)).reject(name, reason)
    _say([f"{studies.client.me.agent} has rejected {name}."])


@command.command("stop")
@_on_network
@click.argument("name")
def stop(name: str, **network: Any) -> None:
    """End the study at every site. Its result stays, and its name is free again."""
    _connect(**network).stop(name)
    _say([f"Stopped {name}."])


@command.command("renew")
@_on_network
@click.argument("names", nargs=-1, required=True)
def renew(names: tuple[str, ...], **network: Any) -> None:
    """Sign studies, and their stops, again with a new key. Their approvals stand."""
    studies = _connect(**network)
    for name in names:
        studies.renew(name)
        _say([f"Renewed {name}."])
