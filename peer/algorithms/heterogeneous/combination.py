"""The options that make the graph and its combination weights, from coordinates or from edges."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field

from peer.algorithms.algorithm import Algorithm
from peer.data.side_tables import SiteTables, number, read_text_table
from peer.errors import BaygoError
from peer.graph.nearest import nearest_graph, on_sphere
from peer.graph.topologies import Graph, from_edges
from peer.graph.weights import Weighting, given, metropolis, uniform
from peer.membership.network import Network
from peer.options import Location, lower

if TYPE_CHECKING:
    from peer.study.study import Study

TITLE = "Graph and weights (diffusion, multitask, subspace, dif-maml, social)"
_GEOGRAPHIC = (("lat", "lon"), ("lat", "long"), ("lat", "lng"), ("latitude", "longitude"))

# By agent: the weight that it gives to each neighbour.
WeightTable = dict[str, dict[str, Annotated[float, Field(gt=0, lt=1e50)]]]
_WeightRule = Annotated[Literal["metropolis", "uniform"], BeforeValidator(lower)]


class OnGraph(Algorithm):
    """Hears every neighbour each round, in lockstep."""

    title = TITLE

    coordinates: Location | None = Field(
        None, description="A table of each site's lat and lon, or x and y, to make the graph from."
    )
    nearest: int = Field(4, ge=1, description="How many nearest sites --coordinates joins each to.")
    links: Any = Field(None, exclude=True)  # the Graph, once it is known

    # The options that neighbours must agree on.
    common: ClassVar[tuple[str, ...]] = ()

    def on(
        self, network: Network, ids: Sequence[str], seed: int, site_column: str | None
    ) -> tuple[Self, Network]:
        tables = SiteTables(ids, site_column)
        values = self.read_tables(tables)
        network = network.linked(seed, ids, values.pop("links", None))
        return self.model_copy(update={**values, "links": network.neighbours}), network

    def read_tables(self, tables: SiteTables) -> dict[str, Any]:
        """By key, the values that take a path's place; under `links`, a graph that they make."""
        if self.coordinates is None:
            return {}
        graph = nearest_graph(tables.ids, _read_points(tables, self.coordinates), self.nearest)
        return {"coordinates": None, "links": graph}

    def specification(self, study: Study) -> dict[str, Any]:
        return {"rounds": study.rounds} | {key: getattr(self, key) for key in self.common}


class Weighted(OnGraph):
    title = TITLE

    weights: _WeightRule | Location | WeightTable | None = Field(
        None, description="metropolis (default), uniform, or a table of weighted edges."
    )

    def read_tables(self, tables: SiteTables) -> dict[str, Any]:
        if not isinstance(self.weights, Path):
            return super().read_tables(tables)
        if self.coordinates is not None:
            raise BaygoError("--coordinates and a table of --weights each make the graph: give one")
        table = _read_weights(tables, self.weights)
        edges = ((name, other) for name, row in table.items() for other in row)
        return {"weights": table, "links": from_edges(tables.ids, edges)}

    def on(
        self, network: Network, ids: Sequence[str], seed: int, site_column: str | None
    ) -> tuple[Self, Network]:
        loaded, network = super().on(network, ids, seed, site_column)
        if isinstance(table := loaded.weights, dict):
            for name, neighbours in network.neighbours.items():
                if absent := [other for other in neighbours if other not in table.get(name, {})]:
                    raise BaygoError(f"`weights` does not say what {name} gives to {absent[0]}")
            loaded.check_weights(table, network.neighbours)
        return loaded, network

    def check_weights(self, table: WeightTable, graph: Graph) -> None:
        for name, neighbours in graph.items():
            if (total := sum(table[name][other] for other in neighbours)) >= 1:
                raise BaygoError(
                    f"{name} gives its neighbours a weight of {total:g} in all. It must be below "
                    "1, as the rest is its weight on itself"
                )

    def weighting(self, agent: str) -> Weighting:
        if isinstance(self.weights, dict):
            return given(self.weights.get(agent, {}))
        return uniform if self.weights == "uniform" else metropolis

    def specification(self, study: Study) -> dict[str, Any]:
        rule = self.weights if isinstance(self.weights, str | None) else "given"
        return super().specification(study) | {"weights": rule}


def _read_points(tables: SiteTables, path: Path) -> np.ndarray:
    rows = tables.row_by_site(path)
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


def _read_weights(tables: SiteTables, path: Path) -> WeightTable:
    """A row is the weight that `target` gives `source`, and the reverse unless that is listed."""
    listed: dict[tuple[str, str], float] = {}
    for row in read_text_table(path, expected=("source", "target", "weight")):
        where = f"{path}, {row['source']} - {row['target']}"
        source, target = (tables.member(row[end]) for end in ("source", "target"))
        if source is None or target is None:
            raise BaygoError(f"{where}: {row['target' if source else 'source']} is not a member")
        if not 0 <= (weight := number(row["weight"], where)) < 1e50:
            raise BaygoError(f"{where}: a weight is from 0 to 1e50, not {weight:g}")
        if listed.setdefault((target, source), weight) != weight:
            raise BaygoError(f"{where} has two weights")
    table: WeightTable = {name: {} for name in tables.ids}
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
