"""A model that is written as one procedure, which asks for total after total.

Its state is the totals so far, end to end. Running the procedure on them again finds the next
request, and also shows whether a state that a neighbour sent could have arisen.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from threading import Event
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.cleaning.missing import ABSENT_LEVEL
from peer.data.rows import Labels, Rows, concatenate
from peer.data.shards import digest
from peer.data.spelling import level_positions, merge_levels
from peer.models.design import Feature, Layout, feature_of
from peer.models.evidence import Fit, Totals
from peer.models.size import Shape
from peer.models.staged import StagesOnly, require_same, with_total
from peer.seeds import secret_generator
from peer.totals.double_double import DoubleDouble

T = TypeVar("T")


class Request(NamedTuple):
    """For the total of what `own` gives at each site. Only a site with rows ever calls that."""

    shape: tuple[int, ...]
    own: Callable[[], np.ndarray]


Procedure: TypeAlias = Generator[Request, np.ndarray, T]


@dataclass(frozen=True)
class Disclosure:
    """Who sees the sums: under masks a member sees the total less its own, and else each site's."""

    min_rows: int
    masked: bool
    site: str
    members: int
    is_stream: bool = False  # whether they see them again as rows arrive
    secret: str = field(default="", repr=False)  # as in `Site`
    # Set while the site has announced that its rows, or earlier ones, cannot pass the guard alone.
    is_small: Event = field(default_factory=Event)


class ProceduralModel(StagesOnly):
    """A `StagedModel`. A subclass gives its `features` and its `procedure`."""

    def __init__(self, no_rows: Rows, disclosure: Disclosure) -> None:
        self.rows, self.disclosure = no_rows, disclosure
        self._run: _Run | None = None
        self._shape: Shape | None = None

    def shape(self) -> Shape:
        self._shape = self._shape or Shape(Layout(self.features()), ())
        return self._shape

    def features(self) -> tuple[Feature, ...]:
        """With the levels that this site announces."""
        raise NotImplementedError

    def procedure(self, layout: Layout) -> Procedure[Fit]:
        """All but its requests' `own` must follow from the totals alone."""
        raise NotImplementedError

    def add(self, rows: Rows) -> None:
        self.rows, self._run, self._shape = concatenate([self.rows, rows]), None, None
        vars(self).pop("_secret", None)

    def places(self, name: str, levels: Sequence[str], absent: int | None = None) -> np.ndarray:
        """Each row's position among the agreed levels, or one past them, or else `absent`."""
        column = feature_of(self.rows, name)
        assert isinstance(column, Labels)
        places = np.array(level_positions(column.levels, levels), np.intp) % (len(levels) + 1)
        if absent is not None:
            places[np.equal(level_positions(column.levels, [ABSENT_LEVEL]), 0)] = absent
        return places.take(column.codes)

    def random(self, *purpose: object) -> np.random.Generator:
        """Unknown to other sites, and the same again for the same rows: repeats reveal no more."""
        return secret_generator(self._secret, self.disclosure.site, purpose)

    @cached_property
    def _secret(self) -> str:
        return digest(self.rows) + self.disclosure.secret

    def after(self, layout: Layout, totals: np.ndarray) -> Request | Fit:
        run = self._run
        if not (run and run.layout == layout and np.array_equal(run.fed, totals[: len(run.fed)])):
            run = _Run(layout, self.procedure(layout))
        self._run = None
        try:
            with np.errstate(all="ignore"):
                run.feed(totals)
        except (ValueError, ArithmeticError, IndexError) as error:
            raise InvalidParcel("the totals do not fit together") from error
        self._run = run
        return run.next

    def in_stages(self, shape: Shape) -> _Replay:
        return _Replay(self, shape.layout)

    def fit(self, totals: Totals) -> Fit:
        ((header, total),) = totals.items()
        fit = self.after(Layout.from_json(json.loads(header)), total.high)
        assert isinstance(fit, Fit)
        return fit


def common_levels(column: Labels, least: int) -> tuple[str, ...]:
    """Even the name of a rarer one stays at its site."""
    counts = zip(column.levels, column.counts(), strict=True)
    return merge_levels([[level for level, count in counts if count >= least]])


class _Run:
    def __init__(self, layout: Layout, procedure: Procedure[Fit]) -> None:
        self.layout, self._procedure, self.fed = layout, procedure, np.zeros(0)
        self.next: Request | Fit = next(procedure)

    def feed(self, totals: np.ndarray) -> None:
        at = len(self.fed)
        while at < len(totals):
            if isinstance(self.next, Fit):
                raise ValueError("there are totals after the last")
            total = totals[at + 1 : (at := at + 1 + int(np.prod(self.next.shape)))]
            try:
                self.next = self._procedure.send(total.reshape(self.next.shape))
            except StopIteration as end:
                self.next = end.value
        self.fed = totals


@dataclass(frozen=True)
class _Replay:
    model: ProceduralModel
    layout: Layout

    def length(self, state: Parcel) -> int:
        request = self.model.after(self.layout, _totals(state))
        return 1 + (int(np.prod(request.shape)) if isinstance(request, Request) else 0)

    def addend(self, state: Parcel) -> DoubleDouble:
        request = self.model.after(self.layout, _totals(state))
        assert isinstance(request, Request)
        return DoubleDouble.of(np.append(float(len(self.model.rows)), request.own()))

    def advance(self, state: Parcel, total: DoubleDouble) -> Parcel:
        return self._state(np.append(_totals(state), total.high))

    def check(self, state: Parcel) -> None:
        require_same(state, self._state(_totals(state)))

    def _state(self, totals: np.ndarray) -> Parcel:
        state = Parcel({}, {"totals": totals})
        if isinstance(self.model.after(self.layout, totals), Request):
            return state
        return state | with_total(json.dumps(self.layout.to_json()), DoubleDouble.of(totals), True)


def _totals(state: Parcel) -> np.ndarray:
    return state.array("totals", (None,)) if state.arrays else np.zeros(0)
