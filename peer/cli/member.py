from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from peer.data.values import first_few
from peer.membership.authority import VALID_DAYS, Authority
from peer.membership.credentials import Identity, Role
from peer.membership.joining import fingerprint, read_request
from peer.membership.member_list import MemberList, checked_list_in
from peer.membership.signing import Keyring
from peer.provision import folder
from peer.provision.signed_list import Courier
from peer.study.files import network_file, read_network

_network = click.argument("path", metavar="NETWORK", type=click.Path(path_type=Path))
_days = click.option(
    "--days", type=click.IntRange(1, 7000), help=f"Validity. Default: {VALID_DAYS}."
)


@click.group("member")
def command() -> None:
    """Change who is in a network. The authority signs the list, and the agents pass it on."""


@command.command()
@_network
@click.argument("name", metavar="ID")
@click.option("--neighbours", metavar="A,B", help="The members that it links to.")
@click.option("--address", metavar="HOST:PORT", help="Without one it dials, and does not listen.")
@click.option("--metrics", metavar="HOST:PORT", help="Where it serves /metrics.")
@click.option("--data", help="Its site's file.")
@click.option("--request", type=click.Path(path_type=Path), help="What `baygo join` wrote there.")
@_days
def add(
    path: Path, name: str, request: Path | None, days: int | None, **changes: str | None
) -> None:
    """Add a member, or change one.

    An existing member's key is replaced if there is no change, or with --request or --days.
    """
    given = {key: value for key, value in changes.items() if value is not None}
    cleared = {key: None for key in ("address", "metrics") if changes[key] == ""}
    identity = Identity(Role.AGENT, name)
    public_key = read_request(request, identity) if request else None
    with _changing(path) as file:
        is_new, has_new_key = folder.add_member(file, name, given | cleared, days, public_key)
        certificate, key = identity.files(folder.credentials_of(read_network(file)))
        own = f"{certificate}" if public_key else f"{certificate} and {key.name}"
        if public_key:
            click.echo(f"The request is for the key {fingerprint(public_key)}.")
        if is_new:
            click.echo(f"Added {name}. It needs {file}, authority.crt, {own}.")
        elif has_new_key:
            click.echo(f"Renewed {name}, and its old key is shut out. Restart it with {own}.")
        else:
            click.echo(f"Changed {name}. It keeps its key.")


@command.command()
@_network
@click.argument("name", metavar="ID")
def remove(path: Path, name: str) -> None:
    """Remove a member for good. Its rows leave every posterior of a small model."""
    with _changing(path) as file:
        for one, other in folder.remove_member(file, name):
            click.echo(f"Linked {one} and {other}, to keep the graph in one piece.")
        click.echo(f"Removed {name}.")


@command.command()
@_network
@click.argument("name", metavar="ID")
@click.option("--client", is_flag=True, help="Mean the client, if a member has the same name.")
def revoke(path: Path, name: str, client: bool) -> None:
    """Cancel the key of a member, of `operator` or of `predictor`. A site keeps its id and rows."""
    with _changing(path) as file:
        holder = folder.revoke(file, name, client)
        how = "add" if holder.agent else "client"
        click.echo(f"Revoked the key of {holder}. `baygo member {how}` gives it a new one.")


@command.command()
@_network
@click.argument("role", type=click.Choice([Role.OPERATOR.value, Role.PREDICTOR.value]))
@_days
def client(path: Path, role: str, days: int | None) -> None:
    """Replace the key and certificate of the operator or of the prediction client."""
    with _changing(path) as file:
        folder.renew_client(file, Role(role), days or VALID_DAYS)
        click.echo(f"Renewed the {role}'s certificate, and its old key is shut out.")


@command.command()
@_network
def sync(path: Path) -> None:
    """Sign the members, addresses and links as NETWORK has them, and hand the list out again."""
    with _changing(path) as file:
        folder.sign_file(file)


@command.command()
@_network
def authority(path: Path) -> None:
    """Renew authority.crt with its own key. All certificates stay valid, under old and new."""
    folder.renew_authority(network_file(path))
    click.echo("Renewed authority.crt. Sites may take the new file whenever it suits them.")


@contextmanager
def _changing(path: Path) -> Iterator[Path]:
    """Brings the file up to date before a change, and hands out the new list after it."""
    file = network_file(path)
    network = read_network(file)
    credentials = Authority(folder.credentials_of(network)).courier()
    keyring = Keyring(network.name, None if network.insecure else credentials)
    checked_list_in(network, keyring)
    if newer := Courier(network, keyring).newer_list():
        folder.take_list(file, newer)
        click.echo(f"{file} was out of date, and took version {newer.version} from an agent.")
    before = read_network(file)
    yield file
    after = read_network(file)
    listed = checked_list_in(after, keyring)
    assert listed is not None
    # A member that is leaving is told too, so that an honest device stops.
    called = before.with_members(after.members | before.members)
    taken = Courier(called, keyring).hand_out(listed)
    _tell(listed.version, taken, MemberList.read(listed))


def _tell(version: int, taken: Collection[str], listed: MemberList) -> None:
    keyless = {holder.agent for holder, certificate in listed.trusted.items() if not certificate}
    if not (reached := [name for name in taken if name not in keyless]):
        click.echo(
            f"No agent has taken version {version} of the list, so a running network goes on as "
            "before. It spreads from any agent that reads this file, or run `baygo member sync`.",
            err=True,
        )
        return
    click.echo(f"Version {version} of the list is at {first_few(reached, 10)}.")
    if others := sorted(listed.members.keys() - {*reached, *keyless}):
        click.echo(f"It reaches {first_few(others, 10)} through them: `baygo status` shows when.")
