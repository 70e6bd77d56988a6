"""Clean rows in memory: what every reader returns and every model takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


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
        """Each row's position in `levels`, whatever the letter case, or -1 where it has none."""
        known = {level.casefold(): position for position, level in enumerate(levels)}
        mapped = [known.get(level.casefold(), -1) for level in self.levels]
        return np.asarray(np.array(mapped, dtype=np.int32)[self.codes])


# A numeric column is finite and has shape (rows,), or (rows, ...) for images and other tensors.
Column = np.ndarray | Labels


@dataclass(frozen=True)
class Rows:
    """Columns of one length. Rows to predict have no target."""

    features: Mapping[str, Column]
    target: Column | None = None

    def __len__(self) -> int:
        columns = [*self.features.values(), self.target]
        return 0 if columns[0] is None else len(columns[0])

    def __getitem__(self, index: np.ndarray | slice) -> Rows:
        features = {name: column[index] for name, column in self.features.items()}
        return Rows(features, None if self.target is None else self.target[index])


@dataclass(frozen=True)
class Site:
    """One agent's rows, where they came from, and how many were left out for which reason."""

    id: str
    rows: Rows
    source: str = ""
    left_out: Mapping[str, int] = field(default_factory=dict)
    stream: bytes = b""  # its own observations, encoded, where social learning is deployed


def featureless(count: int) -> Rows:
    """Rows to predict for a model without features. Only a column can give them a length."""
    return Rows({}, np.zeros(count))


def concatenate(batches: Sequence[Rows]) -> Rows:
    """Batches with the same columns, end to end."""
    filled = [batch for batch in batches if len(batch)] or [batches[0]]
    if len(filled) == 1:
        return filled[0]
    features = {
        name: _join([rows.features[name] for rows in filled]) for name in filled[0].features
    }
    targets = [rows.target for rows in filled if rows.target is not None]
    return Rows(features, _join(targets) if targets else None)


def _join(columns: Sequence[Column]) -> Column:
    labels = [column for column in columns if isinstance(column, Labels)]
    if not labels:
        return np.concatenate([column for column in columns if isinstance(column, np.ndarray)])
    levels = merge_levels([column.levels for column in labels])
    return Labels(np.concatenate([column.positions(levels) for column in labels]), levels)


def merge_levels(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """The sorted union of level names. Of spellings that differ in case, the first one wins."""
    spellings: dict[str, str] = {}
    for level in sorted({level for levels in lists for level in levels}):
        spellings.setdefault(level.casefold(), level)
    return tuple(spellings[key] for key in sorted(spellings))
