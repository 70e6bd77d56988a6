"""Totals in stages: a site's next addend follows from the complete totals before it.

The ledger holds each site's announcement, which has no sums. Once all are in they fix the sites and
the computation, and any change to them starts the stages again. A stage has a ledger of addends of
its own. When that is full, its total is folded into the computation's state and the addends go.

An agent that is behind is sent the state alone, signed by one of the sites. Any of those could move
the total through its own addend, but a relay cannot, so a relay never closes a stage. The addends
would be no proof, since the state that follows from them differs in rounding between machines.

So two totals of a stage can arise: the later stage wins, and then the greater key.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from typing import Protocol

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.members import Roster
from peer.membership.signing import Forged
from peer.totals.double_double import DoubleDouble
from peer.totals.ledger import Delivery, Ledger
from peer.totals.provenance import is_total_of, signed_total
from peer.totals.records import check_records, to_record, total_of
from peer.totals.table import Check

_HEADER = "addend"
_FOR_ALL = Parcel({"origins": []}, {"versions": np.zeros((0, 2), np.uint64)})


class Computation(Protocol):
    """A sequence of totals. Its state starts empty, and has a true fact "final" at the end."""

    def length(self, state: Parcel) -> int:
        """Of every site's addend in this stage."""

    def addend(self, state: Parcel) -> DoubleDouble:
        """This site's. It starts with a count."""

    def advance(self, state: Parcel, total: DoubleDouble) -> Parcel:
        """The next state. Raises InvalidParcel for a total that it cannot use."""

    def check(self, state: Parcel) -> None:
        """Raises InvalidParcel for a state that `advance` could not have returned."""


@dataclass(frozen=True)
class Stage:
    epoch: int  # the hash of the announcements
    number: int
    state: Parcel

    @property
    def final(self) -> bool:
        return self.state.facts.get("final") is True

    @cached_property
    def key(self) -> int:
        """Names the sites, their rows and the state: under one key a site has one addend."""
        facts = json.dumps([self.epoch, self.number, self.state.facts], sort_keys=True).encode()
        arrays = (self.state.arrays[name].tobytes() for name in sorted(self.state.arrays))
        return int.from_bytes(blake2b(b"".join([facts, *arrays]), digest_size=8).digest())

    @property
    def rank(self) -> tuple[int, int]:
        return self.number, self.key

    def heading(self) -> Parcel:
        return Parcel({"epoch": self.epoch, "number": self.number, "key": self.key})

    def rank_in(self, heading: Parcel) -> tuple[int, int] | None:
        """Of another agent's stage, if it follows the same announcements."""
        if heading.facts.get("epoch") != self.epoch:
            return None
        return heading.fact("number", int), heading.fact("key", int)


@dataclass(frozen=True)
class _StagedDelivery(Delivery):
    stage: Stage
    signed: Parcel
    addends: Delivery


class Stages(Ledger):
    """`plan` gives the computation for the distinct headers of the sites that have announced one.

    It is called often, and raises InvalidParcel with the reason if there can be none.
    """

    def __init__(
        self, roster: Roster, check: Check, plan: Callable[[Sequence[str]], Computation]
    ) -> None:
        self._plan = plan
        self.stage = Stage(-1, 0, Parcel())
        super().__init__(roster, check)

    def _changed(self) -> None:
        if self.stage.epoch != self.whole:
            self._enter(Stage(self.whole, 0, Parcel()))

    def _enter(self, stage: Stage, signed: Parcel | None = None) -> None:
        """`signed` is the state as another site has signed it."""
        self.stage, self._signed = stage, signed or Parcel()
        if stage.number and self.roster.me in self.sites:
            self._signed = signed_total(self._to_sign(stage), self.roster)
        self.problem: str | None = None  # why the stages cannot go on
        self._addends = self._ledger_of(stage)

    def _to_sign(self, stage: Stage) -> Parcel:
        return stage.state.under("state") | Parcel({"place": self._place(stage)})

    def _place(self, stage: Stage) -> str:
        """Where a signed state holds, so that none can be replayed elsewhere."""
        return f"{stage.epoch} {stage.number}"

    def _ledger_of(self, stage: Stage) -> Ledger:
        def check(header: str, records: np.ndarray) -> None:
            if header != _HEADER:
                raise InvalidParcel("a stage holds a record that is no addend")
            self._check_addends(stage.state, records)

        return Ledger(self._roster_of(stage), check)

    def _roster_of(self, stage: Stage) -> Roster:
        """An addend's signature holds in one stage alone."""
        keyring = self.roster.keyring
        keyring = replace(keyring, study=f"{keyring.study} {stage.key}")
        return Roster(self.roster.me, (), self.sites, keyring=keyring)

    def set_roster(self, roster: Roster) -> None:
        super().set_roster(roster)
        self._addends.set_roster(self._roster_of(self.stage))
        if self._signed.facts and not is_total_of(self.sites, self._signed, roster.keyring):
            # Its signer's key is revoked. A relay starts again, to take it from another site.
            is_site = roster.me in self.sites
            self._enter(self.stage if is_site else Stage(self.whole, 0, Parcel()))

    @property
    def sites(self) -> tuple[str, ...]:
        """Those whose addends make a total, in order of id."""
        slots = sorted(at for header in self._headers for at in self._table.by_schema[header])
        return tuple(self._table.origins[at] for at in slots)

    def _own_addend(self) -> np.ndarray:
        return to_record(self.computation.addend(self.stage.state))

    def _check_addends(self, state: Parcel, records: np.ndarray) -> None:
        if records.shape[1] != 2 * self.computation.length(state):
            raise InvalidParcel("an addend has the wrong length")
        check_records(records)

    def _advance(self, records: np.ndarray) -> Parcel:
        return self.computation.advance(self.stage.state, total_of(records))

    def _check_state(self, state: Parcel) -> None:
        self.computation.check(state)

    @property
    def _headers(self) -> list[str]:
        """The empty one is of sites that have no rows, or have departed. No stage awaits them."""
        return sorted(self._table.by_schema.keys() - {""})

    @property
    def computation(self) -> Computation:
        return self._plan(self._headers)

    @property
    def version(self) -> int:
        return self.stage.key ^ self._addends.whole

    @property
    def own_version(self) -> int:
        return super().own_version ^ self._addends.own_version

    @property
    def awaited(self) -> tuple[str, ...]:
        return self.missing or (() if self.stage.final else self._addends.missing)

    @property
    def is_due(self) -> bool:
        """Whether the stage waits for this site's addend."""
        return not (self.missing or self.problem) and self.roster.me in self.awaited

    def contribute(self) -> None:
        """The site must hold just the rows that it has announced."""
        try:
            while self.is_due:
                self._addends.write(1, _HEADER, addend := self._own_addend())
                self.written += addend.nbytes
                self._close()
        except InvalidParcel as error:
            self.problem = str(error)

    def _close(self) -> None:
        if self._addends.missing or self.roster.me not in self.sites:
            return
        try:
            state = self._advance(self._addends.groups()[_HEADER])
        except InvalidParcel as error:
            self.problem = f"the total of stage {self.stage.number + 1} is unusable: {error}"
        else:
            self._enter(Stage(self.whole, self.stage.number + 1, state))

    def digest(self) -> Parcel:
        return super().digest() | (self.stage.heading() | self._addends.digest()).under("stage")

    def has_news(self, neighbour: str, digest: Parcel) -> bool:
        if (theirs := self.stage.rank_in(part := digest.part("stage"))) is None:
            return super().has_news(neighbour, digest)
        if theirs == self.stage.rank:
            return self._addends.has_news(neighbour, part)
        return theirs > self.stage.rank

    def request(self, digest: Parcel) -> Parcel:
        if (theirs := self.stage.rank_in(part := digest.part("stage"))) is None:
            return super().request(digest)
        wanted = self._addends.request(part) if theirs == self.stage.rank else _FOR_ALL
        return super().digest() | (self.stage.heading() | wanted).under("stage")

    def server(self) -> Callable[[Parcel], Parcel]:
        announcements, addends, stage = super().server(), self._addends.server(), self.stage
        signed = self._signed.under("total")

        def answer(request: Parcel) -> Parcel:
            theirs = stage.rank_in(part := request.part("stage"))
            if theirs is None or theirs > stage.rank:
                return announcements(request)
            behind = theirs < stage.rank
            sent = signed | addends(_FOR_ALL) if behind else addends(part)
            return announcements(request) | (stage.heading() | sent).under("stage")

        return answer

    def pack(self) -> Parcel:
        stage = self.stage.heading() | self._signed.under("total") | self._addends.pack()
        return super().pack() | stage.under("stage")

    def read(self, parcel: Parcel, stored: bool = False) -> Delivery:
        """A stage is taken only by an agent that already holds its announcements."""
        delivery, stage, ledger = super().read(parcel), self.stage, self._addends
        theirs = stage.rank_in(part := parcel.part("stage"))
        if theirs is None or theirs < stage.rank:
            return delivery
        signed = part.part("total")
        if theirs > stage.rank:
            stage = Stage(self.whole, theirs[0], signed.part("state"))
            if stage.rank != theirs or signed.facts.get("place") != self._place(stage):
                raise InvalidParcel("a stage's state does not match its key")
            if signed.fact("signer", str) not in self.sites:
                raise Forged("a stage's state is signed by no site that has a part in it")
            if not (is_total_of(self.sites, signed, self.roster.keyring) or stored):
                return delivery
            self._check_state(stage.state)
            ledger = self._ledger_of(stage)
        addends = ledger.read(part)
        origins, counters = addends.records.origins, addends.records.counters
        if "" in addends.records.by_schema or (counters != 1).any():
            raise InvalidParcel("a stage holds a record that is no addend")
        if not set(origins) <= set(ledger.roster.members) or (stage.final and origins):
            raise InvalidParcel("an addend is from a site that has no part in the stage")
        return _StagedDelivery(delivery.records, delivery.all_of, stage, signed, addends)

    def merge(self, delivery: Delivery, sender: str | None = None) -> None:
        super().merge(delivery, sender)
        if isinstance(delivery, _StagedDelivery) and delivery.stage.epoch == self.whole:
            if delivery.stage.rank > self.stage.rank:
                self._enter(delivery.stage, delivery.signed)
            if delivery.stage.rank == self.stage.rank:
                self._addends.merge(delivery.addends, sender)
                self._close()

    def _restore_rest(self, state: Parcel) -> None:
        self.merge(self.read(state, stored=True))
        self.set_roster(self.roster)
