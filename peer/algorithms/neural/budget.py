"""How many steps a round has, and how many rounds the schedule."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, inf, sqrt

# The schedule has this many of the longest rounds, or as many steps in shorter ones.
_ROUNDS = 40
_LEAST_PASSES = 4
_STEPS = (32, 150)
_FEWEST_STEPS, _FEWEST_TUNING_STEPS = 12, 4
# The largest site trains for this many times as long as an exchange takes.
_TRAINING_AN_EXCHANGE = 8
# A preview takes about as long as this many exchanges, and each may add a tenth to the training.
_PREVIEW, _PREVIEW_SHARE = 30, 0.1


@dataclass(frozen=True)
class Budget:
    """`steps` and `rounds` are the user's, if given. `exchange` is the cost of one, in steps."""

    batch: int
    steps: int | None = None
    rounds: int | None = None
    exchange: float = inf
    fine_tunes: bool = False  # a pretrained module needs few passes, however few the rows

    def steps_of(self, rows: int, largest: int) -> int:
        """In proportion to the site's rows, so that every row is seen about as often."""
        return ceil(self._steps_of_largest(largest) * rows / max(rows, largest, 1))

    def length(self, largest: int, members: int, neighbours: int) -> float:
        """Rounds in the whole schedule: more on a graph that mixes slowly, or with many rows."""
        mixing = _ROUNDS * sqrt(max(1, members / (neighbours + 1)))
        if not (steps := self._steps_of_largest(largest)):
            return mixing
        return max(mixing * self._longest(largest), _LEAST_PASSES * largest / self.batch) / steps

    def affords_preview(self, largest: int, rounds: float) -> bool:
        steps = rounds * self._steps_of_largest(largest)
        return self.rounds is None and _PREVIEW * self.exchange < _PREVIEW_SHARE * steps

    def _steps_of_largest(self, largest: int) -> int:
        """Sites drift apart between exchanges, so rounds are as short as their cost allows."""
        if self.steps is not None or self.rounds is not None:
            return self._longest(largest)
        affordable = max(_FEWEST_STEPS, _TRAINING_AN_EXCHANGE * self.exchange)
        return ceil(min(self._longest(largest), affordable))

    def _longest(self, largest: int) -> int:
        """A third of a pass over its rows; more of it, up to a few passes, if they are few."""
        if self.steps is not None:
            return self.steps
        a_pass = largest / self.batch
        least = min(max(2 * a_pass, _FEWEST_STEPS), _STEPS[0])
        least = _FEWEST_TUNING_STEPS if self.fine_tunes else least
        return ceil(min(max(a_pass / 3, least), _STEPS[1]))
