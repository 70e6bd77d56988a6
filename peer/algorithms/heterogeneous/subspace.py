"""The sites' models, stacked, must lie in a subspace (Nassif, Vlaski and Sayed, 2020)."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from peer.algorithms.heterogeneous.adapt_combine import AdaptThenCombine, NeighbourState, weights_of
from peer.algorithms.heterogeneous.gradient import RegressionSteps
from peer.algorithms.heterogeneous.mixing import roster_in
from peer.algorithms.heterogeneous.schedule import LearningRateSchedule
from peer.algorithms.rule import Instruction, Round, Rule
from peer.data.rows import Site
from peer.data.side_tables import SiteTables, number, only_rows
from peer.errors import BaygoError
from peer.graph.subspace import design_blocks
from peer.graph.topologies import Graph
from peer.membership.members import Roster
from peer.models.point.linear import coefficient_names
from peer.models.point.regression import Regression
from peer.options import Location

if TYPE_CHECKING:
    from peer.study.study import Study


class SubspaceRule(AdaptThenCombine[Regression]):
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


class Subspace(RegressionSteps):
    title = "Subspace"
    # A missing neighbour's weight can move to oneself, but a block of the matrix cannot.
    needs_all = True

    # By site: the basis vectors' values, for all coefficients alike or by coefficient.
    subspace: (
        Location | dict[str, tuple[float, ...]] | dict[str, dict[str, tuple[float, ...]]] | None
    ) = Field(None, description="A table of the basis that the sites' coefficients must lie in.")

    def read_tables(self, tables: SiteTables) -> dict[str, Any]:
        values = super().read_tables(tables)
        if isinstance(self.subspace, Path):
            values["subspace"] = _read_basis(tables, self.subspace)
        return values

    def slowness(self, study: Study, whole: bool) -> float:
        basis = self._basis(study)
        return 1 / (1 - design_blocks(self.links, basis).rate) if whole or not study.rounds else 0

    def specification(self, study: Study) -> dict[str, Any]:
        content = self._basis(study).tobytes() + repr(self.links).encode()
        digest = blake2b(content, digest_size=8).hexdigest()
        return super().specification(study) | {"subspace and graph": digest}

    def rule(self, study: Study, site: Site, roster: Roster) -> Rule:
        descent, schedule = self.descent(study, site), self.schedule(study)
        return SubspaceRule(descent, roster, schedule, self.links, self._basis(study))

    def _basis(self, study: Study) -> np.ndarray:
        """Shape (agents, 1 or coefficients, vectors), with the agents in order of id."""
        if not isinstance(self.subspace, dict):
            raise BaygoError("the algorithm subspace needs --subspace, a table of its basis")
        form, rows = self.form(study), []
        coefficients = coefficient_names(form.design, form.classes, form.intercept)
        for site in self.links:
            if (own := self.subspace.get(site)) is None:
                raise BaygoError(f"the subspace says nothing of {site}")
            if not isinstance(own, dict):
                rows.append([own])
                continue
            named = {name.casefold(): values for name, values in own.items()}
            if odd := sorted(named.keys() ^ {name.casefold() for name in coefficients}):
                raise BaygoError(
                    f"the subspace needs a row at {site} for each of "
                    f"{', '.join(coefficients)[:300]}, and no others, but differs in {odd[0]}"
                )
            rows.append([named[name.casefold()] for name in coefficients])
        if len({len(values) for own in rows for values in own}) > 1:
            raise BaygoError("the subspace's rows must all have one number for each basis vector")
        if not (basis := np.array(rows, dtype=float)).any() or np.abs(basis).max() > 1e50:
            raise BaygoError(
                "the subspace needs a basis vector that is not zero, and none beyond 1e50"
            )
        return basis


def _read_basis(tables: SiteTables, path: Path) -> dict[str, Any]:
    """A column for each basis vector, and a row for each site, or each site and `coefficient`."""

    def values(site: str, row: dict[str, str]) -> tuple[float, ...]:
        return tuple(number(row[name], f"{path}, {site}, {name}") for name in sorted(row))

    found = tables.rows_by_site(path)
    if "coefficient" not in next(iter(found.values()))[0]:
        return {site: values(site, row) for site, row in only_rows(found, path).items()}
    basis: dict[str, dict[str, tuple[float, ...]]] = {site: {} for site in found}
    for site, rows in found.items():
        for row in rows:
            name = row.pop("coefficient")
            if basis[site].setdefault(name.casefold(), values(site, row)) != values(site, row):
                raise BaygoError(f"{path} has two different rows for {name} at {site}")
    return basis
