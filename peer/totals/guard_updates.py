"""The guard on one site's successive records: which of its rows the next one may be made of."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.fingerprints import row_hashes
from peer.data.rows import Rows, concatenate
from peer.totals.guard import ROWS_A_COLUMN, Guard, Objection, columns_of
from peer.totals.guard_differences import MOST_PADDING, Tally, padding, too_close

# Updates that only add rows are safe beside all earlier records. An erasure is checked against
# the last so many.
_REMEMBERED = 32


@dataclass
class ReleaseHistory:
    """What other members may hold of a site. It outlasts a restart."""

    tallies: list[Tally] = field(default_factory=list)  # of its records, the newest last
    padding: Counter[int] = field(default_factory=Counter)  # hashes of rows left out for good
    expansions: int = 0  # records with other values, after the first

    @property
    def rows(self) -> int:
        return self.tallies[-1].rows if self.tallies else 0

    def note(self, tally: Tally) -> None:
        if self.tallies and not any(tally.difference(self.tallies[-1]).values()):
            self.tallies.pop()
        self.tallies = [*self.tallies, tally][-_REMEMBERED:]

    def note_count(self, rows: int) -> None:
        """Of the record that stands, which may be one that the site has no memory of."""
        if rows != self.rows:
            self.note(Tally.of_count(rows))

    def pack(self) -> Parcel:
        facts = {"tallies": [each.to_json() for each in self.tallies], "points": self.expansions}
        return Parcel(facts, {"padding": np.array(list(self.padding.elements()), np.uint64)})

    @classmethod
    def unpack(cls, parcel: Parcel) -> ReleaseHistory:
        if not parcel.facts:
            return cls()
        if (expansions := parcel.fact("points", int)) < 0:
            raise InvalidParcel("a count of expansions is negative")
        tallies = [Tally.from_json(each) for each in parcel.fact("tallies", list)]
        padded = parcel.array("padding", (None,), np.uint64)
        return cls(tallies, Counter(padded.tolist()), expansions)


class Updates:
    """Takes a site's rows from the first on, and lets them through in whole updates that pass.

    With `masked`, others see only totals, so the site's rows need not pass alone. Changes must.
    """

    def __init__(self, guard: Guard, like: Rows, published: ReleaseHistory, masked: bool) -> None:
        self.guard, self.published, self._masked = guard, published, masked
        self.waiting, self.released, self.padded = like, 0, 0
        self.tally = Tally()  # of the rows released
        self.objection: Objection | None = None  # why rows wait
        self.refusal: Objection | None = None  # why no record of the rows released may be made
        self._to_skip = Counter(published.padding if guard.is_on else ())

    @property
    def spare_expansions(self) -> float:
        if not self.guard.is_on or self._masked:
            return np.inf
        allowed = self.released // columns_of(self.tally.counts) - ROWS_A_COLUMN
        return allowed - self.published.expansions

    def notes_on_padding(self, site: str) -> list[str]:
        note = f"{site} leaves out {self.padded:,} rows at random, to hide an erasure"
        return [note] if self.padded else []

    def add(self, rows: Rows) -> None:
        if self._to_skip:
            hashes, kept = row_hashes(rows), np.ones(len(rows), bool)
            for at in np.flatnonzero(np.isin(hashes, np.array(list(self._to_skip), np.uint64))):
                if self._to_skip[each := int(hashes[at])]:
                    self._to_skip[each] -= 1
                    kept[at] = False
            self._to_skip, self.padded = +self._to_skip, self.padded + int((~kept).sum())
            rows = rows[kept]
        self.waiting = concatenate([self.waiting, rows])

    def release(self, unguarded: bool = False) -> Rows:
        """The waiting rows that may now be used. Those of the last record are out already."""
        if unguarded or not self.guard.is_on:
            rows, self.objection, self.refusal = self._take(len(self.waiting)), None, None
            self.published.tallies = [self.tally] if self.tally.rows else []
            return rows
        earlier = self.published.tallies
        known = self._take(max(self.published.rows - self.released, 0))
        self.objection = self.guard.objection(self.waiting)
        if len(self.waiting) and not self.objection:
            after = self.tally.plus(Tally.of(self.guard, self.waiting))
            if not (objection := too_close(self.guard, after, earlier)):
                known = concatenate([known, self._take(len(self.waiting), after)])
            self.objection = objection
        self.refusal = self._refusal()
        return known

    def _refusal(self) -> Objection | None:
        """After a restart the first rows at hand may be others than those of the last record."""
        if not (earlier := self.published.tallies):
            return None
        if any(self.tally.difference(earlier[-1]).values()):
            return too_close(self.guard, self.tally, earlier)
        return self.objection if not earlier[-1].hashed else None

    def replace(self, key: bytes, others: int, ordered: bool) -> Rows:
        """As the first `release`, where rows may have gone or changed. Pads the difference.

        `others` counts the other sites' rows. Unless a replacement was `ordered`, as many rows as a
        record had are taken to be its own. If nothing is released, `refusal` may say why.
        """
        guard, rows, earlier = self.guard, self.waiting, self.published.tallies
        if not guard.is_on or not earlier or self.released or self._begins_as_published():
            return self.release()
        self.refusal = None if self._masked else guard.objection(rows)
        if self.refusal:
            return rows[:0]
        whole = Tally.of(guard, rows)

        def is_close_without(out: np.ndarray) -> bool:
            tally = whole.plus(Tally.of(guard, rows[out]), -1)
            # As many rows as in a record that is known by its count alone may yet be others.
            unsure = any(each.rows == tally.rows > 0 and not each.hashed for each in earlier)
            return (ordered and unsure) or too_close(guard, tally, earlier) is not None

        most = int(MOST_PADDING * (others + len(rows)))
        # Two studies would otherwise leave out nearly the same rows, and differ by a few.
        key = blake2b(key + ascii([*guard.named(rows)]).encode()).digest()
        out = padding(guard, rows, is_close_without, key, most, alone=not self._masked)
        if out is None:
            self.refusal = Objection(
                "they differ too little from those of an earlier record, and to hide the "
                f"difference would cost over {MOST_PADDING:.0%} of the study's rows"
            )
            return rows[:0]
        self.published.padding -= self._to_skip
        self.published.padding.update(row_hashes(rows[out]).tolist())
        self._to_skip, self.padded = Counter(), self.padded + len(out)
        self.waiting = rows[np.delete(np.arange(len(rows)), out)]
        rows = self._take(len(self.waiting))
        self.published.note(self.tally)
        return rows

    def rewind(self, guard: Guard, used: Rows, unused: Rows) -> None:
        """Goes on under a stricter guard, from the record of the rows `used`."""
        self.guard, self.tally, self.released = guard, Tally.of(guard, used), len(used)
        self.waiting = concatenate([unused, self.waiting])
        self.published.note(self.tally)

    def _begins_as_published(self) -> bool:
        last = self.published.tallies[-1]
        first = Tally.of(self.guard, self.waiting[: last.rows])
        return bool(last.hashed) and not any(first.difference(last).values())

    def _take(self, count: int, tally: Tally | None = None) -> Rows:
        rows, self.waiting = self.waiting[:count], self.waiting[count:]
        if len(rows) and self.guard.is_on:
            self.tally = tally or self.tally.plus(Tally.of(self.guard, rows))
        self.released += len(rows)
        return rows
