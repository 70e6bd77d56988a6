"""Many sites' records in a few arrays, which are merged, packed and checked as wholes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from itertools import pairwise

import numpy as np

from peer.beliefs.gaussian import LARGEST
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.members import MOST_MEMBERS
from peer.membership.signing import certificate_in

# No record is ever published above a tombstone, so withdrawal and removal last.
TOMBSTONE = 2**62

SEAL = np.dtype("V16")

# How far a record can be trusted. Only a signed one is passed on. One under a revoked key is
# REVOKED at its origin and that site's neighbours, who can show it to the origin, and else LAPSED.
SIGNED, REVOKED, LAPSED, UNSIGNED = range(4)

# Called with a header and its records' values. Raises InvalidParcel if a model cannot use them.
Check = Callable[[str, np.ndarray], None]
# The ascending slots of the records under each header. The empty header is for sites without rows.
SchemaIndex = Mapping[str, np.ndarray]

_COLUMNS = "counters", "digests", "bodies", "seals", "signatures", "trust"


@dataclass(frozen=True)
class RecordTable:
    """A slot for each origin. No array is ever changed, so any thread may read a table.

    Of two records of one origin the newer has the greater counter, and then the greater digest.
    """

    origins: Sequence[str]
    counters: np.ndarray  # 0 in an empty slot
    digests: np.ndarray
    bodies: np.ndarray  # of bytes, which tables share: float64 values, the count of rows first
    seals: np.ndarray  # of bytes that only the origin can read, all zero for none
    by_schema: SchemaIndex
    signatures: np.ndarray  # of bytes
    trust: np.ndarray

    @classmethod
    def empty(cls, origins: Sequence[str]) -> RecordTable:
        kinds = np.int64, np.uint64, object, SEAL
        counters, digests, bodies, seals = (np.zeros(len(origins), kind) for kind in kinds)
        return cls(origins, counters, digests, bodies, seals, {}, *_unsigned(len(origins)))

    @classmethod
    def of(
        cls,
        origins: Sequence[str],
        counters: np.ndarray,
        bodies: list[bytes],
        seals: np.ndarray,
        by_schema: SchemaIndex,
        signatures: np.ndarray | None = None,
    ) -> RecordTable:
        """A digest covers the signer's certificate, so that a record under a new key is news."""
        unsigned, trust = _unsigned(len(origins))
        signatures = unsigned if signatures is None else signatures
        digests, numbers = np.zeros(len(origins), np.uint64), counters.tolist()
        tails = [seal.rstrip(b"\0") for seal in seals.tolist()]
        for header, slots in by_schema.items():
            contents = (
                f"{numbers[at]}\0{origins[at]}\0{header}\0".encode(errors="replace")
                + bodies[at]
                + tails[at]
                + certificate_in(signatures[at])
                for at in slots.tolist()
            )
            hashes = [blake2b(content, digest_size=8).digest() for content in contents]
            digests[slots] = np.frombuffer(b"".join(hashes), ">u8")
        held = np.array(bodies, object)
        return cls(origins, counters, digests, held, seals, by_schema, signatures, trust)

    @cached_property
    def floors(self) -> np.ndarray:
        """The counter that a newer record must reach.

        A site with a new key goes on from its last record. One that leaves no room to go on, as a
        thief might sign, or that nobody can show to its origin, gives way to any.
        """
        holds = (self.trust == SIGNED) | (
            (self.trust == REVOKED) & (self.counters < TOMBSTONE // 2)
        )
        return np.where(holds, self.counters, 0)

    def values(self, slots: np.ndarray) -> np.ndarray:
        """Of records under one header, one a row."""
        return np.frombuffer(b"".join(self.bodies[slots].tolist())).reshape(len(slots), -1)

    def length(self, header: str) -> int:
        """The bytes of each record under that header."""
        return len(self.bodies[self.by_schema[header][0]])

    def merged(self, other: RecordTable, slots: np.ndarray) -> RecordTable:
        """With the newer records of `other`, whose origins have `slots` here, or -1 for none."""
        held, better = self.floors[slots], other.trust < self.trust[slots]
        greater = (other.trust == self.trust[slots]) & (other.digests > self.digests[slots])
        tied = (other.counters == held) & (better | greater)
        newer = ((other.counters > held) | tied) & (slots >= 0)
        if not newer.any():
            return self
        taken, by_schema = slots[newer], dict(self.by_schema)
        columns = {name: getattr(self, name).copy() for name in _COLUMNS}
        for name, column in columns.items():
            column[taken] = getattr(other, name)[newer]
        if self.counters[taken].any():
            kept = np.ones(len(self.origins), bool)
            kept[taken] = False
            by_schema = self.among(kept)
        for header, theirs in other.among(newer).items():
            joined = np.concatenate([by_schema.get(header, taken[:0]), slots[theirs]])
            by_schema[header] = np.sort(joined, kind="stable")
        return RecordTable(self.origins, by_schema=by_schema, **columns)

    def only(self, wanted: np.ndarray) -> RecordTable:
        """A table of the slots that are true in `wanted`."""
        if wanted.all():
            return self
        moved = wanted.cumsum() - 1
        return RecordTable(
            [self.origins[at] for at in wanted.nonzero()[0].tolist()],
            by_schema={header: moved[slots] for header, slots in self.among(wanted).items()},
            **{name: getattr(self, name)[wanted] for name in _COLUMNS},
        )

    def among(self, wanted: np.ndarray) -> dict[str, np.ndarray]:
        """The index with only the slots that are true in `wanted`."""
        by_schema = ((header, slots[wanted[slots]]) for header, slots in self.by_schema.items())
        return {header: slots for header, slots in by_schema if len(slots)}

    def pack(self, by_schema: SchemaIndex) -> Parcel:
        """The records in `by_schema`, which are some or all of this table's."""
        slots = np.concatenate([np.zeros(0, np.intp), *by_schema.values()])
        bodies, table = self.bodies[slots].tolist(), np.empty((len(slots), 3), np.int64)
        table[:, 0], table[:, 2] = self.counters[slots], list(map(len, bodies))
        table[:, 1] = np.arange(len(by_schema)).repeat([len(each) for each in by_schema.values()])
        seals = self.seals[slots].view(np.uint64).reshape(-1, 2)
        return Parcel(
            {
                "origins": [self.origins[slot] for slot in slots.tolist()],
                "headers": list(by_schema),
            },
            {"table": table, "values": np.frombuffer(b"".join(bodies))}
            | ({"seals": seals} if seals.any() else {})
            | _packed(self.signatures[slots].tolist()),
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
        data, ends = values.tobytes(), lengths.cumsum()
        rows = values[(ends - lengths) // 8]
        if (np.abs(values) > LARGEST).any() or ((rows < 0) | (rows > 1e15) | (rows % 1 > 0)).any():
            raise InvalidParcel("a record holds a number that is out of range")
        bodies = [data[start:end] for start, end in pairwise([0, *ends.tolist()])]
        by_schema = {headers[k]: (kinds == k).nonzero()[0] for k in dict.fromkeys(kinds.tolist())}
        seals = np.zeros(len(origins), SEAL)
        if "seals" in parcel.arrays:
            seals = parcel.array("seals", (len(origins), 2), np.uint64).ravel().view(SEAL)
        signatures = _unpacked(parcel, len(origins)) if "signatures" in parcel.arrays else None
        records = cls.of(origins, counters, bodies, seals, by_schema, signatures)
        for header, slots in by_schema.items():
            if (lengths[slots] != (records.length(header) if header else 8)).any():
                raise InvalidParcel("records under one header differ in length")
            if header:
                check(header, records.values(slots))
        return records


def _unsigned(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Empty signatures, which pass where there are no keys."""
    return np.full(count, b"", object), np.full(count, SIGNED, np.int8)


def _packed(signatures: list[bytes]) -> dict[str, np.ndarray]:
    if not any(signatures):
        return {}
    sizes = np.array(list(map(len, signatures)), np.int64)
    return {"signatures": np.frombuffer(b"".join(signatures), np.uint8), "signature_sizes": sizes}


def _unpacked(parcel: Parcel, count: int) -> np.ndarray:
    data = parcel.array("signatures", (None,), np.uint8).tobytes()
    sizes = parcel.array("signature_sizes", (count,), np.int64)
    if ((sizes < 0) | (sizes > len(data))).any() or sizes.sum() != len(data):
        raise InvalidParcel("its signatures are malformed")
    return np.array([data[a:b] for a, b in pairwise([0, *sizes.cumsum().tolist()])], object)
