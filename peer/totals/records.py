"""Addends as records: what a site publishes in the open, and the total of many."""

from __future__ import annotations

import numpy as np

from peer.beliefs.parcel import InvalidParcel
from peer.totals.double_double import DoubleDouble


def to_record(addend: DoubleDouble) -> np.ndarray:
    """The high parts of a vector, and then the low parts."""
    return np.concatenate([addend.high, addend.low])


def addends_of(records: np.ndarray) -> DoubleDouble:
    """Of records that lie one a row."""
    length = records.shape[1] // 2
    return DoubleDouble(records[:, :length], records[:, length:])


def total_of(records: np.ndarray) -> DoubleDouble:
    """The same records in the same order give the same bits on any machine."""
    return addends_of(records).sum()


def check_records(records: np.ndarray) -> None:
    addends = addends_of(records)
    if addends.high.shape != addends.low.shape:
        raise InvalidParcel("a record has the wrong length")
    if (np.abs(addends.low) > 2.0**-52 * np.abs(addends.high)).any():
        raise InvalidParcel("a record's remainders do not belong to its numbers")
