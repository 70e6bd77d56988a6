"""The rows that an agent was sent, on its own disk, each batch once."""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Rows, concatenate
from peer.errors import BaygoError
from peer.wire.parcels import decode_parcel, encode_parcel
from peer.wire.rows import pack_rows, unpack_rows

_TABLE = "batches (name TEXT UNIQUE, rows BLOB NOT NULL, left_out TEXT NOT NULL)"


class Spool:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "rows.sqlite"

    def add(self, batch: str, rows: Rows, left_out: Mapping[str, int]) -> bool:
        """On disk when it returns. False if the batch was there already, which needs a name."""
        body = encode_parcel(pack_rows(rows))
        with self._database() as database:
            held = database.execute("SELECT rows FROM batches WHERE name = ?", (batch,)).fetchone()
            if held is None:
                entry = batch or None, body, json.dumps(left_out)
                database.execute("INSERT INTO batches VALUES (?, ?, ?)", entry)
            elif held[0] != body:
                raise BaygoError(f"other rows were added under the batch name {batch[:100]!r}")
        return held is None

    def read(self, like: Rows) -> tuple[Rows, Counter[str], int]:
        """All the rows in order, the counts left out, and the number of batches."""
        batches, left_out = [like[:0]], Counter[str]()
        # A full disk can leave an empty file, and opening that would need to write.
        if self._path.exists() and self._path.stat().st_size:
            with self._database() as database:
                for body, counts in database.execute(
                    "SELECT rows, left_out FROM batches ORDER BY rowid"
                ):
                    batches.append(unpack_rows(decode_parcel(body, 1 << 31), like))
                    left_out.update(json.loads(counts))
        return concatenate(batches), left_out, len(batches) - 1

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            self._path.touch(mode=0o600)
            with closing(sqlite3.connect(self._path)) as database, database:
                # The default does not sync the removal of the journal, which is the commit.
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE}")
                yield database
        except (OSError, sqlite3.Error, InvalidParcel) as error:
            raise BaygoError(f"cannot use the rows stored in {self._path}: {error}") from None
