"""From rows to a design matrix, with terms keyed by column and level name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Column, Labels, Rows
from peer.data.schema import Schema
from peer.data.spelling import level_positions, merge_levels, merge_notes
from peer.errors import BaygoError

# Rows are turned into matrices this many numbers at a time, so memory does not grow with them.
_BLOCK_NUMBERS = 1 << 18


class UnknownLevel(BaygoError):
    def __init__(self, column: str, level: str, known: tuple[str, ...]) -> None:
        super().__init__(f"the model has seen no rows in which {column} is {level!r}")
        self.column = column
        self.known = known


class Feature(NamedTuple):
    name: str
    levels: tuple[str, ...] | None  # None for a number


@dataclass(frozen=True)
class Layout:
    """One term for each numeric feature and one for every level of each categorical feature."""

    features: tuple[Feature, ...]
    # On the levels that the sites spelt differently, if this is the union of theirs.
    notes: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, rows: Rows) -> Layout:
        """Levels without rows are left out, so that their names are not told to anyone."""
        return cls(
            tuple(
                Feature(name, used_levels(column) if isinstance(column, Labels) else None)
                for name, column in rows.features.items()
            )
        )

    @classmethod
    def fixed(cls, schema: Schema) -> Layout:
        """With the schema's levels, and features in an order that all sites share."""
        names = sorted(schema.features or (), key=str.casefold)
        for name in names:
            if schema.is_categorical(name) and name not in schema.levels:
                raise BaygoError(f"this algorithm needs the levels of {name} in the network file")
        return cls(tuple(Feature(name, schema.levels.get(name)) for name in names))

    def to_json(self) -> list[Any]:
        return [[name, None if levels is None else list(levels)] for name, levels in self.features]

    @classmethod
    def from_json(cls, value: Any) -> Layout:
        try:
            layout = cls(
                tuple(
                    Feature(name, None if levels is None else tuple(levels))
                    for name, levels in value
                )
            )
            if len(layout.kinds) == len(value) and len(layout.keys) == len(layout.terms):
                return layout
        except (TypeError, ValueError, AttributeError):
            pass
        raise InvalidParcel("the list of features is malformed")

    @cached_property
    def _parts(self) -> list[tuple[str, str | None]]:
        return [(name, level) for name, levels in self.features for level in _or_none(levels)]

    @cached_property
    def terms(self) -> tuple[str, ...]:
        """Distinct names: a column named dose=high beside that level is "column dose=high"."""
        names: dict[str, int] = {}
        for position in np.argsort(self.numeric, kind="stable").tolist():
            name, level = self._parts[position]
            term = name if level is None else f"{name}={level}"
            while term in names or term == "intercept":
                term = f"column {term}"
            names[term] = position
        return tuple(sorted(names, key=names.__getitem__))

    @cached_property
    def keys(self) -> dict[tuple[str, str | None], int]:
        """Each term's position, by its case-folded column and its level."""
        return {(name.casefold(), level): at for at, (name, level) in enumerate(self._parts)}

    @cached_property
    def kinds(self) -> dict[str, bool]:
        return {name.casefold(): levels is not None for name, levels in self.features}

    @cached_property
    def numeric(self) -> np.ndarray:
        return np.array([level is None for _, level in self._parts], dtype=bool)

    @cached_property
    def references(self) -> np.ndarray:
        """Which terms are the first level of their feature, and so part of the intercept."""
        first = {(name, levels[0]) for name, levels in self.features if levels}
        return np.array([part in first for part in self._parts], dtype=bool)

    def positions_in(self, wider: Layout) -> np.ndarray:
        return _positions(self, wider)

    def widened(self, others: Sequence[Layout]) -> Layout:
        """The union of `others`, which have these features, in any order and letter case."""
        return _widened(self, tuple(others))

    def matrix(self, rows: Rows) -> np.ndarray:
        """Shape (rows, terms)."""
        matrix, start = np.zeros((len(rows), len(self.terms)), order="F"), 0
        for name, levels in self.features:
            column = feature_of(rows, name)
            if isinstance(column, Labels):
                positions = column.positions(levels or ())
                if (unknown := positions < 0).any():
                    raise UnknownLevel(name, column.levels[column.codes[unknown][0]], levels or ())
                matrix[np.arange(len(rows)), start + positions] = 1
            else:
                matrix[:, start] = column
            start += len(_or_none(levels))
        return matrix


def _or_none(levels: tuple[str, ...] | None) -> Sequence[str | None]:
    return [None] if levels is None else levels


def feature_of(rows: Rows, name: str) -> Column:
    if name in rows.features:
        return rows.features[name]
    return {key.casefold(): column for key, column in rows.features.items()}[name.casefold()]


def used_levels(column: Labels) -> tuple[str, ...]:
    used = [level for level, count in zip(column.levels, column.counts(), strict=True) if count]
    return merge_levels([used])


@lru_cache(maxsize=1024)
def _positions(layout: Layout, wider: Layout) -> np.ndarray:
    among = {name.casefold(): levels or () for name, levels in wider.features}
    positions = []
    for name, levels in layout.features:
        known = among[name.casefold()]
        places = [0] if levels is None else level_positions(levels, known)
        if -1 in places:
            raise KeyError(name)
        positions += [wider.keys[name.casefold(), known[at] if levels else None] for at in places]
    return np.array(positions, dtype=np.intp)


@lru_cache(maxsize=256)
def _widened(layout: Layout, others: tuple[Layout, ...]) -> Layout:
    known: dict[str, list[tuple[str, ...]]] = {name: [] for name in layout.kinds}
    for other in others:
        for name, levels in other.features:
            known[name.casefold()].append(levels or ())
    # The order decides which of two collinear columns is left out, so it must be every site's.
    first = min(others or (layout,), key=lambda each: (list(each.kinds), _lower_first(each)))
    features, notes = [], []
    for name, levels in first.features:
        merged = merge_levels(lists := known[name.casefold()])
        features.append(Feature(name, None if levels is None else merged))
        spellings: list[set[str]] = [set() for _ in merged]
        written = sorted({level for own in lists for level in own})
        for level, position in zip(written, level_positions(written, merged), strict=True):
            spellings[position].add(level)
        notes += merge_notes(name, spellings)
    return Layout(tuple(features), tuple(note[0].lower() + note[1:-1] for note in notes))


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
