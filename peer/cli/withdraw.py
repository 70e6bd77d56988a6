import asyncio

import click

from peer.cli.options import insecure_option, live_network, study_option


@click.command("withdraw")
@click.argument("network_path", metavar="NETWORK")
@click.option("--id", "name", required=True, help="The agent whose site withdraws.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@study_option
@insecure_option
def command(network_path: str, name: str, yes: bool, study: str, insecure: bool | None) -> None:
    """Take a site's rows out of every posterior. Its agent goes on relaying for the others."""
    from peer.runtime.client import Client

    client = Client(live_network(network_path, insecure), name, study)
    click.echo(
        f"The totals with and without {name} differ by its own sums, so every member can work "
        "those out. If they were masked and are of few rows or rare values, that can show a row.",
        err=True,
    )
    if not yes:
        click.confirm(f"{name} can never add rows to this study again. Go on?", abort=True)
    asyncio.run(client.withdraw())
    click.echo(f"{name} has withdrawn. Keep it running until `baygo status` says complete.")
