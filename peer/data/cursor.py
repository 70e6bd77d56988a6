"""A follower's place in its files, which is stored with the rows that it has taken."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from peer.data.fingerprints import Fingerprint
from peer.data.formats.layout import Dialect
from peer.data.rows import Rows


@dataclass(frozen=True)
class Cursor:
    """How far the files have been read. It is stored in one transaction with the rows."""

    file: int = 0  # the number of the file, from 1
    layout: Dialect | None = None
    mark: str | None = None
    undecided: tuple[str, ...] = ()
    offset: int = 0  # 0 until the file has had rows
    checksum: int = 0  # of the bytes before `offset`
    witness: int = 0  # a checksum of both ends of those bytes, for a quick comparison
    lines: int = 0
    taken: Fingerprint = field(default_factory=Fingerprint)
    left_out: Mapping[str, int] = field(default_factory=dict)
    first: tuple[int, ...] = ()  # hashes of rows
    middle: tuple[int, ...] = ()
    last: tuple[int, ...] = ()
    stuck: bool = False  # at a bad row
    refused: tuple[int, ...] = ()  # hashes of the first lines of a file that could not be begun
    previous: Cursor | None = None  # in the file before, which a writer may still have open
    since: int | None = None  # rotated files that were last changed before this time are not read
    finished: tuple[tuple[int, int], ...] = ()  # the offsets and witnesses of earlier files
    note: str | None = None  # rows may have been missed
    problem: str | None = None  # rows were missed, or may count twice

    @classmethod
    def from_json(cls, keys: Mapping[str, Any]) -> Cursor:
        """The inverse of `asdict` and JSON."""
        cursor = cls(**_with_tuples(keys))
        layout = keys["layout"] and Dialect(**_with_tuples(keys["layout"]))
        previous = cls.from_json(keys["previous"]) if keys.get("previous") else None
        return replace(cursor, layout=layout, previous=previous, taken=Fingerprint(*cursor.taken))

    def rewound(self) -> Cursor:
        """At the top of a file."""
        kept = "file", "layout", "mark", "since", "finished", "previous", "note", "problem"
        return Cursor(**{name: getattr(self, name) for name in kept})

    def forgiven(self) -> Cursor:
        """With its notes and problems about missed rows cleared."""
        return replace(self, stuck=False, refused=(), note=None, problem=None)


@dataclass(frozen=True)
class Increment:
    cursor: Cursor
    rows: Rows | None = None
    left_out: Mapping[str, int] = field(default_factory=dict)
    file: int | None = None  # the number of the file that the rows are from, if not the cursor's


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tuples(each) for key, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
