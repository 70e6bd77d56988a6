"""The sites' models, stacked, must lie in a subspace (Nassif, Vlaski and Sayed, 2020)."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from peer.algorithms.heterogeneous.adapt_combine import AdaptThenCombine, NeighbourState, weights_of
from peer.algorithms.heterogeneous.mixing import roster_in
from peer.algorithms.heterogeneous.schedule import LearningRateSchedule
from peer.algorithms.rule import Instruction, Roster, Round
from peer.errors import BaygoError
from peer.graph.subspace import design_blocks
from peer.graph.topologies import Graph
from peer.models.point.regression import Regression


class Subspace(AdaptThenCombine[Regression]):
    """`basis` has shape (agents, 1 or coefficients, vectors), in the graph's order of agents.

    With 1, the same relation holds for each coefficient, and the blocks are plain numbers.
    A block cannot move to another agent as a weight can, so a round that lacks a neighbour is
    skipped: the agent keeps the weights that it had.
    """

    def __init__(
        self,
        descent: Regression,
        roster: Roster,
        schedule: LearningRateSchedule,
        graph: Graph,
        basis: np.ndarray,
    ) -> None:
        self._graph, self._basis = graph, basis
        self._blocks: dict[str, np.ndarray] = {}
        super().__init__(descent, roster, schedule)

    def instruct(self, instruction: Instruction) -> None:
        if roster_in(instruction) != self._roster:
            raise BaygoError("a subspace is for one set of members and links: start a new network")

    def _precondition(self) -> None:
        if self._site_moments.missing:
            return
        super()._precondition()
        basis = self._basis
        if basis.shape[1] > 1:
            basis = np.array([self._descent.to_weights(vectors) for vectors in basis])
        matrix, me = design_blocks(self._graph, basis).matrix, self._roster.me
        position = {name: index for index, name in enumerate(self._graph)}
        self._blocks = {
            name: matrix[position[me], :, position[name]].copy() for name in (me, *self._graph[me])
        }

    def _join(self, others: Mapping[str, np.ndarray]) -> np.ndarray:
        """The nearest weights that the neighbours' would leave as they are."""
        own = self._blocks[self._roster.me]
        start = self._weights.reshape(len(own), -1)
        if len(others) < len(self._blocks) - 1:
            return self._weights
        pull = (
            self._product({**others, self._roster.me: self._weights}).reshape(start.shape) - start
        )
        change = np.linalg.lstsq(np.eye(len(own)) - own, pull, rcond=1e-6)[0]
        return np.asarray(self._weights + change.reshape(self._weights.shape))

    def _mix(self, round: Round, heard: Mapping[str, NeighbourState]) -> np.ndarray:
        known = {**weights_of(heard), self._roster.me: self._adapted}
        if not known.keys() >= self._blocks.keys():
            return self._weights
        return self._product(known)

    def _product(self, known: Mapping[str, np.ndarray]) -> np.ndarray:
        parts = (
            block @ known[name].reshape(len(block), -1) for name, block in self._blocks.items()
        )
        return np.asarray(sum(parts)).reshape(self._weights.shape)
