"""Algorithm 1 of the BayGO paper, and its baselines: a local update, then log-linear pooling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

import numpy as np

from peer.algorithms.rule import Appraisal, Instruction, Publication, Round, Status
from peer.beliefs.family import Belief
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.posterior import Posterior
from peer.seeds import generator
from peer.totals.flood import Flood, FloodMessage

B = TypeVar("B", bound=Belief)

_CAVEAT = (
    "the paper's update counts the same rows again each round, so do not trust its intervals; "
    "the default algorithm does not",
)
_OVERFLOWED = "a neighbour's posterior made the update overflow, and was left out of that round"


class UpdatingModel(Protocol[B]):
    @property
    def rows(self) -> int: ...

    def prior(self) -> B: ...

    def update(self, belief: B, round_number: int) -> B:
        """Step 4: the posterior after this round's batch, with `belief` as the prior."""

    def sketch(self, belief: B, round_number: int) -> B:
        """The part of a belief that neighbours rank each other by."""

    def posterior(self, belief: B) -> Posterior: ...


class ConjugateModel(Protocol[B]):
    def prior(self) -> B: ...

    def update(self, belief: B, batch: Rows) -> B: ...

    def posterior(self, belief: B) -> Posterior: ...


@runtime_checkable
class Conjugate(Protocol):
    """A model that offers the paper's update."""

    def conjugate_model(self, schema: Schema) -> ConjugateModel[Any]: ...


@dataclass(frozen=True)
class Batched(Generic[B]):
    """Step 3 for a small model, whose summary is its whole belief. No `size` means all the rows."""

    model: ConjugateModel[B]
    data: Rows
    size: int | None
    seed: int
    agent: str

    @property
    def rows(self) -> int:
        return len(self.data)

    def prior(self) -> B:
        return self.model.prior()

    def update(self, belief: B, round_number: int) -> B:
        batch = self.data
        if self.size is not None and self.size < self.rows:
            random = generator(self.seed, self.agent, round_number, "batch")
            batch = batch[random.choice(self.rows, self.size, replace=False)]
        return self.model.update(belief, batch)

    def sketch(self, belief: B, round_number: int) -> B:
        return belief

    def posterior(self, belief: B) -> Posterior:
        return self.model.posterior(belief)


class UniformPooling(Generic[B]):
    """Equal weights on oneself and on every neighbour heard."""

    def __init__(self, model: UpdatingModel[B], roster: Roster) -> None:
        self._model = model
        self._sites = Flood(roster)
        self._pooled = self._updated = model.prior()
        self._round = 0
        self._notes: tuple[str, ...] = _CAVEAT

    def instruct(self, instruction: Instruction) -> None:
        if not isinstance(instruction, Roster):
            raise BaygoError("only the algorithm baygo takes more rows or a withdrawal")
        self._sites.set_roster(instruction)

    def adapt(self, round: Round) -> int:
        updated = self._model.update(self._pooled, round.number)
        if self._pooled is not self._updated and not _is_sound(updated):
            self._leave_out_the_heard()
            updated = self._model.update(self._pooled, round.number)
        self._updated, self._round = updated, round.number
        return self._model.rows

    def publish(self) -> Publication:
        return Publication(self._whole(self._updated))

    def read(self, neighbour: str, parcel: Parcel) -> tuple[B, FloodMessage]:
        return _unpack_like(self._pooled, parcel), self._sites.read(parcel.part("sites"))

    def combine(self, round: Round, heard: Mapping[str, tuple[B, FloodMessage]]) -> None:
        beliefs = [self._updated, *(belief for belief, _ in heard.values())]
        self._pooled = (
            self._updated.pool(beliefs, self._weights(len(heard))) if heard else beliefs[0]
        )
        if heard and not _is_sound(self._pooled):
            self._leave_out_the_heard()
        self._sites.merge(sites for _, sites in heard.values())

    def _leave_out_the_heard(self) -> None:
        """It passed the checks and still overflows, so the round goes without it."""
        self._pooled, self._notes = self._updated, (*_CAVEAT, _OVERFLOWED)

    def has_work(self, round: Round) -> bool:
        return not round.reachable

    def status(self) -> Status:
        estimates = self.posterior().estimates()
        return Status(self._model.rows, self._sites.missing, estimates=estimates, notes=self._notes)

    def posterior(self) -> Posterior:
        return self._model.posterior(self._pooled)

    def state(self) -> Parcel:
        return self._whole(self._pooled)

    def restore(self, state: Parcel) -> None:
        self._pooled, sites = self.read("", state)
        self._sites.merge([sites])

    def _whole(self, belief: B) -> Parcel:
        return belief.pack() | self._sites.pack().under("sites")

    def _weights(self, heard: int) -> list[float]:
        return [1 / (heard + 1)] * (heard + 1)


class LocalBaseline(UniformPooling[B]):
    """No collaboration: nothing is published."""

    def publish(self) -> Publication:
        return Publication(Parcel())

    def read(self, neighbour: str, parcel: Parcel) -> Any:
        return None if neighbour else super().read(neighbour, parcel)

    def combine(self, round: Round, heard: Mapping[str, Any]) -> None:
        super().combine(round, {})

    def has_work(self, round: Round) -> bool:
        return True


class PaperPooling(UniformPooling[B]):
    """Eq. 14: `delta` on oneself and the rest on the neighbour with the highest KL."""

    fair = False

    def __init__(self, model: UpdatingModel[B], roster: Roster, delta: float) -> None:
        super().__init__(model, roster)
        self._delta = delta

    def publish(self) -> Publication:
        whole = self._whole(self._updated)
        self._sketch = self._model.sketch(self._updated, self._round)
        return Publication(self._sketch.pack(), lambda neighbour, request: whole)

    def appraise(self, neighbour: str, summary: Parcel) -> Appraisal:
        return Appraisal(self._sketch.kl(_unpack_like(self._sketch, summary)))

    def request(self, neighbour: str, summary: Parcel) -> Parcel:
        return Parcel()

    def _weights(self, heard: int) -> list[float]:
        return [self._delta, 1 - self._delta]


def _is_sound(belief: Belief) -> bool:
    return all(np.isfinite(array).all() for array in belief.pack().arrays.values())


def _unpack_like(own: B, parcel: Parcel) -> B:
    for name, array in own.pack().arrays.items():
        parcel.array(name, array.shape, array.dtype.type)
    belief = own.unpack(parcel)
    try:
        own.kl(belief)
    except ValueError as error:
        raise InvalidParcel("its covariance is not positive definite") from error
    return belief
