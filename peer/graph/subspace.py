"""The block matrix A of subspace-constrained learning (Nassif, Vlaski and Sayed, 2020).

A is zero between agents that are not neighbours, and its powers tend to the projector on the
subspace. Here A = I - s B, for a symmetric positive semi-definite B of the same sparsity whose
null space is the subspace. Those B form a convex cone, searched for a small condition number.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from peer.errors import BaygoError
from peer.graph.laplacian import adjacency
from peer.graph.topologies import Graph

# The search takes eigenvalues of matrices of this size.
MOST_DIMENSIONS = 2000

_ZERO = 1e-9
_SMALLEST_GAP = 1e-6
_SEARCH_STEPS = 400
_SEARCH_WORK = 4e9  # steps x size cubed: a few seconds


@dataclass(frozen=True)
class BlockMatrix:
    matrix: np.ndarray  # (agents, width, agents, width), in the graph's order
    rate: float  # by which each product with it shrinks what lies outside the subspace


def design_blocks(graph: Graph, basis: np.ndarray) -> BlockMatrix:
    """`basis` has shape (agents, width, vectors). Raises BaygoError if there is no such matrix."""
    agents, width, _ = basis.shape
    if agents * width > MOST_DIMENSIONS:
        raise BaygoError(
            f"the subspace is of {agents * width:,} coefficients; the limit is {MOST_DIMENSIONS:,}"
        )
    return _design(adjacency(graph).tobytes(), basis.astype(float).tobytes(), agents, width)


@lru_cache(maxsize=4)  # the agents of one simulation all ask for the same
def _design(edges: bytes, values: bytes, agents: int, width: int) -> BlockMatrix:
    joined = np.frombuffer(edges, bool).reshape(agents, agents) | np.eye(agents, dtype=bool)
    inside, outside = _split(np.frombuffer(values).reshape(agents * width, -1))
    matrix, rate = np.eye(agents * width), 0.0
    if outside.size:
        # Each row of I - A is a constraint within one neighbourhood, and they must leave no more
        # than the subspace free. This is necessary for any A, symmetric or not.
        local = _constraints(inside, width, map(np.flatnonzero, joined))
        if free := int((np.linalg.eigvalsh(outside.T @ local @ outside) < _ZERO).sum()):
            raise BaygoError(
                f"no combination matrix exists for this subspace on this graph: {free} of its "
                f"{outside.shape[1]} constraints cannot be checked within any agent's "
                "neighbourhood. Add links, or use a smaller subspace"
            )
        allowed = np.kron(joined, np.ones((width, width), dtype=bool))
        best = _search(_constraints(inside, width, _cliques(joined)), allowed, inside, outside)
        low, high = np.linalg.eigvalsh(outside.T @ best @ outside)[[0, -1]]
        if not low > max(_SMALLEST_GAP * high, _ZERO):
            raise BaygoError(
                "no symmetric combination matrix was found for this subspace on this graph. "
                "Add links, above all between an agent's neighbours, or use a smaller subspace"
            )
        # The fastest scale would leave a mode near -1, in which gradient noise would ring on.
        scale = min(2 / (low + high), 1.5 / high)
        matrix, rate = matrix - scale * best, float(1 - scale * low)
    return BlockMatrix(matrix.reshape(agents, width, agents, width), rate)


def _split(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal bases of the vectors' span and of its complement."""
    lengths = np.linalg.norm(vectors, axis=0)
    left, sizes, _ = np.linalg.svd(vectors / np.where(lengths > _ZERO**2, lengths, np.inf))
    rank = int((sizes > _ZERO).sum())
    return left[:, :rank], left[:, rank:]


def _constraints(inside: np.ndarray, width: int, groups: Iterable[np.ndarray]) -> np.ndarray:
    """The sum over groups of the projector on what their own entries show to lie outside."""
    total = np.zeros((len(inside), len(inside)))
    for group in groups:
        entries = (group[:, None] * width + np.arange(width)).ravel()
        left, sizes, _ = np.linalg.svd(inside[entries], full_matrices=False)
        seen = left[:, sizes > _ZERO]
        total[np.ix_(entries, entries)] += np.eye(len(entries)) - seen @ seen.T
    return total


def _cliques(joined: np.ndarray) -> list[np.ndarray]:
    """Maximal cliques that cover every edge."""
    cliques, uncovered = [], joined.copy()
    for one, other in np.argwhere(joined):
        if uncovered[one, other]:
            common = joined[one] & joined[other]
            for agent in np.flatnonzero(common):
                if common[agent]:
                    common &= joined[agent]
            cliques.append(np.flatnonzero(common))
            uncovered[np.ix_(common, common)] = False
    return cliques


def _search(
    start: np.ndarray, allowed: np.ndarray, inside: np.ndarray, outside: np.ndarray
) -> np.ndarray:
    """Douglas-Rachford steps between the sparse matrices and those with eigenvalues in [floor, 1].

    The floor is bisected. Only a matrix that has been checked to be better replaces `start`.
    """

    def gap(matrix: np.ndarray) -> float:
        low, high = np.linalg.eigvalsh(outside.T @ matrix @ outside)[[0, -1]]
        exact = np.abs(matrix @ inside).max(initial=0) < _ZERO * high
        return float(low / high) if exact and high > _ZERO else 0.0

    best, reached, ceiling = start, gap(start), 1.0
    trials = 5
    steps = min(_SEARCH_STEPS, int(_SEARCH_WORK / len(start) ** 3)) // trials
    for _ in range(trials if steps and reached < 0.99 else 0):
        floor = np.sqrt(max(reached, 1e-4) * ceiling)
        point = best / max(np.linalg.eigvalsh(best)[-1], _ZERO)
        for _ in range(steps):
            sparse = point * allowed
            values, vectors = np.linalg.eigh(outside.T @ (2 * sparse - point) @ outside)
            vectors = outside @ vectors
            point = point + (vectors * values.clip(floor, 1)) @ vectors.T - sparse
        found = _annihilating(point * allowed, allowed, inside)
        if (quality := gap(found)) > reached:
            best, reached = found, quality
        if quality < floor / 2:
            ceiling = floor
    return best


def _annihilating(matrix: np.ndarray, allowed: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The nearest symmetric matrix of the same sparsity that sends the subspace to zero."""
    from scipy.sparse.linalg import LinearOperator, lsqr

    def adjoint(multipliers: np.ndarray) -> np.ndarray:
        outer = multipliers.reshape(inside.shape) @ inside.T
        return np.asarray(((outer + outer.T) / 2 * allowed).ravel())

    def apply(entries: np.ndarray) -> np.ndarray:
        return np.asarray((entries.reshape(matrix.shape) @ inside).ravel())

    matrix = (matrix + matrix.T) / 2
    operator = LinearOperator((inside.size, matrix.size), apply, adjoint, dtype=float)
    change = lsqr(operator, apply(matrix), atol=1e-13, btol=1e-13, conlim=0, iter_lim=1000)[0]
    return np.asarray(matrix - change.reshape(matrix.shape))
