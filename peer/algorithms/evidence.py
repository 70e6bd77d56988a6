"""`baygo` for small models: the posterior is the prior and every site's sufficient statistics."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from peer.algorithms.catching_up import FULL_DEPTH, STEP_ALONE, CatchUp
from peer.algorithms.gathering import Gathering
from peer.algorithms.own_rows import OwnRows
from peer.algorithms.rule import (
    Appended,
    Appraisal,
    Publication,
    Reload,
    Round,
    Status,
    StreamInstruction,
)
from peer.algorithms.seals import AT_LEAST, Seal
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.evidence import Evidence, EvidenceModel, Fit, Groups
from peer.models.posterior import Posterior
from peer.models.staged import InStages
from peer.protocol.jobs import GatheringExpired
from peer.totals.guard import Guard
from peer.totals.guard_updates import ReleaseHistory
from peer.totals.ledger import NO_SEAL, Delivery, Ledger
from peer.totals.stages import Stages

# A refresh gives way to news, which would outdate it, for at most this many rounds a neighbour.
_MOST_DEFERRALS = 4
# So many of the expansions that the guard allows are kept until every member has been heard from.
_RESERVE = 10
# An agent with more neighbours is a hub.
_HUB_DEGREE = 16


class EvidenceRule:
    """With `staged`, a site's record only announces its levels, and the sums are made in stages."""

    fair = True

    def __init__(
        self,
        make_model: Callable[[], EvidenceModel],
        rows: Rows,
        roster: Roster,
        guard: Guard,
        staged: bool = False,
    ) -> None:
        self._rows = OwnRows(
            (lambda: InStages(make_model())) if staged else make_model, rows, guard, staged
        )
        self._me = roster.me
        check = self._rows.model.check
        self._stages = (
            Stages(roster, check, lambda headers: self._staged.plan(headers)) if staged else None
        )
        self._ledger = self._stages or Ledger(roster, check)
        self._fit: Fit | None = None
        self._fitted: int | None = None  # the hash of the ledger, or the stage, that `_fit` is for
        self._outdated = True  # the own record does not stand for the rows released
        self._catch_up = CatchUp()
        self._misled_by: int | None = None  # the hash of others' records that could not be used
        self._stale = False
        self._spent = False  # it is stale, but the guard allows no further expansion
        self._deferrals = 0  # rounds in a row that brought news
        self._published: tuple[object, ...] = ()
        self._published_own = 0
        self._origins = self._published_origins = 0  # how many members' records it holds
        self._batching = False
        self._gathering = Gathering(roster)

    @property
    def _staged(self) -> InStages:
        return cast(InStages, self._rows.model)

    @property
    def _addend_is_due(self) -> bool:
        current = self._may_write and not self._outdated
        return self._stages is not None and current and self._stages.is_due

    @property
    def _own_digest(self) -> int:
        return self._ledger.own.digest if self._ledger.own else 0

    @property
    def _rows_published(self) -> int:
        return self._ledger.own.rows if self._ledger.own else 0

    @property
    def _withdrawn(self) -> bool:
        return self._ledger.own is not None and self._ledger.own.is_tombstone

    @property
    def _may_write(self) -> bool:
        return not (self._withdrawn or self._rows.owed or self._rows.guard.refusal)

    @property
    def _may_refresh(self) -> bool:
        return self._stale and not self._gathering.is_on

    @property
    def _is_unpublished(self) -> bool:
        """Whether the neighbours must be told something. The first summary never waits."""
        if self._published and self._gathering.is_waiting:
            return False
        return self._published != self._to_publish

    @property
    def _to_publish(self) -> tuple[object, ...]:
        return self._ledger.version, self._ledger.roster, self._depth, self._gathering.mark().facts

    @property
    def _step(self) -> int:
        return self._catch_up.step(self._ledger.roster.neighbours) if self._rows.log else STEP_ALONE

    @property
    def _next_counter(self) -> int:
        own = self._ledger.own
        return ((own.counter if own else 0) // self._step + 1) * self._step

    @property
    def _depth(self) -> int | None:
        return self._catch_up.depth(self._ledger.roster.neighbours) if self._rows.log else None

    @property
    def _step_is_due(self) -> bool:
        own, step = self._ledger.own, self._step
        replaced = self._rows.replacing is not None and step > STEP_ALONE
        return self._may_write and own is not None and (own.counter % step > 0 or replaced)

    def instruct(self, instruction: StreamInstruction) -> None:
        if isinstance(instruction, Reload):
            self._outdated, self._fitted = True, None
            self._rows.reload(instruction)
        elif isinstance(instruction, Rows | Appended):
            self._rows.add(instruction)
        elif isinstance(instruction, Roster):
            self._ledger.set_roster(instruction)
            self._gathering.end()
        elif isinstance(instruction, GatheringExpired):
            self._gathering.end()
        else:
            self._ledger.withdraw()

    def adapt(self, round: Round) -> int:
        self._outdated |= self._release()
        self._refit()
        self._gathering.update(self._ledger)
        patience = _MOST_DEFERRALS * len(self._ledger.roster.neighbours)
        refresh = self._may_refresh and not 0 < self._deferrals <= patience
        if renewing := self._may_write and (self._outdated or refresh or self._step_is_due):
            self._renew()
        elif not (self._stages or self._withdrawn or self._rows.owed or self._rows.replacing):
            self._reseal()
        if (adding := self._addend_is_due) and self._stages:
            self._stages.contribute()
        if self._stages:
            self._stages.route(round.reachable)
        self._refit()
        self._gathering.update(self._ledger)
        self._batching = self._is_batching()
        return self._rows.guard.released if renewing or adding else 0

    def _is_batching(self) -> bool:
        """Off the tree a hub's first records come one a round, and all would fetch each by itself.

        So for as long as more come, it publishes them only when their number has doubled.
        """
        ledger = self._ledger
        if self._stages or self._gathering.is_on or len(ledger.roster.neighbours) <= _HUB_DEGREE:
            return False
        before, self._origins = self._origins, int(np.count_nonzero(ledger.versions))
        enough = min(2 * self._published_origins, len(ledger.roster.members))
        return before < self._origins < enough and ledger.own_version == self._published_own

    def _release(self) -> bool:
        return self._rows.release(self._rows_of_others)

    def _rows_of_others(self) -> int:
        return int(sum(each[:, 0].sum() for each in self._ledger.groups(with_own=False).values()))

    def _evidence(self, others: Groups) -> Evidence:
        return self._rows.model.evidence(others)

    def _renew(self) -> None:
        own, rows, step = self._ledger.own, self._rows, self._step
        counter = self._next_counter
        seal, always = rows.log.public_seal() if rows.log else NO_SEAL, self._step_is_due

        def write(with_others: bool) -> None:
            others = self._ledger.groups(with_own=False) if with_others else {}
            evidence = self._evidence(others)
            if own and own.rows == rows.guard.released and rows.guard.spare_expansions < 1:
                evidence = Evidence(own.header, own.values)
            self._ledger.write(counter, *evidence, seal, always)

        self._misled_by = None
        if not rows.guard.released:
            self._ledger.write(counter, seal=seal, always=always)
        else:
            try:
                write(with_others=True)
            except InvalidParcel:
                # Another site's record may have led the expansion out of range.
                self._misled_by = self._others()
                try:
                    write(with_others=False)
                except InvalidParcel as error:
                    problem = f"the rows of {self._me} cannot be summarised: {error}"
                    raise BaygoError(problem) from error
        now = self._ledger.own
        rows.note_record(bool(own and now and not np.array_equal(own.values, now.values)))
        if rows.replacing and step > STEP_ALONE:
            rows.replacing.set()
            rows.replacing = None
        rows.may_be_asked &= step == STEP_ALONE
        self._outdated, self._deferrals, self._fitted = False, 0, None

    def _reseal(self) -> None:
        """The seal covers rows that wait too, so that their loss would be noticed."""
        if (own := self._ledger.own) and (log := self._rows.log):
            self._ledger.write(self._next_counter, own.header, own.values, log.public_seal())

    def _others(self) -> int:
        return self._ledger.whole ^ self._own_digest

    def _refit(self) -> None:
        version = self._stages.stage.key if self._stages else self._ledger.whole
        if self._fitted == version:
            return
        self._fitted = version
        if self._stages:
            self._fit = self._staged.fit_so_far(self._stages)
            return
        groups, model = self._ledger.groups(), self._rows.model
        self._fit = model.fit(groups) if groups else None
        # An outdated record is renewed in any case.
        current = self._rows.guard.released > 0 and self._may_write and not self._outdated
        stale = current and self._fit is not None and model.is_stale(self._fit)
        spare, missing = self._rows.guard.spare_expansions, bool(self._ledger.missing)
        self._spent = stale and spare < 1 and not missing
        self._stale = stale and spare > (_RESERVE if missing else 0)

    def publish(self) -> Publication | None:
        if self._batching:
            self._batching = False
            return None
        self._published_origins = self._origins
        if not self._is_unpublished:
            return None
        depth = Parcel() if self._depth in (None, FULL_DEPTH) else Parcel({"depth": self._depth})
        self._published = self._to_publish
        own = self._ledger.own_version
        own_is_new, self._published_own = own != self._published_own, own
        belief = self._fit.belief.summary() if self._fit else Parcel()
        answer = self._ledger.server()
        return Publication(
            self._ledger.digest() | belief.under("belief") | depth | self._gathering.mark(),
            lambda neighbour, request: answer(request),
            save_first=own_is_new,
        )

    def appraise(self, neighbour: str, summary: Parcel) -> Appraisal | None:
        has_news = self._ledger.has_news(neighbour, summary)
        is_put_off = self._gathering.puts_off(neighbour, summary)
        if self._depth not in (None, FULL_DEPTH) and (
            not has_news or self._ledger.is_own_as_new(summary)
        ):
            depth = summary.fact("depth", int) if "depth" in summary.facts else FULL_DEPTH
            self._catch_up.offered(neighbour, depth)
        if not has_news:
            self._catch_up.merged(neighbour)
            return None
        if is_put_off and self._ledger.is_own_as_new(summary):
            return None
        if self._gathering.is_due(neighbour, summary):
            return Appraisal(None)  # all such are fetched, in any order
        belief = summary.part("belief")
        return Appraisal(self._fit.belief.kl(belief) if self._fit and belief.arrays else None)

    def request(self, neighbour: str, summary: Parcel) -> Parcel:
        return self._ledger.request(summary)

    def read(self, neighbour: str, parcel: Parcel) -> Delivery:
        return self._ledger.read(parcel)

    def combine(self, round: Round, heard: Mapping[str, Delivery]) -> None:
        before = self._own_digest
        for neighbour, delivery in heard.items():
            self._ledger.merge(delivery, neighbour)
            self._catch_up.merged(neighbour)
        if (own := self._ledger.own) and own.digest != before:
            # A seal under an earlier key cannot be read, so the count of rows must do.
            self._rows.owe(own.seal if own.is_current else NO_SEAL, self._rows_published)
            self._outdated = True
        self._deferrals = self._deferrals + 1 if heard else 0
        self._refit()

    def has_work(self, round: Round) -> bool:
        if self._stages:
            self._stages.route(round.reachable)
        return (
            self._is_unpublished
            or self._gathering.is_ending
            or self._step_is_due
            or self._addend_is_due
            or (self._may_refresh and self._misled_by != self._others())
        )

    def status(self) -> Status:
        fit, rows = self._fit, self._rows
        notes, own_notes = fit.notes if fit else (), tuple[str, ...]()
        if self._withdrawn:
            notes += (f"{self._me} has withdrawn or been removed, and its rows are not used",)
        problems = fit.problems if fit else ()
        if rows.owed and not self._withdrawn:
            problems = (self._loss(), *problems)
        elif not self._withdrawn:
            own_notes, more_problems = rows.explain(self._me, self._rows_published, self._spent)
            notes, problems = notes + own_notes, problems + more_problems
        if self._stages and self._stages.problem:
            problems += (self._stages.problem,)
        return Status(
            rows=self._rows_published,
            missing=self._ledger.awaited,
            versions=self._ledger.versions,
            pending=self._stale or (self._outdated and self._may_write),
            agreement=f"{self._stages.agreement if self._stages else self._ledger.version:016x}",
            left_out={} if self._withdrawn else rows.left_out,
            estimates=fit.posterior.estimates() if fit else {},
            classes=getattr(fit.posterior, "classes", ()) if fit else (),
            quality=fit.quality if fit else {},
            notes=notes,
            own_notes=own_notes,
            problems=problems,
            written=self._ledger.written,
            withdrawn=self._withdrawn,
            gathering=self._gathering.is_on,
        )

    def _loss(self) -> str:
        at_hand = self._rows.guard.released + self._rows.waiting
        return (
            f"{self._me} has lost rows, or they have changed: the {at_hand:,} at hand do not "
            f"include all that it had. Its record of {self._rows_published:,} rows stands, and "
            "newer rows wait. Restore its data file or rows.sqlite, or send the lost rows again "
            "with `baygo add-rows`; to go on with the rows at hand, run `baygo replace-rows`"
        )

    def posterior(self) -> Posterior | None:
        return self._fit.posterior if self._fit else None

    def state(self) -> Parcel:
        seals = Parcel({"seals": [list(seal) for seal in self._rows.seals()]})
        return self._ledger.pack() | seals | self._rows.published.pack().under("guard")

    def restore(self, state: Parcel) -> None:
        try:
            seals = [
                Seal(int(rows), int(tag), None if end is None else int(end))
                for rows, tag, end in state.facts.get("seals", ())
            ]
        except (TypeError, ValueError):
            raise InvalidParcel("its seals are malformed") from None
        published = ReleaseHistory.unpack(state.part("guard"))
        self._ledger.restore(state)
        self._gathering.end()
        published.note_count(self._rows_published)
        self._rows.restore(seals or [Seal(self._rows_published, AT_LEAST)], published)
