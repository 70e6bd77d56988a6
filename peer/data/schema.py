"""A study's columns: as the user describes them, and then as the data has settled them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field

from peer.data.columns import Columns
from peer.data.rows import Column, Labels, Rows
from peer.data.values import key
from peer.errors import BaygoError
from peer.options import Names, Options


def _numbers_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [str(each) for each in value]
    return str(value) if isinstance(value, int | float) else value


class Schema(Options):
    title = "Columns"

    target: str | None = Field(None, description="The column to predict.")
    features: Names | None = Field(
        None, description="The columns to predict from, as A,B. Default: the others."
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

    # Found in the data. `init` writes them, so that sites read their files alike.
    settled: bool = False
    yes_no: Names = ()
    classes: Names | None = None
    levels: dict[str, Names] = Field(default_factory=dict)
    shapes: dict[str, tuple[Annotated[int, Field(ge=1)], ...]] = Field(default_factory=dict)
    tokens: bool = False  # the one array column holds token numbers

    @property
    def columns(self) -> Columns:
        return Columns(**{name: value for name, value in self if name in _COLUMN_FIELDS})

    def knowing(self, **found: Any) -> Self:
        return self.model_copy(update=found)

    def settled_as(self, columns: Columns) -> Self:
        found = ("target", "features", "categorical", "yes_no")
        return self.knowing(settled=True, **{name: getattr(columns, name) for name in found})

    def of_features(self, names: Sequence[str]) -> Self:
        return self.knowing(features=tuple(names))

    def is_categorical(self, name: str | None) -> bool:
        return key(name or "") in map(key, self.categorical or ())

    def no_rows(self) -> Rows:
        def column(name: str | None) -> Column:
            return Labels(np.zeros(0, np.int32), ()) if self.is_categorical(name) else np.zeros(0)

        return Rows({name: column(name) for name in self.features or ()}, column(self.target))

    def check_levels(self, rows: Rows) -> None:
        """For models whose classes and levels are fixed before they start."""
        named = [(self.target, rows.target, self.classes)]
        named += [(name, each, self.levels.get(name)) for name, each in rows.features.items()]
        for name, column, known in named:
            if isinstance(column, Labels) and known and (lost := column.positions(known) < 0).any():
                level = column.levels[column.codes[lost][0]]
                raise BaygoError(f"{name} holds {level!r}, which the network file lacks")


_COLUMN_FIELDS = frozenset(Columns.__dataclass_fields__)
