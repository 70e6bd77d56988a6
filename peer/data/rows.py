"""Clean rows in memory: what every reader returns and every model takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from peer.data.spelling import level_positions
from peer.data.spelling import merge_levels as merge_levels
from peer.errors import BaygoError


@dataclass(frozen=True)
class Labels:
    """A categorical column: row i holds `levels[codes[i]]`. A level may have no rows."""

    codes: np.ndarray
    levels: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: np.ndarray | slice) -> Labels:
        return Labels(self.codes[index], self.levels)

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.levels))

    def positions(self, levels: Sequence[str]) -> np.ndarray:
        """Each row's position in `levels`, however it is spelt there, or else -1."""
        mapped = level_positions(self.levels, levels)
        return np.asarray(np.array(mapped, dtype=np.int32)[self.codes])


# A numeric column is finite and has shape (rows,), or (rows, ...) for images and other tensors.
Column = np.ndarray | Labels


class Factor(NamedTuple):
    """A feature in a term. `reference` is the level left out: "" for the first, None for none."""

    name: str
    reference: str | None = ""


# A product of features: a main effect or an interaction.
Term = tuple[Factor, ...]


def read_terms(value: Sequence[Sequence[Sequence[str]]]) -> tuple[Term, ...]:
    """From JSON. Raises TypeError."""
    return tuple(tuple(Factor(*factor) for factor in term) for term in value)


# The one feature of rows that are read lazily: each row's position in their `store`.
ITEM = "item"


class Store(Protocol):
    """A site's inputs where they lie, such as a folder of images, read a batch at a time."""

    @property
    def source(self) -> str:
        """What it was opened from."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row's input, if that is a lone array of a fixed shape; else ()."""

    @property
    def holds_integers(self) -> bool:
        """Whether that array is of integers."""

    def read(self, positions: np.ndarray, training: bool) -> tuple[Any, Column | None]:
        """The collated inputs and the targets. Only `training` augments. Raises BaygoError."""


@dataclass(frozen=True)
class Rows:
    """Columns of one length. Rows to predict have no target."""

    features: Mapping[str, Column]
    target: Column | None = None
    # The other columns that a model needs, by role, as in `Columns.roles`.
    roles: Mapping[str, Column] = field(default_factory=dict)
    # What a formula makes of the features. Without any, each feature is a term.
    terms: tuple[Term, ...] = ()
    store: Store | None = None

    @property
    def columns(self) -> list[Column]:
        """The features, the target and the other roles, in that order."""
        target = () if self.target is None else (self.target,)
        return [*self.features.values(), *target, *self.roles.values()]

    def __len__(self) -> int:
        return len(columns[0]) if (columns := self.columns) else 0

    def __getitem__(self, index: np.ndarray | slice) -> Rows:
        return self.map(lambda column: column[index])

    def map(self, change: Callable[[Column], Column]) -> Rows:
        return Rows(
            {name: change(column) for name, column in self.features.items()},
            None if self.target is None else change(self.target),
            {role: change(column) for role, column in self.roles.items()},
            self.terms,
            self.store,
        )


class MissingValues(NamedTuple):
    """Of the rows that a site lost, how many lack a column, and how many lack nothing else."""

    rows: int
    only_this: int


@dataclass(frozen=True)
class Site:
    """One agent's rows, where they came from, and how many were left out for which reason."""

    id: str
    rows: Rows
    source: str = ""
    left_out: Mapping[str, int] = field(default_factory=dict)
    stream: bytes = b""  # its own observations, encoded, where social learning is deployed
    # How it read columns that nothing had settled, for neighbours to compare with theirs.
    codings: Mapping[str, str] = field(default_factory=dict)
    missing_values: Mapping[str, MissingValues] = field(default_factory=dict)  # by column
    spent: int = 0  # as in `Guard`
    problem: str = ""  # why it has no rows, if the user's own code failed to give them
    padded_beside: str = ""  # the earlier study whose difference its padding hides, in words
    was_small: bool = False  # whether an earlier masked total has too few of its rows to pass alone
    # Keys its noise. Drawn from the rows alone, noise would let others test a guess at them.
    secret: str = field(default="", repr=False)


def featureless(count: int) -> Rows:
    """Rows to predict for a model without features. Only a column can give them a length."""
    return Rows({}, np.zeros(count))


def concatenate(batches: Sequence[Rows]) -> Rows:
    """Batches with the same columns, end to end."""
    filled = [batch for batch in batches if len(batch)] or [batches[0]]
    if len(filled) == 1:
        return filled[0]
    if any(rows.store is not filled[0].store for rows in filled):
        raise BaygoError("a folder of images or a data set cannot be joined to other rows")
    features = {
        name: _join([rows.features[name] for rows in filled]) for name in filled[0].features
    }
    targets = [rows.target for rows in filled if rows.target is not None]
    roles = {role: _join([rows.roles[role] for rows in filled]) for role in filled[0].roles}
    return Rows(
        features, _join(targets) if targets else None, roles, filled[0].terms, filled[0].store
    )


def _join(columns: Sequence[Column]) -> Column:
    labels = [column for column in columns if isinstance(column, Labels)]
    if not labels:
        return np.concatenate([column for column in columns if isinstance(column, np.ndarray)])
    levels = merge_levels([column.levels for column in labels])
    return Labels(np.concatenate([column.positions(levels) for column in labels]), levels)
