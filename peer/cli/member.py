from pathlib import Path

import click

from peer.membership.credentials import VALID_DAYS, Role
from peer.provision.folder import add_member, remove_member, renew_authority, renew_client
from peer.study.files import network_file

_network = click.argument("path", metavar="NETWORK", type=click.Path(path_type=Path))
_days = click.option(
    "--days", type=click.IntRange(1, 7000), default=VALID_DAYS, show_default=True, help="Validity."
)


@click.group("member")
def command() -> None:
    """Change who is in a network. Running agents apply the change when their file changes."""


@command.command()
@_network
@click.argument("name", metavar="ID")
@click.option("--neighbours", metavar="A,B", help="The members that it links to.")
@click.option("--address", metavar="HOST:PORT", help="Without one it dials, and does not listen.")
@click.option("--metrics", metavar="HOST:PORT", help="Where it serves /metrics.")
@click.option("--data", help="Its site's file.")
@_days
def add(path: Path, name: str, days: int, **changes: str | None) -> None:
    """Add a member and issue its certificate. For an existing member, renew the certificate."""
    given: dict[str, str | None] = {
        key: value for key, value in changes.items() if value is not None
    }
    given |= {key: None for key in ("address", "metrics") if changes[key] == ""}
    if add_member(network_file(path), name, given, days):
        click.echo(f"Added {name}. Every member needs the new network file.")
    else:
        click.echo(f"Renewed {name}. Restart it with its new certificate and key.")
        if given:
            click.echo("Every member needs the new network file.")


@command.command()
@_network
@click.argument("name", metavar="ID")
def remove(path: Path, name: str) -> None:
    """Remove a member for good. Its rows leave every posterior of a small model."""
    for one, other in remove_member(network_file(path), name):
        click.echo(f"Linked {one} and {other}, to keep the graph in one piece.")
    click.echo(f"Removed {name}. Every member needs the new network file.")


@command.command()
@_network
@click.argument("role", type=click.Choice([Role.OPERATOR.value, Role.PREDICTOR.value]))
@_days
def client(path: Path, role: str, days: int) -> None:
    """Renew the certificate of the operator or of the prediction client."""
    renew_client(network_file(path), Role(role), days)
    click.echo(f"Renewed the {role}'s certificate.")


@command.command()
@_network
def authority(path: Path) -> None:
    """Renew authority.crt with its own key. All certificates stay valid, under old and new."""
    renew_authority(network_file(path))
    click.echo("Renewed authority.crt. Sites may take the new file whenever it suits them.")
