import logging
import os
import signal
from pathlib import Path

import click

from peer.cli.options import insecure_option
from peer.errors import BaygoError
from peer.study.files import network_file, read_settings
from peer.study.settings import with_member
from peer.study.submission import NAME


@click.command("agent")
@click.argument("network_path", metavar="NETWORK", type=click.Path(path_type=Path))
@click.option("--id", "name", required=True, help="Which member this is.")
@click.option(
    "--data",
    "files",
    multiple=True,
    metavar="[NAME=]FILE",
    help="A data set that this site offers. One without a name replaces its file in NETWORK.",
)
@click.option(
    "--approve",
    default="manual",
    metavar="manual|all|FILE",
    help="Which studies need no `baygo study approve`: none (the default), all, or those that the "
    "rules in FILE allow.",
)
@click.option(
    "--allow-module",
    "modules",
    multiple=True,
    metavar="MODULE:FACTORY",
    help="Code that an approved study may run here.",
)
@click.option("--state", help="The folder for checkpoints. Default: state/ID beside NETWORK.")
@click.option("--credentials", help="The folder with this agent's key. Default: beside NETWORK.")
@click.option("--listen", metavar="HOST:PORT", help="Where to listen, if not at its address.")
@click.option("--metrics", metavar="HOST:PORT", help="Where to serve /metrics.")
@click.option("--follow", is_flag=True, default=None, help="Go on reading the file as it grows.")
@click.option(
    "--min-rows",
    type=click.IntRange(1),
    help="This site's floor, which a study can only raise; 1 turns its guard off. Default: 3.",
)
@click.option(
    "--privacy",
    type=click.Choice(["open", "masked"], case_sensitive=False),
    help="With masked, this site takes part in no open study.",
)
@click.option(
    "--used-rows",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the site remembers its studies' rows: one folder for all its networks. "
    "Default: the state folder.",
)
@insecure_option
def command(
    network_path: Path,
    name: str,
    files: tuple[str, ...],
    approve: str,
    modules: tuple[str, ...],
    credentials: str | None,
    follow: bool | None,
    min_rows: int | None,
    privacy: str | None,
    used_rows: Path | None,
    insecure: bool | None,
    **own: str | None,
) -> None:
    """Run one agent until Ctrl-C or SIGTERM."""
    from peer.runtime.agent import Agent
    from peer.runtime.process import prepare, save_result, serve, state_folder, watch_file
    from peer.study.floor import Floor
    from peer.study.offer import UNNAMED, SiteOffer
    from peer.study.policy import Policy
    from peer.study.used_rows import UsedRows

    log = logging.getLogger("peer")
    log.setLevel(logging.INFO)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z", force=True
    )
    path, data_sets = network_file(network_path), _data_sets(files, UNNAMED)
    own["data"] = data_sets.pop(UNNAMED, None)
    options = {"credentials": credentials, "follow": follow, "insecure": insecure}
    settings = read_settings(path, {key: value for key, value in options.items() if value})
    if name in (network := settings.network).members:
        network = with_member(network, name, {key: value for key, value in own.items() if value})
        settings = settings.with_network(network)
    state = state_folder(settings, path, name)
    floor = Floor(min_rows, privacy)
    memory = UsedRows(used_rows, f"{name} in {network.name}") if used_rows else UsedRows(state)
    offer = SiteOffer(name, settings, data_sets, Policy.named(approve), modules, floor, memory)
    make, plan = prepare(offer, state)

    async def announce_and_watch(agent: Agent) -> None:
        for note in plan.notes if plan else ():
            log.info(note)
        place = network.members[name].bind
        how = f"listens on {place}" if place else "only dials"
        security = "in plaintext" if network.insecure else "with mutual TLS"
        log.info("%s %s %s; metrics at %s", name, how, security, agent.report().metrics)
        offered = ", ".join(offer.names) or "no data"
        log.info("%s offers %s to studies, with %s", name, offered, offer.policy.name)
        if plan and plan.study.rounds:
            agent.spawn(save_result(agent, state))
        await watch_file(agent, path)

    serve(make, announce_and_watch, (signal.SIGINT, signal.SIGTERM))


def _data_sets(files: tuple[str, ...], unnamed: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for given in files:
        name, _, path = given.partition("=")
        # A file's own name may contain "=".
        if not (path and NAME.fullmatch(name)) or os.path.exists(given):
            name, path = unnamed, given
        if name in found:
            raise BaygoError(f"--data gives the data set {name} twice: name each, as NAME=FILE")
        found[name] = os.path.expanduser(path)
    return found
