"""A first total that places the knots of splines, and then a model's own stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.formulas.splines import Knots, spread_knots, with_bases
from peer.data.rows import Rows, concatenate
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.design import feature_of
from peer.models.evidence import EvidenceModel, Fit, OpenTotals, Totals
from peer.models.regression import RegressionPosterior
from peer.models.size import Shape
from peer.models.staged import StagedModel, StagesOnly, fit_of, require_same
from peer.totals.double_double import DoubleDouble
from peer.totals.guard import Guard
from peer.totals.moments import central_moments
from peer.totals.stages import Computation

# The facts of a model's state that the stages read.
_SHOWN = {"final", "converged", "points"}


def finding_knots(
    make_model: Callable[[], EvidenceModel], schema: Schema, guard: Guard | None
) -> EvidenceModel:
    """`guard` is for a site whose own sums are open."""
    return OpenTotals(_FindingKnots(make_model, schema, guard))


class _FindingKnots(StagesOnly):
    """A `StagedModel` of rows that hold each spline's argument in place of its basis."""

    def __init__(
        self, make_model: Callable[[], EvidenceModel], schema: Schema, guard: Guard | None
    ) -> None:
        self._make_model, self._rows, self._guard = make_model, schema.no_rows(), guard
        self.splines = dict(sorted(schema.derivation.lacking_knots.items()))
        self._models: dict[bytes, StagedModel] = {}

    def add(self, rows: Rows) -> None:
        self._rows, self._models = concatenate([self._rows, rows]), {}

    def shape(self) -> Shape:
        return self.model(np.zeros(0)).shape()

    def in_stages(self, shape: Shape) -> _KnotsThenFit:
        return _KnotsThenFit(self, shape)

    def sums(self) -> np.ndarray:
        """The number of rows, and each argument's sum and sum of squares."""
        columns = [np.asarray(feature_of(self._rows, f"{name}[1]")) for name in self.splines]
        return np.append(len(self._rows), [(each.sum(), each @ each) for each in columns])

    def knots(self, sums: np.ndarray) -> Knots:
        if not len(sums):
            return {}
        if not (sums[0] >= 1 and np.abs(sums).max() < 1e100):
            raise InvalidParcel("the sums for the knots are not those of rows")
        means, variances = central_moments(sums[0], sums[1::2], sums[2::2])
        found = map(
            spread_knots, means.tolist(), np.sqrt(variances).tolist(), self.splines.values()
        )
        return dict(zip(self.splines, found, strict=True))

    def model(self, sums: np.ndarray) -> StagedModel:
        """Of this site's rows, with the knots that follow from a total of `sums`."""
        if (key := sums.tobytes()) not in self._models:
            made = self._make_model()
            assert isinstance(made, OpenTotals) and isinstance(made.model, StagedModel)
            if len(self._rows):
                made.add(with_bases(self._rows, self.knots(sums)))
            self._models = {k: each for k, each in self._models.items() if not k}
            self._models[key] = made.model
        return self._models[key]

    def require_passing(self, sums: np.ndarray) -> None:
        """A row that hides among the arguments may stand out in the basis."""
        if self._guard and self._guard.is_on:
            rows = with_bases(self._rows, self.knots(sums))
            if objection := self._guard.objection(rows):
                raise BaygoError(
                    f"the sums of this site could give a row away: {objection}. Correct it, use "
                    "fewer knots, or mask the totals of three or more agents (--privacy masked)"
                )

    def fit_of(self, state: Parcel) -> Fit | None:
        sums = state.arrays.get("sums", np.zeros(0))
        if not len(sums) or (fit := fit_of(self.model(sums), state.part("fit"))) is None:
            return None
        knots = self.knots(sums)
        assert isinstance(fit.posterior, RegressionPosterior)
        notes = tuple(
            f"the knots of {name} are {', '.join(f'{knot:.15g}' for knot in each)}"
            for name, each in knots.items()
        )
        return replace(fit, posterior=replace(fit.posterior, knots=knots), notes=fit.notes + notes)

    def fit(self, totals: Totals) -> Fit:
        raise NotImplementedError("a fit needs the whole state")


@dataclass(frozen=True)
class _KnotsThenFit:
    """The state has the first total as "sums", and the model's own under "fit"."""

    finding: _FindingKnots
    shape: Shape

    def length(self, state: Parcel) -> int:
        if not state.arrays:
            return 1 + 2 * len(self.finding.splines)
        return self._fitting(state).length(state.part("fit"))

    def addend(self, state: Parcel) -> DoubleDouble:
        if not state.arrays:
            return DoubleDouble.of(self.finding.sums())
        if not state.part("fit").arrays:
            self.finding.require_passing(state.arrays["sums"])
        return self._fitting(state).addend(state.part("fit"))

    def advance(self, state: Parcel, total: DoubleDouble) -> Parcel:
        if not state.arrays:
            self.finding.knots(total.high)
            return _state(total.high, Parcel())
        return _state(state.arrays["sums"], self._fitting(state).advance(state.part("fit"), total))

    def check(self, state: Parcel) -> None:
        sums, fitted = state.array("sums", (self.length(Parcel()),)), state.part("fit")
        self.finding.knots(sums)
        if fitted.facts or fitted.arrays:
            self._fitting(state).check(fitted)
        require_same(state, _state(sums, fitted))

    def _fitting(self, state: Parcel) -> Computation:
        return self.finding.model(state.arrays["sums"]).in_stages(self.shape)


def _state(sums: np.ndarray, fitted: Parcel) -> Parcel:
    shown = {name: fitted.facts[name] for name in fitted.facts.keys() & _SHOWN}
    return fitted.under("fit") | Parcel(shown, {"sums": sums})
