"""Totals in stages: a site's next addend follows from the complete totals before it.

The ledger holds each site's announcement, which has no sums. Once all are in they fix the sites and
the computation, and any change to them starts the stages again. A stage's addends are summed along
a tree (`convergecast`), and the site at its root folds the total into the computation's state.

The others are sent the state alone, signed by one of the sites. Any of those could move the total
through its own addend, but a relay cannot, so a relay never closes a stage.

Two roots can close one stage, with other rounding: the later stage wins, and then the greater key.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple, Protocol

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.members import Roster
from peer.membership.signing import Forged
from peer.totals.convergecast import Position
from peer.totals.double_double import DoubleDouble
from peer.totals.encoding import OpenArithmetic, encoding_of
from peer.totals.ledger import Delivery, Ledger
from peer.totals.partial_sums import Arithmetic, PartialSums
from peer.totals.provenance import is_total_of, signed_total
from peer.totals.table import Check, RecordTable

_NO_RECORDS = Delivery(RecordTable.empty(()), None)


class Computation(Protocol):
    """A sequence of totals. Its state starts empty, and has a true fact "final" at the end.

    Totals have 32 digits, unless it also has a method `encoding(state)` that gives an `Encoding`.
    """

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
    sums: dict[int, Parcel]


class _Heard(NamedTuple):
    """From a neighbour's latest digest."""

    epoch: int
    key: int
    position: Position | None


class Stages(Ledger):
    """`plan` gives the computation for the distinct headers of the sites that have announced one.

    It is called often, and raises InvalidParcel with the reason if there can be none.

    The rule that carries it calls `route` in every round and when it is asked for work, and
    publishes whenever the `version` has changed.
    """

    def __init__(
        self, roster: Roster, check: Check, plan: Callable[[Sequence[str]], Computation]
    ) -> None:
        self._plan = plan
        self.stage = Stage(-1, 0, Parcel())
        self._heard: dict[str, _Heard] = {}
        self._moves = 0  # in the tree
        super().__init__(roster, check)

    def _changed(self) -> None:
        if self.stage.epoch != self.whole:
            self._enter(Stage(self.whole, 0, Parcel()))

    def _enter(self, stage: Stage, signed: Parcel | None = None) -> None:
        """`signed` is the state as another site has signed it."""
        self.stage, self._signed, sites = stage, signed or Parcel(), self.sites
        if stage.number and self.roster.me in sites:
            self._signed = signed_total(self._to_sign(stage), self.roster)
        self._problem: str | None = None
        leads = stage.number > 0 and signed is None
        self._sums = PartialSums(self.roster, sites, stage.key, self._arithmetic, leads)

    def _to_sign(self, stage: Stage) -> Parcel:
        return stage.state.under("state") | Parcel({"place": self._place(stage)})

    def _place(self, stage: Stage) -> str:
        """Where a signed state holds, so that none can be replayed elsewhere."""
        return f"{stage.epoch} {stage.number}"

    def set_roster(self, roster: Roster) -> None:
        super().set_roster(roster)
        self._sums.set_roster(roster)
        self._moves += 1
        if self._signed.facts and not is_total_of(self.sites, self._signed, roster.keyring):
            # Its signer's key is revoked. A relay starts again, to take it from another site.
            is_site = roster.me in self.sites
            self._enter(self.stage if is_site else Stage(self.whole, 0, Parcel()))

    @property
    def sites(self) -> tuple[str, ...]:
        """Those whose addends make a total, in order of id."""
        slots = sorted(at for header in self._headers for at in self._table.by_schema[header])
        return tuple(self._table.origins[at] for at in slots)

    def _arithmetic(self) -> Arithmetic:
        return self._open

    @property
    def _open(self) -> OpenArithmetic:
        computation, state = self.computation, self.stage.state
        return OpenArithmetic(computation.length(state), encoding_of(computation, state))

    def _own_addend(self) -> np.ndarray:
        return self._open.write(self.computation.addend(self.stage.state))

    def _advance(self, total: np.ndarray) -> Parcel:
        return self.computation.advance(self.stage.state, self._open.numbers(total))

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
        return self.stage.key + self._moves * self._is_summing

    @property
    def agreement(self) -> int:
        return self.stage.key

    @property
    def own_version(self) -> int:
        """Changes with the final state, which must be saved. An addend can be worked out again."""
        return super().own_version ^ self.stage.key * self.stage.final

    @property
    def _is_summing(self) -> bool:
        return bool(self._sums.sites) and not self.stage.final and bool(self.versions.all())

    @property
    def problem(self) -> str | None:
        """Why the stages cannot go on."""
        verdict = self._sums.position.verdict
        return self._problem or (verdict.problem if verdict else None) or None

    @property
    def awaited(self) -> tuple[str, ...]:
        return self._sums.lacking if self._is_summing else self.missing

    @property
    def is_due(self) -> bool:
        """Whether the stage waits for this site's addend."""
        is_open = self._sums.addend is None and not self._problem
        return is_open and self._is_summing and self.roster.me in self._sums.sites

    def contribute(self) -> None:
        """The site must hold just the rows that it has announced."""
        try:
            while self.is_due:
                self._sums.addend = addend = self._own_addend()
                self.written += addend.nbytes
                if len(self.sites) == 1:
                    self._close(addend)
        except InvalidParcel as error:
            self._problem = str(error)

    def route(self, reachable: Collection[str]) -> None:
        """Takes this agent's place in the tree, and closes the stage if it has the total."""
        self._heard = heard = {name: self._heard[name] for name in reachable if name in self._heard}
        while self._is_summing:
            stage, sites, before = self.stage, self._sums.sites, self._sums.position
            here = {n: at for n, (_, key, at) in heard.items() if at and key == stage.key}
            # No total can do without a site. A relay is waited for only if it is about to join.
            waits = any(
                name in sites or (heard[name].position and heard[name].epoch == stage.epoch)
                for name in heard.keys() - here.keys()
            )
            if (total := self._sums.route(here, waits)) is not None:
                self._close(total)
            self._moves += self._sums.position != before
            if self.stage is stage:
                return

    def _close(self, total: np.ndarray) -> None:
        try:
            state = self._advance(total)
        except InvalidParcel as error:
            self._sums.refuse(f"the total of stage {self.stage.number + 1} is unusable: {error}")
            self._moves += 1
        else:
            self._enter(Stage(self.whole, self.stage.number + 1, state))

    def digest(self) -> Parcel:
        position = self._sums.position.pack() if self._is_summing else Parcel()
        return super().digest() | (self.stage.heading() | position).under("stage")

    def has_news(self, neighbour: str, digest: Parcel) -> bool:
        """It also notes where the neighbour stands, for `route`."""
        position = _position_in(part := digest.part("stage"))
        self._heard[neighbour] = _Heard(part.fact("epoch", int), part.fact("key", int), position)
        if (theirs := self.stage.rank_in(part)) is None:
            return super().has_news(neighbour, digest)
        if theirs == self.stage.rank:
            return bool(position and self._sums.wanted(position))
        return theirs > self.stage.rank

    def request(self, digest: Parcel) -> Parcel:
        if (theirs := self.stage.rank_in(part := digest.part("stage"))) is None:
            return super().request(digest)
        position = _position_in(part) if theirs == self.stage.rank else None
        wanted = self._sums.request(position) if position else Parcel()
        return super().digest() | (self.stage.heading() | wanted).under("stage")

    def server(self) -> Callable[[Parcel], Parcel]:
        announcements, sums = super().server(), self._sums.server()
        stage, signed = self.stage, self._signed

        def answer(request: Parcel) -> Parcel:
            theirs = stage.rank_in(part := request.part("stage"))
            if theirs is None or theirs > stage.rank:
                return announcements(request)
            sent = signed.under("total") if theirs < stage.rank else sums(part)
            return (stage.heading() | sent).under("stage")

        return answer

    def pack(self) -> Parcel:
        return super().pack() | (self.stage.heading() | self._signed.under("total")).under("stage")

    def read(self, parcel: Parcel, stored: bool = False) -> Delivery:
        """A stage is taken only by an agent that already holds its announcements."""
        stage, part = self.stage, parcel.part("stage")
        is_bare = part.facts and "origins" not in parcel.facts
        delivery = _NO_RECORDS if is_bare else super().read(parcel)
        if (theirs := stage.rank_in(part)) is None or theirs < stage.rank:
            return delivery
        signed, sums = part.part("total"), {}
        if theirs > stage.rank:
            stage = Stage(self.whole, theirs[0], signed.part("state"))
            if stage.rank != theirs or signed.facts.get("place") != self._place(stage):
                raise InvalidParcel("a stage's state does not match its key")
            if signed.fact("signer", str) not in self.sites:
                raise Forged("a stage's state is signed by no site that has a part in it")
            if not (is_total_of(self.sites, signed, self.roster.keyring) or stored):
                return delivery
            self._check_state(stage.state)
        elif self._is_summing:
            sums = self._sums.read(part)
        return _StagedDelivery(delivery.records, delivery.all_of, stage, signed, sums)

    def merge(self, delivery: Delivery, sender: str | None = None) -> None:
        if delivery.records is not _NO_RECORDS.records:
            super().merge(delivery, sender)
        if isinstance(delivery, _StagedDelivery) and delivery.stage.epoch == self.whole:
            if delivery.stage.rank > self.stage.rank:
                self._enter(delivery.stage, delivery.signed)
            if delivery.stage.rank == self.stage.rank:
                self._sums.merge(delivery.sums)

    def _restore_rest(self, state: Parcel) -> None:
        self.merge(self.read(state, stored=True))
        self.set_roster(self.roster)


def _position_in(heading: Parcel) -> Position | None:
    return Position.read(heading) if "wave" in heading.facts else None
