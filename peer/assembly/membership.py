"""The physical graph that a network's settings describe, and each agent's place in it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from peer.algorithms.rule import Roster
from peer.config.members import Member, check_id
from peer.config.network import Network
from peer.data.side_tables import read_text_table
from peer.errors import BaygoError
from peer.graph.topologies import NAMES, Graph, from_edges, is_named, named_graph
from peer.membership.members import MOST_MEMBERS


def with_members(network: Network, ids: Sequence[str]) -> Network:
    """With a member for each id, and all their neighbours spelt out."""
    if not 0 < len(ids) <= MOST_MEMBERS:
        raise BaygoError(f"a network has from 1 to {MOST_MEMBERS:,} members, not {len(ids):,}")
    try:
        members = {check_id(name): network.members.get(name, Member()) for name in ids}
    except ValueError as error:
        raise BaygoError(str(error)) from None
    graph = _graph(network.changed(members=members))
    members = {
        name: each.model_copy(update={"neighbours": graph[name]}) for name, each in members.items()
    }
    return network.changed(members=members, graph=None)


def rosters(network: Network) -> dict[str, Roster]:
    """For a network that has been through `with_members`."""
    members, removed = tuple(sorted(network.members)), tuple(sorted(network.removed))
    return {
        name: Roster(name, member.neighbours or (), members, removed)
        for name, member in network.members.items()
    }


def _graph(network: Network) -> Graph:
    ids = list(network.members)
    listed = {name: each.neighbours for name, each in network.members.items()}
    if network.graph is None and any(others is not None for others in listed.values()):
        return from_edges(ids, ((name, other) for name in ids for other in listed[name] or ()))
    if network.graph is None or is_named(network.graph):
        return named_graph(network.graph, ids, network.seed)
    return from_edges(ids, _read_edges(network.graph, ids))


def _read_edges(path: str, ids: Sequence[str]) -> list[tuple[str, str]]:
    if not os.path.isfile(path):
        raise BaygoError(f"the graph {path} is not a file, nor one of {NAMES}")
    spellings = {name.casefold(): name for name in ids}
    rows = read_text_table(path, expected=("source", "target"))
    ends = [
        [spellings.get(row[end].casefold(), row[end]) for end in ("source", "target")]
        for row in rows
    ]
    return [(one, other) for one, other in ends]
