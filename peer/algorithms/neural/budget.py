"""How many steps a round has, and how many rounds a run: the stop rule. It sees no test rows."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, sqrt

_ROUNDS = 40
_LEAST_PASSES = 4
_STEPS = (32, 150)
_FEWEST_STEPS = 12


@dataclass(frozen=True)
class Budget:
    """`steps` and `rounds` are the user's, if given."""

    batch: int
    steps: int | None = None
    rounds: int | None = None

    def steps_of(self, rows: int, largest: int) -> int:
        """In proportion to the site's rows, so that every row is seen about as often."""
        return ceil(self._steps_of_largest(largest) * rows / max(rows, largest, 1))

    def length(self, largest: int, members: int, neighbours: int) -> float:
        """Rounds in the whole schedule: more on a graph that mixes slowly, or with many rows."""
        rows_a_round = self.batch * (self._steps_of_largest(largest) or largest or 1)
        mixing = _ROUNDS * sqrt(max(1, members / (neighbours + 1)))
        return max(mixing, _LEAST_PASSES * largest / rows_a_round)

    def _steps_of_largest(self, largest: int) -> int:
        """A third of a pass over its rows; more of it, up to a few passes, if they are few."""
        if self.steps is not None:
            return self.steps
        a_pass = largest / self.batch
        least = min(max(2 * a_pass, _FEWEST_STEPS), _STEPS[0])
        return ceil(min(max(a_pass / 3, least), _STEPS[1]))
