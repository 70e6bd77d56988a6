"""The newest record of every origin, spread by gossip. Merging is idempotent and commutative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import repeat

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.members import MOST_MEMBERS, Roster
from peer.totals.provenance import judged_again, signed, verified
from peer.totals.table import (
    REVOKED,
    SEAL,
    SIGNED,
    TOMBSTONE,
    UNSIGNED,
    Check,
    RecordTable,
    SchemaIndex,
)

# A longer backlog comes in the next rounds.
_MOST_PAYLOAD_BYTES = 8 << 20
_NO_ROWS = np.zeros(1)
NO_SEAL = 0, 0


@dataclass(frozen=True)
class Record:
    counter: int
    digest: int
    header: str
    values: np.ndarray
    seal: tuple[int, int]
    is_current: bool  # signed with the key that the site has now

    @property
    def rows(self) -> int:
        return int(self.values[0])

    @property
    def is_tombstone(self) -> bool:
        return self.counter == TOMBSTONE


@dataclass(frozen=True)
class Delivery:
    """Records that have passed the checks."""

    records: RecordTable
    all_of: str | None  # the hash of a ledger that has no more to give


class _Index:
    """The members, and any other origins, in order of name: sums must not depend on arrival."""

    def __init__(self, members: tuple[str, ...], others: frozenset[str]) -> None:
        self.others = others
        self.origins = sorted(others.union(members))
        self.slots = {origin: slot for slot, origin in enumerate(self.origins)}
        self.names = np.array(self.origins, dtype=object)
        self.members = self.find(members)
        self.roster = blake2b(repr(members).encode(), digest_size=8).hexdigest()

    def find(self, origins: Sequence[str]) -> np.ndarray:
        return np.fromiter(map(self.slots.get, origins, repeat(-1)), np.intp, len(origins))


_index = lru_cache(maxsize=4)(_Index)


class Ledger:
    """A digest is a version vector in the order of the members, so it needs no names.

    It cannot show a conflict at one counter, nor serve agents whose lists of members differ. The
    hash of the whole ledger shows both, and the request then spells out every version. A record
    that is not passed on has the negative of its floor there.
    """

    written = 0  # bytes of what this site has said itself, for its audit log

    def __init__(self, roster: Roster, check: Check) -> None:
        self.roster = roster
        self.own: Record | None = None
        self.whole = 0
        self.missing: tuple[str, ...] = ()
        self._check = check
        self._table = RecordTable.empty(())
        self._spelt_out: dict[str, str] = {}
        self.set_roster(roster)

    def set_roster(self, roster: Roster) -> None:
        before, self.roster = self.roster, roster
        if roster != before and roster.keyring.credentials:
            self._table, self._spelt_out = judged_again(self._table, roster), {}
        held = (self._table.origins[slot] for slot in self._table.counters.nonzero()[0].tolist())
        self._reindex(frozenset([roster.me, *held, *roster.removed]).difference(roster.members))
        if roster.removed:
            # Every agent makes these tombstones from its own list, and takes none from others.
            marks = alike(sorted(set(roster.removed)), TOMBSTONE)
            if withdrawn := set(marks.origins).intersection(self._signed_tombstones()):
                self._forget(sorted(withdrawn))
            self._merge(replace(marks, trust=np.full_like(marks.trust, UNSIGNED)))

    def withdraw(self) -> None:
        if not (self.own and self.own.is_tombstone and self.own.is_current):
            self._merge(signed(alike([self.roster.me], TOMBSTONE), self.roster.keyring))

    def renew(
        self, header: str = "", values: np.ndarray = _NO_ROWS, seal: tuple[int, int] = NO_SEAL
    ) -> bool:
        """Writes at the next counter, unless the site has departed."""
        if self.own and self.own.is_tombstone:
            return False
        return self.write(self.own.counter + 1 if self.own else 1, header, values, seal)

    def write(
        self,
        counter: int,
        header: str = "",
        values: np.ndarray = _NO_ROWS,
        seal: tuple[int, int] = NO_SEAL,
        always: bool = False,
    ) -> bool:
        """Renews the own record, if it would differ. Raises InvalidParcel as a neighbour would."""
        own = self.own
        same = (
            own and (own.header, own.seal) == (header, seal) and np.array_equal(own.values, values)
        )
        if same and own and own.is_current and not always:
            return False
        record = alike([self.roster.me], counter, header, values.astype(float), seal)
        self._merge(signed(self._unpack(record.pack(record.by_schema)), self.roster.keyring))
        self.written += len(header) + 8 * values.size
        return True

    def read(self, parcel: Parcel) -> Delivery:
        """Of an answer or of `pack`. Raises InvalidParcel, changing nothing."""
        records, table = self._unpack(parcel), self._table
        if self.roster.keyring.credentials is not None:
            slots = self._index.find(records.origins)
            same = (slots >= 0) & (records.digests == table.digests[slots])
            same &= records.signatures == table.signatures[slots]
            records = replace(records, trust=np.where(same, table.trust[slots], SIGNED))
            records = verified(records, self.roster.keyring, ~same)
        # A site that has a new key and no state must learn what rows it had.
        is_own = np.array([origin == self.roster.me for origin in records.origins], bool)
        taken = (records.trust == SIGNED) | (is_own & (records.floors > 0))
        all_of = parcel.facts.get("all_of") if taken.all() else None
        return Delivery(records.only(taken), all_of[:16] if isinstance(all_of, str) else None)

    def _unpack(self, parcel: Parcel) -> RecordTable:
        records = RecordTable.unpack(parcel, self._check)
        for header in records.by_schema.keys() & self._table.by_schema.keys():
            if records.length(header) != self._table.length(header):
                raise InvalidParcel("records under one header differ in length")
        if removed := set(self.roster.removed):
            return records.only(np.array([name not in removed for name in records.origins], bool))
        return records

    def merge(self, delivery: Delivery, sender: str | None = None) -> None:
        self._merge(delivery.records)
        if sender and delivery.all_of:
            self._spelt_out[sender] = delivery.all_of

    def _merge(self, records: RecordTable) -> None:
        index = self._index
        slots, room = index.find(records.origins), MOST_MEMBERS - len(index.origins)
        if room > 0 and (strangers := (slots < 0).nonzero()[0][:room].tolist()):
            self._reindex(index.others.union(records.origins[at] for at in strangers))
            slots = self._index.find(records.origins)
        self._hold(self._table.merged(records, slots))

    def _signed_tombstones(self) -> list[str]:
        return list(self._index.names[_told(self._table) == TOMBSTONE])

    def _forget(self, origins: Sequence[str]) -> None:
        kept = np.ones(len(self._table.origins), bool)
        kept[self._index.find(origins)] = False
        self._table = self._table.only(kept)
        self._reindex(self._index.others)

    def _reindex(self, others: frozenset[str]) -> None:
        old, self._index = self._table, _index(self.roster.members, others)
        self._hold(
            RecordTable.empty(self._index.origins).merged(old, self._index.find(old.origins))
        )

    def _hold(self, table: RecordTable) -> None:
        self._table, self._counters = table, table.counters[self._index.members]
        self._told = _told(table)[self._index.members]
        self.whole = int(np.bitwise_xor.reduce(table.digests))
        self._hash = f"{self.whole:016x}"
        self.missing = tuple(self._index.names[self._index.members[self._counters == 0]].tolist())
        slot = self._index.slots[self.roster.me]
        is_current = table.trust[slot] == SIGNED and self.roster.keyring.made(
            table.signatures[slot]
        )
        own = int(table.digests[slot]), bool(is_current)
        if not table.counters[slot]:
            self.own = None
        elif not self.own or own != (self.own.digest, self.own.is_current):
            (header,) = table.among(np.arange(len(table.origins)) == slot)
            count, tag = table.seals[slot : slot + 1].view(np.uint64).tolist()
            values = np.frombuffer(table.bodies[slot])
            self.own = Record(
                int(table.counters[slot]), own[0], header, values, (count, tag), own[1]
            )
        self._changed()

    def _changed(self) -> None:
        """Called when the records held may have changed."""

    @property
    def version(self) -> int:
        """A hash of all that this agent has to tell."""
        return self.whole

    @property
    def own_version(self) -> int:
        """A hash of what this site has said itself, which must be saved before it is told."""
        return self.own.digest if self.own else 0

    @property
    def versions(self) -> np.ndarray:
        """The version vector: each member's counter."""
        return self._counters

    @property
    def awaited(self) -> tuple[str, ...]:
        """The members that the result waits for."""
        return self.missing

    @property
    def departed(self) -> tuple[str, ...]:
        """The origins that have withdrawn or been removed."""
        return tuple(self._index.names[self._table.counters == TOMBSTONE].tolist())

    def groups(self, with_own: bool = True) -> dict[str, np.ndarray]:
        """The values under each header, one site a row."""
        by_schema = self._table.by_schema
        if not with_own:
            by_schema = self._table.among(self._index.names != self.roster.me)
        return {
            header: self._table.values(by_schema[header]) for header in sorted(by_schema) if header
        }

    def seals(self, origins: Sequence[str]) -> list[bytes]:
        """Of those of their records that have one."""
        return list(filter(any, self._table.seals[self._index.find(origins)].tolist()))

    def rows_by_origin(self) -> dict[str, int]:
        """In the order of `groups`."""
        table, headers = self._table, sorted(self._table.by_schema.keys() - {""})
        slots = (at for header in headers for at in table.by_schema[header])
        return {table.origins[at]: int(np.frombuffer(table.bodies[at])[0]) for at in slots}

    def restore(self, state: Parcel) -> None:
        """From `pack`. It signs the own record again if the key is new. Raises InvalidParcel."""
        records = self._unpack(state)
        records = verified(records, self.roster.keyring, records.counters > 0, stored=True)
        self._merge(judged_again(records, self.roster))
        if (own := self.own) is None or own.is_current:
            self._restore_rest(state)
        elif not own.is_tombstone:
            self.write(own.counter + 1, own.header, own.values, own.seal)
        elif self._table.trust[self._index.slots[self.roster.me]] == UNSIGNED:
            self.withdraw()
        else:
            # A thief may have signed it. A site that has withdrawn says so again at each start.
            self._forget([self.roster.me])

    def _restore_rest(self, state: Parcel) -> None:
        """What is kept beside the records, and holds only while they are unchanged."""

    def pack(self) -> Parcel:
        return self._table.pack(self._table.by_schema)

    def pack_signed(self) -> Parcel:
        """The records that may be passed on."""
        return self._table.pack(self._table.among(self._table.trust == SIGNED))

    def digest(self) -> Parcel:
        facts = {"roster": self._index.roster, "whole": self._hash}
        return Parcel(facts, {"counters": self._told})

    def has_news(self, neighbour: str, digest: Parcel) -> bool:
        if (whole := digest.fact("whole", str)) == self._hash:
            return False
        theirs = _counters_in(digest, self._index)
        if theirs is not None and ((theirs > abs(self._told)).any() or self._has_own(theirs)):
            return True
        is_behind = theirs is not None and (abs(theirs) < self._told).any()
        return not is_behind and self._spelt_out.get(neighbour) != whole

    def is_own_as_new(self, digest: Parcel) -> bool:
        """Whether the digest shows that its sender has no later record of this site."""
        theirs, mine = _counters_in(digest, self._index), self.own.counter if self.own else 0
        return theirs is not None and abs(theirs[self.roster.members.index(self.roster.me)]) <= mine

    def _has_own(self, theirs: np.ndarray) -> bool:
        """Whether they keep a later record of this site, under a key that it no longer has."""
        if theirs.min(initial=0) >= 0 or self.roster.me not in self.roster.members:
            return False
        floor = -theirs[self.roster.members.index(self.roster.me)]
        return bool(floor > (self.own.counter if self.own else 0))

    def request(self, digest: Parcel) -> Parcel:
        """For a digest that `has_news` has accepted."""
        theirs, table = _counters_in(digest, self._index), self._table
        if theirs is not None and self._has_own(theirs):
            return self.digest() | Parcel({"own": self.roster.me})
        if theirs is not None and (theirs > abs(self._told)).any():
            return self.digest()
        held, digests = table.counters > 0, table.digests * (table.trust == SIGNED)
        versions = np.column_stack([table.floors.astype(np.uint64), digests])[held]
        return Parcel({"origins": self._index.names[held].tolist()}, {"versions": versions})

    def server(self) -> Callable[[Parcel], Parcel]:
        """Answers a request with the records that it lacks, from the ledger as it is now."""
        return partial(_answer, self._table, self._index, self._hash)


def _answer(table: RecordTable, index: _Index, whole: str, request: Parcel) -> Parcel:
    wanted, spelt_out = np.zeros(len(table.origins), bool), "origins" in request.facts
    if spelt_out:
        slots = index.find(request.names("origins"))
        versions = request.array("versions", (len(slots), 2), np.uint64)
        held, own = np.zeros((len(wanted), 2), np.uint64), table.counters.astype(np.uint64)
        held[slots[slots >= 0]] = versions[slots >= 0]
        wanted = (own > held[:, 0]) | ((own == held[:, 0]) & (table.digests > held[:, 1]))
    elif (theirs := _counters_in(request, index)) is not None:
        wanted[index.members] = table.counters[index.members] > abs(theirs)
    wanted &= table.trust == SIGNED
    if "own" in request.facts and (slot := index.slots.get(request.fact("own", str))) is not None:
        wanted[slot] |= table.trust[slot] == REVOKED
    sent, is_all = _within_limit(table, table.among(wanted))
    return table.pack(sent) | Parcel({"all_of": whole} if spelt_out and is_all else {})


def _told(table: RecordTable) -> np.ndarray:
    return np.where(table.trust == SIGNED, table.counters, -table.floors)


def _counters_in(digest: Parcel, index: _Index) -> np.ndarray | None:
    if digest.fact("roster", str) != index.roster:
        return None
    return digest.array("counters", index.members.shape, np.int64)


def _within_limit(table: RecordTable, by_schema: SchemaIndex) -> tuple[SchemaIndex, bool]:
    """At least one record, and whether they are all."""
    sent: dict[str, np.ndarray] = {}
    room = _MOST_PAYLOAD_BYTES
    for header, slots in by_schema.items():
        if count := max(room // table.length(header), 0 if sent else 1):
            sent[header] = slots[:count]
        if count < len(slots):
            return sent, False
        room -= len(slots) * table.length(header)
    return sent, True


def alike(
    origins: Sequence[str],
    counter: int,
    header: str = "",
    values: np.ndarray = _NO_ROWS,
    seal: tuple[int, int] = NO_SEAL,
) -> RecordTable:
    """The same record for each origin."""
    count = len(origins)
    counters, bodies = np.full(count, counter), [values.tobytes()] * count
    seals = np.array(seal * count, np.uint64).view(SEAL)
    return RecordTable.of(origins, counters, bodies, seals, {header: np.arange(count)})
