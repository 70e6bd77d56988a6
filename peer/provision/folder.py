"""A network's folder: its file, its credentials, and changes to its members."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from peer.errors import BaygoError
from peer.graph.topologies import reach
from peer.membership.authority import VALID_DAYS, Authority, issue_network
from peer.membership.credentials import Identity, Role
from peer.membership.documents import Document
from peer.membership.member_list import with_list
from peer.membership.members import Member
from peer.membership.network import Network
from peer.provision.signed_list import sign_list
from peer.storage import writing
from peer.study import privacy
from peer.study.examination import require_knots
from peer.study.files import FILE_NAME, read_network, read_settings, write_settings
from peer.study.floor import advice
from peer.study.plan import Plan, algorithm_of, plan_network
from peer.study.settings import Settings, with_member
from peer.totals.guard import DEFAULT_FLOOR

FIRST_PORT, FIRST_METRICS_PORT = 7701, 9701


def create(
    settings: Settings, folder: Path, addresses: Mapping[str, str]
) -> tuple[Settings, tuple[str, ...]]:
    """Writes the file and the credentials. Returns the settings, and notes on the data."""
    for path in (folder / FILE_NAME, folder / "credentials"):
        if path.exists():
            raise BaygoError(f"{path} exists already; `baygo member add` changes a network")
    named = settings.keys.get("name") or f"baygo-{secrets.token_hex(4)}"
    settings, plan = _settled(settings, list(addresses))
    network, least = settings.network, settings.learning.min_rows
    if strangers := sorted(addresses.keys() - network.members.keys()):
        raise BaygoError(f"--address names {strangers[0]}, which is not a member")
    for index, (name, member) in enumerate(list(network.members.items())):
        local = {
            "address": f"127.0.0.1:{FIRST_PORT + index}",
            "metrics": f"127.0.0.1:{FIRST_METRICS_PORT + index}",
            "min_rows": least if least and least < DEFAULT_FLOOR else None,
        }
        given = {"address": addresses[name] or None} if name in addresses else {}
        network = with_member(
            network, name, {**local, **member.model_dump(exclude_defaults=True), **given}
        )
    settings = settings.with_network(network) | {"name": named, "credentials": None}
    _check_addresses(network)
    try:
        issue_network(folder / "credentials", network.members)
        settings |= {"signed_list": None}
        settings |= {"signed_list": sign_list(settings.network, folder / "credentials")}
        write_settings(settings, folder / FILE_NAME)
    except OSError as error:
        raise BaygoError(f"cannot write to {folder}: {error.strerror}") from None
    return settings, (*(plan.notes if plan else ()), *guard_advice(settings, plan))


def settle(settings: Settings) -> tuple[Settings, tuple[str, ...]]:
    """Spells out what sites must agree on, from as much of the data as is at hand."""
    settings, plan = _settled(settings, ())
    return settings, plan.notes if plan else ()


def guard_advice(settings: Settings, plan: Plan | None) -> tuple[str, ...]:
    if plan is None:
        return advice(None, {}, settings.network)
    return advice(plan.study, plan.sites, settings.network)


def _settled(settings: Settings, named: Sequence[str]) -> tuple[Settings, Plan | None]:
    sites, network, has_column = settings.sites, settings.network, settings.schema.site is not None
    if not sites.data and not any(member.data for member in network.members.values()):
        require_knots(settings, algorithm_of(settings), settings.schema)
        linked = network.linked(settings.learning.seed, _ids(settings, named))
        chosen = privacy.resolve(settings, len(linked.members))
        return settings.with_network(linked) | {"agents": None, "privacy": chosen}, None
    plan = plan_network(settings, separate=True)
    members, pinned = dict(plan.network.members), dict[str, Any]()
    if len(sites.data) > 1 and not has_column:
        # One table a site: each member names its own, so no device needs the others'.
        for name, source in zip(plan.sites, sites.data, strict=False):
            members[name] = members[name].model_copy(update={"data": (source,)})
        pinned = {"members": members, "data": (), "agents": None}
    elif sites.data and not has_column and sites.agents is None:
        # So that a later member does not change who holds which rows.
        pinned = {"agents": tuple(name for name in plan.sites if not members[name].data)}

    return plan.spelt_out() | pinned | {"privacy": plan.study.privacy}, plan


def add_member(
    path: Path,
    name: str,
    changes: Mapping[str, Any],
    days: float | None,
    public_key: EllipticCurvePublicKey | None = None,
) -> tuple[bool, bool]:
    """Adds or changes a member. Returns whether it is new, and whether its certificate is.

    A member that only moves keeps its key, since a new one shuts the running agent out.
    """
    network = (settings := _spelt_out(path)).network
    if name in network.removed:
        raise BaygoError(f"{name} was removed for good, and can only return under a new id")
    authority, old = Authority(credentials_of(network)), network.members.get(name)
    if old is None and not changes.get("neighbours"):
        raise BaygoError(f"{name} is not a member yet, so it needs --neighbours")
    members = dict(network.members)
    if "neighbours" in changes:
        members = {other: _without(member, name) for other, member in members.items()}
    changed = with_member(network.with_members(members), name, changes)
    changed = changed.linked(settings.learning.seed)
    if changes:
        _check_addresses(changed)
    holder, keys = Identity(Role.AGENT, name), {}
    sign_list(changed, credentials_of(network))  # a trial, so that a refusal costs no key
    if old is None or not changes or days or public_key:
        keys[holder] = authority.issue(holder, days or VALID_DAYS, public_key)
    _rewrite(settings.with_network(changed), path, keys)
    return old is None, bool(keys)


def revoke(path: Path, name: str, is_client: bool = False) -> Identity:
    network = (settings := _spelt_out(path)).network
    if name in network.members and not is_client:
        holder = Identity(Role.AGENT, name)
    elif name in (Role.OPERATOR, Role.PREDICTOR):
        holder = Identity(Role(name))
    else:
        raise BaygoError(f"{name} is not among the members in {path}, nor operator or predictor")
    _rewrite(settings, path, {holder: b""})
    return holder


def sign_file(path: Path) -> None:
    settings = _spelt_out(path)
    _check_addresses(settings.network)
    _rewrite(settings, path)


def take_list(path: Path, newer: Document) -> None:
    """Rewrites the file as a list that has been checked has it."""
    settings = _spelt_out(path)
    _write(settings.with_network(with_list(settings.network, newer)), path)


def renew_client(path: Path, role: Role, days: float) -> None:
    network = (settings := _spelt_out(path)).network
    certificate = Authority(credentials_of(network)).issue(Identity(role), days)
    _rewrite(settings, path, {Identity(role): certificate})


def renew_authority(path: Path) -> None:
    Authority(credentials_of(read_settings(path).network)).renew()


def remove_member(path: Path, name: str) -> list[tuple[str, str]]:
    """Returns the edges that were added, between its neighbours, to keep the graph in one piece."""
    network = (settings := _spelt_out(path)).network
    if name not in network.members:
        raise BaygoError(f"{name} is not among the members in {path}")
    graph = {
        n: list(_without(each, name).neighbours or ())
        for n, each in network.members.items()
        if n != name
    }
    around = network.members[name].neighbours or ()
    # The new edges meet at one that listens, if any does.
    first, *others = sorted(around, key=lambda n: not network.members[n].address) or ("",)
    added = []
    for other in others:
        if other not in reach(graph, first):
            graph[first].append(other)
            graph[other].append(first)
            added.append((first, other))
    members = {
        n: network.members[n].model_copy(update={"neighbours": tuple(graph[n])}) for n in graph
    }
    edges = tuple(edge for edge in network.edges if name not in edge.between)
    settings |= {"members": members, "edges": edges, "removed": (*network.removed, name)}
    _rewrite(settings.with_network(settings.network.linked(settings.learning.seed)), path)
    return added


def _check_addresses(network: Network) -> None:
    """Refuses a network that could never be complete."""
    members = network.members
    holders: dict[str, str] = {}
    for name, member in members.items():
        if member.address and (first := holders.setdefault(member.address, name)) != name:
            raise BaygoError(f"{first} and {name} both have the address {member.address}")
    linkable = {
        name: [n for n in member.neighbours or () if member.address or members[n].address]
        for name, member in members.items()
    }
    start = next(iter(holders.values()), next(iter(members)))
    if apart := sorted(members.keys() - set(reach(linkable, start))):
        raise BaygoError(
            f"{apart[0]} could never link with {start} or through others: of two neighbours at "
            "least one needs an address"
        )


def _spelt_out(path: Path) -> Settings:
    settings, network = privacy.pinned(read_settings(path)), read_network(path)
    if settings.sites.data and settings.schema.site is None and settings.sites.agents is None:
        settings |= {"agents": tuple(n for n, each in network.members.items() if not each.data)}
    return settings.with_network(network.linked(settings.learning.seed))


def _rewrite(settings: Settings, path: Path, keys: Mapping[Identity, bytes] | None = None) -> None:
    network = settings.network
    _write(settings | {"signed_list": sign_list(network, credentials_of(network), keys)}, path)


def _write(settings: Settings, path: Path) -> None:
    beside = settings.network.credentials == path.parent / "credentials"
    with writing(path):
        write_settings(settings | {"credentials": None} if beside else settings, path)


def credentials_of(network: Network) -> Path:
    assert network.credentials is not None  # a file always has a default
    return network.credentials


def _ids(settings: Settings, named: Sequence[str]) -> Sequence[str]:
    if isinstance(agents := settings.sites.agents, int):
        return [f"a{number + 1}" for number in range(min(agents, 100_000))]
    if ids := agents or list(settings.network.members) or named:
        return ids
    raise BaygoError("name the data, or the members with --agents or --address")


def _without(member: Member, name: str) -> Member:
    neighbours = tuple(other for other in member.neighbours or () if other != name)
    return member.model_copy(update={"neighbours": neighbours})
