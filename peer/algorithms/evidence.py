"""`baygo` for small models: the posterior is the prior and the newest record of every site."""

from __future__ import annotations

from collections.abc import Mapping

from peer.algorithms.ledger import TOMBSTONE, Ledger, Record, pack_records, unpack_records
from peer.algorithms.rule import (
    Instruction,
    Offer,
    Publication,
    Roster,
    Round,
    Standing,
    Withdrawal,
)
from peer.algorithms.small_cells import SmallCellGuard
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.models.evidence import EvidenceModel, Fit
from peer.models.posterior import Posterior

# A counter is at least this many times the record's rows. An agent that comes back without its
# rows or its checkpoint therefore cannot publish over the network's copy before meeting it.
_VERSIONS_A_ROW = 256


class EvidenceRule:
    fair = True

    def __init__(self, model: EvidenceModel, rows: Rows, roster: Roster, min_rows: int) -> None:
        self._model = model
        self._guard = SmallCellGuard(rows, min_rows)
        self._me = roster.me
        self._ledger = Ledger(roster.members)
        self._fit: Fit | None = None
        self._fitted: int | None = None  # the hash of the ledger that `_fit` is for
        self._outdated = True  # the own record does not stand for the rows released
        self._orphaned = False  # the own record came from the network, with rows that are gone
        self._replaced = 0  # the rows of such a record, which more rows will take the place of
        self._misled_by: int | None = None  # the hash of others' records that could not be used
        self._stale = False
        self._put_off = 0  # rounds in a row that brought news
        self._published: tuple[int, Roster] | None = None
        self._published_own: Record | None = None
        self.instruct(roster)

    @property
    def _own(self) -> Record | None:
        return self._ledger.records.get(self._me)

    def instruct(self, instruction: Instruction) -> None:
        match instruction:
            case Rows():
                self._guard.add(instruction)
            case Withdrawal():
                self._ledger.merge([Record.of(self._me, TOMBSTONE)])
            case Roster():
                self._roster = instruction
                self._ledger.set_members(instruction.members)
                self._ledger.merge(Record.of(member, TOMBSTONE) for member in instruction.removed)

    def adapt(self, round: Round) -> int:
        own = self._own
        if (rows := self._guard.release(own.rows if own else 0)) is not None:
            self._model.add(rows)
            self._outdated = True
        if self._orphaned and own and self._guard.released < own.rows:
            self._replaced = own.rows
        self._refit()
        # News would outdate a refresh at once, so it comes first; but endless news must not win.
        due = self._put_off == 0 or self._put_off > 4 * len(self._roster.neighbours)
        if not self._may_speak() or not (self._outdated or (self._stale and due)):
            return 0
        self._renew()
        self._refit()
        return self._guard.released

    def _may_speak(self) -> bool:
        """Whether this agent's own rows, and not the record that it holds, speak for the site."""
        own, released = self._own, self._guard.released
        if own is None:
            return True
        rows_are_gone = released < own.rows and (self._orphaned or not released)
        return own.counter < TOMBSTONE and not rows_are_gone

    def _renew(self) -> None:
        own, released = self._own, self._guard.released
        counter = max(own.counter if own else 0, released * _VERSIONS_A_ROW) + 1
        record = Record.of(self._me, counter)
        if released:
            try:
                record, self._misled_by = self._record(counter, with_others=True), None
            except InvalidParcel:
                record, self._misled_by = self._record_alone(counter), self._others()
        if own is None or (record.header, record.body) != (own.header, own.body):
            self._ledger.merge([record])
        self._outdated, self._orphaned, self._put_off, self._fitted = False, False, 0, None

    def _record(self, counter: int, with_others: bool) -> Record:
        others = self._ledger.groups(without=self._me) if with_others else {}
        header, values = self._model.evidence(others)
        record = Record.of(self._me, counter, header, values.astype(float).tobytes())
        unpack_records(pack_records([record]), self._model.check)
        return record

    def _record_alone(self, counter: int) -> Record:
        """For when another site's record has led the expansion out of range."""
        try:
            return self._record(counter, with_others=False)
        except InvalidParcel as error:
            raise BaygoError(f"the rows of {self._me} cannot be summarised: {error}") from error

    def _others(self) -> int:
        return self._ledger.whole ^ (self._own.digest if self._own else 0)

    def _refit(self) -> None:
        if self._fitted == self._ledger.whole:
            return
        groups = self._ledger.groups()
        self._fit, self._fitted = self._model.fit(groups) if groups else None, self._ledger.whole
        speaks = self._guard.released > 0 and self._may_speak()
        self._stale = speaks and self._fit is not None and self._model.is_stale(self._fit)

    def publish(self) -> Publication | None:
        if self._published == (self._ledger.whole, self._roster):
            return None
        self._published = self._ledger.whole, self._roster
        own_is_new, self._published_own = self._own != self._published_own, self._own
        belief = self._fit.belief.summary() if self._fit else Parcel()
        answer = self._ledger.server()
        return Publication(
            self._ledger.digest() | belief.under("belief"),
            lambda neighbour, request: answer(request),
            save_first=own_is_new,
        )

    def appraise(self, neighbour: str, summary: Parcel) -> Offer | None:
        if not self._ledger.has_news(neighbour, summary):
            return None
        belief = summary.part("belief")
        return Offer(self._fit.belief.kl(belief) if self._fit and belief.arrays else None)

    def request(self, neighbour: str, summary: Parcel) -> Parcel:
        return self._ledger.request(summary)

    def read(self, neighbour: str, parcel: Parcel) -> tuple[list[Record], Parcel]:
        return unpack_records(parcel, self._model.check), parcel

    def combine(self, round: Round, heard: Mapping[str, tuple[list[Record], Parcel]]) -> None:
        own = self._own
        for neighbour, (records, payload) in heard.items():
            self._ledger.merge(records)
            self._ledger.note_answer(neighbour, payload)
        if self._own != own:
            self._outdated = self._orphaned = True
        self._put_off = self._put_off + 1 if heard else 0
        self._refit()

    def has_work(self, round: Round) -> bool:
        return self._stale and self._misled_by != self._others()

    def standing(self) -> Standing:
        own, fit, held = self._own, self._fit, len(self._guard.waiting)
        notes = (fit.notes if fit else ()) + self._guard.notes
        if own and own.counter == TOMBSTONE:
            notes += (f"{self._me} has withdrawn or been removed, and its rows are not used",)
        elif own and not self._may_speak():
            notes += (
                f"{self._me} has {self._guard.released} of the {own.rows} rows that it once "
                "published, and keeps its earlier record",
            )
        elif self._replaced:
            notes += (
                f"{self._me} lost its state and has replaced its record of {self._replaced} rows: "
                "rows added before then count only if it has them again",
            )
        return Standing(
            rows=own.rows if own else 0,
            missing=self._ledger.missing,
            pending=self._stale or (self._outdated and self._may_speak()),
            agreement=f"{self._ledger.whole:016x}",
            left_out={"min_rows": held} if held else {},
            estimates=fit.posterior.estimates() if fit else {},
            quality=fit.quality if fit else {},
            notes=notes,
        )

    def posterior(self) -> Posterior | None:
        return self._fit.posterior if self._fit else None

    def state(self) -> Parcel:
        records = pack_records(list(self._ledger.records.values()))
        return records | Parcel({"orphaned": self._orphaned, "replaced": self._replaced})

    def restore(self, state: Parcel) -> None:
        records = unpack_records(state, self._model.check)
        self._orphaned, self._replaced = state.fact("orphaned", bool), state.fact("replaced", int)
        self._ledger.merge(records)
