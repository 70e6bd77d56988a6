"""A ledger for algorithms that hear every neighbour in every round, and so make no requests."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.members import Roster
from peer.membership.signing import NO_KEYS
from peer.totals.ledger import Delivery, Ledger, alike

HEADER = "values"


@dataclass(frozen=True)
class FloodMessage:
    whole: str  # the hash of the sender's ledger
    delivery: Delivery | None


class Flood:
    """One record a site, of the rows and `size` - 1 more numbers, spread by flooding.

    Records go out beside the algorithm's own messages until all neighbours hold the same. With a
    `size` of 0 they are empty and unsigned, and only tell who has been heard from.
    """

    def __init__(self, roster: Roster, size: int = 0) -> None:
        self._size, self._asked = size, True
        self.ledger = Ledger(self._signing(roster), self._check)
        self.quiet = False  # the last merge brought nothing, from neighbours that hold the same
        if not size:
            self.ledger.write(1)

    def set_roster(self, roster: Roster) -> None:
        self.ledger.set_roster(self._signing(roster))

    def _signing(self, roster: Roster) -> Roster:
        return roster if self._size else replace(roster, keyring=NO_KEYS)

    def _check(self, header: str, values: np.ndarray) -> None:
        if header != HEADER or values.shape[1] != self._size:
            raise InvalidParcel("a record has the wrong length")

    def write(self, values: np.ndarray) -> None:
        """Raises InvalidParcel."""
        self._asked |= self.ledger.renew(HEADER, values)

    @property
    def missing(self) -> tuple[str, ...]:
        return self.ledger.missing

    def total(self) -> np.ndarray:
        return np.asarray(self.records().sum(axis=0))

    def records(self) -> np.ndarray:
        """A row for each site known, in order of id, for what no sum gives, such as a maximum."""
        return self.ledger.groups().get(HEADER, np.zeros((0, self._size)))

    def pack(self, whole: bool = False) -> Parcel:
        digest = Parcel({"digest": f"{self.ledger.whole:016x}"})
        if not self._size and not self.missing:
            return Parcel({"everyone": len(self.ledger.roster.members)})
        if whole:
            return digest | self.ledger.pack()
        return digest | self.ledger.pack_signed() if self._asked or not self._size else digest

    def restore(self, state: Parcel) -> None:
        """From `pack(whole=True)`. Raises InvalidParcel."""
        if "origins" in state.facts:
            self.ledger.restore(state)

    def read(self, parcel: Parcel) -> FloodMessage:
        """Raises InvalidParcel, changing nothing."""
        members = self.ledger.roster.members
        if "everyone" in parcel.facts and not self._size:
            news = parcel.fact("everyone", int) >= len(members) and bool(self.missing)
            return FloodMessage("", Delivery(alike(members, 1), None) if news else None)
        whole = parcel.fact("digest", str)
        news = whole != f"{self.ledger.whole:016x}" and "origins" in parcel.facts
        return FloodMessage(whole, self.ledger.read(parcel) if news else None)

    def merge(self, heard: Iterable[FloodMessage]) -> bool:
        """Returns whether anything was new."""
        before, wholes = self.ledger.whole, set()
        for each in heard:
            wholes.add(each.whole)
            if each.delivery:
                self.ledger.merge(each.delivery)
        if (own := self.ledger.own) and not own.is_current:
            self.ledger.renew(own.header, own.values)
        news = self.ledger.whole != before
        self._asked = news or bool(wholes - {f"{before:016x}"})
        self.quiet = not self._asked
        return news
