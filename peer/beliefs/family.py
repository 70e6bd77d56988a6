"""What every family of beliefs can do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, Self

from peer.beliefs.parcel import Parcel


class Belief(Protocol):
    """An immutable distribution over a model's parameters."""

    def kl(self, other: Self) -> float:
        """KL(self || other), in nats."""

    @classmethod
    def pool(cls, beliefs: Sequence[Self], weights: Sequence[float]) -> Self:
        """The log-linear pool (eq. 17 of the paper). The weights sum to one."""

    def pack(self) -> Parcel:
        """The whole belief, losslessly."""

    @classmethod
    def unpack(cls, parcel: Parcel) -> Self:
        """The inverse of `pack`. Raises InvalidParcel."""
