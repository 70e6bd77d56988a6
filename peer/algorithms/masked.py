"""`baygo` on masked totals: a site's record only announces it, and no member sees its sums."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from hashlib import blake2b
from threading import Event
from typing import cast

from peer.algorithms.evidence import EvidenceRule
from peer.algorithms.masked_sums import TOO_COSTLY, MaskedSums, points_in
from peer.algorithms.own_rows import OwnRows
from peer.algorithms.rule import Appraisal, Reload, Round, Status, StreamInstruction
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Site
from peer.membership.members import Roster
from peer.models.evidence import Evidence, EvidenceModel, Groups
from peer.models.masked import MaskedSite
from peer.totals.guard import PADDING, Guard
from peer.totals.ledger import Delivery
from peer.totals.masking.sites import Announcement, Cohort, read_pledge
from peer.totals.masking.stages import MaskedStages
from peer.totals.stages import Stage


class MaskedRule(EvidenceRule):
    """`scope` names the study. A model that `expands` takes its rows' sums at several points."""

    def __init__(
        self,
        make_model: Callable[[], EvidenceModel],
        site: Site,
        roster: Roster,
        guard: Guard,
        scope: str,
        expands: bool,
        is_small: Event,
    ) -> None:
        like, codings = site.rows[:0], site.codings
        super().__init__(make_model, like, roster, guard)
        self._rows = OwnRows(
            lambda: MaskedSite(make_model(), like, codings), site.rows, guard, True
        )
        self._guard, self._expands = replace(guard, spent=site.spent), expands
        self._padded, self._noise_key = site.left_out.get(PADDING, 0), site.secret
        self._padded_beside = site.padded_beside
        self._was_small, self._is_small = site.was_small, is_small
        self._ledger = self._stages = self._masked = MaskedStages(roster, scope, self._sums)
        self._secret, self._restored = secrets.token_bytes(32), False
        self._has_heard = False
        self._released_at: Parcel | None = None  # the result that stood when rows last came in
        self._deferred = False
        # The points at which the rows were expanded: for earlier totals, and for the latest.
        self._earlier, self._subject, self._points = 0, "", 0
        self._fit_of: Parcel | None = None

    @property
    def _site(self) -> MaskedSite:
        return cast(MaskedSite, self._rows.model)

    def _sums(self, cohort: Cohort) -> MaskedSums:
        (self._is_small.set if cohort.alone.get(self._me) is False else self._is_small.clear)()
        guard = replace(self._guard, min_rows=cohort.min_rows)
        spent = self._spent_before(cohort) if self._expands else None
        return MaskedSums(self._site, guard, cohort, spent, self._padded, self._noise_key)

    def _spent_before(self, cohort: Cohort) -> int:
        return self._earlier + (self._points if cohort.subject != self._subject else 0)

    def _keyed(self, data: bytes) -> int:
        return int.from_bytes(blake2b(data, key=self._secret, digest_size=16).digest())

    def _sealed_rows(self) -> bytes:
        """A keyed hash of the rows, and their count encrypted under it (a synthetic IV)."""
        site = self._site
        tag = self._keyed(json.dumps([site.fingerprint, sorted(site.codings.items())]).encode())
        count = site.fingerprint.rows ^ self._keyed(tag.to_bytes(16))
        return tag.to_bytes(16) + count.to_bytes(16)

    @property
    def _announced(self) -> Announcement | None:
        own = self._ledger.own
        return Announcement.read(own.values) if own and own.header else None

    @property
    def _rows_published(self) -> int:
        if (own := self._announced) is None:
            return 0
        count = int.from_bytes(own.rows[16:]) ^ self._keyed(own.rows[:16])
        # With a lost secret the count is garbage. The seal still shows if the rows have changed.
        return count if count < 2**64 else self._rows.guard.released + self._rows.waiting

    @property
    def _is_guarded(self) -> bool:
        """Whether a change of rows must pass the guard: only once a total may have had them."""
        own, rows = self._ledger.own, self._rows
        if rows.log is None and not any(each.hashed for each in rows.published.tallies):
            return False  # with no seal and no memory, the rows at hand are taken to be the same
        return bool(own and own.header and self._me in read_pledge(own.header).sites)

    @property
    def _is_informed(self) -> bool:
        """A neighbour may hold a later record of this site, which limits what it may change."""
        return self._has_heard or not self._ledger.roster.neighbours

    @property
    def _may_write(self) -> bool:
        return super()._may_write and self._is_informed

    @property
    def _must_defer(self) -> bool:
        """New rows start the stages again, so a site brings some in at most once a result."""
        stages = self._masked
        running = bool(stages.awaited) and not stages.missing and not stages.problem
        return running and self._released_at is stages.result and not self._outdated

    def instruct(self, instruction: StreamInstruction) -> None:
        if isinstance(instruction, Reload) and instruction.key is not None and not self._restored:
            self._secret = blake2b(instruction.key, digest_size=32, person=b"baygo rows").digest()
        super().instruct(instruction)

    def _release(self) -> bool:
        self._deferred = self._is_informed and self._must_defer and self._rows.waiting > 0
        may_release = self._is_informed and not self._must_defer
        if may_release and self._rows.release(self._rows_of_others, not self._is_guarded):
            # A fit that was restored before the rows lacks the site's own intercept.
            self._released_at, self._fit_of = self._masked.result, None
        own = self._announced
        changed = own.rows != self._sealed_rows() if own else self._site.fingerprint.rows > 0
        # The seal covers rows that wait too. A new one would start the stage under way again.
        log, record = self._rows.log, self._ledger.own
        reseals = self._masked.stage.final and log and record and record.seal != log.public_seal()
        return changed or bool(reseals) or self._masked.must_announce

    def _rows_of_others(self) -> int:
        counts = self._masked.result.arrays.get("state.counts", [0])
        return max(int(counts[0]) - self._rows_published, 0)

    def _evidence(self, others: Groups) -> Evidence:
        alone = self._site.cached("alone", lambda rows: self._guard.objection(rows) is None)
        # A site that was once too small stays masked: its open sums, less those of its later rows,
        # would show its first few.
        own = self._ledger.own
        was_small = self._was_small or (
            own and own.header and self._me in read_pledge(own.header).small
        )
        alone = alone and not (was_small and self._guard.is_on)
        return Evidence(
            *self._masked.announcement(self._guard.min_rows, alone, self._sealed_rows())
        )

    def _refit(self) -> None:
        stages = self._masked
        if points := points_in(stages.stage.state):
            self._earlier = self._spent_before(stages.cohort)
            self._subject, self._points = stages.cohort.subject, points
        latest = stages.result if stages.result.facts and not stages.stage.final else stages.stage
        if isinstance(latest, Stage) and "refused" in latest.state.facts and stages.result.facts:
            latest = stages.result
        if self._fit_of is not (source := latest.state if isinstance(latest, Stage) else latest):
            state = source if isinstance(latest, Stage) else source.part("state")
            self._fit_of, self._fit = source, self._site.fit_of(state.part("model"))

    def appraise(self, neighbour: str, summary: Parcel) -> Appraisal | None:
        offer = super().appraise(neighbour, summary)
        self._has_heard |= offer is None
        return offer

    def combine(self, round: Round, heard: Mapping[str, Delivery]) -> None:
        super().combine(round, heard)
        self._has_heard |= bool(heard)

    def has_work(self, round: Round) -> bool:
        announces = self._outdated or self._masked.must_announce
        resumes = self._deferred and not self._must_defer
        return super().has_work(round) or (self._may_write and (announces or resumes))

    def status(self) -> Status:
        status, stages = super().status(), self._masked
        problems = status.problems + tuple(filter(None, [stages.obstacle]))
        if stages.obstacle == TOO_COSTLY and self._padded_beside:
            problems += (f"at {self._me} the earlier one is {self._padded_beside}",)
        if self._deferred:
            note = f"{self._rows.waiting:,} new rows of {self._me} wait for the total under way"
            status = replace(status, left_out={}, pending=True, notes=(*status.notes, note))
        if not self._is_informed:
            status = replace(status, rows=status.rows or self._rows.waiting, left_out={})
        # Only a site itself can tell whether it is the odd one.
        own = tuple(
            f"at {self._me}, {column} is {coding!r}"
            for column, coding in self._site.codings.items()
            if f": {column} is " in (stages.obstacle or "")
        )
        status = replace(status, notes=status.notes + own, own_notes=status.own_notes + own)
        if self._me in stages.cohort.held_out:
            problems += (
                f"the rows of {self._me} wait: totals with and without them would differ by just "
                f"those rows, and {self._guard.objection(self._site.rows)}",
            )
            held = status.rows + sum(status.left_out.values())
            status = replace(status, rows=0, left_out={"min_rows": held})
        # The counts start with the rows, and so does a model's total.
        state = stages.result.part("state") if stages.result.facts else stages.stage.state
        names = ("counts", "model.total", "model.fit.total")
        rows = next((state.arrays[name][0] for name in names if name in state.arrays), 0)
        return replace(
            status, problems=problems, rows_in_all=round(float(rows)), alone=stages.cohort.alone
        )

    def state(self) -> Parcel:
        spent = {"earlier": self._earlier, "subject": self._subject, "points": self._points}
        return super().state() | Parcel({"secret": self._secret.hex()} | spent)

    def restore(self, state: Parcel) -> None:
        try:
            secret = bytes.fromhex(state.fact("secret", str))[:32]
        except ValueError:
            raise InvalidParcel("its secret is malformed") from None
        spent = state.fact("earlier", int), state.fact("subject", str), state.fact("points", int)
        before, self._secret = self._secret, secret  # it reads the count in the own record
        try:
            super().restore(state)
        except InvalidParcel:
            self._secret = before
            raise
        (self._earlier, self._subject, self._points), self._restored = spent, True
