"""How many digits a stage's numbers keep, and their sums in the open."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from peer.beliefs.gaussian import LARGEST
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.members import MOST_MEMBERS
from peer.totals.double_double import DoubleDouble
from peer.totals.records import addends_of, check_records, to_record, total_of


@dataclass(frozen=True)
class Encoding:
    """Under masks a site's numbers may be up to `largest`, and are rounded to the `resolution`.

    In the open they are double-doubles, or float32s if `single`.
    """

    largest: float
    resolution: float
    single: bool = False

    @classmethod
    def narrow(cls, largest: float) -> Encoding:
        """Four bytes a number in the open, and six under masks."""
        bound = 2.0 ** np.ceil(np.log2(largest))
        return cls(bound, bound * 2.0**-32, single=True)

    def require(self, numbers: DoubleDouble) -> None:
        if not (np.abs(numbers.high) <= self.largest).all():
            raise InvalidParcel(
                f"these totals hold sums up to {self.largest:g}: rescale the columns"
            )


# Its resolution leaves 32 digits to a number as small as 1e-60.
EXACT = Encoding(1e90, 2.0**-308)


def encoding_of(computation: object, state: Parcel) -> Encoding:
    """A `Computation` that needs fewer digits says so with a method `encoding(state)`."""
    found: Encoding = getattr(computation, "encoding", lambda state: EXACT)(state)
    return found


@dataclass(frozen=True)
class OpenArithmetic:
    length: int
    encoding: Encoding

    def write(self, addend: DoubleDouble) -> np.ndarray:
        if self.encoding.single:
            self.encoding.require(addend)
        values = addend.high.astype(np.float32) if self.encoding.single else to_record(addend)
        return self.read(Parcel(arrays={"values": values}))

    def read(self, signed: Parcel) -> np.ndarray:
        if self.encoding.single:
            values = signed.array("values", (self.length,), np.float32)
        else:
            check_records((values := signed.array("values", (2 * self.length,)))[None])
        largest = self.encoding.largest if self.encoding.single else LARGEST
        too_large = float(np.abs(values).max()) > MOST_MEMBERS * largest
        if too_large or not 0 <= values[0] <= 1e15 or values[0] % 1:
            raise InvalidParcel("an addend holds a number that is out of range")
        return values

    def add(self, sums: Sequence[np.ndarray]) -> np.ndarray:
        if self.encoding.single:
            return np.asarray(np.sum(sums, axis=0, dtype=float), np.float32)
        return to_record(total_of(np.array(sums)))

    def numbers(self, total: np.ndarray) -> DoubleDouble:
        return DoubleDouble.of(total) if self.encoding.single else addends_of(total[None])[0]
