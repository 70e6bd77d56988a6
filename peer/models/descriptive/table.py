"""`describe`: each column's count, mean, sd, quartiles or levels, overall, by group and by site.

The stages: whether each column may be shown, and by group; counts and sums; squares about the
means; each site's own figures, if the sums are open; and then the quartiles' counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from peer.data.cleaning.missing import ABSENT_LEVEL, ABSENT_NUMBER
from peer.data.rows import Labels, Rows
from peer.data.schema import Schema
from peer.data.spelling import level_positions
from peer.data.values import key
from peer.errors import BaygoError
from peer.models.descriptive.cells import MOST_GROUPS, RARE, GuardedCounts
from peer.models.descriptive.outliers import without_outliers
from peer.models.descriptive.procedure import (
    Disclosure,
    ProceduralModel,
    Procedure,
    Request,
    common_levels,
)
from peer.models.descriptive.quartiles import SHARES, Sample, add_quartiles
from peer.models.descriptive.summary import DescriptiveModel, SummaryTables
from peer.models.design import Feature, Layout, feature_of
from peer.models.evidence import Fit
from peer.models.size import Shape, too_large

# Sites announce their ids as the levels of this feature, and so agree on a place for each.
_SITE, _MOST_SITES = "(site)", 100
# As the guard: a column that is one of these in all but a few rows gives those rows away.
_CODES = (0, 1, 2)

Figures = dict[str, Any]


@dataclass(frozen=True)
class _Column:
    """One column's sums in each group. They are counts first, and for a number then its total."""

    model: Describe
    name: str
    levels: tuple[str, ...] | None
    by: Feature | None = None

    @property
    def groups(self) -> int:
        return len(self.by.levels or ()) + 2 if self.by else 1

    @property
    def width(self) -> int:
        return 1 + len(_CODES) if self.levels is None else len(self.levels) + 1

    def own(self) -> tuple[np.ndarray, np.ndarray]:
        """The group and the value of each row that has a value."""
        rows, by = self.model.rows, self.by
        groups = self.model.codes(by.name, by.levels or ()) if by else np.zeros(len(rows), int)
        if self.levels is None:
            values = np.asarray(feature_of(rows, self.name), dtype=float)
            present = values != ABSENT_NUMBER
        else:
            present = (values := self.model.codes(self.name, self.levels)) < self.width
        return (groups, values) if present.all() else (groups[present], values[present])

    def cells(self) -> np.ndarray:
        groups, values = self.own()
        if self.levels is not None:
            return np.bincount(groups * self.width + values, minlength=self.groups * self.width)
        members = [None, *(values != code for code in _CODES)]
        return np.ravel([np.bincount(groups, each, self.groups) for each in members])

    @property
    def sums_size(self) -> int:
        return self.groups * (2 if self.levels is None else self.width)

    def sums(self) -> np.ndarray:
        if self.levels is not None:
            return self.cells()
        groups, values = self.own()
        return np.column_stack(
            [np.bincount(groups, w, self.groups) for w in (None, values)]
        ).ravel()

    def squares(self, means: np.ndarray) -> np.ndarray:
        groups, values = self.own()
        return np.bincount(groups, (values - means[groups]) ** 2, self.groups)

    def figures(self, rows: float, sums: np.ndarray, squares: np.ndarray | None) -> Figures:
        """Of the groups in `sums` together."""
        count = round(sums[:, 0].sum() if self.levels is None else sums.sum())
        figures: Figures = {"count": count, "missing": round(rows) - count}
        if self.levels is not None:
            found = zip((*self.levels, RARE), sums.sum(axis=0).round().tolist(), strict=True)
            figures["levels"] = {
                level: {"count": int(n), "share": n / count if count else None}
                for level, n in found
                if n or level != RARE
            }
        elif count and squares is not None:
            mean = figures["mean"] = float(sums[:, 1].sum() / count)
            scatter = squares.sum() + sums[:, 0] @ (_means(sums) - mean) ** 2
            figures["sd"] = float(np.sqrt(abs(scatter) / (count - 1))) if count > 1 else None
        return figures


class Describe(ProceduralModel):
    def __init__(self, no_rows: Rows, disclosure: Disclosure, by: str | None) -> None:
        super().__init__(no_rows, disclosure)
        self._by = by

    def features(self) -> tuple[Feature, ...]:
        def feature(name: str, column: object) -> Feature:
            if not isinstance(column, Labels):
                return Feature(name, None)
            levels = common_levels(column, self.disclosure.min_rows)
            return Feature(name, tuple(each for each in levels if each != ABSENT_LEVEL))

        features = [feature(*each) for each in self.rows.features.items()]
        if not self.disclosure.masked:
            shown = 1 < self.disclosure.members <= _MOST_SITES
            features.append(Feature(_SITE, (f"site {self.disclosure.site}",) * shown))
        return tuple(features)

    def codes(self, name: str, levels: Sequence[str]) -> np.ndarray:
        """After the agreed levels come the rare ones, and then no value."""
        return self.places(name, levels, absent=len(levels) + 1)

    def procedure(self, layout: Layout) -> Procedure[Fit]:
        features = [each for each in layout.features if each.name != _SITE]
        by = next((each for each in features if key(each.name) == key(self._by or "")), None)
        cells = yield from GuardedCounts.agreed(self)
        columns, notes = yield from self._columns(features, by, cells)
        by = by if any(each.by for each in columns) else None
        in_groups = np.zeros(0)
        if by:
            size = len(levels := by.levels or ()) + 2
            in_groups = yield Request(
                (size,), lambda: np.bincount(self.codes(by.name, levels), minlength=size)
            )

        sizes = [each.sums_size for each in columns]
        total = yield Request((sum(sizes),), lambda: _joined([each.sums() for each in columns]))
        paired = zip(columns, _parts(total, sizes), strict=False)
        sums = {column: part.reshape(column.groups, -1) for column, part in paired}
        numeric = [each for each in columns if each.levels is None and sums[each][:, 0].any()]
        sizes = [each.groups for each in numeric]
        total = yield Request(
            (sum(sizes),), lambda: _joined([each.squares(_means(sums[each])) for each in numeric])
        )
        squares = dict(zip(numeric, _parts(total, sizes), strict=False))

        def figures(column: _Column, rows: float, groups: slice) -> Figures:
            own = squares[column][groups] if column in squares else None
            return column.figures(rows, sums[column][groups], own)

        overall = {each: figures(each, cells.rows, slice(None)) for each in columns}
        grouped = {
            int(at): {c: figures(c, in_groups[at], slice(at, at + 1)) for c in columns if c.by}
            for at in np.flatnonzero(in_groups.round())
        }
        samples = []
        for column in numeric:
            parts = {at: each[column] for at, each in grouped.items() if column.by}
            samples.append(Sample(overall[column], parts or {0: overall[column]}, column.own))
        yield from add_quartiles(cells, samples)
        names = (*((by and by.levels) or ()), RARE, ABSENT_LEVEL)
        whole = {
            "overall": _view(cells.rows, overall),
            "by": by and by.name,
            "groups": {names[at]: _view(in_groups[at], each) for at, each in grouped.items()},
            "sites": (yield from self._sites(columns, dict(layout.features).get(_SITE), cells)),
        }
        return SummaryTables({"description": whole}).as_fit([*layout.notes, *notes])

    def _columns(
        self, features: Sequence[Feature], by: Feature | None, cells: GuardedCounts
    ) -> Procedure[tuple[list[_Column], list[str]]]:
        """Those that pass the guard, each in the groups if it passes in all of them."""

        def passing(columns: list[_Column], noisy: bool) -> Procedure[list[_Column]]:
            numbers = np.repeat(range(len(columns)), [each.groups * each.width for each in columns])
            passed = yield from cells.approved(
                lambda: _joined([c.cells() for c in columns]), numbers, noisy, noisy
            )
            return [each for each, passes in zip(columns, passed, strict=True) if passes]

        few = f"a count would be under {cells.min_rows}"
        shown = yield from passing([_Column(self, *each) for each in features], noisy=False)
        names = [each.name for each in shown]
        notes = [f"{name} is not shown: {few}" for name, _ in features if name not in names]
        numeric = [each for each in shown if each.levels is None]
        usual = yield from without_outliers(
            cells, lambda: [each.own()[1] for each in numeric], len(numeric)
        )
        for each in compress(numeric, ~usual):
            shown.remove(each)
            notes.append(f"{each.name} is not shown: a value stands out from the rest")
        if by is None or by.name not in names:
            return shown, notes
        if len(by.levels or ()) > MOST_GROUPS:
            return shown, [*notes, f"{by.name} has over {MOST_GROUPS} groups, too many to show"]
        others = [replace(each, by=by) for each in shown if each.name != by.name]

        def lacking() -> np.ndarray:
            return np.array([len(self.rows) - len(each.own()[1]) for each in others], float)

        # Tables by one column after another would describe the one row that lacks a value.
        common = yield from cells.approved(lacking, np.arange(len(others)), "lacking", noisy=False)
        notes += [
            f"{each.name} is not shown by {by.name}: under {cells.min_rows} rows lack it"
            for each in compress(others, ~common)
        ]
        others = list(compress(others, common))
        split = {each.name: each for each in (yield from passing(others, noisy=True))}
        notes += [
            f"{each.name} is not shown by {by.name}: a count could be too small"
            for each in others
            if each.name not in split
        ]
        return [split.get(each.name, each) for each in shown], notes

    def _sites(
        self, columns: Sequence[_Column], sites: Sequence[str] | None, cells: GuardedCounts
    ) -> Procedure[Figures]:
        """Each fills its own row. Quartiles are values of single rows, so need the guard off."""
        if not sites:
            return {}
        columns, exact = [replace(each, by=None) for each in columns], cells.min_rows == 1
        sizes = [1, *(c.sums_size + (c.levels is None) * (1 + len(SHARES)) for c in columns)]

        def sums(column: _Column) -> np.ndarray:
            if column.levels is not None:
                return column.sums()
            first, values = column.sums(), column.own()[1]
            cuts = np.quantile(values, SHARES) if exact and len(values) else np.zeros(len(SHARES))
            return _joined([first, column.squares(_means(first[None])), cuts])

        def own() -> np.ndarray:
            table = np.zeros((len(sites), sum(sizes)))
            for at in {*level_positions([f"site {self.disclosure.site}"], sites)} - {-1}:
                table[at] = _joined([np.array([len(self.rows)]), *map(sums, columns)])
            return table

        views = {}
        for site, row in zip(sites, (yield Request((len(sites), sum(sizes)), own)), strict=True):
            figures = {}
            for column, part in zip(columns, _parts(row, sizes)[1:], strict=False):
                first, rest = np.split(part, [column.sums_size])
                figures[column] = column.figures(row[0], first[None], rest[:1])
                if exact and "mean" in figures[column]:
                    figures[column]["quartiles"] = rest[1:].tolist()
            views[site.removeprefix("site ")] = _view(row[0], figures)
        return views


def _means(sums: np.ndarray) -> np.ndarray:
    return np.asarray(sums[:, 1] / np.maximum(sums[:, 0], 1))


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *parts])


def _parts(total: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return np.split(total, np.cumsum(sizes, dtype=int))[:-1]


def _view(rows: float, figures: dict[_Column, Figures]) -> Figures:
    return {"rows": round(rows), "columns": {column.name: each for column, each in figures.items()}}


class DescriptiveTable(DescriptiveModel):
    cross_products = False

    def asks(self, schema: Schema) -> Schema:
        """An outcome is one more column, and a formula only names columns."""
        named, formula = schema.features, schema.derivation.formula
        if formula:
            inputs = schema.knowing(where=None).derivation.inputs
            named = None if formula.has_dot else inputs
        by = (self.by,) if self.by else ()
        return schema.knowing(
            incomplete=True,
            **dict.fromkeys(("target", "formula", "event")),
            features=named and (*filter(None, [schema.target]), *named, *by),
            categorical=(*(schema.categorical or ()), *by),
        )

    def check(self, schema: Schema, rows: Rows) -> None:
        super().check(schema, rows)
        if self.by and key(self.by) not in map(key, rows.features):
            raise BaygoError(f"--by needs a column other than --site; {self.by} is shown by site")
        if reason := too_large([Shape.of(rows)]):
            raise BaygoError(reason)

    def on(self, schema: Schema, disclosure: Disclosure) -> Describe:
        return Describe(replace(schema.no_rows(), target=None), disclosure, self.by)
