"""All of a site's rows: its data file, the batches that it was sent, and what it has followed.

Rows are stored before the rule is given them, and the rule is given them all again at each start.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from threading import Event

import numpy as np

from peer.algorithms.rule import Appended, Reload, StreamInstruction
from peer.data.columns import Columns
from peer.data.cursor import Cursor, Increment
from peer.data.fingerprints import Fingerprint, row_hashes
from peer.data.following import Follower, Rewritten
from peer.data.rows import Labels, Rows, Site, concatenate
from peer.data.shards import digest
from peer.errors import BaygoError
from peer.runtime.row_store import Entry, RowStore, Transaction, Upload

# The file number of rows that `replace` has put in the place of a file's.
_REPLACEMENT = 0

Admit = Callable[[Callable[[], Iterator[Rows]], bool], None]  # as `Plan.admit_batch`


class SiteRows:
    """Not for two threads at once. `check` raises BaygoError for rows that the model cannot use."""

    def __init__(
        self,
        site: Site,
        folder: Path,
        followed: tuple[str, Columns] | None,
        check: Callable[[Rows], None],
        instruct: Callable[[StreamInstruction], None],
        key: bytes | None,
        admit: Admit | None,
    ) -> None:
        self.like = site.rows[:0]
        self.left_out = Counter[str]()
        self.count = self.batches = self.batch_rows = 0
        self.cursor = Cursor()
        self.conflict: str | None = None  # why the data file is not used
        self._site = Site(site.id, self.like) if followed else site
        self._follower = Follower(*followed, site.id, self._check_more) if followed else None
        self._store = RowStore(folder, self.like)
        self._check, self._instruct, self._key = check, instruct, key
        self._admit = admit or (lambda parts, replaces: None)
        self._examples = self.like  # a row of each level: they count together towards limits
        self._counted: list[Fingerprint] = []  # beginnings of the file that the store stands for
        self._replacing: Event | None = None
        self._loaded = False

    def load(self, whole: bool = True) -> None:
        self._loaded, facts = False, self._store.load()
        self.cursor = Cursor.from_json(facts["cursor"]) if facts.get("cursor") else Cursor()
        self._counted = [Fingerprint(*each) for each in facts.get("counted", ())]
        self._replacing = Event() if facts.get("replacing") else None
        self.left_out, self._examples, self.conflict = Counter(), self.like, None
        self.count = self.batches = self.batch_rows = 0
        rows = map(self._tally, self._entries())
        self._instruct(Reload(rows, self._key, whole, self._replacing))
        self._loaded = True

    def refresh(self) -> None:
        """Notices a store that was removed or restored, and a replacement that has taken effect."""
        if not self._loaded or self._store.was_changed:
            self.load()
        if self._replacing and self._replacing.is_set():
            with self._store.transaction() as transaction:
                transaction.note(replacing=False)
            self._replacing = None

    def add(self, name: str, upload: Upload) -> int | None:
        """Stores all of a batch or none. Returns how many rows were new, or None for a repeat."""
        self.refresh()
        held = self._store.rows_held(name, upload) if name else None
        if held == upload.fingerprint.rows or self._is_own_file(name, upload):
            return None
        with self._store.transaction() as transaction:
            self._write(transaction, upload, held or 0, None, self._examples)
            if name:
                transaction.name(name, upload.fingerprint)
            self._admit(lambda: upload.rows(held or 0), False)
        for entry in _entries_of(upload, held or 0, None, self.like):
            self._give(entry)
        return upload.fingerprint.rows - (held or 0)

    def follow(self) -> bool:
        """Takes the next block of the followed file. Returns whether there may be more."""
        if self._follower is None:
            return False
        if self._counted and self.cursor.since is None:
            progress, begins_so = self._follower.skip(self.cursor, self._counted)
            if not begins_so and all(each.rows for each in self._counted):
                raise Rewritten(self._changed(self._follower.name))
            progress = progress if begins_so else Increment(progress.cursor.rewound())
        elif (found := self._follower.poll(self.cursor)) is None:
            return False
        else:
            progress = found
        if progress.rows is None and progress.cursor == self.cursor:
            return False
        with self._store.transaction() as transaction:
            entry = self._write_progress(transaction, progress)
        self.cursor = progress.cursor
        if entry:
            self._give(entry)
        return True

    def keep_present(self) -> None:
        """Makes the rows at hand the record. A file that has changed counts as it now is."""
        self.refresh()
        changed = self.conflict is not None
        if self._follower:
            self._follower.recheck()
        try:
            while self.follow():
                pass
        except Rewritten:
            changed = True
        except BaygoError:
            pass  # the stream stays held up, and says so
        cursor = self.cursor.forgiven()
        with self._store.transaction() as transaction:
            if changed:
                transaction.drop_file(cursor.file)
                if self._counted and cursor.file <= 1:
                    transaction.drop_file(_REPLACEMENT)  # they stood for the file's beginning
                cursor = cursor.rewound()
                transaction.note(counted=[])
            transaction.note(cursor=asdict(cursor), replacing=True)
        self.load()

    def replace_by(self, upload: Upload) -> None:
        """Makes the upload the record. Of the site's file, only what is appended later counts."""
        file, progress = _REPLACEMENT, Increment(Cursor())
        if self._follower:
            fresh = Cursor(layout=self.cursor.layout, mark=self.cursor.mark)
            progress, begins_so = self._follower.skip(fresh, [upload.fingerprint])
            file = progress.cursor.file if begins_so else file
        counted = [] if self._follower else [upload.fingerprint, Fingerprint.of(self._site.rows)]
        with self._store.transaction() as transaction:
            transaction.drop_all()
            self._write(transaction, upload, 0, file, self.like)
            self._write_progress(transaction, progress)
            transaction.note(counted=counted, replacing=True)
            self._admit(upload.rows, True)
        self.load()

    def _is_own_file(self, name: str, upload: Upload) -> bool:
        """Whether the site's file has been sent as a batch, under the default name."""
        if self._follower is None:
            rows = self._site.rows
            is_used = not (self.conflict or self._counted)
            return is_used and 0 < len(rows) == upload.fingerprint.rows and name == digest(rows)
        if not upload.parts or upload.fingerprint != self.cursor.taken:
            return False
        rows = concatenate(list(upload.rows()))
        first = row_hashes(rows[: len(self.cursor.first)]).astype(np.uint32)
        return tuple(first) == self.cursor.first and name == digest(rows)

    def _entries(self) -> Iterator[Entry]:
        rows, taken = self._site.rows, self.cursor.taken
        counted = [] if self._follower else [taken] if taken.rows else self._counted
        if not counted:
            yield Entry(rows, self._site.left_out, _REPLACEMENT)
        yield from self._store.entries()
        if ends := [each.rows for each in counted if Fingerprint.of(rows[: each.rows]) == each]:
            yield Entry(rows[max(ends) :], {}, _REPLACEMENT)
        elif counted and len(rows):
            self.conflict = self._changed(f"the data file of {self._site.id}")

    def _changed(self, file: str) -> str:
        return (
            f"{file} is not used, as it does not begin with the rows that are stored for it. "
            "Restore it, or run `baygo replace-rows` to use it in their place"
        )

    def _write(
        self, transaction: Transaction, upload: Upload, skip: int, file: int | None, examples: Rows
    ) -> None:
        for entry in _entries_of(upload, skip, file, self.like):
            self._check(entry.rows)
            self._check(examples := _with_levels_of(entry.rows, examples))
            transaction.append(entry)

    def _write_progress(self, transaction: Transaction, progress: Increment) -> Entry | None:
        transaction.note(cursor=asdict(progress.cursor))
        if progress.rows is None:
            return None
        file = progress.file or progress.cursor.file
        transaction.append(entry := Entry(progress.rows, progress.left_out, file))
        transaction.compact(file)
        return entry

    def _check_more(self, rows: Rows) -> None:
        self._check(rows)
        self._check(_with_levels_of(rows, self._examples))

    def _give(self, entry: Entry) -> None:
        self._instruct(self._tally(entry))

    def _tally(self, entry: Entry) -> Rows | Appended:
        # A new counter, since another thread may be reading the old one.
        self.left_out = self.left_out + Counter(entry.left_out)
        self._examples = _with_levels_of(entry.rows, self._examples)
        self.count += len(entry.rows)
        if entry.file is not None:
            return Appended(entry.rows)
        self.batches, self.batch_rows = self.batches + 1, self.batch_rows + len(entry.rows)
        return entry.rows


def _entries_of(upload: Upload, skip: int, file: int | None, like: Rows) -> Iterator[Entry]:
    parts = upload.rows(skip)
    yield Entry(next(parts, like), upload.left_out, file)
    yield from (Entry(rows, {}, file) for rows in parts)


def _with_levels_of(rows: Rows, examples: Rows) -> Rows:
    return _one_of_each_level(concatenate([examples, _one_of_each_level(rows)]))


def _one_of_each_level(rows: Rows) -> Rows:
    labels = (each for each in rows.columns if isinstance(each, Labels))
    firsts = {int(at) for each in labels for at in np.unique(each.codes, return_index=True)[1]}
    return rows[np.array(sorted(firsts), dtype=np.intp)]
