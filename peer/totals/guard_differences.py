"""The guard on the difference of two sums, when the rows of the earlier one may be gone.

All that is kept of a sum is a tally: for each cell, its count and an additive hash of its rows. Two
sums differ in a cell by at least the difference of the counts, and by nothing if the hashes agree.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from peer.beliefs.parcel import InvalidParcel
from peer.data.fingerprints import row_hashes
from peer.data.rows import Rows
from peer.totals.guard import ALL, Cell, Guard, Objection, columns_of

# The share of a study's rows that may be left out to make a difference safe.
MOST_PADDING = 0.05
_WHOLE_ROW = ""


@dataclass(frozen=True)
class Tally:
    """Each cell's count, and then its sum of each of the hashes that `hashed` names."""

    cells: Mapping[Cell, np.ndarray] = field(default_factory=lambda: {ALL: np.zeros(2)})
    hashed: tuple[str, ...] = (_WHOLE_ROW,)

    @classmethod
    def of(cls, guard: Guard, rows: Rows, hashes: Mapping[str, np.ndarray] | None = None) -> Tally:
        hashes = {_WHOLE_ROW: row_hashes(rows)} if hashes is None else hashes
        # Sums of 24 bits are exact in a float for 500 million rows.
        short = (each >> np.uint64(40) for each in hashes.values())
        summed = np.column_stack([np.ones(len(rows)), *short])
        return cls({cell: members @ summed for cell, members in guard.cells(rows)}, tuple(hashes))

    @classmethod
    def of_count(cls, rows: int) -> Tally:
        """For a sum of which no more is known."""
        return cls({ALL: np.array([float(rows)])}, ())

    @property
    def rows(self) -> int:
        return int(self.cells[ALL][0])

    @property
    def counts(self) -> dict[Cell, float]:
        return {cell: float(sums[0]) for cell, sums in self.cells.items()}

    def plus(self, other: Tally, sign: int = 1) -> Tally:
        changed = {c: self.cells.get(c, 0) + sign * sums for c, sums in other.cells.items()}
        return Tally({**self.cells, **changed}, self.hashed)

    def difference(self, other: Tally) -> dict[Cell, float]:
        """The fewest rows by which two sums may differ, in the cells of the columns of both."""
        shared = [name for name in self.hashed if name in other.hashed]
        mine, theirs = (
            [0, *(1 + each.hashed.index(name) for name in shared)] for each in (self, other)
        )
        columns = {cell[:2] for cell in self.cells} & {cell[:2] for cell in other.cells}
        fewest, none = {}, np.zeros(len(mine))
        for cell in {**self.cells, **other.cells}:
            if cell[:2] in columns:
                one = self.cells[cell][mine] if cell in self.cells else none
                two = other.cells[cell][theirs] if cell in other.cells else none
                fewest[cell] = max(abs(float(one[0] - two[0])), float((one != two).any()))
        return fewest

    def to_json(self) -> list[Any]:
        return [self.hashed, [[*cell, sums.tolist()] for cell, sums in self.cells.items()]]

    @classmethod
    def from_json(cls, value: Any) -> Tally:
        try:
            hashed, listed = value
            cells = {Cell(*cell): np.array(sums, float) for *cell, sums in listed}
            if ALL in cells and all(sums.shape == (1 + len(hashed),) for sums in cells.values()):
                return cls(cells, tuple(hashed))
        except (TypeError, ValueError):
            pass
        raise InvalidParcel("a tally of rows is malformed")


def too_close(guard: Guard, tally: Tally, earlier: Sequence[Tally]) -> Objection | None:
    """Why a sum is open to a differencing attack by one who holds the earlier ones; or None."""
    for other in earlier:
        fewest = tally.difference(other)
        if not other.hashed and 0 < fewest[ALL] < guard.rows_needed(columns_of(tally.counts)):
            return Objection("too few rows are new since its last record")
        if objection := guard.judge(fewest):
            return objection
    return None


def padding(
    guard: Guard,
    rows: Rows,
    is_close_without: Callable[[np.ndarray], object],
    key: bytes,
    most: int,
    alone: bool = True,
) -> np.ndarray | None:
    """The positions of at most `most` rows, without which a sum is close to no earlier one.

    They are the first so many of a secret order, so no row is picked for its values. Under a
    half-life they are the newest, as older ones would weigh too little to hide anything.
    With `alone`, the rows that remain must pass by themselves.
    """
    order = np.arange(len(rows))[::-1]
    if not guard.half_life:
        order = np.random.default_rng(int.from_bytes(key)).permutation(order)
    count, most = int(bool(guard.half_life)), min(most, len(rows))
    while count <= most:
        out = np.sort(order[:count])
        if not (
            is_close_without(out)
            or guard.dominated(rows[out], np.ones(count))
            or (guard.half_life and guard.objection(rows[out]))
            or (alone and guard.objection(rows[np.sort(order[count:])]))
        ):
            return out
        count += 1 + count // 32
    return None
