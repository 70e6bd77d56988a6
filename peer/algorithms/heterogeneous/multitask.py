"""A model for each site, drawn towards its neighbours' (Nassif, Vlaski, Richard and Sayed, 2020).

The network minimises the sum of the sites' costs plus eta / 2 times the sum over edges of the
edge's weight times the squared distance between its two models.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from peer.algorithms.heterogeneous.adapt_combine import AdaptThenCombine, NeighbourState, weights_of
from peer.algorithms.heterogeneous.schedule import LearningRateSchedule
from peer.algorithms.rule import Instruction, Roster, Round, Standing
from peer.beliefs.parcel import Parcel
from peer.models.point.regression import FOLDS, Regression, Replica
from peer.models.posterior import Posterior
from peer.totals.flood import Flood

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


class Multitask(AdaptThenCombine[Regression]):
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
        self._losses.ledger.set_roster(self._roster)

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

    def standing(self) -> Standing:
        standing, eta = super().standing(), self._etas[self._choice]
        if len(self._etas) == 1:
            return replace(standing, quality={"eta": eta})
        if len(self._losses.missing) == len(self._roster.members):
            return replace(standing, pending=True)
        note = f"Cross-validation chose eta = {eta:g}"
        if 0 < self._choice == len(self._etas) - 1:
            note += ", the largest tried: the sites may be alike enough to share one model"
        pending = standing.pending or bool(self._losses.missing)
        return replace(
            standing, pending=pending, quality={"eta": eta}, notes=(*standing.notes, note)
        )

    def restore(self, state: Parcel) -> None:
        super().restore(state)
        self._take_losses([state])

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
