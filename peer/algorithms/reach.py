"""Whose data has reached an agent, for rules that blend posteriors and keep no records."""

from __future__ import annotations

from peer.algorithms.rule import Roster
from peer.beliefs.parcel import Parcel


class Reach:
    """Travels beside a payload. Names are sent only until everyone has been heard from."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self._reached = {roster.me}

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(member for member in self.roster.members if member not in self._reached)

    def pack(self) -> Parcel:
        return Parcel({"reached": sorted(self._reached) if self.missing else len(self._reached)})

    def read(self, parcel: Parcel) -> frozenset[str]:
        members = frozenset(self.roster.members)
        if isinstance(count := parcel.facts.get("reached"), int):
            return members if count >= len(members) else frozenset()
        return members.intersection(parcel.names("reached"))

    def add(self, reached: frozenset[str]) -> None:
        self._reached |= reached
