"""Beliefs over a finite set of named hypotheses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field

from peer.beliefs.categorical import Categorical
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.cleaning.levels import plain_level
from peer.data.rows import Labels, Rows
from peer.data.schema import Schema
from peer.data.side_tables import number, read_text_table
from peer.errors import BaygoError
from peer.models.design import Design, Feature, Layout, blocks
from peer.models.evidence import Addend, EvidenceModel, Fit, OpenTotals, Totals
from peer.models.model import ExactModel, Forgetting, KnownNoise
from peer.models.moments import fading, row_weights
from peer.models.posterior import Classes, Estimate, Numbers, Prediction
from peer.models.size import Shape
from peer.models.staged import OneStage
from peer.options import Location
from peer.totals.double_double import DoubleDouble

# The log-likelihood of an outcome that a hypothesis rules out. It keeps beliefs finite, and no
# number of possible outcomes adds up to it.
_IMPOSSIBLE = -1e18


@dataclass(frozen=True)
class Hypotheses:
    """A row of `table` for each name.

    With `noise`, a row is a line: the intercept, then a slope for each feature in `columns`.
    Without, it is the probability of each class in `columns`.
    """

    names: tuple[str, ...]
    columns: tuple[str, ...]
    table: np.ndarray
    noise: float | None

    @classmethod
    def about(
        cls, rows: Rows, given: Mapping[str, Mapping[str, float]], noise: float | None
    ) -> Hypotheses:
        """Checks what the user gave against the columns of `rows`."""
        names = tuple(sorted(given))
        if isinstance(rows.target, Labels):
            given = {n: {plain_level(k): p for k, p in given[n].items()} for n in names}
            columns, noise = tuple(sorted({key for name in names for key in given[name]})), None
            table = np.array([[given[name].get(key, 0.0) for key in columns] for name in names])
            for name, row in zip(names, table, strict=True):
                if row.min() < 0 or abs(row.sum() - 1) > 1e-3:
                    raise BaygoError(f"the probabilities of hypothesis {name} do not sum to 1")
            return cls(names, columns, table / table.sum(axis=1, keepdims=True), None)
        if noise is None:
            raise BaygoError("hypotheses about a numeric target need --noise, the sd of its noise")
        if words := [name for name, column in rows.features.items() if isinstance(column, Labels)]:
            raise BaygoError(
                f"hypotheses need numeric features, and {words[0]} is categorical: name their "
                "columns in --features"
            )
        wanted = [name.casefold() for name in ("intercept", *rows.features)]
        lines = [{key.casefold(): value for key, value in given[name].items()} for name in names]
        for name, line in zip(names, lines, strict=True):
            if line.keys() != set(wanted):
                raise BaygoError(
                    f"hypothesis {name} gives {', '.join(given[name])}, but it must give "
                    f"{', '.join(['intercept', *rows.features])}"
                )
        table = np.array([[line[key] for key in wanted] for line in lines])
        return cls(names, tuple(rows.features), table, noise)

    def means(self, rows: Rows) -> np.ndarray:
        """What each line predicts: shape (rows, hypotheses)."""
        design = Design.whole(Layout(tuple(Feature(name, None) for name in self.columns)))
        means: np.ndarray = design.matrix(rows) @ self.table.T
        return means

    def log_likelihood(self, rows: Rows, half_life: float | None = None) -> np.ndarray:
        total, weights = np.zeros(len(self.names)), row_weights(len(rows), half_life)
        for block in blocks(len(rows), len(self.names)):
            total += weights[block] @ self._log_likelihoods(rows[block])
        return total

    def _log_likelihoods(self, rows: Rows) -> np.ndarray:
        if isinstance(rows.target, Labels):
            positions = rows.target.positions(self.columns)
            if (positions < 0).any():
                level = rows.target.levels[rows.target.codes[positions < 0][0]]
                raise BaygoError(f"no hypothesis gives a probability for the outcome {level!r}")
            impossible = np.full_like(self.table, _IMPOSSIBLE)
            return np.log(self.table, out=impossible, where=self.table > 0).T[positions]
        assert rows.target is not None and self.noise is not None
        residuals: np.ndarray = (rows.target[:, None] - self.means(rows)) / self.noise
        return -(residuals**2) / 2


@dataclass(frozen=True)
class _PointMasses(Estimate):
    """An interval runs between values that hypotheses state, so it holds at least its level."""

    values: tuple[float, ...] = ()
    weights: tuple[float, ...] = ()

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        shares = (1 - level) / 2, (1 + level) / 2
        low, high = np.quantile(self.values, shares, weights=self.weights, method="inverted_cdf")
        return float(low), float(high)


@dataclass(frozen=True)
class DiscretePosterior:
    hypotheses: Hypotheses
    belief: Categorical

    @property
    def probabilities(self) -> dict[str, float]:
        return dict(zip(self.hypotheses.names, self.belief.probabilities.tolist(), strict=True))

    def estimates(self) -> dict[str, Estimate]:
        """The mean and sd, over the hypotheses, of each number that they state."""
        columns, table = self.hypotheses.columns, self.hypotheses.table
        names = columns if self.hypotheses.noise is None else ("intercept", *columns)
        means = self.belief.probabilities @ table
        sds = np.sqrt(self.belief.probabilities @ (table - means) ** 2)
        weights = tuple(self.belief.probabilities.tolist())
        return {
            name: _PointMasses(mean, sd, values=tuple(values), weights=weights)
            for name, mean, sd, values in zip(
                names, means.tolist(), sds.tolist(), table.T.tolist(), strict=True
            )
        }

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        weights, noise = self.belief.probabilities, self.hypotheses.noise
        if noise is None:
            probabilities = np.tile(weights @ self.hypotheses.table, (len(rows), 1))
            return Classes(self.hypotheses.columns, probabilities)
        likely = weights > 1e-12
        means, weights = self.hypotheses.means(rows)[:, likely], weights[likely]
        mean = means @ weights
        sd = np.sqrt((means - mean[:, None]) ** 2 @ weights + noise**2)
        lower, upper = (_quantile(means, weights, noise, (1 + p) / 2) for p in (-level, level))
        return Numbers(mean, sd, lower, upper)

    def summary(self) -> Parcel:
        return self.belief.pack()

    def kl(self, summary: Parcel) -> float:
        summary.array("log_probabilities", (len(self.hypotheses.names),))
        return self.belief.kl(Categorical.unpack(summary))

    def pack(self) -> Parcel:
        given = self.hypotheses
        facts = {"names": list(given.names), "columns": list(given.columns), "noise": given.noise}
        return Parcel({"kind": "discrete", **facts}, {"table": given.table}) | self.belief.pack()


def unpack_posterior(parcel: Parcel) -> DiscretePosterior:
    names, columns = parcel.names("names"), parcel.names("columns")
    noise = None if parcel.facts.get("noise") is None else parcel.fact("noise", float)
    table = parcel.array("table", (len(names), len(columns) + (noise is not None)))
    parcel.array("log_probabilities", (len(names),))
    return DiscretePosterior(Hypotheses(names, columns, table, noise), Categorical.unpack(parcel))


def _quantile(means: np.ndarray, weights: np.ndarray, sd: float, share: float) -> np.ndarray:
    """Of each row's mixture of normals, by bisection."""
    from scipy.special import ndtr

    low, high = means.min(axis=1) - 10 * sd, means.max(axis=1) + 10 * sd
    for _ in range(50):
        middle = (low + high) / 2
        below = ndtr((middle[:, None] - means) / sd) @ weights < share
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return np.asarray(low)


class Discrete:
    """Under a uniform prior. Serves both evidence records and the paper's update of eq. 16."""

    def __init__(self, hypotheses: Hypotheses, half_life: float | None = None) -> None:
        self._hypotheses = hypotheses
        self._half_life = half_life
        self._rows = 0
        self._log_likelihood = np.zeros(len(hypotheses.names))

    def add(self, rows: Rows) -> None:
        later = self._hypotheses.log_likelihood(rows, self._half_life)
        self._log_likelihood = self._log_likelihood * fading(len(rows), self._half_life) + later
        self._rows += len(rows)

    def addend(self, others: Totals) -> Addend:
        values = np.append(self._rows, self._log_likelihood)
        return Addend("log-likelihoods", DoubleDouble.of(values))

    def shape(self) -> Shape:
        return Shape(Layout(()))

    def in_stages(self, shape: Shape) -> OneStage:
        header, values = self.addend({})
        return OneStage(self, header, len(values.high), lambda: values)

    def is_stale(self, fit: Fit) -> bool:
        return False

    def check(self, header: str, addends: np.ndarray) -> None:
        if header != "log-likelihoods" or addends.shape[1] != 1 + len(self._hypotheses.names):
            raise InvalidParcel("a record is about other hypotheses")

    def fit(self, totals: Totals) -> Fit:
        total = totals["log-likelihoods"].high[1:]
        posterior = self.posterior(Categorical.normalised(total))
        best = float(posterior.belief.probabilities.max())
        refuted = self._hypotheses.noise is None and total.max() <= _IMPOSSIBLE / 2
        notes = ("the data rule out every hypothesis, so the result means nothing",) * bool(refuted)
        return Fit(posterior, posterior, {"best_hypothesis_probability": best}, notes)

    def prior(self) -> Categorical:
        return Categorical.normalised(np.zeros(len(self._hypotheses.names)))

    def update(self, belief: Categorical, batch: Rows) -> Categorical:
        return Categorical.normalised(
            belief.log_probabilities + self._hypotheses.log_likelihood(batch)
        )

    def posterior(self, belief: Categorical) -> DiscretePosterior:
        return DiscretePosterior(self._hypotheses, belief)


class DiscreteModel(ExactModel, KnownNoise, Forgetting):
    title = "The discrete model"

    hypotheses: Location | dict[str, dict[str, float]] | None = Field(
        None, description="A table of the hypotheses, one a row."
    )

    @property
    def needs_classes(self) -> bool:
        """Hypotheses without an intercept give the probabilities of classes."""
        terms = {term.casefold() for each in self._table.values() for term in each}
        return "intercept" not in terms and self.noise is None

    def loaded(self) -> Self:
        if not isinstance(path := self.hypotheses, Path):
            if not self.hypotheses:
                raise BaygoError("--model discrete needs --hypotheses, a table with one a row")
            return self
        table: dict[str, dict[str, float]] = {}
        for row in read_text_table(path, expected=("name",)):
            if (name := row.pop("name")) in table:
                raise BaygoError(f"{path} has two hypotheses named {name!r}")
            table[name] = {key: number(text, f"{path}, {name}, {key}") for key, text in row.items()}
        return self.model_copy(update={"hypotheses": table})

    def check(self, schema: Schema, rows: Rows) -> None:
        super().check(schema, rows)
        Hypotheses.about(rows, self._table, self.noise).log_likelihood(rows)

    def evidence_model(self, schema: Schema) -> EvidenceModel:
        return OpenTotals(self.conjugate_model(schema))

    def conjugate_model(self, schema: Schema) -> Discrete:
        return Discrete(Hypotheses.about(schema.no_rows(), self._table, self.noise), self.half_life)

    @property
    def _table(self) -> dict[str, dict[str, float]]:
        assert isinstance(self.hypotheses, dict)
        return self.hypotheses
