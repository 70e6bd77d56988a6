"""Leaving out the rows with missing values, and accounting for each of them once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from peer.data.cleaning.levels import without_unused
from peer.data.cleaning.reader import Typed
from peer.data.columns import Columns
from peer.data.rows import Column, Labels, MissingValues, Rows, featureless
from peer.errors import BaygoError

# Before the name of a column, a reason for which rows are left out.
MISSING = "missing "

# What stands for no value in rows that are kept all the same. Rows are finite, and have levels.
ABSENT_NUMBER, ABSENT_LEVEL = -(2.0**130), "(missing)"


def gaps(column: Column) -> np.ndarray:
    """Which rows have no value."""
    if isinstance(column, Labels):
        return column.codes < 0
    if column.dtype.kind != "f":
        return np.zeros(len(column), dtype=bool)
    return np.asarray(np.isnan(column).any(axis=tuple(range(1, column.ndim))))


def fill_gaps(typed: Typed, names: Sequence[str]) -> None:
    for name in (name for name in names if gaps(typed.values[name]).any()):
        if isinstance(column := typed.values[name], Labels):
            levels = (*column.levels, ABSENT_LEVEL)
            typed.values[name] = Labels(column.codes % len(levels), levels)
        else:
            typed.values[name] = np.where(np.isnan(column), ABSENT_NUMBER, column.astype(float))


def usable(typed: Typed) -> np.ndarray:
    """Which rows have every value."""
    complete = typed.asked_for
    for column in typed.values.values():
        complete &= ~gaps(column)
    return complete


def incomplete(typed: Typed, complete: np.ndarray) -> np.ndarray:
    """The positions of the rows that hold something, but are not usable."""
    return np.flatnonzero(~complete if typed.blank is None else ~complete & ~typed.blank)


def gaps_by_column(typed: Typed, rows: np.ndarray) -> dict[str, np.ndarray]:
    """For each column, which of these rows lack it: the emptiest column first."""
    if typed.lacking is None:
        found = {name: gaps(column[rows]) for name, column in typed.values.items()}
    else:
        found = {name: lacking[rows] for name, lacking in typed.lacking.items()}
    return dict(sorted(found.items(), key=lambda item: -np.count_nonzero(item[1])))


class Account(NamedTuple):
    """Why rows were left out, as in `Site`. `absent` are the columns that all lost rows lack."""

    left_out: dict[str, int]
    missing_values: dict[str, MissingValues]
    absent: tuple[str, ...]


def account(typed: Typed, rows: np.ndarray) -> Account:
    """Of rows that are not usable. Each is put down to the first reason that applies to it."""
    counts = {}
    for reason, excluded in typed.excluded.items():
        counts[reason], rows = int(excluded[rows].sum()), rows[~excluded[rows]]
    by_column = {name: each for name, each in gaps_by_column(typed, rows).items() if each.any()}
    in_row = np.zeros(len(rows), dtype=np.int32)
    for name, lacking in by_column.items():
        counts[MISSING + name] = int(np.count_nonzero(lacking & (in_row == 0)))
        in_row += lacking
    return Account(
        {reason: count for reason, count in counts.items() if count},
        {
            name: MissingValues(int(lacking.sum()), int(lacking[in_row == 1].sum()))
            for name, lacking in by_column.items()
        },
        tuple(name for name, lacking in by_column.items() if lacking.all()),
    )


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
        typed.terms,
    )
    if columns.target and columns.targets:
        rows = _with_joined_targets(rows, columns.targets)
    ends = np.cumsum([len(share) for share in shares]).tolist()
    return [rows[end - len(share) : end] for share, end in zip(shares, ends, strict=True)]


def _with_joined_targets(rows: Rows, names: Sequence[str]) -> Rows:
    further = {role: each for role, each in rows.roles.items() if role.startswith("target ")}
    numbers = []
    for name, column in zip(names, (rows.target, *further.values()), strict=True):
        if not isinstance(column, np.ndarray):
            raise BaygoError(f"Several targets must all be numbers, but {name} holds classes.")
        numbers.append(column)
    roles = {role: each for role, each in rows.roles.items() if role not in further}
    return replace(rows, target=np.column_stack(numbers), roles=roles)


def complete_rows(typed: Typed, columns: Columns) -> tuple[Rows, np.ndarray, dict[str, int]]:
    """The usable rows, which of the table's rows they are, and the counts left out."""
    complete = usable(typed)
    left_out = account(typed, incomplete(typed, complete)).left_out
    (rows,) = take(typed, columns, [np.flatnonzero(complete)])
    if not rows.columns:
        rows = featureless(int(complete.sum()))
    if typed.blank is not None:
        complete = complete[: len(np.trim_zeros(~typed.blank, "b"))]
    return rows, complete, left_out
