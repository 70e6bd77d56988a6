"""A model for each site, drawn towards its neighbours' (Nassif, Vlaski, Richard and Sayed, 2020).

The network minimises the sum of the sites' costs plus eta / 2 times the sum over edges of the
edge's weight times the squared distance between its two models.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from peer.algorithms.heterogeneous.adapt_combine import AdaptThenCombine, NeighbourState, weights_of
from peer.algorithms.heterogeneous.combination import Weighted, WeightTable
from peer.algorithms.heterogeneous.gradient import RegressionSteps
from peer.algorithms.heterogeneous.schedule import LearningRateSchedule
from peer.algorithms.rule import Instruction, Round, Rule, Status
from peer.beliefs.parcel import Parcel
from peer.data.rows import Site
from peer.errors import BaygoError
from peer.graph.topologies import Graph
from peer.membership.members import Roster
from peer.models.point.regression import FOLDS, Regression, Replica
from peer.models.posterior import Posterior
from peer.totals.flood import Flood

if TYPE_CHECKING:
    from peer.study.study import Study
# Candidates for eta x the largest weighted degree, in units of a cost's curvature.
_PULLS = (0, 0.03, 0.1, 0.3, 1, 3, 10, 30)


def candidates(degree: float, curvature_bound: float) -> list[float]:
    return [float(f"{pull * curvature_bound / degree:.2g}") for pull in _PULLS] if degree else [0.0]


def replicas_for(etas: Sequence[float], degree: float) -> list[Replica]:
    """For each eta, a replica for each fold if there is a choice to make, then one with all rows.

    The limit on the step keeps an agent's weight on itself from turning negative.
    """
    folds = [*range(FOLDS if len(etas) > 1 else 0), -1]
    limits = [1 / (eta * degree) if eta * degree else np.inf for eta in etas]
    return [Replica(fold, limit) for limit in limits for fold in folds]


class MultitaskRule(AdaptThenCombine[Regression]):
    """With several `etas`, all are learned side by side and cross-validation picks one.

    Shortly before the end each site floods its held-out losses, so that all make the same choice.
    """

    def __init__(
        self,
        descent: Regression,
        roster: Roster,
        schedule: LearningRateSchedule,
        etas: Sequence[float],
        edges: Mapping[str, float],
    ) -> None:
        super().__init__(descent, roster, schedule)
        self._etas, self._edges = etas, edges
        self._each = len(descent.steps) // len(etas)
        self._pulls = np.repeat(etas, self._each)[:, None, None]
        self._losses = Flood(roster, 1 + len(etas))
        self._scored_at = schedule.rounds - min(len(roster.members), schedule.rounds // 4)
        self._choice = len(etas) // 2

    def _mix(self, round: Round, heard: Mapping[str, NeighbourState]) -> np.ndarray:
        own, others = self._adapted, weights_of(heard)
        pull = sum(self._edges.get(name, 1.0) * (others[name] - own) for name in others)
        steps = self._descent.steps * self._schedule.rate_factor(round.number)
        return np.asarray(own + steps * self._pulls * pull)

    def _answer(self) -> Posterior:
        return self._descent.posterior(self._weights[: (self._choice + 1) * self._each])

    def instruct(self, instruction: Instruction) -> None:
        super().instruct(instruction)
        self._losses.set_roster(self._roster)

    def read(self, neighbour: str, parcel: Parcel) -> NeighbourState:
        if (losses := parcel.part("losses")).facts:
            self._losses.read(losses)
        return super().read(neighbour, parcel)

    def combine(self, round: Round, heard: Mapping[str, NeighbourState]) -> None:
        super().combine(round, heard)
        if len(self._etas) == 1 or round.number < self._scored_at:
            return
        if self._losses.ledger.own is None:
            losses = self._descent.held_out_losses(self._weights).reshape(len(self._etas), -1)
            self._losses.write(np.append(self._descent.rows, np.fmin(losses.sum(axis=1), 1e99)))
        self._take_losses([each.parcel for each in heard.values()])

    def status(self) -> Status:
        status, eta = super().status(), self._etas[self._choice]
        if len(self._etas) == 1:
            return replace(status, quality={"eta": eta})
        if len(self._losses.missing) == len(self._roster.members):
            return replace(status, pending=True)
        note = f"Cross-validation chose eta = {eta:g}"
        if 0 < self._choice == len(self._etas) - 1:
            note += ", the largest tried: the sites may be alike enough to share one model"
        pending = status.pending or bool(self._losses.missing)
        return replace(status, pending=pending, quality={"eta": eta}, notes=(*status.notes, note))

    def restore(self, state: Parcel) -> None:
        super().restore(state)
        self._losses.restore(state.part("losses"))
        self._take_losses([])

    def _take_losses(self, parcels: Sequence[Parcel]) -> None:
        parts = [part for parcel in parcels if (part := parcel.part("losses")).facts]
        self._losses.merge([self._losses.read(part) for part in parts])
        if len(self._losses.missing) < len(self._roster.members):
            self._choice = int(self._losses.total()[1:].argmin())

    def _pack(self, weights: np.ndarray, whole: bool) -> Parcel:
        parcel = super()._pack(weights, whole)
        if self._losses.ledger.own is None:
            return parcel
        return parcel | self._losses.pack(whole).under("losses")


class Multitask(RegressionSteps, Weighted):
    title, common = "Multitask", (*RegressionSteps.common, "eta")

    eta: float | None = Field(
        None,
        ge=0,
        lt=1e50,
        description="How strongly neighbours' models attract. Default: by cross-validation.",
    )

    def check_weights(self, table: WeightTable, graph: Graph) -> None:
        for name, neighbours in graph.items():
            if odd := [other for other in neighbours if table[name][other] != table[other][name]]:
                raise BaygoError(f"multitask needs the same weight both ways: {name} - {odd[0]}")

    def slowness(self, study: Study, whole: bool) -> float:
        if isinstance(self.weights, str):
            raise BaygoError(
                "multitask gives each edge the weight 1, or that in a table of --weights"
            )
        pull = (self.eta or 0) * self._degree
        if self.step and self.step * pull > 1 + 1e-9:
            raise BaygoError(
                f"a step of {self.step:g} is unstable with eta {self.eta:g}: an agent's weight "
                f"on itself turns negative above {1 / pull:.3g}"
            )
        return pull / self.form(study).likelihood.curvature_bound

    def rule(self, study: Study, site: Site, roster: Roster) -> Rule:
        bound = self.form(study).likelihood.curvature_bound
        etas = candidates(self._degree, bound) if self.eta is None else [self.eta]
        descent = self.descent(study, site, replicas_for(etas, self._degree))
        return MultitaskRule(descent, roster, self.schedule(study), etas, self._edges(site.id))

    def _edges(self, agent: str) -> dict[str, float]:
        given = self.weights.get(agent, {}) if isinstance(self.weights, dict) else {}
        return {name: given.get(name, 1.0) for name in self.links[agent]}

    @cached_property
    def _degree(self) -> float:
        """The largest weighted degree."""
        return max(sum(self._edges(agent).values()) for agent in self.links)
