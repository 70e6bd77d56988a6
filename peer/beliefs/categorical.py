"""Beliefs over a finite set of hypotheses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel


@dataclass(frozen=True)
class Categorical:
    """Held as logarithms, so a hypothesis that is all but ruled out keeps the KL finite."""

    log_probabilities: np.ndarray

    @classmethod
    def normalised(cls, log_weights: np.ndarray) -> Categorical:
        shifted = log_weights - log_weights.max()
        return cls(shifted - np.log(np.exp(shifted).sum()))

    @property
    def probabilities(self) -> np.ndarray:
        probabilities: np.ndarray = np.exp(self.log_probabilities)
        return probabilities

    def kl(self, other: Categorical) -> float:
        """Sums p log(p / q) - p + q, as the plain sum loses all once a belief rounds to one."""
        p, q = self.probabilities, other.probabilities
        gap = self.log_probabilities - other.log_probabilities
        near = gap.clip(-1, 1)
        return float(np.where(gap == near, p * (near + np.expm1(-near)), p * gap - p + q).sum())

    @classmethod
    def pool(cls, beliefs: Sequence[Categorical], weights: Sequence[float]) -> Categorical:
        return cls.normalised(np.array(weights) @ [each.log_probabilities for each in beliefs])

    def pack(self) -> Parcel:
        return Parcel(arrays={"log_probabilities": self.log_probabilities})

    @classmethod
    def unpack(cls, parcel: Parcel) -> Categorical:
        logs = parcel.array("log_probabilities", (None,))
        if not len(logs) or logs.min() < -1e200 or abs(np.logaddexp.reduce(logs)) > 1e-6:
            raise InvalidParcel("the probabilities do not sum to one")
        return cls(logs)
