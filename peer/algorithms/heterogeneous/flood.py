"""A short vector from every member, flooded until neighbours hold the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel

_LARGEST = 1e100


@dataclass(frozen=True)
class Entries:
    digest: str
    entries: Mapping[str, np.ndarray]


class Flood:
    """Of two entries for one member the greater wins, so all agree even after it is wiped."""

    def __init__(self, members: Sequence[str], size: int) -> None:
        self._size = size
        self._entries: dict[str, np.ndarray] = {}
        self._asked = True
        self.quiet = False  # the last merge brought nothing, from neighbours that hold the same
        self.keep(members)

    def keep(self, members: Sequence[str]) -> None:
        self._members = tuple(members)
        self._entries = {name: self._entries[name] for name in members if name in self._entries}
        self._changed()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def table(self) -> np.ndarray:
        """A row for each member known, in order of id."""
        rows = [self._entries[name] for name in sorted(self._entries)]
        return np.array(rows).reshape(len(rows), self._size)

    def enter(self, entries: Mapping[str, np.ndarray]) -> bool:
        """Returns whether anything was new."""
        held = self._entries
        news = {
            name: entry
            for name, entry in entries.items()
            if name in self._members and (name not in held or entry.tolist() > held[name].tolist())
        }
        if news:
            held.update(news)
            self._changed()
        return bool(news)

    def merge(self, heard: Sequence[Entries]) -> bool:
        news = [self.enter(each.entries) for each in heard]
        self._asked = any(each.digest != self._digest for each in heard)
        self.quiet = not (self._asked or any(news))
        return any(news)

    def pack(self, whole: bool = False) -> Parcel:
        if not (whole or self._asked):
            return Parcel({"digest": self._digest})
        return Parcel(
            {"digest": self._digest, "members": sorted(self._entries)}, {"table": self.table()}
        )

    def read(self, parcel: Parcel) -> Entries:
        digest = parcel.fact("digest", str)
        if digest == self._digest or "members" not in parcel.facts:
            return Entries(digest, {})
        names = parcel.names("members")
        table = parcel.array("table", (len(names), self._size))
        if (table[:, 0] < 0).any() or (np.abs(table) > _LARGEST).any():
            raise InvalidParcel("a member's entry is out of range")
        return Entries(digest, dict(zip(names, table, strict=True)))

    def _changed(self) -> None:
        self.missing = tuple(name for name in self._members if name not in self._entries)
        content = repr(sorted(self._entries)).encode() + self.table().tobytes()
        self._digest, self._asked = blake2b(content, digest_size=6).hexdigest(), True
