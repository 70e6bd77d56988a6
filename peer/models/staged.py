"""Models of tables on totals that are made in stages, in which all sites' addends look alike."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol, runtime_checkable

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.data.spelling import merge_levels
from peer.errors import BaygoError
from peer.models.design import Layout
from peer.models.evidence import (
    Addend,
    Evidence,
    EvidenceModel,
    Fit,
    Groups,
    OpenTotals,
    TotalModel,
    Totals,
)
from peer.models.size import Shape, too_large
from peer.totals.double_double import DoubleDouble
from peer.totals.records import addends_of, check_records, to_record
from peer.totals.stages import Computation, Stages


@runtime_checkable
class StagedModel(TotalModel, Protocol):
    def shape(self) -> Shape:
        """The levels and classes of this site's rows."""

    def in_stages(self, shape: Shape) -> Computation:
        """Over all sites' levels and classes. Once there is a total to fit, it is in the state."""


class StagesOnly:
    """A base for a `StagedModel` that has no form in which each site's newest record stands."""

    def addend(self, others: Totals) -> Addend:
        raise NotImplementedError("this model runs in stages")

    def check(self, header: str, addends: np.ndarray) -> None:
        raise InvalidParcel("a model that runs in stages has no open records")

    def is_stale(self, fit: Fit) -> bool:
        return False


@runtime_checkable
class Amending(Protocol):
    def amended(self, fit: Fit, state: Parcel) -> Fit:
        """The fit of the state's total, with what the model's further stages have found."""


@runtime_checkable
class Preparing(Protocol):
    def fit_of(self, state: Parcel) -> Fit | None:
        """For a model that depends on earlier stages, so that its total alone has no fit."""


def fit_of(model: StagedModel, state: Parcel) -> Fit | None:
    if isinstance(model, Preparing):
        return model.fit_of(state)
    if "total" not in state.arrays:
        return None
    fit = model.fit({state.fact("header", str): addends_of(state.arrays["total"][None])[0]})
    return model.amended(fit, state) if isinstance(model, Amending) else fit


def agree(shapes: Sequence[Shape]) -> Shape:
    """The union of the levels and classes, which every site has announced in the open."""
    if reason := too_large(shapes):
        raise InvalidParcel(f"over all sites {reason}")
    layout = shapes[0].layout.widened([each.layout for each in shapes])
    return Shape(layout, merge_levels([each.classes for each in shapes]))


def with_total(header: str, total: DoubleDouble, final: bool) -> Parcel:
    """The part of a state that a model's `fit` is given."""
    return Parcel({"header": header, "final": final}, {"total": to_record(total)})


def checked_total(model: TotalModel, header: str, state: Parcel) -> DoubleDouble:
    record = state.array("total", (None,))[None]
    check_records(record)
    if state.fact("header", str) != header:
        raise InvalidParcel("a total has other levels than were agreed")
    model.check(header, addends_of(record).high)
    return addends_of(record)[0]


def require_same(state: Parcel, expected: Parcel) -> None:
    """Of a state that a neighbour sent, and the one that its totals lead to."""
    alike = state.facts == expected.facts and state.arrays.keys() == expected.arrays.keys()
    if not (alike and all(np.array_equal(state.arrays[k], a) for k, a in expected.arrays.items())):
        raise InvalidParcel("a stage's state does not follow from its totals")


@dataclass(frozen=True)
class OneStage:
    """For a conjugate model, whose first total is all that there is to know."""

    model: TotalModel
    header: str
    size: int
    own: Callable[[], DoubleDouble]

    def length(self, state: Parcel) -> int:
        return self.size

    def addend(self, state: Parcel) -> DoubleDouble:
        return self.own()

    def advance(self, state: Parcel, total: DoubleDouble) -> Parcel:
        self.check(state := with_total(self.header, total, final=True))
        return state

    def check(self, state: Parcel) -> None:
        checked_total(self.model, self.header, state)


class InStages:
    """The `EvidenceModel` whose record only announces a site: its shape, and how many rows."""

    def __init__(self, model: EvidenceModel) -> None:
        if not (isinstance(model, OpenTotals) and isinstance(model.model, StagedModel)):
            raise BaygoError("this model needs each site's own record, so it cannot run in stages")
        self._model, self._rows = model.model, 0

    def add(self, rows: Rows) -> None:
        self._model.add(rows)
        self._rows += len(rows)

    def evidence(self, others: Groups) -> Evidence:
        layout, classes = self._model.shape()
        return Evidence(json.dumps([layout.to_json(), classes]), np.array([self._rows]))

    def is_stale(self, fit: Fit) -> bool:
        return False

    def check(self, header: str, values: np.ndarray) -> None:
        if _shape(header).layout.kinds != self._model.shape().layout.kinds or values.shape[1] != 1:
            raise InvalidParcel("a record does not announce rows with these features")

    def fit(self, groups: Groups) -> None:
        """Announcements say nothing about the coefficients."""

    def plan(self, headers: Sequence[str]) -> Computation:
        return self._model.in_stages(_agreed(tuple(headers)))

    def fit_so_far(self, stages: Stages) -> Fit | None:
        return self.fit_of(stages.stage.state)

    def fit_of(self, state: Parcel) -> Fit | None:
        if (fit := fit_of(self._model, state)) and state.facts.get("converged") is False:
            problem = "the fit has not converged in the most stages allowed"
            return replace(fit, problems=(*fit.problems, problem))
        return fit


@lru_cache(maxsize=4)
def _agreed(headers: tuple[str, ...]) -> Shape:
    return agree([_shape(header) for header in headers])


@lru_cache(maxsize=1024)
def _shape(header: str) -> Shape:
    try:
        features, classes = json.loads(header)
        return Shape(Layout.from_json(features), merge_levels([classes]))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidParcel("a record's header is malformed") from error
