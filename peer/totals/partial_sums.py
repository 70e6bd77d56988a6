"""One agent's part in the total of one stage: its addend, and the partial sums of its subtree.

A site adds up what its children offer and signs the sum. A relay passes on each sum as a site has
signed it, so it can hold up a total but cannot change one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.members import Roster
from peer.totals.convergecast import (
    Position,
    Verdict,
    Wave,
    are_disjoint,
    read_sets,
    union,
    write_sets,
)
from peer.totals.provenance import is_total_of, signed_total

# A relay's further sums come in the next rounds.
_MOST_PAYLOAD_BYTES = 8 << 20


class Arithmetic(Protocol):
    """Of one stage's addends and their sums, in the form in which they are sent."""

    def read(self, signed: Parcel) -> np.ndarray:
        """Its "values". Raises InvalidParcel."""

    def add(self, sums: Sequence[np.ndarray]) -> np.ndarray: ...


class PartialSums:
    """`key` names the stage. The site that has closed the last stage `leads` this one."""

    def __init__(
        self,
        roster: Roster,
        sites: Sequence[str],
        key: int,
        arithmetic: Callable[[], Arithmetic],
        leads: bool = False,
    ) -> None:
        self.addend: np.ndarray | None = None
        self.position = Position(Wave(int(leads)))
        self._roster, self.sites, self._key, self._arithmetic = roster, sites, key, arithmetic
        self._own = 1 << sites.index(roster.me) if roster.me in sites else 0
        self._all = (1 << len(sites)) - 1
        self._held: dict[int, Parcel] = {}  # by their sets of sites
        self._offered: dict[int, Parcel] = {}
        self._problem = ""

    def set_roster(self, roster: Roster) -> None:
        """Other keys may count now, so all is signed and fetched again."""
        if roster != self._roster:
            self._roster, self._held, self._offered = roster, {}, {}
            self.position = self.position.next_wave()

    @property
    def lacking(self) -> tuple[str, ...]:
        """The sites that the root cannot get or, until it has said so, that this agent has not."""
        known = union(self._held) | self._own * (self.addend is not None)
        verdict = self.position.verdict
        bits = verdict.lacking if verdict else self._all & ~known or self._all
        return tuple(name for at, name in enumerate(self.sites) if bits >> at & 1)

    def wanted(self, neighbour: Position) -> list[int]:
        if not self.position.is_parent_of(self._roster.me, neighbour):
            return []
        return [each for each in neighbour.offers or () if each not in self._held]

    def route(self, neighbours: Mapping[str, Position], waits: bool) -> np.ndarray | None:
        """Returns the total, at a root that has it. It `waits` for one that has no position yet."""
        me = self._roster.me
        self.position = position = self.position.among(neighbours, me if self._own else None)
        sets = None if waits else position.offered(me, neighbours.values())
        if sets is None or not self._held.keys() >= {*sets}:
            return None
        own = {} if self.addend is None else {self._own: self.addend}
        # Sets overlap until the news has spread that a site has restarted and moved.
        if not are_disjoint([*sets, *own]):
            return None
        self._held, sites = {each: self._held[each] for each in sets}, union([*sets, *own])
        sums = [*own.values(), *(each.arrays["values"] for each in self._held.values())]
        if not position.parent:
            if sites == self._all and not self._problem:
                return self._arithmetic().add(sums)
            self.position = replace(position, verdict=Verdict(self._all - sites, self._problem))
            return None
        if not (self._own and sites):
            self._offered = dict(self._held)
        elif self._offered.keys() != {sites}:
            total = Parcel(self._facts(sites), {"values": self._arithmetic().add(sums)})
            self._offered = {sites: signed_total(total, self._roster)}
        self.position = replace(position, offers=tuple(self._offered))
        return None

    def refuse(self, problem: str) -> None:
        """At the root, which then tells the others why the total is of no use."""
        self._problem = problem
        self.position = replace(self.position, verdict=Verdict(0, problem))

    def _facts(self, sites: int) -> dict[str, object]:
        """A signature holds for these sites in this stage alone."""
        return {"of": write_sets([sites]), "in": self._key}

    def request(self, neighbour: Position) -> Parcel:
        return Parcel({"wanted": write_sets(self.wanted(neighbour))})

    def server(self) -> Callable[[Parcel], Parcel]:
        return partial(_answer, self._offered)

    def read(self, parcel: Parcel) -> dict[int, Parcel]:
        """Raises InvalidParcel, changing nothing."""
        found: dict[int, Parcel] = {}
        while (signed := parcel.part(f"sum{len(found)}")).facts:
            sites = union(read_sets(signed, "of"))
            if not 0 < sites <= self._all or sites in found or signed.facts.get("in") != self._key:
                raise InvalidParcel("a partial sum is not of this stage's sites")
            if not is_total_of(self.sites, signed, self._roster.keyring):
                raise InvalidParcel("a partial sum is not signed by a site, with a key that counts")
            self._arithmetic().read(signed)
            found[sites] = signed
        return found

    def merge(self, sums: Mapping[int, Parcel]) -> None:
        self._held |= sums


def _answer(offered: Mapping[int, Parcel], request: Parcel) -> Parcel:
    answer, room = Parcel(), _MOST_PAYLOAD_BYTES
    wanted = set(read_sets(request, "wanted")) if "wanted" in request.facts else set()
    for number, signed in enumerate(each for sites, each in offered.items() if sites in wanted):
        if (room := room - signed.arrays["values"].nbytes) < 0 and number:
            break
        answer |= signed.under(f"sum{number}")
    return answer
