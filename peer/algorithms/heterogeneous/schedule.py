"""The learning-rate schedule of adapt-then-combine, and its check of convergence."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from peer.models.point.regression import Regression

# The most that the predictors may move in the last quarter of the full-rate rounds: as a share
# of their whole movement, and of the target's sd or of one logit.
_SETTLED = 0.02


@dataclass(frozen=True)
class LearningRateSchedule:
    """Constant for half of the rounds, then exponential decay to `decay` times the step.

    A constant step would leave noise and bias in proportion to its size.
    """

    rounds: int
    decay: float = 1.0
    left_out: Mapping[str, int] = field(default_factory=dict)

    def rate_factor(self, round_number: int) -> float:
        return float(self.decay ** min(max(2 * round_number / self.rounds - 1, 0), 1))


class ConvergenceCheck:
    """For full-batch descent only, where weights that still move are not at the optimum."""

    def __init__(self, descent: Regression, schedule: LearningRateSchedule) -> None:
        self._descent = descent
        self._last = schedule.rounds // 2 if schedule.decay < 1 else schedule.rounds
        self._judged = False
        self.reference: np.ndarray | None = None  # movement is measured from these weights
        self.unsettled = False

    def watch(self, round_number: int, weights: np.ndarray, most_rows: float) -> None:
        """`most_rows` are those of the largest site."""
        if round_number == 3 * self._last // 4:
            self.reference = weights
        if round_number < self._last or self._judged:
            return
        self._judged, descent = True, self._descent
        if most_rows <= descent.form.batch:
            start = descent.start()
            lately = descent.change(weights - (start if self.reference is None else self.reference))
            # Relative to the whole movement, or a step that is far too small would pass.
            self.unsettled = lately > _SETTLED * min(max(descent.change(weights - start), 1e-9), 1)
