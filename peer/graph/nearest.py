"""A graph from where the sites are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from peer.graph.topologies import Graph, from_edges


def on_sphere(degrees: np.ndarray) -> np.ndarray:
    """Latitudes and longitudes as points whose distances rank as geodesic ones do."""
    latitude, longitude = np.radians(degrees).T
    ring = np.cos(latitude)
    return np.column_stack([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)])


def nearest_graph(agents: Sequence[str], points: np.ndarray, count: int) -> Graph:
    """Each agent is joined to its `count` nearest, and far clusters by their shortest links."""
    from scipy.sparse.csgraph import minimum_spanning_tree
    from scipy.spatial.distance import pdist, squareform

    distances = squareform(pdist(points))
    np.fill_diagonal(distances, np.inf)
    chosen = np.argsort(distances, axis=1, kind="stable")[:, : min(count, len(agents) - 1)]
    # Nearest links cost 1 and others from 2 up, so the tree takes no more of those than it must.
    np.fill_diagonal(distances, 0)
    costs = 2 + distances / (distances.max() or 1)
    np.put_along_axis(costs, chosen, 1, axis=1)
    edges = [*np.argwhere(costs == 1), *np.transpose(minimum_spanning_tree(costs).nonzero())]
    return from_edges(agents, ((agents[one], agents[other]) for one, other in edges))
