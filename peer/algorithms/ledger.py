"""The newest record of every origin. Merging is idempotent and free of order."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from sys import intern
from typing import NamedTuple

import numpy as np

from peer.beliefs.gaussian import LARGEST
from peer.beliefs.parcel import InvalidParcel, Parcel

MOST_MEMBERS = 20_000
# No record is ever published above a tombstone, so withdrawal and removal last.
TOMBSTONE = 2**62
# A longer backlog comes in the next rounds.
_MOST_PAYLOAD_BYTES = 8 << 20


class Record(NamedTuple):
    """Of two records of one origin the greater is the newer: by counter, then by content hash."""

    counter: int
    digest: int
    origin: str
    header: str  # empty for a site that has no rows to give
    body: bytes  # float64, starting with the row count

    @classmethod
    def of(cls, origin: str, counter: int, header: str = "", body: bytes = bytes(8)) -> Record:
        content = f"{counter}\0{origin}\0{header}\0".encode(errors="replace") + body
        return cls(counter, _hash(content), intern(origin), intern(header), body)

    @property
    def rows(self) -> int:
        return int(np.frombuffer(self.body, count=1)[0])


class Ledger:
    """A digest lists counters in the order of the members, so it needs no names.

    It cannot show a conflict at one counter, nor serve agents whose lists of members differ. The
    hash of the whole ledger shows both, and the request then spells out every version.
    """

    def __init__(self, members: tuple[str, ...]) -> None:
        self.records: dict[str, Record] = {}
        self.whole = 0
        # Under each header, the origins in order and their bodies.
        self._shelves: dict[str, tuple[list[str], list[bytes]]] = {}
        self._spelt_out: dict[str, str] = {}
        self.set_members(members)

    def set_members(self, members: tuple[str, ...]) -> None:
        self._members = members
        self._positions, self._roster = _index(members)
        held = (self.records.get(member) for member in members)
        self._counters = np.array([record.counter if record else 0 for record in held], np.int64)

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(self._members[at] for at in np.flatnonzero(self._counters == 0).tolist())

    def merge(self, records: Iterable[Record]) -> bool:
        """Returns whether any was newer than the one held."""
        before = self.whole
        for record in records:
            held = self.records.get(record.origin)
            if record > held if held else len(self.records) < MOST_MEMBERS:
                if held:
                    self._unshelve(held)
                self._shelve(record)
        return self.whole != before

    def groups(self, without: str | None = None) -> dict[str, np.ndarray]:
        """The values under each header, in an order that does not depend on arrival."""
        groups = {}
        for header, (origins, bodies) in sorted(self._shelves.items()):
            if without in self.records and self.records[without].header == header:
                position = bisect_left(origins, without)
                bodies = bodies[:position] + bodies[position + 1 :]
            if header and bodies:
                groups[header] = _stacked(bodies)
        return groups

    def _shelve(self, record: Record) -> None:
        origins, bodies = self._shelves.setdefault(record.header, ([], []))
        position = bisect_left(origins, record.origin)
        origins.insert(position, record.origin)
        bodies.insert(position, record.body)
        self.records[record.origin] = record
        self.whole ^= record.digest
        if record.origin in self._positions:
            self._counters[self._positions[record.origin]] = record.counter

    def _unshelve(self, record: Record) -> None:
        origins, bodies = self._shelves[record.header]
        position = bisect_left(origins, record.origin)
        del origins[position], bodies[position]
        if not origins:
            del self._shelves[record.header]
        self.whole ^= record.digest

    def digest(self) -> Parcel:
        facts = {"roster": self._roster, "whole": f"{self.whole:016x}"}
        return Parcel(facts, {"counters": self._counters.copy()})

    def has_news(self, neighbour: str, digest: Parcel) -> bool:
        whole, theirs = digest.fact("whole", str), self._counters_in(digest)
        if whole == f"{self.whole:016x}":
            return False
        if theirs is not None and (theirs != self._counters).any():
            return bool((theirs > self._counters).any())
        return self._spelt_out.get(neighbour) != whole

    def _counters_in(self, digest: Parcel) -> np.ndarray | None:
        if digest.fact("roster", str) != self._roster:
            return None
        return digest.array("counters", self._counters.shape, np.int64)

    def request(self, digest: Parcel) -> Parcel:
        """For a digest that `has_news` has accepted."""
        theirs = self._counters_in(digest)
        if theirs is not None and (theirs > self._counters).any():
            return self.digest()
        versions = np.array([record[:2] for record in self.records.values()], dtype=np.uint64)
        return Parcel({"origins": list(self.records)}, {"versions": versions.reshape(-1, 2)})

    def server(self) -> Callable[[Parcel], Parcel]:
        """Answers a request with the records that it lacks, from the ledger as it is now."""
        records, members, roster = self.records.copy(), self._members, self._roster
        counters, whole = self._counters.copy(), f"{self.whole:016x}"

        def answer(request: Parcel) -> Parcel:
            if "origins" in request.facts:
                origins = request.names("origins")
                versions = request.array("versions", (len(origins), 2), np.uint64).tolist()
                held = dict(zip(origins, map(tuple, versions), strict=True))
                lacking = [
                    each for each in records.values() if each[:2] > held.get(each.origin, ())
                ]
                sent = _within_limit(lacking)
                return pack_records(sent) | Parcel({"all_of": whole} if sent == lacking else {})
            if request.fact("roster", str) != roster:
                return pack_records([])
            theirs = request.array("counters", counters.shape, np.int64)
            ahead = np.flatnonzero(counters > np.maximum(theirs, 0))
            return pack_records(_within_limit([records[members[at]] for at in ahead.tolist()]))

        return answer

    def note_answer(self, neighbour: str, payload: Parcel) -> None:
        """Call with each payload merged, so that a neighbour is not asked the same thing again."""
        if isinstance(whole := payload.facts.get("all_of"), str):
            self._spelt_out[neighbour] = whole[:16]


def pack_records(records: Sequence[Record]) -> Parcel:
    headers = {header: at for at, header in enumerate({each.header: 0 for each in records})}
    table = [(each.counter, headers[each.header], len(each.body)) for each in records]
    return Parcel(
        {"origins": [each.origin for each in records], "headers": list(headers)},
        {
            "table": np.array(table, dtype=np.int64).reshape(-1, 3),
            "values": np.frombuffer(b"".join(each.body for each in records)),
        },
    )


def unpack_records(parcel: Parcel, check: Callable[[str, np.ndarray], None]) -> list[Record]:
    """`check(header, values)` raises InvalidParcel for records that the model cannot use."""
    origins, headers = parcel.names("origins"), parcel.names("headers")
    counters, kinds, lengths = parcel.array("table", (len(origins), 3), np.int64).T
    values = parcel.array("values", (None,))
    in_range = (counters > 0) & (counters <= TOMBSTONE) & (kinds >= 0) & (kinds < len(headers))
    in_range &= (lengths > 0) & (lengths <= values.nbytes) & (lengths % 8 == 0)
    if not in_range.all() or lengths.sum() != values.nbytes or len(origins) > MOST_MEMBERS:
        raise InvalidParcel("its table of records is malformed")
    data, ends = values.tobytes(), np.cumsum(lengths)
    rows = values[(ends - lengths) // 8]
    if (np.abs(values) > LARGEST).any() or ((rows < 0) | (rows > 1e15) | (rows % 1 > 0)).any():
        raise InvalidParcel("a record holds a number that is out of range")
    records = [
        Record.of(origin, counter, headers[kind], data[end - length : end])
        for origin, counter, kind, length, end in zip(
            origins, counters.tolist(), kinds.tolist(), lengths.tolist(), ends.tolist(), strict=True
        )
    ]
    for kind in np.unique(kinds).tolist():
        among = np.flatnonzero(kinds == kind)
        if np.ptp(lengths[among]):
            raise InvalidParcel("records under one header differ in length")
        if headers[kind]:
            check(headers[kind], _stacked([records[at].body for at in among.tolist()]))
    return records


def _stacked(bodies: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(bodies)).reshape(len(bodies), -1)


def _within_limit(records: list[Record]) -> list[Record]:
    sizes = np.cumsum([len(record.body) for record in records])
    return records[: max(1, int(np.searchsorted(sizes, _MOST_PAYLOAD_BYTES)))]


def _hash(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest())


@lru_cache(maxsize=4)
def _index(members: tuple[str, ...]) -> tuple[dict[str, int], str]:
    positions = {member: position for position, member in enumerate(members)}
    return positions, f"{_hash(repr(members).encode()):016x}"
