"""A correction for the way that a site's own rows pull it from the rest of the network.

Training leans towards the site's own optimum and pooling pulls it back, round after round, and the
two balance short of the network's optimum. The correction learns that pull and applies it before
training, as gradient tracking does, but with nothing more sent.

It is for a site that passes over its rows several times a round, and so learns them by heart.
Elsewhere the drift is slight, and the correction's noise costs more than it gains.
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

    def note(self, trained: np.ndarray, rate: float) -> None:
        self._trained, self._rate = trained, rate
