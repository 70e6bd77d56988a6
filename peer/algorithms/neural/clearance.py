"""Whether totals may fit the last layer, and over which sites: the guard on sums of features.

Each site's rows and classes are counted in the open, so every site can judge by its own floor what
any other could form. A frozen body's features are the same in every generation, so its totals can
also be subtracted from one another. A trained body is new each time, and its totals stand alone.
"""

from __future__ import annotations

from bisect import bisect
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from peer.algorithms.neural.adoption import FittedLayer
from peer.algorithms.neural.statistics import SharedStatistics
from peer.models.masked import LOWER_ALL_FLOORS
from peer.models.neural.last_layer.subspace import Subspace
from peer.totals.guard_differences import MOST_PADDING
from peer.totals.masking.sites import FEWEST_SITES, Pledge

if TYPE_CHECKING:
    from peer.models.neural.last_layer.features import LinearLayer

_ONLY_TRAINED = "so no sums are shared and the last layer is only trained"
_FEWEST_DIRECTIONS = 16  # fewer gain next to nothing


@dataclass(frozen=True)
class Clearance:
    layer: LinearLayer | None = None  # without it, the model is the body as it was trained
    abstains: bool = False  # this site adds to no total, even if a lower floor has allowed one
    left_out: tuple[str, ...] = ()  # sites that train the body, and have no part in the totals
    must_pass_alone: bool = False  # or this site's rows wait
    awaits_members: bool = False  # masked totals with and without a site would differ by its sums
    obstacle: str | None = None  # to any model
    notes: tuple[str, ...] = ()
    directions: int = 0  # of the layer's inputs, in which it is fitted

    @property
    def fitted(self) -> FittedLayer | None:
        if self.layer is None:
            return None
        subspace = Subspace(self.layer.module.in_features, self.directions)
        return FittedLayer(self.layer.name, subspace)

    @classmethod
    def of(
        cls,
        layer: LinearLayer | None,
        statistics: SharedStatistics,
        pledge: Pledge,
        is_masked: bool,
        adopted: FittedLayer | None,
    ) -> Clearance:
        """`pledge` has the sites of earlier totals.

        A trained body's layer is fitted in as many directions as pass, or as have been `adopted`.
        """
        if layer is None:
            return cls()
        judge = partial(cls._judged, layer, statistics, pledge, is_masked)
        width = layer.module.in_features
        if layer.is_all_that_is_trained:
            size = width
        elif adopted:
            size = adopted.subspace.size
        else:
            sizes = [*range(_FEWEST_DIRECTIONS, statistics.sums_guard.features), width]
            passing = bisect(sizes, False, key=lambda each: judge(each).layer is None)
            size = sizes[max(passing - 1, 0)]
        found = replace(judge(size), directions=size)
        if found.layer is None or size == width:
            return found
        note = (
            f"the last layer is fitted in {size} directions of its {width:,} inputs, as sums in "
            f"more could give a row away. That can cost accuracy: add rows, or {LOWER_ALL_FLOORS}"
        )
        return replace(found, notes=(*found.notes, note))

    @classmethod
    def _judged(
        cls,
        layer: LinearLayer,
        statistics: SharedStatistics,
        pledge: Pledge,
        is_masked: bool,
        directions: int,
    ) -> Clearance:
        is_frozen, me = layer.is_all_that_is_trained, statistics.ledger.roster.me
        if not is_masked:
            alone = cls(layer, must_pass_alone=True)
            return alone if is_frozen else _without_small_sites(layer, statistics, directions)
        missing, counted = statistics.ledger.missing, pledge.sites if is_frozen else ()
        # In rounds a site's weights are seen alone, and masks no longer hide it among the others.
        trained = cls(must_pass_alone=bool(counted))
        if counted and (gone := sorted({*pledge.small} - {*statistics.sizes, *missing})):
            why = f"totals without them would show the few rows of {', '.join(gone):.500}"
            return replace(trained, abstains=True, notes=(f"{why}, {_ONLY_TRAINED}",))
        if len(statistics.sizes) + len(missing) < FEWEST_SITES:
            note = (
                f"masks need {FEWEST_SITES} sites with rows, {_ONLY_TRAINED}. For its exact fit, "
                "start again with `privacy` set to open"
            )
            return replace(trained, notes=(note,))
        remainder = None if missing else _too_few_remain(statistics, directions)
        if remainder and not is_frozen:
            note = f"{remainder}, {_ONLY_TRAINED}. Add rows, or {LOWER_ALL_FLOORS}"
            return replace(trained, abstains=True, notes=(note,))
        obstacle = remainder and f"no model is fitted: {remainder}. Add rows, or {LOWER_ALL_FLOORS}"
        return cls(
            layer,
            must_pass_alone=bool(counted) and me not in counted,
            awaits_members=bool(missing),
            obstacle=obstacle,
        )


def _without_small_sites(
    layer: LinearLayer, statistics: SharedStatistics, directions: int
) -> Clearance:
    """In the open. A fit without many of the rows would be worse than the trained layer."""
    sizes, objection_to = statistics.sizes, partial(statistics.objection_to, directions=directions)
    if not (small := tuple(filter(objection_to, sizes))):
        return Clearance(layer)
    abstains, objection = statistics.ledger.roster.me in small, objection_to(small[0])
    why = f"open sums of {', '.join(small):.500} could give a row away ({objection})"
    if sum(sizes[name] for name in small) > MOST_PADDING * statistics.pooled.rows:
        note = f"{why}, {_ONLY_TRAINED}. Add rows, use masks, or {LOWER_ALL_FLOORS}"
        return Clearance(None, abstains, notes=(note,))
    note = f"{why}, so those rows train the body and have no part in the last layer's fit"
    return Clearance(layer, abstains, small, notes=(note,))


def _too_few_remain(statistics: SharedStatistics, directions: int) -> str | None:
    for name in statistics.sizes:
        if objection := statistics.objection_to(name, is_rest=True, directions=directions):
            return f"{name} could take its own rows from the total, and of the rest {objection}"
    return None
