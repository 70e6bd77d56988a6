"""Credentials that a Compose project makes for itself, each holder's in a volume of its own."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from peer.errors import BaygoError
from peer.membership.authority import Authority
from peer.membership.credentials import (
    REMINDER_DAYS,
    Credentials,
    Identity,
    Role,
    authority_files,
    der,
)
from peer.membership.member_list import LIST_FILE
from peer.membership.network import Network
from peer.provision.signed_list import sign_into_folder
from peer.storage import write_atomically


def holders(members: Iterable[str]) -> dict[str, Identity]:
    """By the name of the folder that each one's volume is mounted on."""
    agents = {str(n): Identity(Role.AGENT, agent) for n, agent in enumerate(members, start=1)}
    return {"operator": Identity(Role.OPERATOR), **agents}


def issue_missing(network: Network, top: Path) -> list[Identity]:
    """Returns those who had no usable credentials, or ones near their end.

    Each holder also gets the signed list of the linked network.
    """
    home = top / "authority"
    certificate = authority_files(home)[0]
    authority = Authority(home) if certificate.exists() else Authority.create(home)
    issued, certificates = [], {}
    for name, identity in holders(network.members).items():
        if _will_last(folder := top / name, identity, certificate.read_bytes()):
            continue
        authority.issue(identity)
        folder.mkdir(mode=0o700, exist_ok=True)
        for path in (certificate, *identity.files(home)):
            write_atomically(folder / path.name, path.read_bytes())
        for path in identity.files(home):
            path.unlink()
        issued.append(identity)
    for name, identity in holders(network.members).items():
        certificates[identity] = der(identity.files(top / name)[0].read_bytes())
    listed = sign_into_folder(network, home, certificates)
    for name in holders(network.members):
        write_atomically(top / name / LIST_FILE, listed.encode())
    return issued


def _will_last(folder: Path, identity: Identity, authority: bytes) -> bool:
    try:
        held = Credentials.load(folder, identity)
    except BaygoError:
        return False
    left = held.expires - datetime.now(UTC)
    return held.authority == authority and left > timedelta(days=REMINDER_DAYS)
