"""A study's columns: as the user describes them, and then as the data has settled them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from peer.data.columns import Columns
from peer.data.formulas.derivation import Derivation
from peer.data.formulas.expressions import parse_expression
from peer.data.formulas.formula import parse_formula
from peer.data.formulas.syntax import FormulaError
from peer.data.rows import Column, Labels, Rows, Term
from peer.data.values import key
from peer.errors import BaygoError
from peer.options import Names, Options


def _numbers_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [str(each) for each in value]
    return str(value) if isinstance(value, int | float) else value


def _parsed_by(parse: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        try:
            parse(text)
        except FormulaError as error:
            raise ValueError(error.shown_in(text)) from None
        return text

    return AfterValidator(check)


def _numbers(value: Any) -> Any:
    parts = value.split(",") if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or len(parts) != 3:
        raise ValueError(f"give three numbers, such as 3,224,224, not {value!r}")
    return [int(each) if str(each).strip().isdecimal() else each for each in parts]


_Expression = Annotated[str, _parsed_by(parse_expression)]
_Side = Annotated[int, Field(ge=1, le=4096)]


class Schema(Options):
    title = "Columns"

    target: str | None = Field(
        None, description="The column to predict; for a neural model, also numbers as A,B."
    )
    features: Names | None = Field(
        None, description="The columns to predict from, as A,B. Default: the others."
    )
    formula: Annotated[str, _parsed_by(parse_formula)] | None = Field(
        None, description="In place of those two: y ~ a + C(b, ref='x') + a:b + log(c) + ns(d, 3)."
    )
    where: _Expression | None = Field(None, description="The rows to use, such as 'age >= 18'.")
    row_weights: _Expression | None = Field(
        None, description="A column of precision weights: each divides its row's variance."
    )
    event: Annotated[str, BeforeValidator(_numbers_as_text), Field(min_length=1)] | None = Field(
        None, description="The class that is modelled, against all the others."
    )
    unknown: Names = Field(
        (), description="Categorical columns in which a missing value is the level 'unknown'."
    )
    categorical: Names | None = Field(
        None, description="Columns whose numbers are names of categories."
    )
    site: str | None = Field(None, description="The column that says which site holds a row.")
    missing: Annotated[Names, BeforeValidator(_numbers_as_text)] | None = Field(
        None,
        description="What stands for a missing value, as A,B or COLUMN=A. Numbers add to the usual "
        "marks, and words replace them.",
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark. Default: the one that the columns in use show."
    )
    encoding: str | None = Field(
        None, description="The encoding of a text table, such as windows-1252. Default: UTF-8."
    )
    names: Names | None = Field(None, description="Column names for a table without a header.")
    image_shape: Annotated[tuple[Literal[1, 3], _Side, _Side], BeforeValidator(_numbers)] | None = (
        Field(None, description="What a folder's images are resized to: CHANNELS,HEIGHT,WIDTH.")
    )

    # Found in the data. `init` writes them, so that sites read their files alike.
    settled: bool = False
    incomplete: bool = False
    yes_no: Names = ()
    classes: Names | None = None
    levels: dict[str, Names] = Field(default_factory=dict)
    shapes: dict[str, tuple[Annotated[int, Field(ge=1)], ...]] = Field(default_factory=dict)
    knots: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    tokens: bool = False  # the one array column holds token numbers
    lazy: bool = False  # the rows are read from a folder of images or a job's data set
    targets: Names = ()  # the names of a row's numeric targets, if it has several

    @property
    def columns(self) -> Columns:
        return Columns(**{name: value for name, value in self if name in _COLUMN_FIELDS})

    @property
    def derivation(self) -> Derivation:
        return Derivation(self.columns)

    @property
    def roles(self) -> dict[str, str]:
        """The names of the columns that the formula and the weights fill, by role."""
        return {role: name for role, (name, _) in self.derivation.roles.items()}

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.derivation.terms

    @model_validator(mode="after")
    def _one_outcome(self) -> Self:
        if self.formula and not self.settled and self.target is not None:
            raise ValueError("a formula names the outcome, so it takes no --target")
        if self.formula and not self.settled and self.features is not None:
            raise ValueError("a formula names the terms, so it takes no --features")
        return self

    def knowing(self, **found: Any) -> Self:
        return self.model_copy(update=found)

    def settled_as(self, columns: Columns) -> Self:
        found = ("target", "features", "categorical", "yes_no", "knots", "lazy", "targets")
        return self.knowing(settled=True, **{name: getattr(columns, name) for name in found})

    def of_features(self, names: Sequence[str]) -> Self:
        return self.knowing(features=tuple(names))

    def is_categorical(self, name: str | None) -> bool:
        return key(name or "") in map(key, self.categorical or ())

    def no_rows(self) -> Rows:
        def column(name: str | None) -> Column:
            return Labels(np.zeros(0, np.int32), ()) if self.is_categorical(name) else np.zeros(0)

        features = {name: column(name) for name in self.features or ()}
        roles = {
            role: column(name if role == "event" else None) for role, name in self.roles.items()
        }
        target = None if "time" in roles or self.incomplete else column(self.target)
        target = np.zeros((0, len(self.targets))) if self.targets else target
        return Rows(features, target, roles, self.terms)

    def check_levels(self, rows: Rows) -> None:
        """For models whose classes and levels are fixed before they start."""
        named = [(self.target, rows.target, self.classes)]
        named += [(name, each, self.levels.get(name)) for name, each in rows.features.items()]
        for name, column, known in named:
            if isinstance(column, Labels) and known and (lost := column.positions(known) < 0).any():
                level = column.levels[column.codes[lost][0]]
                raise BaygoError(f"{name} holds {level!r}, which the network file lacks")


_COLUMN_FIELDS = frozenset(Columns.__dataclass_fields__)
