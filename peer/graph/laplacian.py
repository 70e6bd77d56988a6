"""A graph's Laplacian, and tasks that vary smoothly over it."""

from __future__ import annotations

import numpy as np

from peer.graph.topologies import Graph


def adjacency(graph: Graph) -> np.ndarray:
    """Boolean, with the agents in the graph's own order."""
    position = {agent: index for index, agent in enumerate(graph)}
    joined = np.zeros((len(graph), len(graph)), dtype=bool)
    for agent, neighbours in graph.items():
        joined[position[agent], [position[name] for name in neighbours]] = True
    return joined


def laplacian(graph: Graph) -> np.ndarray:
    joined = adjacency(graph)
    return np.asarray(np.diag(joined.sum(axis=1)) - joined, dtype=float)


def smooth_tasks(
    graph: Graph, width: int, smoothness: float, random: np.random.Generator
) -> np.ndarray:
    """A draw from the Gaussian Markov random field of precision `smoothness` x (Laplacian x I).

    Shape (agents, width). The field says nothing of the mean over agents, which is left at zero.
    """
    frequencies, modes = np.linalg.eigh(laplacian(graph))
    amplitudes = random.normal(size=(len(graph) - 1, width))
    return np.asarray(modes[:, 1:] @ (amplitudes / np.sqrt(smoothness * frequencies[1:, None])))
