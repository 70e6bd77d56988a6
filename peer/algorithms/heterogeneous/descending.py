"""Adapt then combine: a gradient step on the site's own cost, then a mix of neighbours' results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from peer.algorithms.heterogeneous.course import Course, Settling
from peer.algorithms.heterogeneous.flood import Entries, Flood
from peer.algorithms.heterogeneous.mixing import degree_in, roster_in
from peer.algorithms.rule import Instruction, Publication, Roster, Round, Standing
from peer.beliefs.parcel import Parcel
from peer.models.point.descent import Descent
from peer.models.point.regression import Regression
from peer.models.posterior import Posterior

D = TypeVar("D", bound=Descent)


@dataclass(frozen=True)
class Heard:
    weights: np.ndarray | None  # None from an agent that has not begun
    degree: int
    profiles: Entries
    parcel: Parcel


class Descending(Generic[D]):
    """Begins once the sites' profiles have stopped arriving: they fix the shared coordinates."""

    def __init__(self, descent: D, roster: Roster, course: Course) -> None:
        self._descent, self._roster, self._course = descent, roster, course
        self._profiles = Flood(roster.members, len(descent.profile()))
        self._profiles.enter({roster.me: descent.profile()})
        self._weights = self._adapted = descent.start()
        self._begun = self._stepped = self._diverged = self._too_late = False
        self._degree = 0
        self._settling = Settling(descent, course) if isinstance(descent, Regression) else None
        if not self._profiles.missing:
            self._calibrate()

    def _mix(self, round: Round, heard: Mapping[str, Heard]) -> np.ndarray:
        """The new weights, from `_adapted` and from neighbours that have all begun."""
        raise NotImplementedError

    def _join(self, others: Mapping[str, np.ndarray]) -> np.ndarray:
        """Where to begin among neighbours that are under way, so as not to drag them back."""
        return np.asarray(np.mean(list(others.values()), axis=0))

    def _answer(self) -> Posterior:
        return self._descent.posterior(self._weights)

    def instruct(self, instruction: Instruction) -> None:
        self._roster = roster_in(instruction)
        self._profiles.keep(self._roster.members)
        if self._begun:
            self._calibrate()

    def adapt(self, round: Round) -> int:
        self._degree = len(round.reachable)
        if not self._begun:
            return 0
        with np.errstate(all="ignore"):
            pace = self._course.pace(round.number)
            adapted = self._descent.descend(self._weights, round.number, pace)
        # Far below overflow, so that neighbours can still add it up.
        self._diverged = not np.abs(adapted).max() < np.finfo(adapted.dtype).max ** 0.5
        self._adapted = self._weights if self._diverged else adapted
        return self._descent.rows_a_round

    def publish(self) -> Publication:
        return Publication(self._pack(self._adapted, whole=False))

    def read(self, neighbour: str, parcel: Parcel) -> Heard:
        weights, own = None, self._weights
        if "weights" in parcel.arrays:
            weights = parcel.array("weights", own.shape, own.dtype.type)
        return Heard(weights, degree_in(parcel), self._profiles.read(parcel.part("sites")), parcel)

    def combine(self, round: Round, heard: Mapping[str, Heard]) -> None:
        begun = {name: each for name, each in heard.items() if each.weights is not None}
        if self._begun:
            self._weights, self._stepped = self._mix(round, begun), True
            if self._settling:
                self._settling.watch(round.number, self._weights, self._row_counts().max())
        news = self._profiles.merge([each.profiles for each in heard.values()])
        if self._begun and news:
            self._calibrate()
            self._too_late |= self._course.pace(round.number) < 1
        elif not self._begun and (self._profiles.quiet or not self._profiles.missing):
            self._calibrate()
            if self._begun and begun:
                self._weights = self._join(weights_of(begun))

    def has_work(self, round: Round) -> bool:
        return not round.reachable

    def standing(self) -> Standing:
        notes: tuple[str, ...] = ()
        if self._diverged:
            notes += (f"{self._roster.me} has diverged: use a smaller step",)
        if self._settling and self._settling.unsettled:
            notes += ("The coefficients had not settled: use more --rounds",)
        if self._too_late:
            notes += ("A site joined after the step had begun to shrink: run again to take it in",)
        regression = isinstance(self._descent, Regression)
        return Standing(
            self._descent.rows,
            self._profiles.missing,
            pending=self._diverged or self._too_late or not self._stepped,
            left_out=self._course.left_out,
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
        saved = self.read(self._roster.me, state)
        self._profiles.enter(saved.profiles.entries)
        if saved.weights is not None:
            self._calibrate()
            self._weights = self._adapted = saved.weights
            self._stepped = True
            if self._settling:
                self._settling.mark = saved.weights

    def _pack(self, weights: np.ndarray, whole: bool) -> Parcel:
        own = Parcel({"degree": self._degree}, {"weights": weights} if self._begun else {})
        return own | self._profiles.pack(whole).under("sites")

    def _row_counts(self) -> np.ndarray:
        return self._profiles.table()[:, 0]

    def _calibrate(self) -> None:
        self._descent.calibrate(self._profiles.table(), not self._profiles.missing)
        if not self._begun:
            self._weights = self._adapted = self._descent.start()
        self._begun = True


def weights_of(heard: Mapping[str, Heard]) -> dict[str, np.ndarray]:
    return {name: each.weights for name, each in heard.items() if each.weights is not None}
