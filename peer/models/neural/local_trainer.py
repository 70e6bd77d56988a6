"""What the default rule asks of a model in one round. Free of torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.beliefs.tempered import Tempered
from peer.data.rows import Rows
from peer.models.neural.encoding import RowEncoding, Scaler
from peer.models.posterior import Posterior


@dataclass(frozen=True)
class RoundInput:
    rows: Rows
    held_out: np.ndarray  # the positions of validation rows, which are not trained on
    scaler: Scaler
    steps: int
    progress: float  # through the whole schedule, from 0 to 1
    total_rows: int
    logit_adjustment: np.ndarray  # added to the logits: one a class, or none
    random: np.random.Generator


class Diverged(ArithmeticError):
    """A round's steps left the weights unusable."""


class LocalTrainer(Protocol):
    @property
    def encoding(self) -> RowEncoding: ...

    def prior(self) -> Tempered: ...

    def train(self, belief: Tempered, given: RoundInput) -> Tempered:
        """Raises Diverged, after which it takes smaller steps."""

    def forget(self) -> None:
        """Drops all that it has kept of the rows, such as the optimiser's moments."""

    def posterior(self, belief: Tempered, scaler: Scaler) -> Posterior: ...

    def state(self) -> Parcel: ...

    def restore(self, state: Parcel) -> None:
        """Raises InvalidParcel, changing nothing."""
