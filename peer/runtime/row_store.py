"""The rows that an agent was sent or has read from a followed file: a log in SQLite."""

from __future__ import annotations

import json
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

from peer.beliefs.parcel import InvalidParcel
from peer.data.fingerprints import Fingerprint, combined
from peer.data.rows import Rows, concatenate
from peer.errors import BaygoError
from peer.wire.parcels import decode_parcel, encode_parcel
from peer.wire.rows import pack_rows, unpack_rows

# Format 1 has one table, `batches`, which is read as it is.
_SCHEMA = (
    "TABLE IF NOT EXISTS log (id INTEGER PRIMARY KEY, file INTEGER, count INTEGER NOT NULL, "
    "left_out TEXT NOT NULL, rows BLOB NOT NULL)",
    "INDEX IF NOT EXISTS log_by_file ON log (file)",
    "TABLE IF NOT EXISTS names (name TEXT PRIMARY KEY, fingerprint TEXT NOT NULL)",
    "TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
)
PART_ROWS = 50_000
# A followed file brings a few rows at a time. So many such entries are joined, for quick starts.
_JOINED_ENTRIES, _SMALL_ROWS = 64, 5_000


class Entry(NamedTuple):
    rows: Rows
    left_out: Mapping[str, int]
    file: int | None = None  # the number of the file that they are from; None for a batch


class Upload:
    """A batch on its way in. Its parts wait in a file without a name, which no crash leaves."""

    def __init__(self, folder: Path, like: Rows) -> None:
        self.left_out = Counter[str]()
        self.parts: list[Fingerprint] = []
        self._folder, self._like = folder, like
        self._sizes: list[int] = []
        self._file = tempfile.SpooledTemporaryFile(4 << 20, dir=str(folder))  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with _failures(self._folder):
            self._file.close()

    @property
    def fingerprint(self) -> Fingerprint:
        return combined(self.parts)

    def add(self, rows: Rows, left_out: Mapping[str, int]) -> None:
        self.left_out.update(left_out)
        for start in range(0, len(rows), PART_ROWS):
            part = rows[start : start + PART_ROWS]
            with _failures(self._folder):
                self._sizes.append(self._file.write(_encode(part)))
            self.parts.append(Fingerprint.of(part))

    def rows(self, skip: int = 0) -> Iterator[Rows]:
        """In parts, without the first `skip` rows."""
        self._file.seek(0)
        for size in self._sizes:
            part = _decode(self._file.read(size), self._like)
            if skip < len(part):
                yield part[skip:]
            skip = max(skip - len(part), 0)


class RowStore:
    def __init__(self, folder: Path, like: Rows) -> None:
        self._path, self._like = folder / "rows.sqlite", like
        self._seen = self._signature()

    @property
    def was_changed(self) -> bool:
        """Whether somebody else has removed or replaced the file since `load`."""
        return self._signature() != self._seen

    def load(self) -> dict[str, Any]:
        """The facts that were stored with the rows."""
        self._seen = self._signature()
        facts = self._select("facts", "SELECT name, value FROM facts")
        return {name: json.loads(value) for name, value in facts}

    def entries(self) -> Iterator[Entry]:
        """In the order of their arrival."""
        for table, file in (("batches", "NULL"), ("log", "file")):
            query = f"SELECT rows, left_out, {file} FROM {table} ORDER BY rowid"
            for body, left_out, number in self._select(table, query):
                with _failures(self._path):
                    entry = Entry(_decode(body, self._like), json.loads(left_out), number)
                yield entry

    def rows_held(self, name: str, upload: Upload) -> int | None:
        """How many of the upload's first rows are stored under the name; None if it is unused."""
        query = "SELECT fingerprint FROM names WHERE name = ?"
        held = [Fingerprint(*json.loads(text)) for (text,) in self._select("names", query, name)]
        # Format 1 has the parts NAME/0, NAME/1 and so on, of which the last may never have come.
        parts = self._old_batch(name)
        for number in count():
            if not (part := self._old_batch(f"{name}/{number}")):
                break
            parts += part
        if not held and not parts:
            return None
        whole = combined(held or parts)
        begun = [combined(upload.parts[:end]) for end in range(1, len(upload.parts)) if not held]
        if whole not in (upload.fingerprint, *begun):
            raise BaygoError(f"other rows were added under the batch name {name[:100]!r}")
        return whole.rows

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """On disk when the block is left; if it raises, nothing of it is."""
        try:
            with _failures(self._path):
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path.touch(mode=0o600)
                with closing(sqlite3.connect(self._path)) as database, database:
                    # The default does not sync the removal of the journal, which is the commit.
                    database.execute("PRAGMA synchronous = EXTRA")
                    database.execute("BEGIN IMMEDIATE")
                    for statement in _SCHEMA:
                        database.execute(f"CREATE {statement}")
                    yield Transaction(database, self._like)
        finally:
            self._seen = self._signature()

    def _old_batch(self, name: str) -> list[Fingerprint]:
        found = self._select("batches", "SELECT rows FROM batches WHERE name = ?", name)
        return [Fingerprint.of(_decode(body, self._like)) for (body,) in found]

    def _select(self, table: str, query: str, *values: object) -> Iterator[Any]:
        # A full disk can leave an empty file, and opening that would need to write.
        if self._seen is None or not self._seen[1]:
            return
        with _failures(self._path), closing(sqlite3.connect(self._path)) as database:
            tables = database.execute("SELECT name FROM sqlite_master").fetchall()
            self._seen = self._signature()  # the first query rolls back what a crash left
            if (table,) in tables:
                yield from database.execute(query, values)

    def _signature(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


class Transaction:
    def __init__(self, database: sqlite3.Connection, like: Rows) -> None:
        self._execute, self._like = database.execute, like

    def append(self, entry: Entry) -> None:
        values = entry.file, len(entry.rows), json.dumps(entry.left_out), _encode(entry.rows)
        self._execute("INSERT INTO log VALUES (NULL, ?, ?, ?, ?)", values)

    def name(self, name: str, fingerprint: Fingerprint) -> None:
        self._execute("REPLACE INTO names VALUES (?, ?)", (name, json.dumps(fingerprint)))

    def note(self, **facts: Any) -> None:
        for name, value in facts.items():
            self._execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def compact(self, file: int) -> None:
        """Joins the file's last entries if they are many and small."""
        query = "SELECT id, count FROM log WHERE file = ? ORDER BY id DESC LIMIT ?"
        last = self._execute(query, (file, _JOINED_ENTRIES)).fetchall()
        if len(last) < _JOINED_ENTRIES or any(rows >= _SMALL_ROWS for _, rows in last):
            return
        these, values = "FROM log WHERE file = ? AND id >= ?", (file, last[-1][0])
        found = self._execute(f"SELECT rows, left_out {these} ORDER BY id", values).fetchall()
        rows = concatenate([_decode(body, self._like) for body, _ in found])
        left_out = sum((Counter(json.loads(counts)) for _, counts in found), Counter[str]())
        self._execute(f"DELETE {these}", values)
        self.append(Entry(rows, left_out, file))

    def drop_file(self, file: int) -> None:
        self._execute("DELETE FROM log WHERE file = ?", (file,))

    def drop_all(self) -> None:
        for statement in ("DROP TABLE IF EXISTS batches", "DELETE FROM log", "DELETE FROM names"):
            self._execute(statement)


@contextmanager
def _failures(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, InvalidParcel) as error:
        # SQLite's errors for a damaged file are of no subclass.
        damaged = isinstance(error, InvalidParcel) or type(error) is sqlite3.DatabaseError
        advice = ". Restore it, or move it away, and `baygo status` will say what is lost"
        problem = f"cannot use the rows stored in {path}: {error}{advice * damaged}"
        raise BaygoError(problem) from None


def _encode(rows: Rows) -> bytes:
    return encode_parcel(pack_rows(rows))


def _decode(body: bytes, like: Rows) -> Rows:
    return unpack_rows(decode_parcel(body, 1 << 31), like)
