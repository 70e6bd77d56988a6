"""Adapt then combine: a gradient step on the site's own cost, then a mix of neighbours' results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from peer.algorithms.heterogeneous.mixing import degree_in, roster_in
from peer.algorithms.heterogeneous.schedule import ConvergenceCheck, LearningRateSchedule
from peer.algorithms.rule import Instruction, Publication, Round, Status
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.point.descent import Descent
from peer.models.point.regression import Regression
from peer.models.posterior import Posterior
from peer.totals.flood import Flood, FloodMessage

D = TypeVar("D", bound=Descent)


@dataclass(frozen=True)
class NeighbourState:
    weights: np.ndarray | None  # None from an agent that has not begun
    degree: int
    site_moments: FloodMessage
    parcel: Parcel


class AdaptThenCombine(Generic[D]):
    """Begins once the sites' moments have stopped arriving, as they fix the coordinates."""

    def __init__(self, descent: D, roster: Roster, schedule: LearningRateSchedule) -> None:
        self._descent, self._roster, self._schedule = descent, roster, schedule
        self._site_moments = Flood(roster, len(descent.moments()))
        self._write_moments()
        self._weights = self._adapted = descent.start()
        self._begun = self._stepped = self._diverged = self._too_late = False
        self._degree = 0
        self._convergence = (
            ConvergenceCheck(descent, schedule) if isinstance(descent, Regression) else None
        )
        if not self._site_moments.missing:
            self._precondition()

    def _mix(self, round: Round, heard: Mapping[str, NeighbourState]) -> np.ndarray:
        """The new weights, from `_adapted` and from neighbours that have all begun."""
        raise NotImplementedError

    def _join(self, others: Mapping[str, np.ndarray]) -> np.ndarray:
        """Where to begin among neighbours that are under way, so as not to drag them back."""
        return np.asarray(np.mean(list(others.values()), axis=0))

    def _answer(self) -> Posterior:
        return self._descent.posterior(self._weights)

    def instruct(self, instruction: Instruction) -> None:
        self._roster = roster_in(instruction)
        self._site_moments.set_roster(self._roster)
        if self._begun:
            self._precondition()

    def adapt(self, round: Round) -> int:
        self._degree = len(round.reachable)
        if not self._begun:
            return 0
        with np.errstate(all="ignore"):
            rate_factor = self._schedule.rate_factor(round.number)
            adapted = self._descent.descend(self._weights, round.number, rate_factor)
        # Far below overflow, so that neighbours can still add it up.
        self._diverged = not np.abs(adapted).max() < np.finfo(adapted.dtype).max ** 0.5
        self._adapted = self._weights if self._diverged else adapted
        return self._descent.rows_a_round

    def publish(self) -> Publication:
        return Publication(self._pack(self._adapted, whole=False))

    def read(self, neighbour: str, parcel: Parcel) -> NeighbourState:
        moments = self._site_moments.read(parcel.part("sites"))
        return NeighbourState(self._weights_in(parcel), degree_in(parcel), moments, parcel)

    def _weights_in(self, parcel: Parcel) -> np.ndarray | None:
        if "weights" not in parcel.arrays:
            return None
        return parcel.array("weights", self._weights.shape, self._weights.dtype.type)

    def combine(self, round: Round, heard: Mapping[str, NeighbourState]) -> None:
        begun = {name: each for name, each in heard.items() if each.weights is not None}
        if self._begun:
            self._weights, self._stepped = self._mix(round, begun), True
            if self._convergence:
                self._convergence.watch(round.number, self._weights, self._row_counts().max())
        news = self._site_moments.merge([each.site_moments for each in heard.values()])
        if news:
            self._write_moments()
        if self._begun and news:
            self._precondition()
            self._too_late |= self._schedule.rate_factor(round.number) < 1
        elif not self._begun and (self._site_moments.quiet or not self._site_moments.missing):
            self._precondition()
            if self._begun and begun:
                self._weights = self._join(weights_of(begun))

    def has_work(self, round: Round) -> bool:
        return not round.reachable

    def status(self) -> Status:
        notes: tuple[str, ...] = ()
        if self._diverged:
            notes += (f"{self._roster.me} has diverged: use a smaller step",)
        if self._convergence and self._convergence.unsettled:
            notes += ("The coefficients had not settled: use more --rounds",)
        if self._too_late:
            notes += ("A site joined after the step had begun to shrink: run again to take it in",)
        regression = isinstance(self._descent, Regression)
        return Status(
            self._descent.rows,
            self._site_moments.missing,
            pending=self._diverged or self._too_late or not self._stepped,
            left_out=self._schedule.left_out,
            estimates=self._answer().estimates() if regression and self._begun else {},
            classes=getattr(self._answer(), "classes", ()) if regression and self._begun else (),
            notes=notes,
        )

    def posterior(self) -> Posterior | None:
        if not self._begun or not self._row_counts().any():
            return None
        return self._answer()

    def state(self) -> Parcel:
        return self._pack(self._weights, whole=True)

    def restore(self, state: Parcel) -> None:
        weights = self._weights_in(state)
        self._site_moments.restore(state.part("sites"))
        self._write_moments()
        if weights is not None:
            self._precondition()
            self._weights = self._adapted = weights
            self._stepped = True
            if self._convergence:
                self._convergence.reference = weights

    def _pack(self, weights: np.ndarray, whole: bool) -> Parcel:
        own = Parcel({"degree": self._degree}, {"weights": weights} if self._begun else {})
        return own | self._site_moments.pack(whole).under("sites")

    def _write_moments(self) -> None:
        """Also over a record of this site's earlier rows, which the network may still hold."""
        try:
            self._site_moments.write(self._descent.moments())
        except InvalidParcel as error:
            problem = f"the rows of {self._roster.me} cannot be summarised: {error}"
            raise BaygoError(problem) from error

    def _row_counts(self) -> np.ndarray:
        return self._site_moments.records()[:, 0]

    def _precondition(self) -> None:
        self._descent.precondition(self._site_moments.records(), not self._site_moments.missing)
        if not self._begun:
            self._weights = self._adapted = self._descent.start()
        self._begun = True


def weights_of(heard: Mapping[str, NeighbourState]) -> dict[str, np.ndarray]:
    return {name: each.weights for name, each in heard.items() if each.weights is not None}
