"""From tables to typed columns: the one path that every source takes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from peer.data.cleaning import levels
from peer.data.cleaning.kinds import Kind, infer, is_yes_no
from peer.data.columns import Columns
from peer.data.formats.cells import MAX_LEVELS, Cells, Table, listing
from peer.data.rows import Column, Labels
from peer.data.values import NO_NUMBER, key, quoted, readings
from peer.errors import BaygoError


@dataclass
class Typed:
    """One table's columns, with its missing values still in: NaN, or the code -1."""

    count: int
    blank: np.ndarray | None
    values: dict[str, Column] = field(default_factory=dict)
    site: Labels | None = None


def clean(tables: Sequence[Table], asked: Columns) -> tuple[list[Typed], Columns, list[str]]:
    """The tables' typed columns, the settled `Columns`, and notes on the columns dropped."""
    columns, optional = _resolve(tables, asked)
    wanted = _distinct([columns.target, *(columns.features or ()), *columns.extra])
    declared = _declared(tables, columns)
    reader = _Reader(tables, wanted, optional, declared, columns.site)
    pinned = {key(name) for name in columns.yes_no}
    kinds: dict[str, Kind] = {}
    notes = [
        f"{table.name}: column {position + 1} has no name, so it is not a feature."
        for table in (tables if optional else ())
        for position, name in enumerate(table.header)
        if not name and any(table.header[position:])
    ]
    for name in wanted:
        cells = [each for each in reader.cells(name) if isinstance(each, Cells)]
        if key(name) in declared:
            answers = key(name) in pinned or (not columns.settled and is_yes_no(cells))
            kind = Kind.YES_NO if answers else Kind.LABELS
        elif columns.settled or not cells:
            kind = Kind.NUMBERS
        else:
            kind = infer(name, cells, name not in optional, name == columns.target)
        if kind in (Kind.NUMBERS, Kind.LABELS, Kind.YES_NO):
            kinds[name] = kind
        elif name in optional:
            notes.append(f"Column {quoted(name)} {kind.value}, so it is not a feature.")
        else:
            raise BaygoError(
                f"{tables[0].name}: column {quoted(name)} {kind.value}. Leave it out, turn it into "
                f"numbers, or, for up to {MAX_LEVELS:,} categories, name it in --categorical."
            )
    if optional and not optional & kinds.keys():
        notes.append("No column is left as a feature.")
    reader.convert(kinds, columns)
    settled = replace(
        columns,
        features=tuple(name for name in columns.features or () if name in kinds),
        categorical=tuple(name for name, kind in kinds.items() if kind is not Kind.NUMBERS),
        yes_no=tuple(name for name, kind in kinds.items() if kind is Kind.YES_NO),
        settled=True,
    )
    return reader.typed, settled, notes


def _resolve(tables: Sequence[Table], asked: Columns) -> tuple[Columns, set[str]]:
    """One spelling for each column, and which features are there only by default."""
    first = tables[0]
    spellings: dict[str, str] = {}

    def spell(name: str) -> str:
        name = name if asked.settled else first.aliases.get(key(name), name.strip())
        return spellings.setdefault(key(name), name)

    target = None if asked.target is None else spell(asked.target)
    features = asked.features if asked.features is not None else first.usual_features
    optional: set[str] = set()
    if features is None:
        taken = {key(spell(name)) for name in (target, asked.site) if name is not None}
        others = [name for table in tables for name in table.header if name]
        features = tuple(spell(name) for name in others if key(name) not in taken)
        optional = set(features) - {spell(name) for name in asked.extra}
    features = tuple(_distinct(map(spell, features)))
    if target in features:
        raise BaygoError(f"{quoted(target or '')} is the target, so it cannot be a feature too.")
    site = None if asked.site is None else spell(asked.site)
    extra = tuple(_distinct(map(spell, asked.extra)))
    return replace(asked, target=target, features=features, site=site, extra=extra), optional


def _declared(tables: Sequence[Table], columns: Columns) -> set[str]:
    """The keys of the columns that are categorical whatever they hold."""
    names = [*(columns.categorical or ()), *columns.yes_no]
    if not columns.settled:
        for name in names:
            if all(table.find(name) is None for table in tables):
                tables[0].position(name)
        names += [name for table in tables for name in table.categorical]
        if columns.target and tables[0].is_categorical_target(columns.target):
            names.append(columns.target)
    return {key(name) for name in (*names, columns.site) if name is not None}


def _distinct(names: Iterable[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name is not None]


def require_target(table: Table, columns: Columns) -> Columns:
    if columns.target is not None:
        return columns
    if table.usual_target is None:
        raise BaygoError(
            f"Say which column of {table.name} to predict, with --target. {listing(table.header)}"
        )
    return replace(columns, target=table.usual_target)


class _Reader:
    """Holds the cells of every table, and lets go of each column once it is converted."""

    def __init__(
        self,
        tables: Sequence[Table],
        wanted: Sequence[str],
        optional: set[str],
        as_text: set[str],
        site: str | None,
    ) -> None:
        self._tables = tables
        self._cells: list[dict[str, Cells | np.ndarray]] = []
        self.typed: list[Typed] = []
        names = _distinct([*wanted, site])
        # Every header is checked before any rows are read.
        found = [
            {name: table.find(name) if name in optional else table.position(name) for name in names}
            for table in tables
        ]
        for table, positions in zip(tables, found, strict=True):
            present = {name: at for name, at in positions.items() if at is not None}
            request = {at: key(name) in as_text for name, at in present.items()}
            sheet = table.read(request or {0: False})
            self._cells.append({name: sheet.cells[at] for name, at in present.items()})
            self.typed.append(Typed(sheet.count, sheet.blank))

    def cells(self, name: str) -> list[Cells | np.ndarray]:
        return [cells[name] for cells in self._cells if name in cells]

    def convert(self, kinds: dict[str, Kind], columns: Columns) -> None:
        for table in self._tables:
            for name in kinds:
                table.position(name)
        if columns.site is not None:
            sites = self._labels(columns.site, levels.site_level)
            for typed, site in zip(self.typed, sites, strict=True):
                typed.site = site
        self._read_again_as_text([name for name in kinds if kinds[name] is not Kind.NUMBERS])
        for name, kind in kinds.items():
            converted: Sequence[Column]
            if kind is Kind.NUMBERS:
                converted = self._numeric(name, columns)
            else:
                level_of = levels.yes_no_level if kind is Kind.YES_NO else levels.plain_level
                converted = self._labels(name, level_of)
            for number, cells in enumerate(self._cells):
                self.typed[number].values[name] = converted[number]
                del cells[name]

    def _read_again_as_text(self, names: Sequence[str]) -> None:
        """Labels such as 007 were taken for numbers before the column's kind was known."""
        for table, cells in zip(self._tables, self._cells, strict=True):
            mixed = {
                name: table.position(name)
                for name in names
                if isinstance(each := cells[name], Cells) and each.number_count
            }
            if mixed:
                sheet = table.read(dict.fromkeys(mixed.values(), True))
                cells.update({name: sheet.cells[at] for name, at in mixed.items()})

    def _labels(self, name: str, level_of: levels.LevelOf) -> list[Labels]:
        sites = []
        for table, cells in zip(self._tables, self.cells(name), strict=True):
            if not isinstance(cells, Cells):
                raise _not_one_value(table, name, cells)
            sites.append(cells)
        labels = levels.to_labels(sites, [typed.count for typed in self.typed], level_of)
        for table, cells, column in zip(self._tables, sites, labels, strict=True):
            if cells.overflowed or len(column.levels) > MAX_LEVELS:
                raise BaygoError(
                    f"{table.name}: column {quoted(name)} has more different values than the "
                    f"limit of {MAX_LEVELS:,}."
                )
        return labels

    def _numeric(self, name: str, columns: Columns) -> list[np.ndarray]:
        arrays: list[np.ndarray] = []
        for table, typed, cells in zip(self._tables, self.typed, self.cells(name), strict=True):
            if isinstance(cells, Cells):
                _refuse_words(table, typed, name, cells, columns.settled)
                cells = np.full(typed.count, np.nan) if cells.numbers is None else cells.numbers
            elif name == columns.target:
                raise _not_one_value(table, name, cells)
            elif cells.dtype.kind == "f" and np.isinf(cells).any():
                raise BaygoError(f"{table.name}: {quoted(name)} holds an infinite value.")
            if arrays and cells.shape[1:] != arrays[0].shape[1:]:
                raise BaygoError(
                    f"{table.name}: each row of {quoted(name)} has the shape {cells.shape[1:]}, "
                    f"but {arrays[0].shape[1:]} in {self._tables[0].name}."
                )
            arrays.append(cells)
        return arrays


def _not_one_value(table: Table, name: str, array: np.ndarray) -> BaygoError:
    return BaygoError(
        f"{table.name}: {quoted(name)} must have one value a row, not the shape {array.shape[1:]}."
    )


def _refuse_words(table: Table, typed: Typed, name: str, cells: Cells, settled: bool) -> None:
    stray = [code for code, word in enumerate(cells.words) if key(word) not in NO_NUMBER]
    if not stray or cells.codes is None:
        return
    row = int(np.argmax(np.isin(cells.codes, stray)))
    word = cells.words[cells.codes[row]]
    where = f"{table.name}, row {table.rows_before + row + 1}"
    if typed.site is not None and typed.site.codes[row] >= 0:
        where += f" (site {typed.site.levels[typed.site.codes[row]]})"
    raise BaygoError(f"{where}, column {quoted(name)}: {_why_no_number(word, settled)}")


def _why_no_number(word: str, settled: bool) -> str:
    values = sorted(readings(word))
    if len(values) == 2:
        return (
            f"{quoted(word)} could be {values[0]:g} or {values[1]:g}. Say which decimal mark the "
            "file uses, with --decimal . or --decimal ,"
        )
    if values:
        return f"{quoted(word)} has another decimal mark than the rest of the file. Use one mark."
    advice = (
        ""
        if settled
        else " If the column is not numeric, name it in --categorical or leave it out."
    )
    return f"{quoted(word)} is not a finite number. Correct it, or empty it if unknown.{advice}"
