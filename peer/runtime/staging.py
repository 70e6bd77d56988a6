"""Lays out a run on this machine as separate sites would: a file of rows and a key for each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from peer.data.rows import Site
from peer.data.shards import write_site
from peer.membership.authority import issue_network
from peer.membership.credentials import Identity, authority_files
from peer.membership.members import is_loopback
from peer.runtime.ports import free_addresses
from peer.storage import file_name
from peer.study.files import FILE_NAME, read_settings, write_settings
from peer.study.plan import Plan
from peer.study.settings import Settings


@dataclass(frozen=True)
class Staged:
    """What all agents share, checked once here and not again by each."""

    file: Path
    settings: Settings  # as read from `file`
    certificates: Mapping[Identity, bytes]  # those just issued, in DER


def stage(plan: Plan, folder: Path) -> Staged:
    """`folder` is private, and goes when the run ends."""
    network, addresses = plan.network, free_addresses()
    # In a file that gives addresses, a member without one is meant not to listen.
    addressed = any(member.address for member in network.members.values())
    members = {}
    for name, member in network.members.items():
        write_site(plan.sites[name], rows := folder / file_name(name, "rows-{}.safetensors"))
        local = member.address is not None and is_loopback(member.address)
        address = member.address if local or (addressed and not member.address) else next(addresses)
        changes = {"data": (str(rows),), "address": address, "state": None}
        members[name] = member.model_copy(
            update=changes | ({} if local else {"listen": None, "metrics": None})
        )
    test = None
    if plan.test is not None:
        write_site(Site("test", plan.test), test := folder / "test.safetensors")
    credentials, certificates = network.credentials, {}
    if not network.insecure and not (credentials and authority_files(credentials)[0].exists()):
        certificates = issue_network(credentials := folder / "credentials", members, durable=False)
    # Each agent's file holds all that is its own.
    staged = dict.fromkeys(plan.study.algorithm.private) | {"data": (), "follow": False, "feed": 0}
    staged |= {"members": members, "credentials": credentials, "test": test and str(test)}
    staged |= {"signed_list": None}  # for one run, the file says who is a member
    write_settings(plan.spelt_out() | staged, file := folder / FILE_NAME)
    return Staged(file, read_settings(file), certificates)
