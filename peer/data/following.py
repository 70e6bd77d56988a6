"""Following a table that another program appends to, and that may be rotated or rewritten."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from peer.data.columns import Columns
from peer.data.fingerprints import Fingerprint, row_hashes
from peer.data.formats.delimited import BLOCK_BYTES, TextTable, open_text, sample
from peer.data.formats.files import GZIP, OLD_EXCEL, PARQUET, ZIP, codec_of, enough_memory
from peer.data.formats.layout import Layout, expected_names
from peer.data.rotation import OpenFile, common_runs, is_rotation_of, neighbours_of
from peer.data.rows import Rows
from peer.data.sources import own_rows
from peer.errors import BaygoError

# The rows at each end of a file by which an edited copy is told from a new file.
_SAMPLE_ROWS = 64
_MOST_FINISHED = 64
_OPENING_BYTES = 8192


class Rewritten(BaygoError):
    """The file has some of the rows that were taken from it, but not all as they were."""


@dataclass(frozen=True)
class Cursor:
    """How far the files have been read. It is stored in one transaction with the rows."""

    file: int = 0  # the number of the file, from 1
    layout: Layout | None = None
    mark: str | None = None
    undecided: tuple[str, ...] = ()
    offset: int = 0  # 0 until the file has had rows
    checksum: int = 0  # of the bytes before `offset`
    witness: int = 0
    lines: int = 0
    taken: Fingerprint = field(default_factory=Fingerprint)
    left_out: Mapping[str, int] = field(default_factory=dict)
    first: tuple[int, ...] = ()  # hashes of rows
    last: tuple[int, ...] = ()
    stuck: bool = False  # at a bad row
    since: int | None = None  # rotated files that were last changed before this time are not read
    finished: tuple[tuple[int, int], ...] = ()  # the offsets and witnesses of earlier files
    note: str | None = None  # rows may have been missed
    problem: str | None = None  # rows were missed

    @classmethod
    def from_json(cls, keys: Mapping[str, Any]) -> Cursor:
        """The inverse of `asdict` and JSON."""
        cursor = cls(**_with_tuples(keys))
        layout = keys["layout"] and Layout(**_with_tuples(keys["layout"]))
        return replace(cursor, layout=layout, taken=Fingerprint(*cursor.taken))

    def rewound(self) -> Cursor:
        """At the top of a file."""
        kept = "file", "layout", "mark", "since", "finished", "note", "problem"
        return Cursor(**{name: getattr(self, name) for name in kept})


@dataclass(frozen=True)
class Progress:
    cursor: Cursor
    rows: Rows | None = None
    left_out: Mapping[str, int] = field(default_factory=dict)


class Follower:
    """Reads each complete line once, a block at a time. The caller keeps the cursor."""

    def __init__(
        self, path: str | Path, columns: Columns, site: str, check: Callable[[Rows], None]
    ) -> None:
        self.path, self.name = Path(os.path.expanduser(path)), str(path)
        self._columns, self._site = replace(columns, extra=(), growing=True), site
        self._check = check
        self._held: OpenFile | None = None  # the file that the cursor was last found in
        self._at_path = False
        self._last: tuple[object, BaygoError | None] = None, None

    @enough_memory()
    def poll(self, cursor: Cursor) -> Progress | None:
        """What follows `cursor`, or None if nothing does. Raises BaygoError if it cannot go on."""
        if (state := (cursor, self._signature())) == self._last[0]:
            if error := self._last[1]:
                raise error.with_traceback(None)
            return None
        try:
            progress = self._advance(cursor)
        except BaygoError as error:
            self._last = state, error
            raise
        self._last = None if progress else state, None
        return progress

    def recheck(self) -> None:
        """Makes the next poll compare all that has been read, as the first one does."""
        if self._at_path:
            self._held, self._last = None, (None, None)

    def skip(self, cursor: Cursor, known: Collection[Fingerprint]) -> tuple[Progress, bool]:
        """Past the rows in `known` if the file begins with them, as the flag says, or else all."""
        end = self._from_now(replace(cursor.rewound(), file=cursor.file + 1))
        if self.path.exists():
            for each in self._read_all(OpenFile(self.path, self.name), end):
                if found := _after(known, end, each):
                    return found, True
                end = each.cursor
        return Progress(end), False

    def _signature(self) -> list[tuple[int, ...]]:
        found = [self._held.stat()] if self._held else []
        with suppress(OSError):
            found.append(self.path.stat())
        if not self._at_path:
            found += self._candidates().values()
        return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]

    def _candidates(self) -> dict[Path, os.stat_result]:
        others = neighbours_of(self.path).items()
        return {path: each for path, each in others if path.name.startswith(self.path.stem)}

    def _from_now(self, cursor: Cursor) -> Cursor:
        """With the files that have been rotated so far counted as read."""
        since, finished = 0, []
        for path, status in list(self._rotated().items())[-_MOST_FINISHED:]:
            since = status.st_mtime_ns
            with suppress(BaygoError):
                finished.append((_OPENING_BYTES, OpenFile(path, "").witness(_OPENING_BYTES)))
        return replace(cursor, since=since, finished=tuple(finished))

    def _rotated(self) -> dict[Path, os.stat_result]:
        others = self._candidates().items()
        return {path: each for path, each in others if is_rotation_of(self.path, path)}

    def _advance(self, cursor: Cursor) -> Progress | None:
        self._at_path, live = False, None
        if cursor.since is None or self.path.exists():
            live = OpenFile(self.path, self.name)
            if live.magic.startswith((GZIP, PARQUET, ZIP, OLD_EXCEL)):
                raise BaygoError(f"{self.name} cannot be followed: only plain CSV or TSV text can.")
        if cursor.since is None:
            return Progress(self._from_now(cursor))
        if live and self._continues(live, cursor):
            self._at_path = True
            return self._read_on(live, cursor)
        if live and (resumed := self._resume_in_copy(live, cursor)):
            return resumed if resumed.rows is not None else None
        # A writer may go on with a renamed file, so that is left only when a newer one has rows.
        old = self._moved(cursor)
        if old and (tail := self._read_on(old, cursor)):
            return tail
        for file in (*self._unread(cursor), *filter(None, [live])):
            if first := self._read(file, self._next_file(cursor, old)):
                self._held = file
                return first
        return None

    def _continues(self, file: OpenFile, cursor: Cursor) -> bool:
        """Whether the file begins with the bytes that have been read."""
        if not cursor.offset or file.witness(cursor.offset) != cursor.witness:
            return False
        known = self._held is not None and os.path.samestat(self._held.stat(), file.stat())
        if not known and file.checksum(0, cursor.offset) != cursor.checksum:
            return False
        self._held = file
        return True

    def _moved(self, cursor: Cursor) -> OpenFile | None:
        """The file that was being read, under its new name, or else without one."""
        for path in reversed(self._candidates()):
            with suppress(BaygoError):
                if self._continues(file := OpenFile(path, str(path)), cursor):
                    return file
        return self._held if self._held and self._continues(self._held, cursor) else None

    def _unread(self, cursor: Cursor) -> Iterator[OpenFile]:
        """Files that were begun and rotated away between two looks."""
        read = [*cursor.finished, (cursor.offset, cursor.witness)]
        for path, status in self._rotated().items():
            if status.st_mtime_ns >= (cursor.since or 0):
                file = OpenFile(path, str(path))
                if not any(end and file.witness(end) == witness for end, witness in read):
                    with suppress(Rewritten):  # a copy made before the last rows came
                        if self._resume_in_copy(file, cursor) is None:
                            yield file

    def _next_file(self, cursor: Cursor, old: OpenFile | None) -> Cursor:
        new = replace(cursor.rewound(), file=cursor.file + 1)
        if not cursor.offset:
            return new
        place = f"{self.name} was rotated after its row {cursor.lines:,}"
        if old is None and cursor.stuck:
            problem = (
                f"{place}, where reading was held up, so the rows after that are missing. Send "
                "them with `baygo add-rows` if you have them; `baygo replace-rows` clears this"
            )
            new = replace(new, problem=problem)
        elif old is None:
            new = replace(new, note=f"{place}, and the old file is gone: any later rows are missed")
        elif any(block.strip(b"\0 \t\r\n") for block in old.blocks(cursor.offset, 1 << 62)):
            new = replace(new, note=f"{place}; the next had no line end, and is not counted")
        finished = *cursor.finished, (cursor.offset, cursor.witness)
        return replace(new, finished=finished[-_MOST_FINISHED:])

    def _resume_in_copy(self, file: OpenFile, cursor: Cursor) -> Progress | None:
        """Goes on in a file that has the rows taken, in other bytes. None for a new file.

        There are no rows in the answer while the file may be a copy that is still being written.
        """
        if not cursor.taken.rows:
            return None
        before, has_first, has_last = cursor.rewound(), False, False
        for each in self._read_all(file, before):
            if found := _after([cursor.taken], before, each):
                self._held = file
                fresh = Counter(each.cursor.left_out) - Counter(cursor.left_out)
                return replace(found, left_out=fresh)
            assert each.rows is not None
            hashes = _short(row_hashes(each.rows))
            shares, end = common_runs(cursor.last, hashes)
            has_first, has_last = (
                has_first or common_runs(cursor.first, hashes)[0],
                has_last or shares,
            )
            if end is not None and not has_first:
                # Its oldest rows were cut off. It counts as another file, since it lacks them.
                self._held = file
                return Progress(replace(each.cursor, file=cursor.file + 1), each.rows[end:])
            before = each.cursor
        if has_first or has_last:
            raise Rewritten(
                f"{file.name} has changed in the {cursor.lines:,} rows that were read. Undo that, "
                "or run `baygo replace-rows` to use the file as it now is"
            )
        begun = before.first and before.first == cursor.first[: before.taken.rows]
        return Progress(cursor) if begun else None

    def _read_on(self, file: OpenFile, cursor: Cursor) -> Progress | None:
        try:
            progress = self._read(file, replace(cursor, stuck=False))
        except BaygoError:
            if cursor.stuck:
                raise
            return Progress(replace(cursor, stuck=True))
        # It may have been truncated meanwhile.
        if file.witness(cursor.offset) != cursor.witness:
            return Progress(cursor)
        return progress or (Progress(replace(cursor, stuck=False)) if cursor.stuck else None)

    def _read_all(self, file: OpenFile, cursor: Cursor) -> Iterator[Progress]:
        while progress := self._read(file, cursor):
            cursor = progress.cursor
            yield progress

    def _read(self, file: OpenFile, cursor: Cursor) -> Progress | None:
        """The next block of complete lines."""
        changed = file.stat().st_mtime_ns
        if (table := self._table(file, cursor)) is None:
            return None
        table.end = table.start + BLOCK_BYTES
        rows, left_out, columns, lines = own_rows(table, self._columns, self._site)
        if (end := table.end) == table.start or not (lines or cursor.offset):
            return None
        try:
            self._check(rows)
        except BaygoError as error:
            raise BaygoError(f"{file.name}, after row {cursor.lines:,}: {error}") from None
        self._columns, hashes = (
            replace(columns, site=self._columns.site, growing=True),
            row_hashes(rows),
        )
        moved = replace(
            cursor,
            layout=table.layout,
            mark=table.mark,
            undecided=table.undecided,
            offset=end,
            checksum=file.checksum(cursor.offset, end, cursor.checksum),
            witness=file.witness(end),
            lines=cursor.lines + lines,
            taken=cursor.taken.plus(hashes),
            left_out=dict(Counter(cursor.left_out) + Counter(left_out)),
            first=(*cursor.first, *_short(hashes[:_SAMPLE_ROWS]).tolist())[:_SAMPLE_ROWS],
            last=(*cursor.last, *_short(hashes[-_SAMPLE_ROWS:]).tolist())[-_SAMPLE_ROWS:],
            since=changed if file.name == self.name else cursor.since,
        )
        # Checksums taken after a truncation would be of other bytes.
        return Progress(moved, rows, left_out) if any(file.blocks(end - 1, end)) else None

    def _table(self, file: OpenFile, cursor: Cursor) -> TextTable | None:
        """From the cursor on, if there is a complete line."""
        name, codec = file.name, codec_of(file.open, file.name, self._columns.encoding)
        start = cursor.offset or (file.padding() if file.magic.startswith(b"\0\0") else 0)
        if not (text := sample(file.open, name, start, True, codec)).strip("\ufeff \t\r\n"):
            return None
        start += len(codec.encode("\ufeff")[0]) if text[0] == "\ufeff" else 0
        if not cursor.offset:
            try:
                table = open_text(file.open, name, self._columns)
            except BaygoError:
                if cursor.layout is None:
                    raise
            else:
                # Without any of the names, its first line is data, laid out as in the last file.
                named = any(table.find(each) is not None for each in expected_names(self._columns))
                if named or cursor.layout is None:
                    has_rows = sample(file.open, name, table.start, True, codec).strip()
                    return table if has_rows else None
        assert cursor.layout is not None
        return TextTable(
            name=name,
            header=cursor.layout.header,
            rows_before=cursor.lines,
            opener=file.open,
            codec=codec,
            layout=cursor.layout,
            mark=cursor.mark,
            undecided=cursor.undecided,
            start=start,
            growing=True,
        )


def _after(known: Collection[Fingerprint], before: Cursor, block: Progress) -> Progress | None:
    """The rest of the block, if the file's rows up to some place in it are among `known`."""
    assert block.rows is not None
    for each in sorted(known, reverse=True):
        count = each.rows - before.taken.rows
        if 0 < count <= len(block.rows) and each == before.taken.plus(
            row_hashes(block.rows[:count])
        ):
            return Progress(block.cursor, block.rows[count:])
    return None


def _short(hashes: np.ndarray) -> np.ndarray:
    return hashes.astype(np.uint32)


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tuples(each) for key, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
