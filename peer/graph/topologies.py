"""Physical graphs: who may talk to whom."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from math import ceil, sqrt

import numpy as np

from peer.errors import BaygoError
from peer.seeds import generator

Graph = Mapping[str, tuple[str, ...]]
Edges = Iterable[tuple[int, int]]

NAMES = "ring, line, star, grid, complete, regular:K, geometric"
DEFAULT_DEGREE = 4


def is_named(graph: str) -> bool:
    return graph.lower().partition(":")[0] in NAMES.replace(":K", "").split(", ")


def named_graph(name: str | None, agents: Sequence[str], seed: int = 0) -> Graph:
    """`agents` in the user's order: the first is the centre of a star."""
    size = len(agents)
    if name is None:
        name = "complete" if size <= DEFAULT_DEGREE + 1 else f"regular:{DEFAULT_DEGREE}"
    edges: Edges
    match name.lower().split(":"):
        case ["line"]:
            edges = pairwise(range(size))
        case ["ring"]:
            edges = _cycle(range(size))
        case ["star"]:
            edges = ((0, leaf) for leaf in range(1, size))
        case ["complete"]:
            edges = combinations(range(size), 2)
        case ["grid"]:
            edges = _grid(size)
        case ["regular", degree] if degree.isdecimal():
            edges = _regular(size, int(degree), generator(seed, "graph"))
        case ["geometric"]:
            edges = _geometric(size, generator(seed, "graph"))
        case _:
            raise BaygoError(f"{name!r} is not a graph: use {NAMES} or a file of edges")
    return from_edges(agents, ((agents[i], agents[j]) for i, j in edges))


def from_edges(agents: Sequence[str], edges: Iterable[tuple[str, str]]) -> Graph:
    """The undirected graph. Refuses loops, strangers and a graph in several parts."""
    neighbours: dict[str, set[str]] = {agent: set() for agent in agents}
    for one, other in edges:
        for end in (one, other):
            if end not in neighbours:
                raise BaygoError(f"the edge {one} - {other} names {end}, which is not a member")
        if one == other:
            raise BaygoError(f"{one} lists itself as a neighbour")
        neighbours[one].add(other)
        neighbours[other].add(one)
    graph = {agent: tuple(sorted(others)) for agent, others in neighbours.items()}
    if cut_off := sorted(graph.keys() - reach(graph, agents[0])):
        raise BaygoError(
            f"the graph is disconnected: {agents[0]} cannot reach {', '.join(cut_off)}"
        )
    return graph


def reach(graph: Mapping[str, Iterable[str]], start: str) -> set[str]:
    reached, frontier = {start}, {start}
    while frontier:
        frontier = {other for agent in frontier for other in graph[agent]} - reached
        reached |= frontier
    return reached


def _cycle(order: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise([*order, order[0]] if len(order) > 2 else order))


def _grid(size: int) -> Iterator[tuple[int, int]]:
    width = ceil(sqrt(size))
    for agent in range(size):
        if agent % width:
            yield agent - 1, agent
        if agent >= width:
            yield agent - width, agent


def _regular(size: int, degree: int, random: np.random.Generator) -> Edges:
    """A ring, which keeps it connected, and chords that are shuffled to make paths short."""
    if degree >= size or size * degree % 2 or degree < min(2, size - 1):
        raise BaygoError(
            f"no connected graph gives each of {size} agents {degree} neighbours: the degree must "
            f"be from 2 to {size - 1}, and even if the number of agents is odd"
        )
    offsets = [*range(2, degree // 2 + 1), *([size // 2] if degree % 2 and size > 2 else [])]
    chords = sorted({_edge(i, (i + offset) % size) for offset in offsets for i in range(size)})
    edges = {_edge(i, j) for i, j in _cycle(range(size))} | set(chords)
    for first, second, flip in random.integers(
        len(chords) or 1, size=(5 * len(chords), 3)
    ).tolist():
        (a, b), (c, d) = chords[first], chords[second][:: 1 if flip % 2 else -1]
        swapped = _edge(a, c), _edge(b, d)
        if len({a, b, c, d}) == 4 and edges.isdisjoint(swapped):
            edges.difference_update((chords[first], chords[second]))
            edges.update(swapped)
            chords[first], chords[second] = swapped
    return edges


def _edge(one: int, other: int) -> tuple[int, int]:
    return min(one, other), max(one, other)


def _geometric(size: int, random: np.random.Generator) -> Edges:
    """Points in a square, joined within the shortest radio range that connects them all."""
    from scipy.sparse.csgraph import minimum_spanning_tree
    from scipy.spatial.distance import pdist, squareform

    distances = squareform(pdist(random.random((size, 2))))
    within = distances <= minimum_spanning_tree(distances).max()
    return [(i, j) for i, j in np.argwhere(np.triu(within, 1)).tolist()]
