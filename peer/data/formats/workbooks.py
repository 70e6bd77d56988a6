"""Excel and OpenDocument workbooks. A sheet is read as the CSV file that it could be saved as."""

from __future__ import annotations

import io
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from peer.data.columns import Columns
from peer.data.formats import sheets
from peer.data.formats.delimited import TextTable, open_text
from peer.data.formats.files import reading
from peer.data.formats.layout import expected_names
from peer.data.values import key, quoted
from peer.errors import BaygoError


def open_workbook(path: Path, sheet: str | None, name: str, columns: Columns) -> TextTable:
    """The sheet of that name, or else the one visible sheet that has the columns."""
    found = list(_sheets(path, name, columns.decimal or "."))
    columns = replace(columns, encoding=None, growing=False)
    tables: dict[str, TextTable] = {}
    errors = []
    for title, visible, text in found:
        if visible if sheet is None else key(title) == key(sheet):
            try:
                table = open_text(partial(io.BytesIO, text), name, columns, ",")
                tables[title] = replace(table, finds_mark=False)
            except BaygoError as error:
                errors.append(error)
    if not tables:
        titles = ", ".join(quoted(title) for title, _, _ in found[:30]) or "none"
        absent = BaygoError(f"{name} has no such sheet. Its sheets that hold something: {titles}.")
        raise errors[0] if errors else absent if sheet else BaygoError(f"{name} is empty.")
    wanted = set(map(key, expected_names(columns)))
    matches = {title: len(wanted & set(map(key, each.header))) for title, each in tables.items()}
    best = [title for title in tables if matches[title] == max(matches.values())]
    if len(best) > 1:
        raise BaygoError(
            f"{name} has several sheets that could be meant: {', '.join(map(quoted, best[:30]))}. "
            f"Name one as if it were a file in a folder: {quoted(f'{path.name}/{best[0]}')}."
        )
    table = tables[best[0]]
    if sheet is None and len(found) > 1:
        table.notes += (f"{name}: only the sheet {quoted(best[0])} is read.",)
    return table


def _sheets(path: Path, name: str, mark: str) -> Iterator[tuple[str, bool, bytes]]:
    """Each sheet's name, whether it is visible, and its cells as CSV."""
    command = [sys.executable, "-P", sheets.__file__, mark]
    with reading(name), path.open("rb") as file:
        done = subprocess.run(command, stdin=file, capture_output=True, check=False)
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if done.returncode < 0 or "MemoryError" in last:
            raise BaygoError(
                f"{name} unpacks to more than the free memory, or than the limit of "
                f"{sheets.MAX_BYTES >> 30} GiB for a workbook. Save the table as CSV."
            )
        cause = last.partition(": ")[2][:200]
        raise BaygoError(f"{name} cannot be read as a workbook: {cause}. Save the table as CSV.")
    printed = io.BytesIO(done.stdout)
    while heading := printed.readline():
        title, visible, size = json.loads(heading)
        yield title, visible, printed.read(size)
