"""A correction for client drift, like the control variates of SCAFFOLD (Karimireddy et al., 2020).

Training moves towards the site's own optimum and pooling moves back, and the two balance short of
the global optimum. The correction is a running sum of pooling's moves, applied before training.
Unlike SCAFFOLD's, it is never sent.

It is only for a site that passes over its rows more than once a round. Elsewhere the drift is
slight, and the correction's noise costs more than it gains.
"""

from __future__ import annotations

import numpy as np

_GAIN = 0.3
# One neighbour is heard a round, so the corrections need not sum to zero. Forgetting bounds that.
_MEMORY = 0.9


class DriftCorrection:
    def __init__(self) -> None:
        self._correction: np.ndarray | None = None
        self._trained: np.ndarray | None = None
        self._rate = 0.0

    def corrected(self, pooled: np.ndarray, rate: float, passes: float) -> np.ndarray:
        """Where training at the step size `rate` starts, from weights that have been pooled."""
        if self._trained is None or passes <= 1:
            return pooled
        pull = _GAIN * min(1.0, passes - 1) * (pooled - self._trained)
        if self._correction is not None:
            pull += _MEMORY * self._correction
        # Smaller steps drift less.
        pull *= min(1.0, rate / self._rate)
        self._correction = pull
        start: np.ndarray = pooled + pull
        return start

    def record(self, trained: np.ndarray, rate: float) -> None:
        self._trained, self._rate = trained, rate
