"""Holds back rows that a record would give away."""

from __future__ import annotations

from collections import Counter

import numpy as np

from peer.data.rows import Labels, Rows, concatenate
from peer.data.spelling import level_key


class SmallCellGuard:
    """`min_rows` applies to a record, to the rows added since the last one, and to each level."""

    def __init__(self, rows: Rows, min_rows: int) -> None:
        self.waiting = rows
        self.released = 0
        self._min_rows = min_rows
        self._rare_in: set[str] = set()
        self._seen: Counter[tuple[str, str]] = Counter()

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(
            f"rows are left out wherever a level of {name} has fewer than {self._min_rows} at a "
            "site, since a record would give them away; --min-rows 1 uses them"
            for name in sorted(self._rare_in)
            if len(self.waiting)
        )

    def add(self, rows: Rows) -> None:
        self.waiting = concatenate([self.waiting, rows])

    def release(self, published: int) -> Rows | None:
        """The waiting rows that may go into a record, when the last one had `published` rows."""
        if self.released and len(self.waiting) < self._min_rows:
            return None
        allowed = self._in_common_levels()
        total = self.released + int(allowed.sum())
        # After a restart all the rows are read again, with any that came too few to be published.
        if published < total < published + self._min_rows:
            allowed &= np.cumsum(allowed) <= published - self.released
        if allowed.sum() < self._min_rows:
            return None
        rows = self.waiting if allowed.all() else self.waiting[allowed]
        self.waiting = self.waiting[~allowed]
        self.released += len(rows)
        for name, column in _categorical(rows).items():
            for level, count in zip(column.levels, column.counts().tolist(), strict=True):
                self._seen[name, level_key(level)] += count
        return rows

    def _in_common_levels(self) -> np.ndarray:
        allowed = np.ones(len(self.waiting), dtype=bool)
        # Holding back one column's rare level can make a level of another column rare.
        while True:
            before = allowed.sum()
            for name, column in _categorical(self.waiting).items():
                seen = [self._seen[name, level_key(level)] for level in column.levels]
                common = (column[allowed].counts() + seen >= self._min_rows)[column.codes]
                if (allowed & ~common).any():
                    self._rare_in.add(name)
                allowed &= common
            if allowed.sum() == before:
                return allowed


def _categorical(rows: Rows) -> dict[str, Labels]:
    return {name: column for name, column in rows.features.items() if isinstance(column, Labels)}
