"""The rows that are kept out of training, to tell when to stop and to calibrate on."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from peer.beliefs.parcel import Parcel

_ROWS = 2000
_LARGEST_SHARE = 0.1
_GOLDEN = (5**0.5 - 1) / 2


@lru_cache(maxsize=8)  # every round and stage asks
def is_held_out(rows: int, total_rows: int, min_rows: int) -> np.ndarray:
    """For each of a site's rows. They are spread evenly, and stay in place as more rows come.

    Their scores are shared, so a site holds out at least the guard's `min_rows`, or none.
    """
    share = min(_LARGEST_SHARE, _ROWS / max(total_rows, 1))
    held = np.arange(1, rows + 1) * _GOLDEN % 1 < share
    held &= held.sum() >= min_rows
    held.flags.writeable = False
    return held


@lru_cache(maxsize=2)
def trained_rows(sizes: tuple[int, ...]) -> np.ndarray:
    """Each site's rows beside its validation rows, at the least: its floor is its own affair."""
    total = sum(sizes)
    return np.array([rows - is_held_out(rows, total, 1).sum() for rows in sizes])


class ScoreSums(NamedTuple):
    """Sums over rows. `measure` counts those that are right, or adds up their squared errors."""

    trained: float = 0
    loss: float = 0
    held_out: float = 0
    validation_loss: float = 0
    measure: float = 0

    def quality(self, has_classes: bool) -> dict[str, float]:
        found = {"loss": self.loss / self.trained} if self.trained >= 1 else {}
        if self.held_out >= 1:
            found["validation_loss"], mean = (each / self.held_out for each in self[-2:])
            name = "validation_accuracy" if has_classes else "validation_rmse"
            found[name] = mean if has_classes else abs(mean) ** 0.5
        return found

    def pack(self) -> Parcel:
        return Parcel(arrays={"scores": np.array(self, float)})

    @classmethod
    def unpack(cls, parcel: Parcel) -> ScoreSums:
        return cls(*parcel.array("scores", (len(cls._fields),)).tolist())
