"""Leaving out the rows with missing values, and accounting for each of them once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from peer.data.cleaning.levels import without_unused
from peer.data.cleaning.reader import Typed
from peer.data.columns import Columns
from peer.data.rows import Column, Labels, Rows, featureless


def gaps(column: Column) -> np.ndarray:
    """Which rows have no value."""
    if isinstance(column, Labels):
        return column.codes < 0
    if column.dtype.kind != "f":
        return np.zeros(len(column), dtype=bool)
    return np.asarray(np.isnan(column).any(axis=tuple(range(1, column.ndim))))


def usable(typed: Typed) -> np.ndarray:
    """Which rows have every value."""
    complete = np.ones(typed.count, dtype=bool) if typed.blank is None else ~typed.blank
    for column in typed.values.values():
        complete &= ~gaps(column)
    return complete


def incomplete(typed: Typed, complete: np.ndarray) -> np.ndarray:
    """The positions of the rows that hold something, but not everything."""
    return np.flatnonzero(~complete if typed.blank is None else ~complete & ~typed.blank)


def gaps_by_column(typed: Typed, rows: np.ndarray) -> dict[str, np.ndarray]:
    """For each column, which of these rows lack it: the emptiest column first."""
    found = {name: gaps(column[rows]) for name, column in typed.values.items()}
    return dict(sorted(found.items(), key=lambda item: -np.count_nonzero(item[1])))


def reasons(by_column: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Counts that add up: a row is put down to the first column that it lacks."""
    counts = {}
    counted = np.array(False)
    for name, lacking in by_column.items():
        if count := int(np.count_nonzero(lacking & ~counted)):
            counts[f"missing {name}"] = count
        counted = counted | lacking
    return counts


def take(typed: Typed, columns: Columns, shares: Sequence[np.ndarray]) -> list[Rows]:
    """The rows at each list of rising positions. Empties `typed`, so one copy is held at a time."""
    whole = len(shares) == 1 and len(shares[0]) == typed.count
    order = slice(None) if whole else np.concatenate(shares)

    @cache  # One column may have two roles.
    def gather(name: str) -> Column:
        column = typed.values.pop(name)[order]
        return without_unused(column) if isinstance(column, Labels) else column

    rows = Rows(
        {name: gather(name) for name in columns.features or ()},
        None if columns.target is None else gather(columns.target),
        {role: gather(name) for role, name in columns.roles.items()},
    )
    ends = np.cumsum([len(share) for share in shares]).tolist()
    return [rows[end - len(share) : end] for share, end in zip(shares, ends, strict=True)]


def complete_rows(typed: Typed, columns: Columns) -> tuple[Rows, np.ndarray, dict[str, int]]:
    """The usable rows, which of the table's rows they are, and the counts left out."""
    complete = usable(typed)
    left_out = reasons(gaps_by_column(typed, incomplete(typed, complete)))
    (rows,) = take(typed, columns, [np.flatnonzero(complete)])
    if not rows.columns:
        rows = featureless(int(complete.sum()))
    if typed.blank is not None:
        complete = complete[: len(np.trim_zeros(~typed.blank, "b"))]
    return rows, complete, left_out
