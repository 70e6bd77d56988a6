"""Totals in stages, with each addend under masks that cancel only in the sum of all.

A mask is keyed by the stage's key, which covers every site's announcement, and a process adds once
under such a key. A site that has restarted announces a new public key when it next has to add. All
then add again in the stage that they had reached.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, Protocol

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.membership.members import Roster
from peer.totals.ledger import Delivery
from peer.totals.masking import ring
from peer.totals.masking.masks import MaskKey, Masks
from peer.totals.masking.sites import (
    Announcement,
    Cohort,
    Pledge,
    check_announcements,
    read_announcement,
)
from peer.totals.partial_sums import Arithmetic
from peer.totals.provenance import is_total_of
from peer.totals.stages import Stage, Stages


class MaskedComputation(Protocol):
    """A `Computation` on vectors of the ring. A true fact "agreed" ends its opening stages.

    Those tell nothing of any row, so they need no pledge. They may use `Masks.noise`, so they start
    again with any new key. A fact "refused" gives the reason why the stages have ended early.
    """

    def shape(self, state: Parcel) -> tuple[int, int]: ...

    def addend(self, state: Parcel, masks: Masks) -> np.ndarray: ...

    def advance(self, state: Parcel, total: np.ndarray) -> Parcel: ...

    def check(self, state: Parcel) -> None: ...


@dataclass(frozen=True)
class _WithResult(Delivery):
    stages: Delivery
    result: Parcel
    agreed: Parcel


class MaskedStages(Stages):
    """`scope` names the network and the study."""

    def __init__(
        self, roster: Roster, scope: str, plan: Callable[[Cohort], MaskedComputation]
    ) -> None:
        self._scope, self._masked_plan, self._key = scope, plan, MaskKey()
        self._seen: tuple[int, tuple[str, ...]] | None = None
        self._added: set[int] = set()  # the keys of this epoch's stages in which it has added
        self.cohort = Cohort.of({}, ())
        # The last final state, which stands while the stages start again. It spreads with whatever
        # else is sent, so that sites whose rows keep changing do not keep it from anyone.
        self.result = Parcel()
        super().__init__(roster, check_announcements, _no_open_plan)

    def _changed(self) -> None:
        if self._seen == (self.whole, self.roster.removed):
            return
        self._seen, table, before = (self.whole, self.roster.removed), self._table, self.cohort
        announced = {
            table.origins[at]: (header, read_announcement(table.bodies[at]))
            for header in self._headers
            for at in table.by_schema[header].tolist()
        }
        self.cohort = Cohort.of(announced, self.withdrawn)
        if self.stage.epoch != self.whole:
            self._added.clear()
            if _outlasts_keys(self.stage) and before.subject == self.cohort.subject:
                self._enter(Stage(self.whole, self.stage.number, self.stage.state), self._signed)
            else:
                self._enter(Stage(self.whole, 0, Parcel()))
        self._keep(self.result)

    def _enter(self, stage: Stage, signed: Parcel | None = None) -> None:
        if stage.key in self._added:
            self._key = MaskKey()  # as after a restart, or its masks would serve a second addend
        super()._enter(stage, signed)
        if _is_result(stage):
            self._keep(self._signed)

    def _to_sign(self, stage: Stage) -> Parcel:
        facts = {"order": sum(self._table.counters.tolist()), "sites": [*self.sites]}
        return super()._to_sign(stage) | Parcel(facts if _is_result(stage) else {})

    def _place(self, stage: Stage) -> str:
        lasting = f"{self.cohort.subject} {stage.number}"
        return lasting if _outlasts_keys(stage) else super()._place(stage)

    def _keep(self, result: Parcel) -> None:
        """The later of two, by the sum of the version vector, unless a site has left it."""
        gone = set(self.withdrawn if self.cohort.obstacle else self.departed)
        valid = (each for each in (self.result, result) if gone.isdisjoint(_sites(each)))
        self.result = max(valid, key=_order, default=Parcel())

    @property
    def withdrawn(self) -> tuple[str, ...]:
        return tuple(name for name in self.departed if name not in self.roster.removed)

    @property
    def sites(self) -> tuple[str, ...]:
        return self.cohort.pledge.sites

    @property
    def own_version(self) -> int:
        """Changes with a result, which must be saved. An addend is useless after a restart."""
        return (self.own.digest if self.own else 0) ^ _order(self.result)

    @property
    def _agreed(self) -> bool:
        return self.stage.state.facts.get("agreed") is True

    @property
    def obstacle(self) -> str | None:
        """Why there will be no further total, as things stand."""
        refused = self.stage.state.facts.get("refused")
        return refused or (None if self.missing else self.cohort.obstacle)

    @property
    def _unpledged(self) -> tuple[str, ...]:
        """The sites whose pledges the stage waits for."""
        is_open = self._agreed and not (self.stage.final or self.cohort.obstacle)
        return self.cohort.unpledged if is_open else ()

    @property
    def _is_summing(self) -> bool:
        return super()._is_summing and not (self.cohort.obstacle or self._unpledged)

    @property
    def awaited(self) -> tuple[str, ...]:
        return super().awaited or self._unpledged

    @property
    def must_announce(self) -> bool:
        """Whether the stage waits for this site's key or pledge."""
        if self.roster.me in self._unpledged and not self.missing:
            return True
        return super().is_due and self.cohort.sites[self.roster.me].key != self._key.public

    @property
    def is_due(self) -> bool:
        return super().is_due and not self.must_announce

    def announcement(self, min_rows: int, alone: bool, rows: bytes) -> tuple[str, np.ndarray]:
        """The site's record. A restart leaves it as it was, unless the site has to add again."""
        header, new = Pledge().header, Announcement(min_rows, alone, rows, self._key.public)
        if self.own and self.own.header:
            header, old = self.own.header, Announcement.read(self.own.values)
            if old[:-1] == new[:-1] and not self.must_announce:
                new = old
            elif old[:-1] == new[:-1] and self._agreed:
                header = self.cohort.pledge.header
        return header, new.values

    def _own_addend(self) -> np.ndarray:
        keys = {name: each.key for name, each in self.cohort.sites.items()}
        scope = f"{self._scope} {self.cohort.subject} {self.whole}"
        masks = Masks(self._key, self.roster.me, keys, scope)
        addend = self._masked_plan(self.cohort).addend(self.stage.state, masks)
        self._added.add(self.stage.key)
        return ring.packed(masks.applied(addend, f"{self.stage.number} {self.stage.key}"))

    def _arithmetic(self) -> Arithmetic:
        return ring.RingArithmetic(self._masked_plan(self.cohort).shape(self.stage.state))

    def _advance(self, total: np.ndarray) -> Parcel:
        return self._masked_plan(self.cohort).advance(self.stage.state, ring.unpacked(total))

    def _check_state(self, state: Parcel) -> None:
        self._masked_plan(self.cohort).check(state)

    def request(self, digest: Parcel) -> Parcel:
        return super().request(digest) | Parcel(
            {"order": _order(self.result), "opening": not _outlasts_keys(self.stage)}
        )

    def server(self) -> Callable[[Parcel], Parcel]:
        stages, result, is_current = super().server(), self.result, self.stage.final
        agreed = self._signed if self._unpledged else Parcel()

        def answer(request: Parcel) -> Parcel:
            sent = stages(request)
            # Each pledge changes the announcements. The state that asks for pledges spreads with
            # them, or the sites that lack it would start the opening stages again and again.
            if request.facts.get("opening") and "stage.number" not in sent.facts:
                sent |= agreed.under("agreed")
            if is_current or _order(request) >= _order(result):
                return sent
            return sent | result.under("result")

        return answer

    def pack(self) -> Parcel:
        return super().pack() | self.result.under("result")

    def read(self, parcel: Parcel, stored: bool = False) -> Delivery:
        if "stage.total.order" in parcel.facts or "stage.total.sites" in parcel.facts:
            _order(total := parcel.part("stage.total")), total.names("sites")
        result = parcel.part("result")
        is_later = _order(result) > _order(self.result)
        if is_later and (stored or is_total_of(self.sites, result, self.roster.keyring)):
            result.names("sites")
            self._check_state(result.part("state"))
        else:
            result = Parcel()
        delivery = super().read(parcel, stored)
        agreed = parcel.part("agreed")
        if self._carried(agreed) and is_total_of(self.sites, agreed, self.roster.keyring):
            self._check_state(agreed.part("state"))
        else:
            agreed = Parcel()
        return _WithResult(delivery.records, delivery.all_of, delivery, result, agreed)

    def _carried(self, signed: Parcel) -> Stage | None:
        """The stage of a state from other announcements of the same rows, past the opening."""
        if not signed.facts or _outlasts_keys(self.stage):
            return None
        subject, _, number = signed.fact("place", str).partition(" ")
        if subject != self.cohort.subject or not (number.isdecimal() and len(number) < 10):
            return None
        stage = Stage(self.whole, int(number), signed.part("state"))
        return stage if stage.number and _outlasts_keys(stage) and not stage.final else None

    def merge(self, delivery: Delivery, sender: str | None = None) -> None:
        assert isinstance(delivery, _WithResult)
        super().merge(delivery.stages, sender)
        if stage := self._carried(delivery.agreed):
            self._enter(stage, delivery.agreed)
        if delivery.result.facts:
            self._keep(delivery.result)


def _outlasts_keys(stage: Stage) -> bool:
    return stage.final or stage.state.facts.get("agreed") is True


def _is_result(stage: Stage) -> bool:
    return stage.final and "refused" not in stage.state.facts


def _order(result: Parcel) -> int:
    return result.fact("order", int) if "order" in result.facts else 0


def _sites(result: Parcel) -> list[str]:
    return list(result.facts.get("sites", ()))


def _no_open_plan(headers: object) -> NoReturn:
    raise AssertionError("no addend is open")
