"""Small tables that describe a network, such as edges or hypotheses, read as text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product
from pathlib import Path

import numpy as np

from peer.data.columns import Columns
from peer.data.formats.cells import Cells, CellsBuilder
from peer.data.formats.decimals import decimal_mark
from peer.data.formats.delimited import TextTable
from peer.data.formats.opening import open_table
from peer.data.formats.totals import refuse_totals
from peer.data.values import parse_number, quoted, readings, tidy
from peer.errors import BaygoError

_ID_COLUMNS = ("site", "agent", "id", "name", "station", "location")
_REMARKS = ("comment", "comments", "description", "note", "notes", "remark", "remarks")


def read_text_table(path: str | Path, expected: Sequence[str] = ()) -> list[dict[str, str]]:
    """A small table's rows as trimmed text, with any decimal commas turned into points.

    The `expected` columns must be there, in any letter case, and be filled in every row. They have
    that spelling as keys. A column of remarks is passed over.
    """
    table = open_table(path, Columns(features=tuple(expected)), str(path))
    names = {table.position(name): name for name in (*filter(None, table.header), *expected)}
    sheet = table.read(dict.fromkeys(names, True))
    texts = {}
    for position, name in names.items():
        cells = sheet.cells[position]
        if not isinstance(cells, Cells) or cells.overflowed:
            raise BaygoError(f"{table.name}: column {quoted(name)} is too large for a side table.")
        words = [*map(tidy, cells.words), ""]
        codes = [-1] * sheet.count if cells.codes is None else cells.codes.tolist()
        if name.casefold() not in _REMARKS or any(map(readings, words)):
            texts[name] = [words[code] for code in codes]
    if isinstance(table, TextTable) and sheet.count:
        mark = table.mark or decimal_mark(chain(*texts.values()), table.point_is_usual)
        last = next((r for r in [*zip(*texts.values(), strict=True)][::-1] if any(r)), ())
        parsed = {at: _as_numbers(each, mark) for at, each in enumerate(texts.values())}
        refuse_totals(replace(sheet, cells=parsed), table.layout.separator.join(last), table.name)
        texts = {name: [_with_point(text, mark) for text in each] for name, each in texts.items()}
    rows = [dict(zip(texts, r, strict=True)) for r in zip(*texts.values(), strict=True) if any(r)]
    if not rows:
        raise BaygoError(f"{table.name} has no rows below its column names.")
    for row, name in product(rows, expected):
        if not row[name]:
            content = quoted(",".join(row.values()))
            raise BaygoError(f"{table.name}: the row {content} has no {name}.")
    return rows


def number(text: str, where: str) -> float:
    """The finite number in a cell of `read_text_table`. A complaint starts with `where`."""
    if len(readings(text)) == 2 and "," in text:
        raise BaygoError(f"{where}: {quoted(text)} is ambiguous. Write it with a decimal point.")
    for mark in ".,":
        if (value := parse_number(text, mark)) is not None:
            return value
    raise BaygoError(f"{where}: {quoted(text)} is not a number.")


def _as_numbers(texts: Sequence[str], mark: str | None) -> Cells | np.ndarray:
    builder = CellsBuilder(False, mark)
    builder.add(np.array(texts, dtype=object))
    return builder.finish()


def _with_point(text: str, mark: str | None) -> str:
    if "," not in text and (mark != "," or "." not in text):
        return text
    value = parse_number(text, mark)
    return text if value is None else repr(value)


@dataclass(frozen=True)
class SiteTables:
    """Reads tables that say something about each of the sites `ids`."""

    ids: Sequence[str]
    site_column: str | None = None

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {name.casefold(): name for name in self.ids} | {name: name for name in self.ids}

    def member(self, text: str) -> str | None:
        return self._spellings.get(text) or self._spellings.get(text.casefold())

    def rows_by_site(self, path: Path) -> dict[str, list[dict[str, str]]]:
        """Each site's rows, with headers in lower case. Other sites' rows are passed over."""
        rows = [{n.casefold(): text for n, text in row.items()} for row in read_text_table(path)]
        columns = [n for n in ((self.site_column or "").casefold(), *_ID_COLUMNS) if n in rows[0]]
        if not columns:
            raise BaygoError(f"{path} needs rows, and a column `site` with the agents' ids")
        column = max(
            columns, key=lambda name: len({self.member(row[name]) for row in rows} - {None})
        )
        found: dict[str, list[dict[str, str]]] = {name: [] for name in self.ids}
        for row in rows:
            if member := self.member(row.pop(column)):
                found[member].append(row)
        if lacking := [name for name, own in found.items() if not own]:
            raise BaygoError(
                f"{path} has no row for {', '.join(lacking)[:300]}. The agents' ids come from "
                "--site, --agents or the names of the data files"
            )
        return found

    def row_by_site(self, path: Path) -> dict[str, dict[str, str]]:
        return only_rows(self.rows_by_site(path), path)


def only_rows(found: dict[str, list[dict[str, str]]], path: Path) -> dict[str, dict[str, str]]:
    for name, rows in found.items():
        if any(row != rows[0] for row in rows):
            raise BaygoError(f"{path} has {len(rows)} different rows for {name}")
    return {name: rows[0] for name, rows in found.items()}
