"""Small tables that describe a network, such as edges or hypotheses, read as text."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from pathlib import Path

from peer.data.columns import Columns
from peer.data.formats.cells import Cells
from peer.data.formats.delimited import TextTable
from peer.data.formats.opening import open_table
from peer.data.values import parse_number, quoted, readings, tidy
from peer.errors import BaygoError

_REMARKS = ("comment", "comments", "description", "note", "notes", "remark", "remarks")


def read_text_table(path: str | Path, expected: Sequence[str] = ()) -> list[dict[str, str]]:
    """A small table's rows as trimmed text, with any decimal commas turned into points.

    The `expected` columns must be there, in any letter case, and be filled in every row. They have
    that spelling as keys. A column of remarks is passed over.
    """
    table = open_table(path, Columns(features=tuple(expected)), str(path))
    names = {table.position(name): name for name in (*filter(None, table.header), *expected)}
    # Only as numbers do a row of totals and the decimal mark show.
    table.read({at: name.casefold() in _REMARKS for at, name in names.items()})
    sheet = table.read(dict.fromkeys(names, True))
    mark = table.mark if isinstance(table, TextTable) else None
    texts = {}
    for position, name in names.items():
        cells = sheet.cells[position]
        if not isinstance(cells, Cells) or cells.overflowed:
            raise BaygoError(f"{table.name}: column {quoted(name)} is too large for a side table.")
        words = [*(_with_point(tidy(word), mark) for word in cells.words), ""]
        codes = [-1] * sheet.count if cells.codes is None else cells.codes.tolist()
        if name.casefold() not in _REMARKS or any(map(readings, words)):
            texts[name] = [words[code] for code in codes]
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


def _with_point(text: str, mark: str | None) -> str:
    if "," not in text and (mark != "," or "." not in text):
        return text
    value = parse_number(text, mark)
    return text if value is None else repr(value)
