"""What adapt-then-combine asks of a model."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from peer.models.posterior import Posterior


class Descent(Protocol):
    """One site's cost and the steps that lower it. Weights are never changed in place."""

    @property
    def rows(self) -> int: ...

    @property
    def rows_a_round(self) -> int: ...

    def moments(self) -> np.ndarray:
        """The site's row count, then the means and variances that fix scales and step sizes."""

    def precondition(self, site_moments: np.ndarray, whole: bool) -> None:
        """Sets scales from a row for each site known (`whole`: all). Raises BaygoError."""

    def start(self) -> np.ndarray:
        """The same at every site. Before `precondition`, only its shape and type are valid."""

    def descend(self, weights: np.ndarray, round_number: int, rate_factor: float) -> np.ndarray:
        """`rate_factor` is the share of the full step to take."""

    def posterior(self, weights: np.ndarray) -> Posterior: ...
