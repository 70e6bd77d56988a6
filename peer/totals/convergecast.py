"""Summing along a spanning tree, which an echo wave with extinction builds over the live links.

A site starts a wave, and each agent takes as its parent the neighbour that it heard the wave from.
Once its neighbours have all joined and its children have delivered, it offers its parent their
partial sums. An agent that loses its parent starts a later wave, which takes over. No clock and no
map of the network is needed, and each side of a partition learns which sites it lacks.

The tree only saves work. A partial sum names its sites, as the bits of an integer, and only sums of
disjoint sets are added, so no mistake in the tree can count a site twice or leave one out.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from hashlib import blake2b
from operator import or_
from typing import NamedTuple

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.members import MOST_MEMBERS

_LONGEST_PROBLEM = 500


class Wave(NamedTuple):
    """The greater wave takes over. Only a site can be a root; a root of 0 asks for one."""

    attempt: int = 0
    root: int = 0

    def from_site(self, site: str) -> Wave:
        """By a hash of the id, or a line of sites in order would join every wave in turn."""
        return Wave(self.attempt, 1 + int.from_bytes(blake2b(ascii(site).encode()).digest()[:6]))


class Verdict(NamedTuple):
    """Why the root, with all that it can reach, has no total."""

    lacking: int
    problem: str = ""


@dataclass(frozen=True)
class Position:
    """An agent's place in the tree of one stage, as it tells its neighbours."""

    wave: Wave
    parent: str = ""
    depth: int = 0
    offers: tuple[int, ...] | None = None  # the sets of its partial sums, once it has them all
    verdict: Verdict | None = None

    def pack(self) -> Parcel:
        facts: dict[str, object] = {
            "wave": [*self.wave],
            "parent": self.parent,
            "depth": self.depth,
        }
        if self.offers is not None:
            facts["offers"] = write_sets(self.offers)
        if self.verdict:
            facts |= {"lacking": write_sets(self.verdict[:1]), "problem": self.verdict.problem}
        return Parcel(facts)

    @classmethod
    def read(cls, parcel: Parcel) -> Position:
        if [*map(type, wave := parcel.fact("wave", list))] != [int, int]:
            raise InvalidParcel("a wave is malformed")
        offers, verdict = read_sets(parcel, "offers") if "offers" in parcel.facts else None, None
        if "lacking" in parcel.facts:
            problem = "".join(filter(str.isprintable, parcel.fact("problem", str)))
            verdict = Verdict(union(read_sets(parcel, "lacking")), problem[:_LONGEST_PROBLEM])
        return cls(
            Wave(*wave), parcel.fact("parent", str), parcel.fact("depth", int), offers, verdict
        )

    def next_wave(self) -> Position:
        return Position(Wave(self.wave.attempt + 1))

    def among(self, neighbours: Mapping[str, Position], site: str | None) -> Position:
        """In the greatest wave, with its verdict. `site` is the agent's id, if it can be a root."""
        wave, parent, depth = self.wave, self.parent, self.depth
        best = max(neighbours, key=lambda n: (neighbours[n].wave, -neighbours[n].depth), default="")
        above = neighbours.get(parent)
        if best and neighbours[best].wave > wave:
            above = neighbours[best]
            wave, parent, depth = above.wave, best, above.depth + 1
        elif parent and not (above and (above.wave, above.depth + 1) == (wave, depth)):
            # It is gone, or has restarted and may have joined below this agent.
            wave = self.next_wave().wave
        if not wave.root:
            return Position(wave.from_site(site) if site else wave)
        return Position(wave, parent, depth, verdict=above.verdict if above else None)

    def is_parent_of(self, me: str, other: Position) -> bool:
        return (other.wave, other.parent) == (self.wave, me)

    def offered(self, me: str, neighbours: Collection[Position]) -> list[int] | None:
        """By its children, once every neighbour has joined the wave and every child is ready."""
        offers = [each.offers for each in neighbours if self.is_parent_of(me, each)]
        if not self.wave.root or None in offers or any(n.wave != self.wave for n in neighbours):
            return None
        return [sites for each in offers for sites in each or ()]


def union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def are_disjoint(sets: Collection[int]) -> bool:
    return sum(sets) == union(sets)


def write_sets(sets: Iterable[int]) -> list[str]:
    return [f"{each:x}" for each in sets]


def read_sets(parcel: Parcel, name: str) -> tuple[int, ...]:
    try:
        sets = tuple(int(each, 16) for each in parcel.names(name))
    except ValueError:
        sets = (-1,)
    if len(sets) > MOST_MEMBERS or any(each >> MOST_MEMBERS for each in sets):
        raise InvalidParcel("a set of sites is malformed")
    return sets
