import asyncio

import click

from peer.cli.options import insecure_option, live_network


@click.command("add-rows")
@click.argument("network_path", metavar="NETWORK")
@click.argument("data")
@click.option("--id", "name", required=True, help="The agent whose site the rows are from.")
@click.option("--batch", help="A name for these rows. Default: a hash of them.")
@insecure_option
def command(
    network_path: str, data: str, name: str, batch: str | None, insecure: bool | None
) -> None:
    """Send the rows of the table DATA to a running agent, which keeps them on its disk.

    The same batch is never counted twice, so it is safe to run this again.
    """
    from peer.data.shards import digest
    from peer.data.sources import read_rows
    from peer.runtime.client import Client

    client = Client(live_network(network_path, insecure), name)
    rows, usable = read_rows(data, asyncio.run(client.columns()))
    added = asyncio.run(client.add_rows(rows, batch or digest(rows)))
    counts = {"it had already": len(rows) - added, "with a missing value": len(usable) - len(rows)}
    others = "".join(f"; {count:,} {why} were left out" for why, count in counts.items() if count)
    click.echo(f"{name} stored {added:,} rows{others}.")
