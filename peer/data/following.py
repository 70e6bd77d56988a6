"""Following a table that another program appends to, and that may be rotated or rewritten."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from peer.data.columns import Columns
from peer.data.cursor import Cursor, Increment
from peer.data.fingerprints import Fingerprint, row_hashes
from peer.data.formats.delimited import BLOCK_BYTES, TextTable, open_text, sample
from peer.data.formats.files import GZIP, OLD_EXCEL, PARQUET, ZIP, codec_of, enough_memory
from peer.data.formats.layout import expected_names
from peer.data.rotation import OpenFile, common_runs, is_rotation_of, lacks_most, neighbours_of
from peer.data.rows import Rows
from peer.data.sources import own_rows
from peer.errors import BaygoError

# The rows at the ends and the middle of a file by which an edited copy is told from a new file.
_SAMPLE_ROWS = 64
_MOST_FINISHED = 64
_OPENING_BYTES = 8192
_SEND_OR_ACCEPT = "Send those you have with `baygo add-rows`; `baygo replace-rows` clears this"


class Rewritten(BaygoError):
    """The file has some of the rows that were taken from it, but not all as they were."""


class Follower:
    """Reads each complete line once, a block at a time. The caller keeps the cursor."""

    def __init__(
        self, path: str | Path, columns: Columns, site: str, check: Callable[[Rows], None]
    ) -> None:
        self.path, self.name = Path(os.path.expanduser(path)), str(path)
        self._columns, self._site = replace(columns, extra=(), growing=True), site
        self._check = check
        self._held: OpenFile | None = None  # the file that the cursor was last found in
        self._previous: OpenFile | None = None
        self._sought_previous = self._at_path = False
        self._last: tuple[object, BaygoError | None] = None, None

    @enough_memory()
    def poll(self, cursor: Cursor) -> Increment | None:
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

    def skip(self, cursor: Cursor, known: Collection[Fingerprint]) -> tuple[Increment, bool]:
        """Past the rows in `known` if the file begins with them, as the flag says, or else all."""
        end = self._from_now(replace(cursor.rewound(), file=cursor.file + 1))
        if self.path.exists():
            for each in self._read_all(OpenFile(self.path, self.name), end):
                if found := _after(known, end, each):
                    return found, True
                end = each.cursor
        return Increment(end), False

    def _signature(self) -> list[tuple[int, ...]]:
        found = [file.stat() for file in (self._held, self._previous) if file]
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

    def _advance(self, cursor: Cursor) -> Increment | None:
        self._at_path, live = False, None
        if cursor.since is None or self.path.exists():
            live = OpenFile(self.path, self.name)
            if live.magic.startswith((GZIP, PARQUET, ZIP, OLD_EXCEL)):
                raise BaygoError(f"{self.name} cannot be followed: only plain CSV or TSV text can.")
        if cursor.since is None:
            return Increment(self._from_now(cursor))
        if late := self._late_rows(cursor):
            return late
        if live and self._continues(live, cursor):
            self._at_path = True
            if cursor.refused:  # a change has been undone
                return Increment(replace(cursor, refused=()))
            return self._read_on(live, cursor)
        file = live
        try:
            if live and (resumed := self._resume_in_copy(live, cursor)):
                return resumed if resumed.rows is not None else None
            # A writer may go on with a renamed file, so that is left only when a newer has rows.
            file, old = None, self._moved(cursor)
            if old and (tail := self._read_on(old, cursor)):
                return tail
            for file in (*self._unread(cursor), *filter(None, [live])):
                if (file is live or not self._is_copy(file, cursor)) and (
                    first := self._begin(file, cursor, old)
                ):
                    self._held, self._previous = file, old or self._previous
                    return first
        except BaygoError:
            # Its lines are noted, so that a mended file can later be told from another one.
            lines = file.first_lines(_SAMPLE_ROWS) if file else ()
            if set(cursor.refused) < set(lines):
                return Increment(replace(cursor, refused=lines))
            raise
        if (cursor.stuck and old is None) or lacks_most(cursor.refused, ()):
            raise BaygoError(
                f"{self.name} was held up, and its unread rows are gone. Put it back mended, or "
                "run `baygo replace-rows` to go on without them"
            )
        return None

    def _late_rows(self, cursor: Cursor) -> Increment | None:
        """Those that a writer has added to the file before, since that was left."""
        if (previous := cursor.previous) is None:
            return None
        if previous.stuck or not (self._sought_previous or self._previous):
            self._previous, self._sought_previous = self._find(previous, self._rotated()), True
        if (file := self._previous) is None or not _begins_as(file, previous):
            problem = f"the file before {self.name} was held up, and its unread rows are gone"
            gone = replace(cursor, previous=None, problem=f"{problem}. {_SEND_OR_ACCEPT}")
            return Increment(gone) if previous.stuck else None
        is_final = not file.stat().st_nlink or file.magic.startswith(GZIP)
        if late := self._read_on(file, previous):
            return replace(late, cursor=replace(cursor, previous=late.cursor), file=previous.file)
        self._previous = None if is_final else file
        return None

    def _continues(self, file: OpenFile, cursor: Cursor) -> bool:
        """Whether the file begins with the bytes that have been read."""
        if continues := _begins_as(file, cursor, wholly=not self._holds(file)):
            self._held = file
        return continues

    def _holds(self, file: OpenFile) -> bool:
        return self._held is not None and os.path.samestat(self._held.stat(), file.stat())

    def _find(self, cursor: Cursor, paths: Iterable[Path]) -> OpenFile | None:
        """The newest that begins with the bytes that have been read."""
        for path in reversed(list(paths)):
            with suppress(BaygoError):
                file = OpenFile(path, str(path))
                if _begins_as(file, cursor, wholly=not self._holds(file)):
                    return file
        return None

    def _moved(self, cursor: Cursor) -> OpenFile | None:
        """The file that was being read, under its new name, or else without one."""
        if found := self._find(cursor, self._candidates()):
            self._held = found
        elif self._held is None or not _begins_as(self._held, cursor):
            return None
        elif cursor.stuck and not self._held.stat().st_nlink:
            self._held = None  # nobody can mend it
        return self._held

    def _unread(self, cursor: Cursor) -> Iterator[OpenFile]:
        """Files that were begun and rotated away between two looks."""
        read = [*cursor.finished, (cursor.offset, cursor.witness)]
        for path, status in self._rotated().items():
            if status.st_mtime_ns >= (cursor.since or 0):
                file = OpenFile(path, str(path))
                if not any(end and file.witness(end) == witness for end, witness in read):
                    yield file

    def _is_copy(self, file: OpenFile, cursor: Cursor) -> bool:
        """Of the file that was being read, as one that was made before the last rows came."""
        try:
            return self._resume_in_copy(file, cursor) is not None
        except Rewritten:
            return True

    def _begin(self, file: OpenFile, cursor: Cursor, old: OpenFile | None) -> Increment | None:
        """The first rows of the next file, and what is to be said of the one that is left."""
        if (first := self._read(file, replace(cursor.rewound(), file=cursor.file + 1))) is None:
            return None
        new, is_live = first.cursor, file.name == self.name
        place = f"{self.name} was rotated after its row {cursor.lines:,}"
        if cursor.offset:
            finished = *cursor.finished, (cursor.offset, cursor.witness)
            previous = replace(cursor.forgiven(), finished=(), previous=None)
            new = replace(new, finished=finished[-_MOST_FINISHED:], previous=previous)
            if old is None:
                note = f"{place}, and the old file is gone: any later rows are missed"
                new = replace(new, note=note)
            elif any(block.strip(b"\0 \t\r\n") for block in old.blocks(cursor.offset, 1 << 62)):
                new = replace(new, note=f"{place}; the next had no line end, and waits for one")
        unmended = lacks_most(cursor.refused, file.first_lines(2 * _SAMPLE_ROWS))
        # A new log starts short, so a long one may be the old log with every row edited.
        is_long = _SAMPLE_ROWS < cursor.lines <= 2 * new.lines * file.stat().st_size / new.offset
        if old is None and cursor.stuck:
            problem = f"{place}, where reading was held up, so the rows after that are missing"
            new = replace(new, problem=f"{problem}. {_SEND_OR_ACCEPT}")
        elif unmended and is_live:
            problem = f"{self.name} was held up, and then replaced, so its unread rows are missing"
            new = replace(new, problem=f"{problem}. {_SEND_OR_ACCEPT}")
        elif unmended:
            new = replace(new, refused=cursor.refused)  # it may be a later file
        elif is_live and is_long and not self._was_rotated(old):
            problem = (
                f"the {cursor.lines:,} rows read from {self.name} have given way to others, and "
                "both count. If these are new, run `baygo replace-rows`; if they are the old ones "
                "edited, give that command a table of all the site's rows"
            )
            new = replace(new, problem=problem)
        return replace(first, cursor=new)

    def _was_rotated(self, old: OpenFile | None) -> bool:
        """Whether it has a rotated file's name, or has been moved out of sight."""
        if old is None or old.name == self.name:
            return old is not None and old.stat().st_nlink > 0
        return is_rotation_of(self.path, Path(old.name))

    def _resume_in_copy(self, file: OpenFile, cursor: Cursor) -> Increment | None:
        """Goes on in a file that has the rows taken, in other bytes. None for a new file.

        There are no rows in the answer while the file may be a copy that is still being written.
        """
        if not cursor.taken.rows:
            return None
        before, has_first, has_later = cursor.rewound(), False, False
        for each in self._read_all(file, before):
            if found := _after([cursor.taken], before, each):
                self._held = file
                fresh = Counter(each.cursor.left_out) - Counter(cursor.left_out)
                return replace(found, left_out=fresh)
            assert each.rows is not None
            hashes = _short(row_hashes(each.rows))
            shares, end = common_runs(cursor.last, hashes)
            has_first = has_first or common_runs(cursor.first, hashes)[0]
            has_later = has_later or shares or common_runs(cursor.middle, hashes)[0]
            if end is not None and not has_first:
                # Its oldest rows were cut off. It counts as another file, since it lacks them.
                self._held = file
                return Increment(replace(each.cursor, file=cursor.file + 1), each.rows[end:])
            before = each.cursor
        if has_first or has_later:
            raise Rewritten(
                f"{file.name} has changed in the {cursor.lines:,} rows that were read. Undo that, "
                "or run `baygo replace-rows` to use the file as it now is"
            )
        begun = before.first and before.first == cursor.first[: before.taken.rows]
        return Increment(cursor) if begun else None

    def _read_on(self, file: OpenFile, cursor: Cursor) -> Increment | None:
        try:
            progress = self._read(file, replace(cursor, stuck=False))
        except BaygoError:
            if cursor.stuck:
                raise
            return Increment(replace(cursor, stuck=True))
        # It may have been truncated meanwhile.
        if file.witness(cursor.offset) != cursor.witness:
            return Increment(cursor)
        return progress or (Increment(replace(cursor, stuck=False)) if cursor.stuck else None)

    def _read_all(self, file: OpenFile, cursor: Cursor) -> Iterator[Increment]:
        while progress := self._read(file, cursor):
            cursor = progress.cursor
            yield progress

    def _read(self, file: OpenFile, cursor: Cursor) -> Increment | None:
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
        taken, middle = cursor.taken.plus(hashes), cursor.middle
        if taken.rows.bit_length() > cursor.taken.rows.bit_length():  # each time that they double
            before = _short(hashes[: len(hashes) // 2][-_SAMPLE_ROWS:]).tolist()
            middle = (*cursor.last, *before)[-_SAMPLE_ROWS:]
        moved = replace(
            cursor,
            layout=table.layout,
            mark=table.mark,
            undecided=table.undecided,
            offset=end,
            checksum=file.checksum(cursor.offset, end, cursor.checksum),
            witness=file.witness(end),
            lines=cursor.lines + lines,
            taken=taken,
            middle=middle if len(middle) == _SAMPLE_ROWS else (),
            left_out=dict(Counter(cursor.left_out) + Counter(left_out)),
            first=(*cursor.first, *_short(hashes[:_SAMPLE_ROWS]).tolist())[:_SAMPLE_ROWS],
            last=(*cursor.last, *_short(hashes[-_SAMPLE_ROWS:]).tolist())[-_SAMPLE_ROWS:],
            since=changed if file.name == self.name else cursor.since,
        )
        # Checksums taken after a truncation would be of other bytes.
        return Increment(moved, rows, left_out) if any(file.blocks(end - 1, end)) else None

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


def _begins_as(file: OpenFile, cursor: Cursor, wholly: bool = False) -> bool:
    """With the bytes that have been read. Unless `wholly`, only their ends are compared."""
    if not cursor.offset or file.witness(cursor.offset) != cursor.witness:
        return False
    return not wholly or file.checksum(0, cursor.offset) == cursor.checksum


def _after(known: Collection[Fingerprint], before: Cursor, block: Increment) -> Increment | None:
    """The rest of the block, if the file's rows up to some place in it are among `known`."""
    assert block.rows is not None
    for each in sorted(known, reverse=True):
        count = each.rows - before.taken.rows
        if 0 < count <= len(block.rows) and each == before.taken.plus(
            row_hashes(block.rows[:count])
        ):
            return Increment(block.cursor, block.rows[count:])
    return None


def _short(hashes: np.ndarray) -> np.ndarray:
    return hashes.astype(np.uint32)
