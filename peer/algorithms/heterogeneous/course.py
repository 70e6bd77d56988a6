"""How a descent's step changes over the rounds, and whether there were enough of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from peer.models.point.regression import Regression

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


class Settling:
    """Without the noise of batches, weights that still move have not reached the optimum."""

    def __init__(self, descent: Regression, course: Course) -> None:
        self._descent = descent
        self._last = course.rounds // 2 if course.cooling < 1 else course.rounds
        self._judged = False
        self.mark: np.ndarray | None = None  # the weights that later movement is measured from
        self.unsettled = False

    def watch(self, round_number: int, weights: np.ndarray, most_rows: float) -> None:
        """`most_rows` are those of the largest site."""
        if round_number == 3 * self._last // 4:
            self.mark = weights
        if round_number < self._last or self._judged:
            return
        self._judged, descent = True, self._descent
        if most_rows <= descent.form.batch:
            start = descent.start()
            lately = descent.change(weights - (start if self.mark is None else self.mark))
            # A step that is far too small moves little, but as much lately as it ever did.
            self.unsettled = lately > _SETTLED * min(max(descent.change(weights - start), 1e-9), 1)
