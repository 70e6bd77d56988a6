import json
import shlex
from pathlib import Path
from typing import Any

import click

from peer.cli.options import SectionedCommand, json_option, network_options, settings_from
from peer.errors import BaygoError
from peer.study.files import FILE_NAME


@click.command("init", cls=SectionedCommand)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("data", nargs=-1)
@click.option(
    "--address",
    "addresses",
    multiple=True,
    metavar="ID=HOST:PORT",
    help="Where a member is dialled; ID= for one that cannot listen. Default: this machine.",
)
@network_options()
@json_option
def command(
    folder: Path, data: tuple[str, ...], addresses: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Write FOLDER/network.toml, and credentials for each member, an operator and a predictor.

    DATA is as for `run`. Without it, each site names its file with `baygo agent --data`.
    """
    from peer.provision.folder import create
    from peer.report.progress import reading_bar

    if odd := [each for each in addresses if "=" not in each]:
        raise BaygoError(f"--address takes ID=HOST:PORT, not {odd[0]!r}")
    given = {name: address for name, _, address in (each.rpartition("=") for each in addresses)}
    if len(given) < len(addresses):
        raise BaygoError("--address names a member twice")
    with reading_bar():
        settings, notes = create(settings_from(data, options), folder, given)
    for note in notes:
        click.echo(note, err=True)
    path, members = folder / FILE_NAME, list(settings.network.members)
    if as_json:
        click.echo(json.dumps({"network": str(path), "members": members}))
    else:
        click.echo(f"Wrote {path} and credentials for {len(members)} members. Start each with")
        has_data = settings.sites.data or settings.network.members[members[0]].data
        floors = settings.network.members[members[0]].site_arguments
        start = shlex.join(["baygo", "agent", str(path), "--id", members[0], *floors])
        click.echo(f"  {start}{'' if has_data else ' --data FILE'}")
