"""The disclosure guard: whether a sum over rows could give one of them away.

The rules are those of statistical disclosure control: enough rows for the columns, a threshold on
the count of each cell, and no row that dominates. If two sets of rows pass, so does their union.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Column, Labels, Rows
from peer.data.spelling import level_key

DEFAULT_FLOOR = 3
LOWER_THE_FLOOR = "turn its guard off by starting its agent with --min-rows 1"
# Why rows are left out, in reports.
PADDING = "padding"
# Of random tables of seven columns, cross-products fix some row in 11% at 10 rows, 0.1% at 21.
ROWS_A_COLUMN = 3
# Cross-products fix a row of leverage h to within sqrt(1 - h) of its distance from the mean.
MOST_LEVERAGE = 0.99
# A direction with less of the variance than this is rounding error.
FLAT = 1e-11
# The numbers in which two-valued columns are written. Counts of them add up over sites.
_CODES = (0, 1, 2)
_BLOCK_NUMBERS = 1 << 18
# Under masks, pairs of columns are counted if the design has no more than this many.
_MOST_PAIRED = 300


class Cell(NamedTuple):
    """The rows that have one level, or else the rows of a numeric column without one value."""

    column: str
    is_level: bool
    value: str


ALL = Cell("", False, "")


@dataclass(frozen=True)
class Objection:
    reason: str
    column: str | None = None

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class Guard:
    """Without `cross_products` each column's sums stand alone, and only the rows are counted."""

    min_rows: int = 1
    target: str = "the target"
    half_life: float | None = None
    cross_products: bool = True
    is_stream: bool = False  # more rows are expected, so those that cannot pass may wait
    spent: int = 0  # rows that the expansions of earlier studies have used up
    features: int = 0  # further columns, which a network's body makes of a row. Sums are by level.

    @property
    def is_on(self) -> bool:
        return self.min_rows > 1

    def rows_needed(self, columns: int, expansions: int = 0) -> int:
        columns += self.features
        return max(
            self.min_rows, (ROWS_A_COLUMN + expansions) * columns + self.spent * bool(expansions)
        )

    def judge(self, counts: Mapping[Cell, float], expansions: int = 0) -> Objection | None:
        """The threshold rules, for a sum with these counts and so many further expansions."""
        if not self.is_on or not counts[ALL]:
            return None
        columns = columns_of(counts)
        if round(counts[ALL]) < (needed := self.rows_needed(columns, expansions)):
            kind = "effective rows" if self.half_life else "rows"
            return Objection(f"these sums need at least {needed:,} {kind}")
        for cell, count in counts.items():
            if 0 < round(count) < self.min_rows and not cell.column:
                return Objection(f"two 0/1 columns or levels differ in under {self.min_rows} rows")
            if 0 < round(count) < self.min_rows:
                return self._rare(cell.column, cell.is_level)
        return None

    def objection(self, rows: Rows, expansions: int = 0) -> Objection | None:
        """Why an open record of just these rows, the newest last, would be unsafe; or None."""
        if not self.is_on or not len(rows):
            return None
        weights = np.ones(len(rows))
        if self.half_life:
            weights = 0.5 ** (np.arange(len(rows))[::-1] / self.half_life)
        counts: dict[Cell, float] = {}
        for cell, members in self.cells(rows):
            counts[cell] = _effective(weights[members]) if self.half_life else members.sum()
        return self.judge(counts, expansions) or self.dominated(rows, weights)

    def dominated(self, rows: Rows, weights: np.ndarray) -> Objection | None:
        """The dominance rule: no row may stand out by its leverage. Counts cannot show that."""
        if not self.cross_products or not len(rows):
            return None
        for name, column in (columns := self.named(rows)).items():
            if isinstance(column, np.ndarray):
                others = _effective(weights[column != np.median(column)])
                if 0 < round(others) < self.min_rows:
                    return self._rare(name, False)
        leverage, name, _ = greatest_leverage(columns, weights)
        if leverage > MOST_LEVERAGE:
            return Objection(f"one row stands out from the rest in {name}", name)
        return None

    def named(self, rows: Rows) -> dict[str, Column]:
        """In an order, and under names, that all sites share."""
        columns = {name.casefold(): column for name, column in rows.features.items()}
        columns |= {f"the {role}": column for role, column in rows.roles.items()}
        if rows.target is not None:
            columns[self.target.casefold()] = rows.target
        for name, combination, product in _interactions(rows):
            columns |= {name: combination}
            columns |= {} if product is None else {f"the product {name}": product}
        return dict(sorted(columns.items()))

    def cells(self, rows: Rows, unused: bool = False) -> Iterator[tuple[Cell, np.ndarray]]:
        """Each cell, with which rows are in it. With `unused`, also of levels that no row has."""
        yield ALL, np.ones(len(rows), bool)
        if not (self.cross_products or self.features):
            return

        def levels(column: Labels) -> Iterator[tuple[str, np.ndarray]]:
            for code in np.flatnonzero(column.counts() + unused).tolist():
                yield level_key(column.levels[code]), column.codes == code

        for name, column in self.named(rows).items():
            if isinstance(column, Labels):
                yield from ((Cell(name, True, level), within) for level, within in levels(column))
            elif self.cross_products:
                yield from ((Cell(name, False, str(code)), column != code) for code in _CODES)
        for name, combination, product in _interactions(rows):
            for level, within in levels(combination) if product is not None else ():
                for code in _CODES:
                    cell = Cell(f"the product {name}", False, f"{code} {level}")
                    yield cell, within & (product != code)

    def counts(
        self,
        rows: Rows,
        features: Iterable[tuple[str, Sequence[str] | None]],
        classes: Sequence[str] = (),
    ) -> dict[Cell, float]:
        """With the same cells in the same order at all sites that agree on levels and classes."""
        agreed = {name.casefold(): levels or () for name, levels in features}

        def recoded(column: Column, levels: Sequence[str]) -> Column:
            if isinstance(column, np.ndarray):
                return column
            if (codes := column.positions(levels)).min(initial=0) < 0:
                raise InvalidParcel("the agreed levels lack one of this site's")
            return Labels(codes, tuple(levels))

        rows = replace(
            rows,
            features={n: recoded(each, agreed[n.casefold()]) for n, each in rows.features.items()},
            target=None if rows.target is None else recoded(rows.target, classes),
            roles={n: each for n, each in rows.roles.items() if isinstance(each, np.ndarray)},
        )
        counts = {cell: float(members.sum()) for cell, members in self.cells(rows, unused=True)}
        pairs = _unlike(self.named(rows).values(), len(rows)) if self.cross_products else []
        return counts | {Cell("", False, str(at)): count for at, count in enumerate(pairs, 1)}

    def _rare(self, column: str, is_level: bool) -> Objection:
        few = f"fewer than {self.min_rows} rows"
        if is_level:
            return Objection(f"a value of {column} has {few}", column)
        return Objection(f"{few} differ from the rest in {column}", column)


def columns_of(counts: Mapping[Cell, float]) -> int:
    """Of the cross-products: the intercept, the numbers, and each level but a column's first."""
    numeric = {cell.column for cell in counts if not cell.is_level}
    levels = Counter(cell.column for cell, count in counts.items() if cell.is_level and count)
    return len(numeric) + levels.total() - len(levels)


def _interactions(rows: Rows) -> Iterator[tuple[str, Labels, np.ndarray | None]]:
    """Each one's name, the combination of its levels, and the product of its numbers."""
    features = {name.casefold(): column for name, column in rows.features.items()}
    for term in (each for each in rows.terms if len(each) > 1):
        names = [factor.name.casefold() for factor in term]
        codes, levels, product = np.zeros(len(rows), np.int64), [""], None
        for each in (features[name] for name in names):
            if isinstance(each, Labels):
                codes = codes * len(each.levels) + each.codes
                levels = [f"{one}:{level_key(two)}" for one in levels for two in each.levels]
            else:
                product = each if product is None else product * each
        yield ":".join(names), Labels(codes, tuple(levels)), product


def _unlike(columns: Collection[Column], rows: int) -> list[float]:
    """For each pair of numbers or levels, the rows in which they are not the same 0 or 1, and those
    in which they are not opposite. The difference, or sum, of their cross-products is those rows'.
    """
    size = sum(len(each.levels) if isinstance(each, Labels) else 1 for each in columns)
    if not 1 < size <= _MOST_PAIRED:
        return []
    same, opposite, step = np.zeros((size, size)), np.zeros((size, size)), _BLOCK_NUMBERS // size
    for block in (slice(start, start + step) for start in range(0, rows, step)):
        matrix = np.column_stack(
            [
                each.codes[block, None] == np.arange(len(each.levels))
                if isinstance(each, Labels)
                else each[block]
                for each in columns
            ]
        )
        zeros, ones = ((matrix == code).astype(float) for code in (0, 1))
        same += zeros.T @ zeros + ones.T @ ones
        opposite += zeros.T @ ones + ones.T @ zeros
    pairs = np.triu_indices(size, 1)
    return list((rows - np.append(same[pairs], opposite[pairs])).tolist())


def _effective(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    if not (largest := weights.max(initial=0)):
        return 0.0
    return float((scaled := weights / largest).sum() ** 2 / (scaled @ scaled))


def greatest_leverage(columns: Mapping[str, Column], weights: np.ndarray) -> tuple[float, str, int]:
    """The largest entry of the hat matrix, the column that adds most to it, and its row."""
    shares, names = weights / weights.sum(), []
    levels = {n: np.unique(each.codes) for n, each in columns.items() if isinstance(each, Labels)}
    for name in columns:
        names += [name] * (len(levels[name]) if name in levels else 1)
    size = max(_BLOCK_NUMBERS // max(len(names), 1), 256)
    blocks = [slice(start, start + size) for start in range(0, len(weights), size)]

    def matrix(block: slice) -> np.ndarray:
        # Measured from one of the rows, a constant column has exactly no variance.
        return np.column_stack(
            [
                each.codes[block, None] == levels[name]
                if isinstance(each, Labels)
                else each[block].astype(float) - float(each[-1])
                for name, each in columns.items()
            ]
        )

    mean = sum(shares[block] @ matrix(block) for block in blocks)

    def centred(block: slice) -> np.ndarray:
        return np.asarray((matrix(block) - mean) * shares[block, None] ** 0.5)

    scatter = np.zeros((len(names), len(names)))
    for part in map(centred, blocks):
        scatter += part.T @ part
    sd = np.sqrt(np.where(scatter.diagonal() > 0, scatter.diagonal(), 1))
    values, vectors = np.linalg.eigh(scatter / sd / sd[:, None])
    whitening = vectors[:, values > FLAT] / values[values > FLAT] ** 0.5 / sd[:, None]
    leverages = shares + np.concatenate(
        [np.square(centred(block) @ whitening).sum(axis=1) for block in blocks]
    )
    row = centred(slice(at := int(leverages.argmax()), at + 1))[0]
    return float(leverages[at]), names[int((row * (whitening @ (row @ whitening))).argmax())], at
