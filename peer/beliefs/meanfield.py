"""Gaussians with independent coordinates, for the weights of a neural model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.seeds import generator

SKETCH_SIZE = 1024
# Bounds under which no sum or product in pooling or prediction overflows float32.
LARGEST_WEIGHT = 1e6
PRECISIONS = (1e-12, 1e24)


@dataclass(frozen=True)
class MeanField:
    """`mean` and `precision` are float32 vectors.

    `statistics` are not parameters but running averages, such as BatchNorm's. They are pooled
    linearly, which keeps a variance positive, and have no part in the KL divergence.
    """

    mean: np.ndarray
    precision: np.ndarray
    statistics: np.ndarray = field(default_factory=lambda: np.empty(0))

    def kl(self, other: MeanField) -> float:
        ratio = np.divide(other.precision, self.precision, dtype=float)
        gap = np.subtract(self.mean, other.mean, dtype=float)
        return float((ratio - 1 - np.log(ratio)).sum() + (gap * gap) @ other.precision) / 2

    @classmethod
    def pool(cls, beliefs: Sequence[MeanField], weights: Sequence[float]) -> MeanField:
        first = beliefs[0]
        precision, pull = np.zeros_like(first.precision), np.zeros_like(first.mean)
        statistics = first.statistics.copy()
        for belief, weight in zip(beliefs, weights, strict=True):
            share = belief.precision * np.float32(weight)
            precision += share
            pull += share * (belief.mean - first.mean)
            statistics += weight * (belief.statistics - first.statistics)
        return cls(first.mean + pull / precision, precision, statistics)

    def sketch(self, seed: int, key: int = 0) -> MeanField:
        """The marginal on the coordinates that `seed` and `key` name."""
        chosen = sketch_coordinates(len(self.mean), seed, key)
        return MeanField(self.mean[chosen], self.precision[chosen])

    def pack(self) -> Parcel:
        return Parcel(
            arrays={"mean": self.mean, "precision": self.precision, "statistics": self.statistics}
        )

    @classmethod
    def unpack(cls, parcel: Parcel) -> MeanField:
        mean = bounded(parcel, "mean", (None,), -LARGEST_WEIGHT, LARGEST_WEIGHT)
        precision = bounded(parcel, "precision", mean.shape, *PRECISIONS)
        return cls(mean, precision, parcel.array("statistics", (None,)))


def bounded(
    parcel: Parcel,
    name: str,
    shape: tuple[int | None, ...],
    least: float,
    most: float,
    dtype: type[np.generic] = np.float32,
) -> np.ndarray:
    array = parcel.array(name, shape, dtype)
    if array.size and not least <= array.min() <= array.max() <= most:
        raise InvalidParcel(f"{name} is not between {least:g} and {most:g}")
    return array


@lru_cache(maxsize=16)
def sketch_coordinates(size: int, seed: int, key: int) -> np.ndarray:
    """All the coordinates if they are few, and else a sample that every agent can draw."""
    if size <= SKETCH_SIZE:
        return np.arange(size)
    return np.sort(generator(seed, "sketch", key).choice(size, SKETCH_SIZE, replace=False))
