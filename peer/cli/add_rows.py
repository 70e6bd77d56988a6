import asyncio
import time
from contextlib import suppress

import click

from peer.cli.options import insecure_option, live_network, study_option, table_options
from peer.errors import BaygoError

_LOOKS, _PAUSE_SECONDS = 5, 0.3


@click.command("add-rows")
@click.argument("network_path", metavar="NETWORK")
@click.argument("data")
@click.option("--id", "name", required=True, help="The agent whose site the rows are from.")
@click.option("--batch", help="A name for these rows. Default: a hash of them.")
@table_options
@study_option
@insecure_option
def command(
    network_path: str,
    data: str,
    name: str,
    batch: str | None,
    study: str,
    insecure: bool | None,
    **reading: str | None,
) -> None:
    """Send the rows of the table DATA to a running agent, which keeps them on its disk.

    The same batch is never counted twice, so it is safe to run this again.
    """
    from peer.data.shards import digest
    from peer.data.sources import read_own_rows
    from peer.runtime.client import Client

    client = Client(live_network(network_path, insecure), name, study)
    columns = asyncio.run(client.columns())
    rows, left_out = read_own_rows(data, columns.for_another_table(**reading), name)
    added = asyncio.run(client.add_rows(rows, batch or digest(rows), sum(left_out.values())))
    counts = {"that it had already": len(rows) - added, **left_out}
    others = ", ".join(f"{count:,} {why}" for why, count in counts.items() if count)
    click.echo(f"{name} stored {added:,} rows." + (f" Left out: {others}." if others else ""))
    # These rows may clear a problem that the agent reports, so it is given a moment.
    with suppress(BaygoError):
        for _ in range(_LOOKS):
            if not (problems := asyncio.run(client.status()).problems):
                return
            time.sleep(_PAUSE_SECONDS)
        for problem in problems:
            click.echo(f"The result is not complete: {problem.removesuffix('.')}.", err=True)
