"""Training and validation scores from totals, and whether training should go on.

Each site scores the model that it serves on its own rows, about ten times a schedule. Its record
also says whether it has finished training, which is how the largest site learns that all have.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from peer.beliefs.parcel import InvalidParcel
from peer.membership.members import Roster
from peer.models.neural.validation import ScoreSums
from peer.totals.ledger import Ledger

_HEADER = "scores"
_FIELDS = 4  # before the scores: a count of 1, the generation, the subject, and 1 if finished
# The last two scorings must lower the best loss before them by this share, and by so much.
_WORTHWHILE, _LEAST_GAIN = 0.1, {True: 0.01, False: 1e-4}


class SharedScores:
    def __init__(self, roster: Roster, has_classes: bool) -> None:
        self.ledger = Ledger(roster, _check)
        self.has_classes = has_classes
        self.restart()

    def restart(self) -> None:
        self.own = ScoreSums()
        self._losses: list[float] = []

    def write(self, generation: int, subject: int, is_finished: bool) -> None:
        values = np.array([1, generation, subject, is_finished, *self.own], float)
        self.ledger.renew(_HEADER, values)

    def _current(self) -> dict[str, np.ndarray]:
        """The records of the own generation and subject."""
        values = self.ledger.groups().get(_HEADER, ())
        records = zip(self.ledger.rows_by_origin(), values, strict=True)
        own = self.ledger.own
        key = own.values[1:3].tolist() if own and own.header else None
        return {name: each for name, each in records if each[1:3].tolist() == key}

    def unfinished(self, sites: Collection[str]) -> tuple[str, ...]:
        records = self._current()
        return tuple(name for name in sites if name not in records or not records[name][3])

    @property
    def says_finished(self) -> bool:
        return bool((own := self.ledger.own) and own.header and own.values[3])

    def total(self) -> ScoreSums:
        total = sum(
            (each[_FIELDS:] for each in self._current().values()), np.array(ScoreSums(), float)
        )
        return ScoreSums(*total.tolist())

    def note_loss(self) -> None:
        if (loss := self.total().quality(self.has_classes).get("validation_loss")) is not None:
            self._losses.append(loss)

    @property
    def is_improving(self) -> bool:
        if len(self._losses) < 3:
            return bool(self._losses)
        best = min(self._losses[:-2])
        least = max(_WORTHWHILE * abs(best), _LEAST_GAIN[self.has_classes])
        return min(self._losses[-2:]) < best - least


def _check(header: str, values: np.ndarray) -> None:
    if header != _HEADER or values.shape[1] != _FIELDS + len(ScoreSums()):
        raise InvalidParcel("a record does not hold scores")
