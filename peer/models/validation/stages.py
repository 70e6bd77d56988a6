"""A model's own stages, and then those that score its fit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.data.rows import Rows, concatenate
from peer.models.descriptive.procedure import Disclosure, Request
from peer.models.design import Layout
from peer.models.evidence import Fit, Totals
from peer.models.size import Shape
from peer.models.staged import Amending, StagedModel, StagesOnly, require_same
from peer.models.validation.binning import Binning
from peer.totals.double_double import DoubleDouble
from peer.totals.records import addends_of
from peer.totals.stages import Computation, Stage


class Validated(StagesOnly):
    """A `StagedModel` whose posterior ends up with its `validation`."""

    def __init__(self, model: StagedModel, no_rows: Rows, disclosure: Disclosure) -> None:
        self._model, self._rows, self._disclosure = model, no_rows, disclosure
        self._binning: tuple[int, Binning] | None = None

    def add(self, rows: Rows) -> None:
        self._model.add(rows)
        self._rows, self._binning = concatenate([self._rows, rows]), None

    def shape(self) -> Shape:
        return self._model.shape()

    def in_stages(self, shape: Shape) -> _FitThenScore:
        return _FitThenScore(self, self._model.in_stages(shape))

    def scoring(self, fitted: Parcel, totals: np.ndarray) -> Request | Fit | None:
        """What follows from the model's state and the scoring's totals. None until it is fitted."""
        if fitted.facts.get("final") is not True:
            return None
        if self._binning is None or self._binning[0] != Stage(0, 0, fitted).key:
            total = addends_of(fitted.arrays["total"][None])[0]
            fit = self._as_fitted(self.fit({fitted.fact("header", str): total}), fitted)
            self._binning = Stage(0, 0, fitted).key, Binning(self._rows, self._disclosure, fit)
        return self._binning[1].after(Layout(()), totals)

    def fit(self, totals: Totals) -> Fit:
        return self._model.fit(totals)

    def amended(self, fit: Fit, state: Parcel) -> Fit:
        scored = self.scoring(*_parts(state))
        return scored if isinstance(scored, Fit) else self._as_fitted(fit, state.part("fit"))

    def _as_fitted(self, fit: Fit, fitted: Parcel) -> Fit:
        return self._model.amended(fit, fitted) if isinstance(self._model, Amending) else fit


@dataclass(frozen=True)
class _FitThenScore:
    """The state has the model's under "fit", and the scoring's "totals"."""

    model: Validated
    fitting: Computation

    def length(self, state: Parcel) -> int:
        if (request := self.model.scoring(*_parts(state))) is None:
            return self.fitting.length(state.part("fit"))
        return 1 + (int(np.prod(request.shape)) if isinstance(request, Request) else 0)

    def addend(self, state: Parcel) -> DoubleDouble:
        if not isinstance(request := self.model.scoring(*_parts(state)), Request):
            return self.fitting.addend(state.part("fit"))
        return DoubleDouble.of(np.append(1.0, request.own()))

    def advance(self, state: Parcel, total: DoubleDouble) -> Parcel:
        fitted, totals = _parts(state)
        if self.model.scoring(fitted, totals) is None:
            return self._state(self.fitting.advance(fitted, total), totals)
        return self._state(fitted, np.append(totals, total.high))

    def check(self, state: Parcel) -> None:
        self.fitting.check(state.part("fit"))
        require_same(state, self._state(*_parts(state)))

    def _state(self, fitted: Parcel, totals: np.ndarray) -> Parcel:
        after = self.model.scoring(fitted, totals)
        facts = {name: fitted.facts[name] for name in fitted.facts.keys() & {"points", "converged"}}
        # Scoring expands the rows at no further point, and guards its own cells.
        facts |= {} if after is None else {"points": 0}
        state = fitted.under("fit") | Parcel(facts, {"totals": totals} if len(totals) else {})
        if "total" not in fitted.arrays:
            return state
        final = {"header": fitted.facts["header"], "final": isinstance(after, Fit)}
        return state | Parcel(final, {"total": fitted.arrays["total"]})


def _parts(state: Parcel) -> tuple[Parcel, np.ndarray]:
    totals = state.array("totals", (None,)) if "totals" in state.arrays else np.zeros(0)
    return state.part("fit"), totals
