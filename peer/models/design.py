"""From rows to a design matrix, with terms keyed by column and level name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.cleaning.levels import plain_level
from peer.data.rows import Column, Factor, Labels, Rows, Term, read_terms
from peer.data.schema import Schema
from peer.data.spelling import level_positions, merge_levels, merge_notes
from peer.errors import BaygoError

# Rows are turned into matrices this many numbers at a time, so memory does not grow with them.
_BLOCK_NUMBERS = 1 << 18
# Far beyond the limit on coefficients: it only bounds the work of refusing a neighbour's layout.
_MOST_CROSSED = 100_000


class UnknownLevel(BaygoError):
    def __init__(self, column: str, level: str, known: tuple[str, ...]) -> None:
        super().__init__(f"the model has seen no rows in which {column} is {level!r}")
        self.column = column
        self.known = known


# A column of the design: each of its features, with the level if it is categorical.
_Part = tuple[tuple[str, str | None], ...]


class Feature(NamedTuple):
    name: str
    levels: tuple[str, ...] | None  # None for a number


@dataclass(frozen=True)
class Layout:
    """One term for each numeric feature and one for every level of each categorical feature.

    With a formula's `coding`, one for every combination of the levels in each of its products.
    """

    features: tuple[Feature, ...]
    # On the levels that the sites spelt differently, if this is the union of theirs.
    notes: tuple[str, ...] = field(default=(), compare=False)
    coding: tuple[Term, ...] = ()

    @classmethod
    def of(cls, rows: Rows) -> Layout:
        """Levels without rows are left out, so that their names are not told to anyone."""
        return cls(
            tuple(
                Feature(name, used_levels(column) if isinstance(column, Labels) else None)
                for name, column in rows.features.items()
            ),
            coding=rows.terms,
        )

    @classmethod
    def fixed(cls, schema: Schema) -> Layout:
        """With the schema's levels, and features in an order that all sites share."""
        names = sorted(schema.features or (), key=str.casefold)
        for name in names:
            if schema.is_categorical(name) and name not in schema.levels:
                raise BaygoError(
                    f"this algorithm needs the levels of {name} in the network file: list them "
                    "under `levels`, or give `init` a data file that has them"
                )
        features = tuple(Feature(name, schema.levels.get(name)) for name in names)
        return cls(features, coding=schema.terms)

    def to_json(self) -> list[Any]:
        listed = [
            [name, None if levels is None else list(levels)] for name, levels in self.features
        ]
        coding = [[list(factor) for factor in term] for term in self.coding]
        return [*listed, {"coding": coding}] if coding else listed

    @classmethod
    def from_json(cls, value: Any) -> Layout:
        try:
            coded = bool(value) and isinstance(value[-1], dict)
            features = tuple(
                Feature(name, None if levels is None else tuple(levels))
                for name, levels in (value[:-1] if coded else value)
            )
            layout = cls(features, coding=read_terms(value[-1]["coding"]) if coded else ())
            if (
                len(layout._levels) == len(features)
                and (not coded or layout.width <= _MOST_CROSSED)
                and len(layout.keys) == len(layout.terms) == len(layout.references)
            ):
                return layout
        except (TypeError, ValueError, AttributeError, KeyError):
            pass
        raise InvalidParcel("the list of features is malformed")

    @cached_property
    def _levels(self) -> dict[str, tuple[str, ...] | None]:
        return {name.casefold(): levels for name, levels in self.features}

    @cached_property
    def products(self) -> tuple[Term, ...]:
        return self.coding or tuple((Factor(name),) for name, _ in self.features)

    def _levels_in(self, term: Term) -> list[Sequence[str | None]]:
        return [_or_none(self._levels[name.casefold()]) for name, _ in term]

    @cached_property
    def widths(self) -> list[int]:
        """How many terms each product has. They stand together, in this order."""
        return [prod(map(len, self._levels_in(term))) for term in self.products]

    @property
    def width(self) -> int:
        return sum(self.widths)

    @cached_property
    def _parts(self) -> list[_Part]:
        return [
            tuple(zip((name for name, _ in term), levels, strict=True))
            for term in self.products
            for levels in product(*self._levels_in(term))
        ]

    @cached_property
    def terms(self) -> tuple[str, ...]:
        """Distinct names: a column named dose=high beside that level is "column dose=high"."""
        names: dict[str, int] = {}
        for position in np.argsort(self.numeric, kind="stable").tolist():
            part = self._parts[position]
            term = ":".join(name if level is None else f"{name}={level}" for name, level in part)
            if term in names or term == "intercept":
                term = f"column {term}"
            while term in names:  # by position, so that many equal names do not form one long chain
                term = f"{term} {position}"
            names[term] = position
        return tuple(sorted(names, key=names.__getitem__))

    @cached_property
    def keys(self) -> dict[frozenset[tuple[str, str | None]], int]:
        """Each term's position, by its case-folded columns and their levels."""
        parts = (frozenset((n.casefold(), level) for n, level in part) for part in self._parts)
        return {part: at for at, part in enumerate(parts)}

    @cached_property
    def kinds(self) -> dict[object, bool]:
        """Which features are categorical, and the products: equal if layouts can be pooled."""
        kinds: dict[object, bool] = {n: levels is not None for n, levels in self._levels.items()}
        return kinds | {frozenset((n.casefold(), r) for n, r in term): True for term in self.coding}

    @cached_property
    def numeric(self) -> np.ndarray:
        """Which terms have a number in them. The others are 0 or 1."""
        return np.array([any(level is None for _, level in p) for p in self._parts], dtype=bool)

    @cached_property
    def reference_levels(self) -> dict[Factor, str]:
        """The first level stands in for one that was asked for and that no row has."""
        return {
            factor: levels[max(level_positions([plain_level(factor.reference)], levels)[0], 0)]
            if factor.reference
            else levels[0]
            for term in self.products
            for factor in term
            if factor.reference is not None and (levels := self._levels[factor.name.casefold()])
        }

    @cached_property
    def references(self) -> np.ndarray:
        """Which terms have a reference level in them, and so are part of other terms."""
        left_out = (
            any(each in self.reference_levels.items() for each in zip(term, levels, strict=True))
            for term in self.products
            for levels in product(*self._levels_in(term))
        )
        return np.fromiter(left_out, dtype=bool)

    def positions_in(self, wider: Layout) -> np.ndarray:
        return _positions(self, wider)

    def widened(self, others: Sequence[Layout]) -> Layout:
        """The union of `others`, which have these features, in any order and letter case."""
        return _widened(self, tuple(others))

    def matrix(self, rows: Rows) -> np.ndarray:
        """Shape (rows, terms)."""
        matrix = np.zeros((len(rows), self.width), order="F")
        for positions, values in self.entries(rows):
            matrix[np.arange(len(rows)) if np.ndim(positions) else slice(None), positions] = values
        return matrix

    def entries(self, rows: Rows) -> Iterator[tuple[np.ndarray | int, np.ndarray | float]]:
        """For each product, the one term that a row has a value in, and that value."""
        start = 0
        for term, width in zip(self.products, self.widths, strict=True):
            cell: np.ndarray | int = 0
            values: np.ndarray | float = 1.0
            for name, _ in term:
                if isinstance(column := feature_of(rows, name), Labels):
                    levels = self._levels[name.casefold()] or ()
                    positions = column.positions(levels)
                    if (unknown := positions < 0).any():
                        raise UnknownLevel(name, column.levels[column.codes[unknown][0]], levels)
                    cell = cell * len(levels) + positions
                else:
                    values = column if isinstance(values, float) else values * column
            yield start + cell, values
            start += width


def _or_none(levels: tuple[str, ...] | None) -> Sequence[str | None]:
    return [None] if levels is None else levels


def feature_of(rows: Rows, name: str) -> Column:
    if name in rows.features:
        return rows.features[name]
    return {key.casefold(): column for key, column in rows.features.items()}[name.casefold()]


def offsets_of(rows: Rows) -> np.ndarray:
    """What is added to each row's linear predictor. It has the shape () if that is nothing."""
    return np.asarray(rows.roles.get("offset", 0.0))


def weights_of(rows: Rows) -> np.ndarray:
    """Precision weights, which divide each row's variance. The shape is () if there are none."""
    return np.asarray(rows.roles.get("weight", 1.0))


def used_levels(column: Labels) -> tuple[str, ...]:
    used = [level for level, count in zip(column.levels, column.counts(), strict=True) if count]
    return merge_levels([used])


@lru_cache(maxsize=1024)
def _positions(layout: Layout, wider: Layout) -> np.ndarray:
    spelt: dict[tuple[str, str | None], tuple[str, str | None]] = {}
    for name, levels in layout.features:
        known = wider._levels[name.casefold()] or ()
        places = [0] if levels is None else level_positions(levels, known)
        if -1 in places:
            raise KeyError(name)
        for level, at in zip(_or_none(levels), places, strict=True):
            spelt[name.casefold(), level] = name.casefold(), None if level is None else known[at]
    positions = [wider.keys[frozenset(spelt[each] for each in part)] for part in layout.keys]
    return np.array(positions, dtype=np.intp)


@lru_cache(maxsize=256)
def _widened(layout: Layout, others: tuple[Layout, ...]) -> Layout:
    known: dict[str, list[tuple[str, ...]]] = {name: [] for name in layout._levels}
    for other in others:
        for name, levels in other.features:
            known[name.casefold()].append(levels or ())
    # The order decides which of two collinear columns is left out, so it must be every site's.
    first = min(others or (layout,), key=lambda each: (list(each._levels), _lower_first(each)))
    features, notes = [], []
    for name, levels in first.features:
        merged = merge_levels(lists := known[name.casefold()])
        features.append(Feature(name, None if levels is None else merged))
        spellings: list[set[str]] = [set() for _ in merged]
        written = sorted({level for own in lists for level in own})
        for level, position in zip(written, level_positions(written, merged), strict=True):
            spellings[position].add(level)
        notes += merge_notes(name, spellings)
    notes = [note[0].lower() + note[1:-1] for note in notes]
    whole = Layout(tuple(features), coding=first.coding)
    notes += [
        f"no row has {name}={asked}, so the reference level is {level}"
        for (name, asked), level in (whole.reference_levels.items() if whole.coding else ())
        if asked and level_positions([plain_level(asked)], [level]) != [0]
    ]
    return replace(whole, notes=tuple(notes))


def _lower_first(layout: Layout) -> list[str]:
    return [name.swapcase() for name, _ in layout.features]


def blocks(count: int, width: int) -> Iterator[slice]:
    size = max(_BLOCK_NUMBERS // max(width, 1), 256)
    return (slice(start, start + size) for start in range(0, count, size))


@dataclass(frozen=True)
class Design:
    """An intercept and the `kept` terms, each less its `centre`.

    Centring keeps a feature such as a timestamp from drowning the intercept in rounding error.
    """

    layout: Layout
    kept: np.ndarray  # positions in the layout
    centre: np.ndarray  # one for each kept term

    @classmethod
    def whole(cls, layout: Layout, centre: np.ndarray | None = None) -> Design:
        width = len(layout.terms)
        return cls(layout, np.arange(width), np.zeros(width) if centre is None else centre)

    @cached_property
    def terms(self) -> tuple[str, ...]:
        return ("intercept", *(self.layout.terms[position] for position in self.kept.tolist()))

    def matrix(self, rows: Rows) -> np.ndarray:
        """Shape (rows, 1 + kept)."""
        matrix = np.ones((len(rows), len(self.terms)), order="F")
        np.subtract(self.layout.matrix(rows)[:, self.kept], self.centre, out=matrix[:, 1:])
        return matrix

    def pack(self) -> Parcel:
        return Parcel(
            {"features": self.layout.to_json()}, {"kept": self.kept, "centre": self.centre}
        )

    @classmethod
    def unpack(cls, parcel: Parcel) -> Design:
        layout = Layout.from_json(parcel.fact("features", list))
        kept = parcel.array("kept", (None,), np.int64)
        if not ((kept >= 0) & (kept < len(layout.terms))).all():
            raise InvalidParcel("kept names a term that does not exist")
        return cls(layout, kept, parcel.array("centre", kept.shape))
