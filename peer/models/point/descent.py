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

    def profile(self) -> np.ndarray:
        """The site's row count, then what all need to know to agree on scales and step sizes."""

    def calibrate(self, profiles: np.ndarray, whole: bool) -> None:
        """`profiles` has a row for each site known; `whole` if that is all. Raises BaygoError."""

    def start(self) -> np.ndarray:
        """The same at every site. Before `calibrate`, only its shape and type mean anything."""

    def descend(self, weights: np.ndarray, round_number: int, pace: float) -> np.ndarray:
        """`pace` is the share of the full step to take."""

    def posterior(self, weights: np.ndarray) -> Posterior: ...
