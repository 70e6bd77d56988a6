"""What sites announce under masks, and which of them a total may then cover.

Totals with and without a site differ by its addend. So before any site adds a count, all pledge
themselves to one set of sites, and that set later changes only by sites that pass the guard alone,
or that withdraw. Every agent works this out from the signed announcements, with no vote.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from peer.beliefs.parcel import InvalidParcel
from peer.membership.members import MOST_MEMBERS

# With two, the total less one site's addend is the other's.
FEWEST_SITES = 3
_WORDS = 16


class Pledge(NamedTuple):
    """An announcement's header. `small` are the `sites` that do not pass the guard alone."""

    sites: tuple[str, ...] = ()
    small: tuple[str, ...] = ()

    @property
    def header(self) -> str:
        return json.dumps(self)


@lru_cache(maxsize=16)
def read_pledge(header: str) -> Pledge:
    try:
        sites, small = json.loads(header)
        return Pledge(tuple(map(str.strip, sites)), tuple(map(str.strip, small)))
    except (ValueError, TypeError, RecursionError):
        raise InvalidParcel("a record's header is malformed") from None


class Announcement(NamedTuple):
    """It says one thing of a site's rows: whether they pass the guard `alone`."""

    min_rows: int
    alone: bool
    rows: bytes  # 32 that change with the rows, and that only the site can read
    key: bytes  # public, for masks

    @property
    def values(self) -> np.ndarray:
        words = np.frombuffer(self.rows + self.key, "<u4")
        return np.array([1, self.min_rows, self.alone, *words], float)

    @classmethod
    def read(cls, values: np.ndarray) -> Announcement:
        words = values[3:].astype("<u4").tobytes()
        return cls(int(values[1]), bool(values[2]), words[:32], words[32:])


@lru_cache(maxsize=2 * MOST_MEMBERS)
def read_announcement(body: bytes) -> Announcement:
    """All are read again whenever one has changed."""
    return Announcement.read(np.frombuffer(body))


def check_announcements(header: str, values: np.ndarray) -> None:
    read_pledge(header)
    if values.shape[1] != 3 + _WORDS or ((values < 0) | (values >= 2**32) | (values % 1 > 0)).any():
        raise InvalidParcel("a record is no announcement for masked totals")


@dataclass(frozen=True)
class Cohort:
    sites: Mapping[str, Announcement]  # that the next total covers, in order of id
    pledge: Pledge
    unpledged: tuple[str, ...]
    held_out: tuple[str, ...]  # came later, and are too small to be added
    obstacle: str | None  # to any total

    @classmethod
    def of(
        cls, announced: Mapping[str, tuple[str, Announcement]], withdrawn: Collection[str]
    ) -> Cohort:
        """`announced` has the header and the announcement of each site with rows."""
        pledges = [read_pledge(header) for header in {header for header, _ in announced.values()}]
        counted = {name for each in pledges for name in each.sites}
        sites = {
            name: each
            for name, (_, each) in sorted(announced.items())
            if each.alone or name in counted or not counted
        }
        pledge = Pledge(tuple(sites), tuple(name for name in sites if not sites[name].alone))
        gone = {name for each in pledges for name in each.small} - {*sites, *withdrawn}
        obstacle = None
        if gone:
            obstacle = (
                f"the study cannot go on without {', '.join(sorted(gone)):.500}: totals with and "
                "without so few rows would differ by just those rows. The last result stands"
            )
        elif len(sites) < FEWEST_SITES and (pledge.small or not counted):
            obstacle = (
                f"masked totals wait for {FEWEST_SITES} sites with rows, and have {len(sites)}. To "
                "go on with fewer, start again with `privacy` set to open"
            )
        header = pledge.header
        unpledged = tuple(name for name in sites if announced[name][0] != header)
        return cls(sites, pledge, unpledged, tuple(sorted(announced - sites.keys())), obstacle)

    @cached_property
    def alone(self) -> dict[str, bool]:
        return {name: each.alone for name, each in self.sites.items()}

    @cached_property
    def min_rows(self) -> int:
        return max((each.min_rows for each in self.sites.values()), default=1)

    @cached_property
    def subject(self) -> str:
        """A hash of all that the totals depend on. Keys and pledges have no part in it."""
        parts = [(name, each.min_rows, each.alone) for name, each in self.sites.items()]
        rows = b"".join(each.rows for each in self.sites.values())
        return blake2b(ascii(parts).encode() + rows, digest_size=16).hexdigest()
