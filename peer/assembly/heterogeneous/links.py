"""The graph and its weights, where they come from coordinates or from a table of edges."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from peer.assembly.heterogeneous.tables import member_named, row_by_site
from peer.assembly.membership import with_members
from peer.config.network import Network
from peer.data.side_tables import number, read_text_table
from peer.errors import BaygoError
from peer.graph import weights
from peer.graph.nearest import nearest_graph, on_sphere
from peer.graph.topologies import Graph

_GEOGRAPHIC = (("lat", "lon"), ("lat", "long"), ("lat", "lng"), ("latitude", "longitude"))


def graph_of(network: Network) -> Graph:
    return {name: network.members[name].neighbours or () for name in sorted(network.members)}


def weighting_of(network: Network, agent: str) -> weights.Weighting:
    if isinstance(network.weights, dict):
        return weights.given(network.weights.get(agent, {}))
    return weights.uniform if network.weights == "uniform" else weights.metropolis


def prepare(network: Network) -> Network:
    if network.coordinates is not None:
        if isinstance(network.weights, Path):
            raise BaygoError("--coordinates and a table of --weights each make the graph: give one")
        points = _read_points(network, network.coordinates)
        graph = nearest_graph(list(network.members), points, network.nearest)
        network = _with_graph(network, graph).changed(coordinates=None)
    if isinstance(network.weights, Path):
        table = _read_weights(network, network.weights)
        network = _with_graph(network, {name: tuple(row) for name, row in table.items()})
        network = network.changed(weights=table)
    if isinstance(network.weights, dict):
        _check_weights(network, network.weights)
    elif network.weights is not None and network.algorithm == "multitask":
        raise BaygoError("multitask gives each edge the weight 1, or that in a table of --weights")
    return network


def _with_graph(network: Network, graph: Graph) -> Network:
    members = {
        name: each.model_copy(update={"neighbours": graph[name]})
        for name, each in network.members.items()
    }
    return with_members(network.changed(members=members), list(members))


def _read_points(network: Network, path: Path) -> np.ndarray:
    rows = row_by_site(network, path)
    header = next(iter(rows.values())).keys()
    axes = next((a for a in (*_GEOGRAPHIC, ("x", "y", "z"), ("x", "y")) if header >= set(a)), None)
    if axes is None:
        raise BaygoError(f"{path} needs the columns lat and lon, or x and y")
    points = np.array(
        [[number(row[at], f"{path}, {name}, {at}") for at in axes] for name, row in rows.items()]
    )
    if axes not in _GEOGRAPHIC:
        return np.asarray(points / (np.abs(points).max() or 1))
    for name, (latitude, longitude) in zip(rows, points, strict=True):
        if abs(latitude) > 90 or abs(longitude) > 360:
            raise BaygoError(f"{path}: {name} is at {latitude:g}, {longitude:g}, which is no place")
    return on_sphere(points)


def _read_weights(network: Network, path: Path) -> dict[str, dict[str, float]]:
    """A row is the weight that `target` gives `source`, and the reverse unless that is listed."""
    listed: dict[tuple[str, str], float] = {}
    for row in read_text_table(path, expected=("source", "target", "weight")):
        where = f"{path}, {row['source']} - {row['target']}"
        source, target = (member_named(network, row[end]) for end in ("source", "target"))
        if source is None or target is None:
            raise BaygoError(f"{where}: {row['target' if source else 'source']} is not a member")
        if not 0 <= (weight := number(row["weight"], where)) < 1e50:
            raise BaygoError(f"{where}: a weight is from 0 to 1e50, not {weight:g}")
        if listed.setdefault((target, source), weight) != weight:
            raise BaygoError(f"{where} has two weights")
    table: dict[str, dict[str, float]] = {name: {} for name in network.members}
    for (target, source), weight in listed.items():
        if source != target and weight:
            if not (back := listed.get((source, target), weight)):
                raise BaygoError(f"{path}: {source} - {target} must carry weight both ways")
            table[target][source], table[source][target] = weight, back
    for name, others in table.items():
        # Loose enough for thirds that were typed as 0.33.
        if (own := listed.get((name, name))) and abs(own + sum(others.values()) - 1) > 0.02:
            raise BaygoError(f"{path}: the weights of {name}, with its own, must add up to 1")
    return table


def _check_weights(network: Network, table: dict[str, dict[str, float]]) -> None:
    for name, neighbours in graph_of(network).items():
        row = table.get(name, {})
        for other in neighbours:
            if other not in row:
                raise BaygoError(f"`weights` does not say what {name} gives to {other}")
            if network.algorithm == "multitask" and row[other] != table.get(other, {}).get(name):
                raise BaygoError(f"multitask needs the same weight both ways: {name} - {other}")
        if network.algorithm != "multitask" and (total := sum(row[n] for n in neighbours)) >= 1:
            raise BaygoError(
                f"{name} gives its neighbours a weight of {total:g} in all. It must be below 1, "
                "as the rest is its weight on itself"
            )
