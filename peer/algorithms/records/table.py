"""Many sites' records in a few arrays, so that an agent holds no object for each of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from peer.beliefs.gaussian import LARGEST
from peer.beliefs.parcel import InvalidParcel, Parcel

MOST_MEMBERS = 20_000
# No record is ever published above a tombstone, so withdrawal and removal last.
TOMBSTONE = 2**62

# Called with a header and its records' values. Raises InvalidParcel if a model cannot use them.
Check = Callable[[str, np.ndarray], None]


class Shelf(NamedTuple):
    """The records under one header. The empty header is for sites that have no rows to give."""

    slots: np.ndarray  # ascending
    values: np.ndarray  # one record a row, starting with its count of rows

    def where(self, chosen: np.ndarray | slice) -> Shelf:
        return Shelf(self.slots[chosen], self.values[chosen])


@dataclass(frozen=True)
class RecordTable:
    """A slot for each origin. No array is ever changed, so any thread may read a table.

    Of two records of one origin the newer has the greater counter, and then the greater digest.
    """

    origins: Sequence[str]
    counters: np.ndarray  # 0 in an empty slot
    digests: np.ndarray
    shelves: Mapping[str, Shelf]

    @classmethod
    def empty(cls, origins: Sequence[str]) -> RecordTable:
        return cls(origins, np.zeros(len(origins), np.int64), np.zeros(len(origins), np.uint64), {})

    @classmethod
    def of(
        cls, origins: Sequence[str], counters: np.ndarray, shelves: Mapping[str, Shelf]
    ) -> RecordTable:
        digests, numbers = np.zeros(len(origins), np.uint64), counters.tolist()
        for header, (slots, values) in shelves.items():
            bodies = np.frombuffer(values.tobytes(), f"V{values[0].nbytes}").tolist()
            contents = (
                f"{numbers[slot]}\0{origins[slot]}\0{header}\0".encode(errors="replace") + body
                for slot, body in zip(slots.tolist(), bodies, strict=True)
            )
            hashes = [blake2b(content, digest_size=8).digest() for content in contents]
            digests[slots] = np.frombuffer(b"".join(hashes), ">u8")
        return cls(origins, counters, digests, shelves)

    def merged(self, other: RecordTable, slots: np.ndarray) -> RecordTable:
        """With the newer records of `other`, whose origins have `slots` here, or -1 for none."""
        held = self.counters[slots]
        tied = (other.counters == held) & (other.digests > self.digests[slots])
        newer = ((other.counters > held) | tied) & (slots >= 0)
        if not newer.any():
            return self
        taken, counters, digests = slots[newer], self.counters.copy(), self.digests.copy()
        counters[taken], digests[taken] = other.counters[newer], other.digests[newer]
        shelves = dict(self.shelves)
        if held[newer].any():
            kept = np.ones(len(counters), bool)
            kept[taken] = False
            shelves = self.among(kept)
        for header, (theirs, values) in other.among(newer).items():
            parts = [shelves[header]] if header in shelves else []
            shelves[header] = _in_order([*parts, Shelf(slots[theirs], values)])
        return RecordTable(self.origins, counters, digests, shelves)

    def among(self, wanted: np.ndarray) -> dict[str, Shelf]:
        """The shelves with only the slots that are true in `wanted`."""
        shelves = {}
        for header, shelf in self.shelves.items():
            if count := np.count_nonzero(chosen := wanted[shelf.slots]):
                shelves[header] = shelf if count == len(chosen) else shelf.where(chosen)
        return shelves

    def pack(self, shelves: Mapping[str, Shelf]) -> Parcel:
        """The records on `shelves`, which are some or all of this table's."""
        origins, parts = [], [(np.zeros((0, 3), np.int64), np.zeros(0))]
        for kind, (slots, values) in enumerate(shelves.values()):
            origins += [self.origins[slot] for slot in slots.tolist()]
            table = np.empty((len(slots), 3), np.int64)
            table[:, 0], table[:, 1:] = self.counters[slots], (kind, values[0].nbytes)
            parts.append((table, values.ravel()))
        table, values = map(np.concatenate, zip(*parts, strict=True))
        return Parcel(
            {"origins": origins, "headers": list(shelves)}, {"table": table, "values": values}
        )

    @classmethod
    def unpack(cls, parcel: Parcel, check: Check) -> RecordTable:
        origins, headers = parcel.names("origins"), parcel.names("headers")
        counters, kinds, lengths = parcel.array("table", (len(origins), 3), np.int64).T
        values = parcel.array("values", (None,))
        in_range = (counters > 0) & (counters <= TOMBSTONE) & (kinds >= 0) & (kinds < len(headers))
        in_range &= (lengths > 0) & (lengths <= values.nbytes) & (lengths % 8 == 0)
        # A ledger has room for all its members, even when others' records have filled it.
        too_many = len(origins) > 2 * MOST_MEMBERS
        if too_many or not in_range.all() or lengths.sum() != values.nbytes:
            raise InvalidParcel("its table of records is malformed")
        if len(set(origins)) < len(origins) or len(set(headers)) < len(headers):
            raise InvalidParcel("it names an origin or a header twice")
        starts, shelves = (lengths.cumsum() - lengths) // 8, {}
        rows = values[starts]
        if (np.abs(values) > LARGEST).any() or ((rows < 0) | (rows > 1e15) | (rows % 1 > 0)).any():
            raise InvalidParcel("a record holds a number that is out of range")
        for kind in dict.fromkeys(kinds.tolist()):
            header, (slots,) = headers[kind], (kinds == kind).nonzero()
            length = lengths[slots[0]] if header else 8
            if (lengths[slots] != length).any():
                raise InvalidParcel("records under one header differ in length")
            shelves[header] = Shelf(slots, values[starts[slots, None] + np.arange(length // 8)])
            if header:
                check(header, shelves[header].values)
        return cls.of(origins, counters, shelves)


def _in_order(parts: Sequence[Shelf]) -> Shelf:
    """Each value is copied once, since a shelf can hold hundreds of megabytes."""
    slots = np.sort(np.concatenate([part.slots for part in parts]), kind="stable")
    values = np.empty((len(slots), parts[0].values.shape[1]))
    for part in parts:
        values[slots.searchsorted(part.slots)] = part.values
    return Shelf(slots, values)
