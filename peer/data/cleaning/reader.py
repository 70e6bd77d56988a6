"""Reading the cells of some columns from every table, and converting them once they have a kind."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from peer.data.cleaning import levels
from peer.data.cleaning.marks import marks_of, without_marks
from peer.data.columns import Columns
from peer.data.formats.cells import MAX_LEVELS, Cells, Table
from peer.data.formats.parallel import read_all
from peer.data.rows import Column, Labels, Term
from peer.data.spelling import merge_notes
from peer.data.values import NO_NUMBER, key, quoted, readings
from peer.errors import BaygoError


@dataclass
class Typed:
    """One table's columns, with its missing values still in: NaN, or the code -1."""

    count: int
    blank: np.ndarray | None
    values: dict[str, Column] = field(default_factory=dict)
    site: Labels | None = None
    codings: dict[str, str] = field(default_factory=dict)  # as in `Site`
    # Where `values` are derived: the rows not asked for, by reason; the rows lost for want of each
    # of the table's own columns; and the terms, as in `Rows`.
    excluded: dict[str, np.ndarray] = field(default_factory=dict)
    lacking: dict[str, np.ndarray] | None = None
    terms: tuple[Term, ...] = ()

    @property
    def asked_for(self) -> np.ndarray:
        """Which rows are neither blank nor excluded."""
        rows = np.ones(self.count, dtype=bool) if self.blank is None else ~self.blank
        for each in self.excluded.values():
            rows &= ~each
        return rows


class CellReader:
    """Holds the cells of every table, and lets go of each column once it is converted.

    An `optional` column that a table lacks is empty there.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        columns: Columns,
        wanted: Sequence[str],
        optional: Collection[str],
        as_text: Collection[str],
    ) -> None:
        self._tables, self._columns = tables, columns
        self._cells: dict[str, list[Cells | np.ndarray]] = {name: [] for name in wanted}
        # With the marks still among them.
        self.words: dict[str, set[str]] = {name: set() for name in wanted}
        self.typed: list[Typed] = []
        names = dict.fromkeys([*wanted, *filter(None, [columns.site])])
        # Every header is checked before any rows are read.
        found = [
            {name: table.find(name) if name in optional else table.position(name) for name in names}
            for table in tables
        ]
        requests = [
            {at: key(name) in as_text for name, at in each.items() if at is not None} or {0: False}
            for each in found
        ]
        sheets = read_all(tables, requests)
        for table, positions in zip(tables, found, strict=True):
            sheet = sheets.pop(0)
            self.typed.append(typed := Typed(sheet.count, sheet.blank))
            for name, at in positions.items():
                cells = Cells(None) if at is None else sheet.cells[at]
                if name == columns.site:
                    typed.site = _labels(table, typed, name, cells, levels.site_level)
                if name in self._cells:
                    self._cells[name].append(self._without_marks(table, name, cells))

    def cells(self, name: str) -> list[Cells]:
        return [each for each in self._cells[name] if isinstance(each, Cells)]

    def convert_labels(self, name: str, level_of: levels.LevelOf) -> list[str]:
        """Returns a note on the spellings that were merged."""
        words: set[str] = set()
        for table, typed, cells in zip(
            self._tables, self.typed, self._cells.pop(name), strict=True
        ):
            if isinstance(cells, Cells) and cells.numbers is not None:
                cells = self._without_marks(table, name, cells.as_text())
            typed.values[name] = _labels(table, typed, name, cells, level_of)
            words.update(cells.words if isinstance(cells, Cells) else ())
        return merge_notes(name, levels.spellings_of(words, level_of))

    def convert_numbers(self, name: str) -> None:
        for table, typed, cells in zip(
            self._tables, self.typed, self._cells.pop(name), strict=True
        ):
            if isinstance(cells, Cells):
                _refuse_words(table, typed, name, cells, self._columns.settled)
                cells = np.full(typed.count, np.nan) if cells.numbers is None else cells.numbers
            elif name in (self._columns.target, *self._columns.roles.values()):
                raise _not_one_value(table, name, cells)
            elif cells.dtype.kind == "f" and np.isinf(cells).any():
                raise BaygoError(f"{table.name}: {quoted(name)} holds an infinite value.")
            typed.values[name] = cells
            if cells.shape[1:] != (first := np.shape(np.asarray(self.typed[0].values[name]))[1:]):
                raise BaygoError(
                    f"{table.name}: each row of {quoted(name)} has the shape {cells.shape[1:]}, "
                    f"but {first} in {self._tables[0].name}."
                )

    def _without_marks(
        self, table: Table, name: str, cells: Cells | np.ndarray
    ) -> Cells | np.ndarray:
        if not isinstance(cells, Cells):
            return cells
        if not table.has_nulls:
            self.words[name].update(cells.words)
        return without_marks(cells, marks_of(name, self._columns.missing, table.has_nulls))


def _labels(
    table: Table, typed: Typed, name: str, cells: Cells | np.ndarray, level_of: levels.LevelOf
) -> Labels:
    if not isinstance(cells, Cells):
        raise _not_one_value(table, name, cells)
    if (
        cells.overflowed
        or len((found := levels.to_labels(cells, typed.count, level_of)).levels) > MAX_LEVELS
    ):
        raise BaygoError(
            f"{table.name}: column {quoted(name)} has more different values than the "
            f"limit of {MAX_LEVELS:,}."
        )
    return found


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
        return (
            f"{quoted(word)} has another decimal mark than the rest of the file, or than "
            "--decimal. Use one mark, and name it with --decimal"
        )
    advice = (
        ""
        if settled
        else " If the column is not numeric, name it in --categorical or leave it out."
    )
    return (
        f"{quoted(word)} is not a finite number. Correct it, or empty it if unknown, "
        f"or list it under --missing.{advice}"
    )
