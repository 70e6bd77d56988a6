from __future__ import annotations

import asyncio
import json
import sys
import time
from functools import partial
from typing import TYPE_CHECKING

import click

from peer.cli.options import insecure_option, json_option, live_network, study_option
from peer.errors import BaygoError
from peer.study.files import read_settings
from peer.study.study import FOUNDING

if TYPE_CHECKING:
    from peer.membership.network import Network
    from peer.runtime.health import Health

_MOST_CALLS_AT_ONCE = 64
_WATCH_SECONDS = 2


@click.command("status")
@click.argument("network_path", metavar="NETWORK")
@click.option("--watch", is_flag=True, help=f"Ask again every {_WATCH_SECONDS} s, until Ctrl-C.")
@study_option
@json_option
@insecure_option
def command(
    network_path: str, watch: bool, study: str, as_json: bool, insecure: bool | None
) -> None:
    """Ask the agents of NETWORK how they stand. Exit with 1, and say why, unless all is well.

    With an agent's credentials in place of the operator's, only that agent is asked.
    """
    network, target = (
        live_network(network_path, insecure),
        read_settings(network_path).schema.target,
    )
    if study != FOUNDING:
        network, target = asyncio.run(_of_study(network, study))
    while True:
        network, health = asyncio.run(_examine(network, study))
        if watch and not as_json:
            click.clear()  # only a terminal
            click.echo(time.strftime("At %H:%M:%S:"))
        _show(health, network, target, as_json)
        if not watch:
            sys.exit(bool(health.reasons))
        time.sleep(_WATCH_SECONDS)


def _show(health: Health, network: Network, target: str | None, as_json: bool) -> None:
    from peer.runtime.health import versions_of

    unasked = sorted(network.members.keys() - set(_callable(network)))
    if as_json:
        reports = health.reports.values()
        whole = {
            "complete": not health.reasons,
            "reasons": health.reasons,
            "bytes": sum(each.bytes for each in reports),
            "down": health.down,
            "not_asked": unasked,
            "versions": {
                name: {"software": software, "list": version}
                for name, (software, version) in versions_of(health.reports).items()
            },
            "agents": [json.loads(each.to_json()) | {"bytes": each.bytes} for each in reports],
        }
        click.echo(json.dumps(whole))
    else:
        _print(health, network, unasked, target)


async def _of_study(network: Network, study: str) -> tuple[Network, str | None]:
    """The network of the members that run it, and its target."""
    from peer.runtime.study_client import StudyClient

    client = StudyClient(network)
    network, dossier = await client.newest_network(), await client.dossier(study)
    state, why = dossier.state(network.removed)
    if state in ("failed", "stopped") or (state == "waiting" and not dossier.progress):
        raise BaygoError(f"the study {study} does not run. It is {state} {why}".strip())
    links = dossier.agreement(network.removed).links
    members = {name: each for name, each in network.members.items() if name in links}
    return network.with_members(members), dossier.submission.settings.schema.target


async def _examine(network: Network, study: str) -> tuple[Network, Health]:
    """By the newest list of members, which may be an agent's and not the file's."""
    from peer.limits import reserve_descriptors
    from peer.membership.member_list import list_in, trusting
    from peer.membership.signing import NO_KEYS
    from peer.runtime.client import Client, statuses
    from peer.runtime.health import examine
    from peer.runtime.transport import require_grpc_threads

    asked = _callable(network)
    at_once = reserve_descriptors(1, "status", wanted=_MOST_CALLS_AT_ONCE)
    require_grpc_threads()
    version = listed.version if (listed := list_in(network, NO_KEYS)) else 0
    revoked = {holder.agent for holder in trusting(NO_KEYS, listed).revoked()}
    ask = partial(statuses, network, asked, at_once, study)
    # Members start with the first list, unless that is the removal from a network of format 1.
    least = 0 if network.removed else 1
    health = await examine(
        ask, network.members, list_version=version, revoked=revoked, least_version=least
    )
    ahead = max(health.reports.values(), key=lambda each: each.list_version, default=None)
    if study != FOUNDING or ahead is None or ahead.list_version <= version:
        return network, health
    newer = await Client(network, ahead.id).newest_network()
    return (network, health) if newer is network else await _examine(newer, study)


def _callable(network: Network) -> list[str]:
    """The members that listen, and that the credentials at hand may call."""
    from peer.membership.credentials import OPERATOR, Identity, Role

    allowed, folder = list(network.members), network.credentials
    if not network.insecure and not OPERATOR.has_key_in(folder):
        allowed = [name for name in allowed if Identity(Role.AGENT, name).has_key_in(folder)]
    if not allowed:
        raise BaygoError(f"status needs operator.key, or a member's key, in {network.credentials}")
    if listening := [name for name in allowed if network.members[name].bind]:
        return listening
    raise BaygoError(f"{allowed[0]} has no address, so it cannot be asked: its log says how it is")


def _version_lines(health: Health) -> list[str]:
    from peer.runtime.health import versions_of

    groups: dict[tuple[str, int], list[str]] = {}
    for name, versions in sorted(versions_of(health.reports).items()):
        groups.setdefault(versions, []).append(name)
    return [
        f"BayGO {software}, {f'list version {version}' if version else 'no signed list'}: "
        f"{', '.join(names)}."
        for (software, version), names in groups.items()
    ]


def _print(health: Health, network: Network, unasked: list[str], target: str | None) -> None:
    from peer.report.learning import measures_sentence
    from peer.report.terminal import console, contrast_sentence, printable, reports_table, table

    out, lines = console(), measures_sentence(health.reports.values())
    if silent := [name for name in unasked if not network.members[name].bind]:
        lines.append(f"Not asked, since they do not listen: {', '.join(silent)}.")
    if others := [name for name in unasked if network.members[name].bind]:
        lines.append(f"Not asked, which takes the operator's credentials: {', '.join(others)}.")
    lines += _version_lines(health)
    for report in health.reports.values():
        lines += [f"{report.id} left out {n:,} rows: {why}." for why, n in report.left_out.items()]
        seen = report.neighbours.items()
        lines += [each.problem for name, each in seen if each.problem and name not in health.down]
        lines += [f"Note: {note}." for note in report.notes]
    if health.reports:
        out.print(reports_table(health.reports, len(network.members)), "")
        best = min(health.reports.values(), key=lambda report: len(report.missing))
        if rows := [
            [name, *(f"{v:.6g}" if v is not None else "-" for v in each.values())]
            for name, each in best.coefficients.items()
        ]:
            out.print(table([f"coefficient at {best.id}", "mean", "sd"], rows), "")
            lines[:0] = contrast_sentence(target, best.contrast)
    healthy = "Complete, with new rows still spreading." if health.streaming else "Complete."
    if others:
        healthy = f"Complete, as far as {', '.join(health.reports)} can see."
    lines = [line for line in dict.fromkeys(lines) if line not in health.reasons]
    for line in (*lines, *health.reasons, "Not complete." if health.reasons else healthy):
        out.print(printable(line), soft_wrap=True)
