"""Adapt then combine: a gradient step on the site's own cost, then a mix of neighbours' results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from peer.algorithms.heterogeneous.census import Census, Returns
from peer.algorithms.rule import Instruction, Publication, Roster, Round, Standing
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.errors import BaygoError
from peer.graph.weights import Weighting
from peer.models.point.descent import Descent
from peer.models.point.regression import Regression
from peer.models.posterior import Posterior

D = TypeVar("D", bound=Descent)

# The most movement over the last quarter of the rounds at the full step: as a share of all the
# movement, and of the target's sd or a logit.
_SETTLED = 0.02


@dataclass(frozen=True)
class Course:
    """A constant step leaves noise and bias in proportion to it, so it shrinks towards the end."""

    rounds: int
    cooling: float = 1.0
    left_out: Mapping[str, int] = field(default_factory=dict)

    def pace(self, round_number: int) -> float:
        return float(self.cooling ** min(max(2 * round_number / self.rounds - 1, 0), 1))


@dataclass(frozen=True)
class Heard:
    weights: np.ndarray | None  # None from an agent that has not begun
    degree: int
    profiles: Returns
    parcel: Parcel


def mixed(
    own: np.ndarray, others: Mapping[str, np.ndarray], row: Mapping[str, float]
) -> np.ndarray:
    """What `row` does not give to the others stays with `own`."""
    total: np.ndarray = own * (1 - sum(row.values()))
    for name, weight in row.items():
        total += weight * others[name]
    return total


class Descending(Generic[D]):
    """Begins once the sites' profiles have stopped arriving: they fix the shared coordinates."""

    def __init__(self, descent: D, roster: Roster, course: Course) -> None:
        self._descent, self._roster, self._course = descent, roster, course
        self._profiles = Census(roster.members, len(descent.profile()))
        self._profiles.enter({roster.me: descent.profile()})
        self._weights = self._adapted = descent.start()
        self._begun = self._stepped = self._diverged = self._too_late = False
        self._degree = 0
        self._mark: np.ndarray | None = None
        self._drift: float | None = None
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
        roster = roster_in(instruction)
        self._roster = roster
        self._profiles.keep(roster.members)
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
            self._watch(round.number)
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
        if (self._drift or 0) > _SETTLED:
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
            notes=notes,
        )

    def posterior(self) -> Posterior | None:
        if not self._begun or not self._profiles.table()[:, 0].any():
            return None
        return self._answer()

    def state(self) -> Parcel:
        return self._pack(self._weights, whole=True)

    def restore(self, state: Parcel) -> None:
        saved = self.read(self._roster.me, state)
        self._profiles.enter(saved.profiles.entries)
        if saved.weights is not None:
            self._calibrate()
            self._weights = self._adapted = self._mark = saved.weights
            self._stepped = True

    def _pack(self, weights: np.ndarray, whole: bool) -> Parcel:
        own = Parcel({"degree": self._degree}, {"weights": weights} if self._begun else {})
        return own | self._profiles.pack(whole).under("sites")

    def _calibrate(self) -> None:
        self._descent.calibrate(self._profiles.table(), not self._profiles.missing)
        if not self._begun:
            self._weights = self._adapted = self._descent.start()
        self._begun = True

    def _watch(self, round_number: int) -> None:
        """Without the noise of batches, weights that still move have not reached the optimum."""
        descent, course = self._descent, self._course
        last = course.rounds // 2 if course.cooling < 1 else course.rounds
        if round_number == 3 * last // 4:
            self._mark = self._weights
        if not isinstance(descent, Regression) or round_number < last or self._drift is not None:
            return
        self._drift, start = 0.0, descent.start()
        if self._profiles.table()[:, 0].max() <= descent.form.batch:
            lately = descent.change(self._weights - (start if self._mark is None else self._mark))
            # A step that is far too small moves little, but as much lately as it ever did.
            self._drift = lately / min(max(descent.change(self._weights - start), 1e-9), 1)


class Diffusion(Descending[Descent]):
    """One model for all (Chen and Sayed, 2012). With the MAML cost this is Dif-MAML."""

    def __init__(self, descent: Descent, roster: Roster, course: Course, by: Weighting) -> None:
        super().__init__(descent, roster, course)
        self._weighting = by

    def _mix(self, round: Round, heard: Mapping[str, Heard]) -> np.ndarray:
        row = self._weighting(self._degree, {name: each.degree for name, each in heard.items()})
        return mixed(self._adapted, weights_of(heard), row)


def weights_of(heard: Mapping[str, Heard]) -> dict[str, np.ndarray]:
    return {name: each.weights for name, each in heard.items() if each.weights is not None}


def degree_in(parcel: Parcel) -> int:
    if not 0 <= (degree := parcel.fact("degree", int)) < 1 << 31:
        raise InvalidParcel("degree is out of range")
    return degree


def roster_in(instruction: Instruction) -> Roster:
    if not isinstance(instruction, Roster):
        raise BaygoError("only the algorithm baygo takes more rows or a withdrawal")
    return instruction
