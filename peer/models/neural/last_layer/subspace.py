"""The directions of a layer's inputs in which it is fitted, where the rows are too few for all."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models.neural.last_layer.low_rank import RANK


@dataclass(frozen=True)
class Subspace:
    """All `width` inputs, or the first `size` cosines of the DCT after the constant.

    Each cosine mixes all units, so one that few rows activate does not stand out in the sums.
    """

    width: int
    size: int

    @property
    def is_whole(self) -> bool:
        return self.size == self.width

    @cached_property
    def _basis(self) -> np.ndarray:
        angles = np.outer(np.arange(self.width) + 0.5, np.arange(1, self.size + 1))
        return np.asarray(np.cos(np.pi * angles / self.width) * (2 / self.width) ** 0.5, np.float32)

    def coordinates(self, features: np.ndarray) -> np.ndarray:
        """From (rows, width) to (rows, size)."""
        return features if self.is_whole else features @ self._basis

    def lifted(self, weights: np.ndarray, power: int = 1) -> np.ndarray:
        """From (outputs, size + 1) to (outputs, width + 1). A precision takes the `power` 2."""
        if self.is_whole:
            return weights
        return np.column_stack([weights[:, :-1] @ self._basis.T**power, weights[:, -1]])

    def pack(self) -> Parcel:
        return Parcel({"width": self.width, "directions": self.size})

    @classmethod
    def unpack(cls, parcel: Parcel) -> Subspace:
        width, size = parcel.fact("width", int), parcel.fact("directions", int)
        if not (0 < size == width or 0 < size < min(width, RANK)):
            raise InvalidParcel("a last layer has no such directions")
        return cls(width, size)
