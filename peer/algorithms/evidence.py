"""`baygo` for small models: the posterior is the prior and the newest record of every site."""

from __future__ import annotations

from collections.abc import Mapping

from peer.algorithms.records.ledger import Delivery, Ledger
from peer.algorithms.rule import Instruction, Offer, Publication, Roster, Round, Standing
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
        self._ledger = Ledger(roster, model.check)
        self._fit: Fit | None = None
        self._fitted: int | None = None  # the hash of the ledger that `_fit` is for
        self._outdated = True  # the own record does not stand for the rows released
        self._orphaned = False  # the own record came from the network, with rows that are gone
        self._replaced = 0  # the rows of such a record, which more rows will take the place of
        self._misled_by: int | None = None  # the hash of others' records that could not be used
        self._stale = False
        self._put_off = 0  # rounds in a row that brought news
        self._published: tuple[int, Roster] | None = None
        self._published_own = 0

    @property
    def _own_digest(self) -> int:
        return self._ledger.own.digest if self._ledger.own else 0

    def instruct(self, instruction: Instruction) -> None:
        if isinstance(instruction, Rows):
            self._guard.add(instruction)
        else:
            self._ledger.instruct(instruction)

    def adapt(self, round: Round) -> int:
        own = self._ledger.own
        if (rows := self._guard.release(own.rows if own else 0)) is not None:
            self._model.add(rows)
            self._outdated = True
        if self._orphaned and own and self._guard.released < own.rows:
            self._replaced = own.rows
        self._refit()
        # News would outdate a refresh at once, so it comes first; but endless news must not win.
        due = self._put_off == 0 or self._put_off > 4 * len(self._ledger.roster.neighbours)
        if not self._may_speak() or not (self._outdated or (self._stale and due)):
            return 0
        self._renew()
        self._refit()
        return self._guard.released

    def _may_speak(self) -> bool:
        """Whether this agent's own rows, and not the record that it holds, speak for the site."""
        own, released = self._ledger.own, self._guard.released
        if own is None:
            return True
        rows_are_gone = released < own.rows and (self._orphaned or not released)
        return not own.is_tombstone and not rows_are_gone

    def _renew(self) -> None:
        own, released = self._ledger.own, self._guard.released
        counter = max(own.counter if own else 0, released * _VERSIONS_A_ROW) + 1
        if not released:
            self._ledger.write(counter)
        else:
            try:
                others = self._ledger.groups(with_own=False)
                self._ledger.write(counter, *self._model.evidence(others))
                self._misled_by = None
            except InvalidParcel:
                self._write_alone(counter)
                self._misled_by = self._others()
        self._outdated, self._orphaned, self._put_off, self._fitted = False, False, 0, None

    def _write_alone(self, counter: int) -> None:
        """For when another site's record has led the expansion out of range."""
        try:
            self._ledger.write(counter, *self._model.evidence({}))
        except InvalidParcel as error:
            raise BaygoError(f"the rows of {self._me} cannot be summarised: {error}") from error

    def _others(self) -> int:
        return self._ledger.whole ^ self._own_digest

    def _refit(self) -> None:
        if self._fitted == self._ledger.whole:
            return
        groups = self._ledger.groups()
        self._fit, self._fitted = self._model.fit(groups) if groups else None, self._ledger.whole
        speaks = self._guard.released > 0 and self._may_speak()
        self._stale = speaks and self._fit is not None and self._model.is_stale(self._fit)

    def publish(self) -> Publication | None:
        if self._published == (self._ledger.whole, self._ledger.roster):
            return None
        self._published = self._ledger.whole, self._ledger.roster
        own_is_new, self._published_own = self._own_digest != self._published_own, self._own_digest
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

    def read(self, neighbour: str, parcel: Parcel) -> Delivery:
        return self._ledger.read(parcel)

    def combine(self, round: Round, heard: Mapping[str, Delivery]) -> None:
        own = self._own_digest
        for neighbour, delivery in heard.items():
            self._ledger.merge(delivery, neighbour)
        if self._own_digest != own:
            self._outdated = self._orphaned = True
        self._put_off = self._put_off + 1 if heard else 0
        self._refit()

    def has_work(self, round: Round) -> bool:
        return self._stale and self._misled_by != self._others()

    def standing(self) -> Standing:
        own, fit, held = self._ledger.own, self._fit, len(self._guard.waiting)
        notes = (fit.notes if fit else ()) + self._guard.notes
        if own and own.is_tombstone:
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
            versions=self._ledger.versions,
            pending=self._stale or (self._outdated and self._may_speak()),
            agreement=f"{self._ledger.whole:016x}",
            left_out={"min_rows": held} if held else {},
            estimates=fit.posterior.estimates() if fit else {},
            classes=getattr(fit.posterior, "classes", ()) if fit else (),
            quality=fit.quality if fit else {},
            notes=notes,
        )

    def posterior(self) -> Posterior | None:
        return self._fit.posterior if self._fit else None

    def state(self) -> Parcel:
        return self._ledger.pack() | Parcel(
            {"orphaned": self._orphaned, "replaced": self._replaced}
        )

    def restore(self, state: Parcel) -> None:
        records = self._ledger.read(state)
        self._orphaned, self._replaced = state.fact("orphaned", bool), state.fact("replaced", int)
        self._ledger.merge(records)
