import shlex
from pathlib import Path

import click

from peer.errors import BaygoError
from peer.membership.credentials import Identity, Role
from peer.membership.joining import make_request
from peer.membership.members import check_id


@click.command("join")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--id", "name", required=True, help="Which member this device is to be.")
def command(folder: Path, name: str) -> None:
    """Make a key in FOLDER/credentials that never leaves this device, and a request to join."""
    try:
        request, fingerprint = make_request(folder, Identity(Role.AGENT, check_id(name)))
    except ValueError as error:
        raise BaygoError(str(error)) from None
    except OSError as error:
        raise BaygoError(f"cannot write to {folder}: {error.strerror}") from None
    click.echo(f"Wrote {request}, for the key {fingerprint}. It holds no secret.")
    click.echo("Send it to the network's operator, who runs")
    adding = shlex.join(["baygo", "member", "add", "NETWORK", name, "--request", request.name])
    click.echo(f"  {adding} --neighbours A,B [--address HOST:PORT]")
