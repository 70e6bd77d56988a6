"""The sums of a masked study, in order. Each is made only if those before it allow.

1. "rare": which levels are common enough to be named. Sites that all pass the guard alone skip it.
2. "names": the union of the levels and classes.
3. "spread": what outliers are measured against. Sites that all pass the guard alone skip it.
4. "counts": the rows in each level and class, the outliers and the padding, for the guard.
5. "vote": each site judges the counts less its own, which it alone can form, and may veto.
6. "model": the model's own stages. Each carries the vetoes of one more.

A veto is a random element of the ring, so a total shows neither who cast it nor how many did.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models.masked import LOWER_ALL_FLOORS, REMEDY, TARGET, MaskedSite
from peer.totals.encoding import EXACT, Encoding, encoding_of
from peer.totals.guard import ALL, Cell, Guard, Objection
from peer.totals.guard_differences import MOST_PADDING
from peer.totals.masking import outliers, rare, ring, union
from peer.totals.masking.masks import Masks
from peer.totals.masking.sites import FEWEST_SITES, Cohort
from peer.totals.records import addends_of, check_records, to_record
from peer.totals.stages import Computation

# A sketch or a table that turns out too small is made again, four times as large.
_FIRST_SIZE = {"rare": 256, "names": 128}
_MOST_SIZE = 1 << 15
_MORE_ROWS = f"Add rows, use fewer columns, or {LOWER_ALL_FLOORS}"
TOO_COSTLY = (
    "the rows differ so little from those of an earlier study that the difference would show them, "
    f"and to hide it would cost over {MOST_PADDING:.0%} of the study's rows. Leave out a column "
    "with missing values, a filter or a recoding that only one of the two has, or "
    + LOWER_ALL_FLOORS
)


def points_in(state: Parcel) -> int:
    """Each stage after the model's first is at a new point, unless the model counts them itself."""
    is_under_way = state.facts.get("step") == "model"
    return int(state.facts.get("model.points", state.facts["sums"])) if is_under_way else 0


@dataclass(frozen=True)
class MaskedSums:
    site: MaskedSite
    guard: Guard  # the strictest of any site's
    cohort: Cohort
    spent: int | None  # points at which earlier totals expanded the rows; None if there is no need
    padded: int = 0  # this site's rows that are left out to hide a difference from another study
    secret: str = field(default="", repr=False)  # keys its noise

    def _step(self, state: Parcel) -> str:
        if state.facts:
            return state.fact("step", str)
        floors = {each.min_rows for each in self.cohort.sites.values()}
        # A level of a site that passes the guard alone is common by that site's rows.
        is_known = len(floors) == 1 and not self.cohort.pledge.small and not self.site.guards_itself
        is_possible = len(self.cohort.sites) >= FEWEST_SITES and self.site.labelled
        return "rare" if self.guard.is_on and is_possible and not is_known else "names"

    def _size(self, state: Parcel) -> int:
        return int(state.facts.get("size", _FIRST_SIZE[self._step(state)]))

    def _is_common(self, state: Parcel) -> Callable[[int, str], bool]:
        if "common" in state.arrays and self.site.labelled:
            return partial(rare.is_common, state.arrays["common"], state.facts["buckets"])
        counts = self.site.level_counts()
        fewest = self.guard.min_rows if self.site.guards_itself else 1
        return lambda column, level: counts[column][level] >= fewest

    def _model(self, state: Parcel) -> Computation:
        return self.site.computation(state.names("names"))

    def _encoding(self, state: Parcel) -> Encoding:
        return encoding_of(self._model(state), state.part("model"))

    def _counts(self, state: Parcel) -> dict[Cell, float]:
        layout, classes = shape = self.site.agreed(state.names("names"))
        site, guard = self.site, self.guard
        counts = site.cached(shape, lambda own: guard.counts(own, layout.features, classes))
        if (spread := state.arrays.get("spread")) is None:
            return counts
        total = addends_of(spread[None])[0]
        return counts | site.cached(
            spread.tobytes(), lambda own: outliers.counts(guard, own, total)
        )

    @property
    def _columns(self) -> list[str]:
        """What a veto can be about. The empty name is for the target, or the rows as a whole."""
        return [TARGET, *sorted(name.casefold() for name in self.site.rows.features)]

    def shape(self, state: Parcel) -> tuple[int, int]:
        match self._step(state):
            case "rare":
                return rare.shape(len(self.site.labelled), self._size(state))
            case "names":
                return 2 * self._size(state), ring.LIMBS
            case "spread":
                return outliers.length(self.guard, self.site.rows[:0]), ring.limbs(EXACT)
            case "counts":
                return len(self._counts(state)) + 1, 1
            case "vote":
                return len(self._columns), ring.LIMBS
        return self._model(state).length(state.part("model")) + 1, ring.limbs(self._encoding(state))

    def addend(self, state: Parcel, masks: Masks) -> np.ndarray:
        match self._step(state):
            case "rare":
                done, last = state.facts.get("sums", 0), state.arrays.get("last", np.zeros(0))
                own = rare.sketch(self.site.level_counts(), self._size(state))
                return rare.addend(done, own, last, masks, self.guard.min_rows)
            case "names":
                return union.table(self.site.names(self._is_common(state)), self._size(state))
            case "spread":
                return ring.encode(outliers.addend(self.guard, self.site.rows, self.secret), EXACT)
            case "counts":
                return np.array([*self._counts(state).values(), self.padded]).astype(np.int64)[
                    :, None
                ]
            case "vote":
                vetoes = np.zeros(self.shape(state), np.int64)
                if objection := self._objection(state, self.spent or 0):
                    column = (objection.column or "").casefold()
                    at = self._columns.index(column) if column in self._columns else 0
                    vetoes[at] = ring.uniform((1, ring.LIMBS))
                return vetoes
        objects = self.spent is not None and self._objection(state, self.spent + points_in(state))
        own = ring.encode(self._model(state).addend(state.part("model")), self._encoding(state))
        return np.vstack([own, ring.uniform((1, own.shape[1])) * bool(objects)])

    def _objection(self, state: Parcel, expansions: int) -> Objection | None:
        """To the sum of the other sites' rows."""
        if "counts" not in state.arrays or len(self.cohort.sites) == 1:
            return None
        own = self._counts(state)
        others = state.arrays["counts"] - [*own.values()]
        return self.guard.judge(dict(zip(own, others.tolist(), strict=True)), expansions=expansions)

    def advance(self, state: Parcel, total: np.ndarray) -> Parcel:
        match self._step(state):
            case "rare":
                return self._after_rare(state, total)
            case "names":
                return self._after_names(state, total)
            case "spread":
                spread = to_record(ring.decode(total, EXACT))
                return state | Parcel({"step": "counts"}, {"spread": spread})
            case "counts":
                counts = dict(zip(self._counts(state), total[:-1, 0].tolist(), strict=True))
                if (padded := total[-1, 0]) > MOST_PADDING * (counts[ALL] + padded):
                    return _refused(TOO_COSTLY)
                if objection := self.guard.judge(counts):
                    return _refused(f"over all sites, {objection}. {_MORE_ROWS}")
                return state | Parcel({"step": "vote"}, {"counts": total[:-1, 0]})
            case "vote" if total.any():
                return _refused(self._vetoed(self._columns[total.any(axis=1).argmax()]))
            case "vote":
                return state | Parcel({"step": "model", "sums": 0})
        numbers = ring.decode(total[:-1], self._encoding(state))
        model = self._model(state).advance(state.part("model"), numbers)
        final = model.facts.get("final") is True
        facts = {name: state.facts[name] for name in ("step", "names", "agreed")}
        arrays = {name: state.arrays[name] for name in state.arrays.keys() & {"counts", "spread"}}
        kept = Parcel(facts | {"sums": state.facts["sums"] + 1, "final": final}, arrays)
        if not final and total[-1].any():
            reason = (
                "the fit has stopped short: each further step would give more equations about the "
                f"rows outside the largest site. {_MORE_ROWS}"
            )
            kept |= Parcel({"refused": reason, "final": True})
        return kept | model.under("model")

    def _after_rare(self, state: Parcel, total: np.ndarray) -> Parcel:
        done, size = state.facts.get("sums", 0) + 1, self._size(state)
        if done == rare.SUMS:
            return Parcel({"step": "names", "buckets": size}, {"common": total > 0})
        if done == rare.SUMS - 1 and (total == rare.CROWDED).all():
            return _larger(Parcel({"step": "rare", "sums": 0}), size)
        return Parcel({"step": "rare", "sums": done, "size": size}, {"last": total})

    def _after_names(self, state: Parcel, total: np.ndarray) -> Parcel:
        if (names := union.strings_in(total)) is None:
            return _larger(state | Parcel({"step": "names"}), self._size(state))
        try:
            self.site.computation(names)
        except InvalidParcel as error:
            return _refused(str(error))
        step = "counts" if self.guard.is_on and not self.site.guards_itself else "model"
        if step == "counts" and self.cohort.pledge.small and self.guard.cross_products:
            step = "spread"
        return Parcel({"step": step, "names": names, "agreed": True, "sums": 0})

    def _vetoed(self, column: str) -> str:
        start = "one site could take its own rows from the total, and too few would be left"
        if column == TARGET:
            where = "in all, or in a class of the target, or in which two 0/1 columns differ"
            return f"{start} {where}. {_MORE_ROWS}"
        return f"{start} with some value of {column}. {REMEDY}"

    def check(self, state: Parcel) -> None:
        step, facts = state.fact("step", str), state.facts
        agreed = step in ("spread", "counts", "vote", "model")
        if facts.get("agreed", False) is not agreed:
            raise InvalidParcel("a stage's state is malformed")
        sound = facts.get("final", False) is False
        if refused := step == "refused" or "refused" in facts:
            sound = state.fact("refused", str) != "" and facts.get("final") is True
        if step in _FIRST_SIZE:
            size = state.fact("size", int) if "size" in facts else _FIRST_SIZE[step]
            sound &= 0 < size <= _MOST_SIZE and size % _FIRST_SIZE[step] == 0
            columns = len(self.site.labelled)
            if step == "rare":
                sound &= 0 <= state.fact("sums", int) < rare.SUMS and self._step(Parcel()) == step
            if sound and step == "rare" and facts["sums"]:
                state.array("last", rare.shape(columns, self._size(state)), np.int64)
            if "common" in state.arrays:
                state.array("common", rare.shape(columns, state.fact("buckets", int)), np.bool_)
        elif agreed:
            model, part = self._model(state), state.part("model")
            if "spread" in state.arrays:
                size = 2 * outliers.length(self.guard, self.site.rows[:0])
                check_records(state.array("spread", (size,))[None])
            if step in ("spread", "counts"):
                self._counts(state)
            if step == "vote" or "counts" in state.arrays:
                state.array("counts", (len(self._counts(state)),), np.int64)
            if state.fact("sums", int) or part.facts or part.arrays:
                model.check(part)
                if "points" in part.facts:
                    part.fact("points", int)
                final = refused or part.facts.get("final") is True
                sound = step == "model" and facts.get("final") is final
            sound &= 0 <= facts["sums"] < 2**32
        if not agreed and (state.part("model").facts or state.part("model").arrays):
            sound = False
        if not sound or not (agreed or step in ("refused", "rare", "names")):
            raise InvalidParcel("a stage's state is malformed")


def _larger(state: Parcel, size: int) -> Parcel:
    if 4 * size > _MOST_SIZE:
        return _refused("over all sites a column has too many levels")
    return state | Parcel({"size": 4 * size})


def _refused(reason: str) -> Parcel:
    return Parcel({"step": "refused", "refused": reason, "final": True})
