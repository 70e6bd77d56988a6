"""Which of a site's rows a neural study may use: those that came or went in updates that pass."""

from __future__ import annotations

from dataclasses import replace

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows, concatenate
from peer.models.neural.encoding import RowEncoding
from peer.models.neural.last_layer.low_rank import RANK
from peer.totals.guard import LOWER_THE_FLOOR, PADDING, Guard, Objection
from peer.totals.guard_differences import Tally
from peer.totals.guard_updates import ReleaseHistory, Updates


def guard_of_sums(floor: Guard, encoding: RowEncoding, width: int) -> Guard:
    """For sums of so many features. Their cross-products are shared in at most `RANK` columns."""
    is_table = not (encoding.arrays or encoding.lazy or encoding.targets)
    return replace(floor, cross_products=is_table, features=min(width, RANK))


class GuardedRows:
    """An update must hide its rows in the open statistics, for which the `floor` is enough.

    Once a frozen body's totals have had the site's rows, it must hide them in those as well.
    """

    def __init__(self, floor: Guard, encoding: RowEncoding, like: Rows, secret: str) -> None:
        self.floor, self._encoding, self._like, self._secret = floor, encoding, like, secret
        self._guard, self._published = floor, ReleaseHistory()
        self.clear()

    def clear(self) -> None:
        self.rows = self.ready = self._like  # in use; and passed, but waiting for their turn
        self._updates = Updates(self._guard, self._like, self._published, masked=True)
        self._queue: list[Rows] = []
        self._others: int | None = None  # the other sites' rows, when it last judged
        self._noted: Rows | None = None

    def add(self, rows: Rows) -> None:
        self._queue += [rows] if len(rows) else []

    @property
    def has_update(self) -> bool:
        return bool(self._queue or len(self.ready))

    @property
    def refusal(self) -> Objection | None:
        """Why the rows at hand cannot take the place of those in the site's record."""
        return self._updates.refusal

    def judge(self, others: int, is_ordered: bool) -> None:
        """Makes `ready` what passes. The padding that a site can afford grows with the `others`."""
        if not (self._queue or self._others is None or (self.refusal and others != self._others)):
            return
        updates, self._others = self._updates, others
        updates.add(concatenate([self._like, *self._queue]))
        passed = updates.replace(self._secret.encode(), others, is_ordered)
        self.ready, self._queue = concatenate([self.ready, passed]), []

    def take(self, count: int) -> None:
        if count < len(self.ready):
            taken, self.ready = self.ready[:count], self.ready[count:]
        else:
            taken, self.ready = self.ready, self._like
        self.rows = concatenate([self.rows, taken])

    def note_record(self) -> None:
        if self.floor.is_on and self._noted is not self.rows:
            self._published.note(Tally.of(self._guard, self.rows))
            self._noted = self.rows

    def tighten(self, guard: Guard) -> None:
        """From the rows in use on. Those that were ready are judged again."""
        if guard.is_on and guard != self._guard:
            self._guard, self._others = guard, None
            self._updates.rewind(guard, self.rows, self.ready)
            self.ready = self._like

    @property
    def left_out(self) -> dict[str, int]:
        return {"min_rows": len(self._updates.waiting), PADDING: self._updates.padded}

    def explain(self, site: str) -> tuple[list[str], list[str]]:
        """Notes, and problems."""
        updates, notes, problems = self._updates, [], []
        if updates.refusal:
            problems.append(
                f"{site} keeps its record of {self._published.rows:,} rows, and no new model can "
                f"be made, as the rows at hand cannot replace it: {updates.refusal}. Send more "
                f"rows, withdraw, or {LOWER_THE_FLOOR}"
            )
        elif updates.objection:
            notes.append(
                f"rows wait at {site} for an update that gives none away: {updates.objection}"
            )
        return notes + updates.notes_on_padding(site), problems

    def pack(self) -> Parcel:
        return self._published.pack() | Parcel({"features": self._guard.features})

    def restored(self, state: Parcel, rows_in_record: int) -> GuardedRows:
        """A copy with this memory, before any row is in use. Raises InvalidParcel."""
        other = GuardedRows(self.floor, self._encoding, self._like, self._secret)
        other._published = ReleaseHistory.unpack(state)
        if (width := state.fact("features", int) if state.facts else 0) < 0:
            raise InvalidParcel("a count of features is negative")
        if width:
            other._guard = guard_of_sums(self.floor, self._encoding, width)
        if rows_in_record and self.floor.is_on:
            other._published.note_count(rows_in_record)
        other.clear()
        for rows in (self.rows, self.ready, self._updates.waiting, *self._queue):
            other.add(rows)
        return other
