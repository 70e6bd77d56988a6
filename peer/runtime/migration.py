"""Checkpoints of earlier formats, rewritten as this release would have saved them."""

from __future__ import annotations

from collections.abc import Callable

from peer.beliefs.parcel import Parcel

# Each takes a whole checkpoint of format 1: "owner", "rounds", and the rule's state under "rule.".
_FROM_FORMAT_1: tuple[Callable[[Parcel], Parcel], ...] = ()


def upgraded(version: int, checkpoint: Parcel) -> Parcel:
    """Raises InvalidParcel."""
    for step in _FROM_FORMAT_1 if version == 1 else ():
        checkpoint = step(checkpoint)
    return checkpoint
