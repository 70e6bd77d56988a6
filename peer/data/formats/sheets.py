"""A program that prints a workbook's sheets as CSV: `python sheets.py MARK < WORKBOOK`.

It has a process of its own, with a cap on its memory, because a small workbook can unpack to any
size, and calamine aborts the process when it cannot allocate. Each sheet is a line of JSON with
its name, whether it is visible and its length in bytes, and then those bytes.
"""

from __future__ import annotations

import csv
import io
import json
import resource
import sys
from contextlib import suppress

MAX_BYTES = 4 << 30


def main(mark: str) -> None:
    from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

    def text(cell: object) -> object:
        if isinstance(cell, float):
            return repr(cell).removesuffix(".0").replace(".", mark)
        return cell.value if isinstance(cell, CellError) else cell

    book = CalamineWorkbook.from_filelike(sys.stdin.buffer)
    printed = 0
    for about in book.sheets_metadata:
        if about.typ != SheetTypeEnum.WorkSheet:
            continue
        sheet = book.get_sheet_by_name(about.name, load_merged_cells=False)
        if not sheet.height:
            continue
        lines = io.StringIO()
        rows = sheet.iter_rows(preserve_errors=True)
        csv.writer(lines).writerows(map(text, row) for row in rows)
        content = lines.getvalue().encode()
        if (printed := printed + len(content)) > MAX_BYTES // 4:
            raise MemoryError
        heading = [about.name, about.visible == SheetVisibleEnum.Visible, len(content)]
        sys.stdout.buffer.writelines([json.dumps(heading).encode(), b"\n", content])


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The cap is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    main(sys.argv[1])
