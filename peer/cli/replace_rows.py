import asyncio
from pathlib import Path

import click

from peer.cli.options import insecure_option, live_network, study_option, table_options
from peer.storage import file_name
from peer.study.files import network_file, read_settings
from peer.study.study import FOUNDING


@click.command("replace-rows")
@click.argument("network_path", metavar="NETWORK")
@click.argument("data", required=False)
@click.option("--id", "name", required=True, help="The agent whose record is replaced.")
@click.option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    help="Leave the order in this state folder, for an agent that is stopped or does not listen.",
)
@click.option("--yes", is_flag=True, help="Do not ask first.")
@table_options
@study_option
@insecure_option
def command(
    network_path: str,
    data: str | None,
    name: str,
    state: Path | None,
    yes: bool,
    study: str,
    insecure: bool | None,
    **reading: str | None,
) -> None:
    """Make the rows that an agent now has its site's record, even if they are fewer.

    With DATA, that table takes the place of all its rows, and its stored batches are deleted.
    """
    from peer.data.formats.files import first_bytes
    from peer.data.sources import read_own_rows
    from peer.errors import BaygoError
    from peer.runtime.client import Client
    from peer.runtime.intake import request_replacement
    from peer.runtime.process import state_folder

    network = live_network(network_path, insecure)
    client = Client(network, name, study)
    if state is None and network.members[name].bind is None:
        state = state_folder(read_settings(network_path), network_file(network_path), name)
        if not state.is_dir():
            raise BaygoError(f"{name} does not listen: run this on its machine, with its --state")
    if state and study != FOUNDING:
        folders = state.glob(f"studies/{file_name(study.partition('@')[0])}-{'?' * 32}/*/")
        if (state := max(folders, key=lambda each: each.stat().st_mtime, default=None)) is None:
            raise BaygoError(f"the study {study} has not run in that state folder")
    if not yes:
        kept = f"not in {data}" if data else "that it no longer has"
        click.confirm(f"Rows of {name} {kept} will leave every posterior. Go on?", abort=True)
    if state:
        if data:
            first_bytes(path := Path(data).expanduser().absolute(), data)
        request_replacement(state, str(path) if data else None, reading)
        click.echo(f"{name} will replace its record as soon as it runs. See `baygo status`.")
        return
    given = None
    if data:
        given = read_own_rows(
            data, asyncio.run(client.columns()).for_another_table(**reading), name
        )
    count = asyncio.run(client.replace_rows(given[0] if given else None))
    others = ", ".join(f"{n:,} {why}" for why, n in (given[1] if given else {}).items())
    click.echo(f"{name} now has {count:,} rows." + (f" Left out: {others}." if others else ""))
