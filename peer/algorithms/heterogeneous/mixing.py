"""What the rules that average with all their neighbours have in common."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from peer.algorithms.rule import Instruction
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.errors import BaygoError
from peer.membership.members import Roster


def mixed(
    own: np.ndarray, others: Mapping[str, np.ndarray], row: Mapping[str, float]
) -> np.ndarray:
    """What `row` does not give to the others stays with `own`."""
    total: np.ndarray = own * (1 - sum(row.values()))
    for name, weight in row.items():
        total += weight * others[name]
    return total


def degree_in(parcel: Parcel) -> int:
    if not 0 <= (degree := parcel.fact("degree", int)) < 1 << 31:
        raise InvalidParcel("degree is out of range")
    return degree


def roster_in(instruction: Instruction) -> Roster:
    if not isinstance(instruction, Roster):
        raise BaygoError("only the algorithm baygo takes more rows or a withdrawal")
    return instruction
