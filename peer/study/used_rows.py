"""Which rows a site's studies have used, so that no two differ by few enough to show them.

The file holds counts and keyed hashes: no value, and no name of a column or a level.
"""

from __future__ import annotations

import fcntl
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from itertools import takewhile
from pathlib import Path

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.cleaning.missing import ABSENT_NUMBER
from peer.data.fingerprints import row_hashes
from peer.data.rows import Column, Rows, Site
from peer.errors import BaygoError, Declined
from peer.storage import read_parcel, write_parcel
from peer.study.sketches import BUCKETS, is_near, sketches
from peer.study.study import Study
from peer.totals.guard import ALL, LOWER_THE_FLOOR, PADDING, Cell, columns_of
from peer.totals.guard_differences import MOST_PADDING, Tally, padding

# Of a larger table, whose padding costs little, the cells' hashes are not kept.
_MOST_CELLS = 100_000


@dataclass(frozen=True)
class _Use:
    study: str  # in words
    owner: str  # tells it from all others
    data_set: str
    tally: Tally
    hashes: np.ndarray  # of its rows, sorted
    padded: np.ndarray  # the positions of the rows that it left out
    sources: tuple[str, ...] = ()  # "COLUMN INPUT", for each input of the formula that a column has
    gaps: Mapping[str, Tally] = field(default_factory=dict)  # the rows that lack each number
    values: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # see `_Keyed`
    sketched: tuple[str, ...] = ()  # the column of each of the sketches, which include the padding
    sketches: np.ndarray = field(default_factory=lambda: np.zeros((0, BUCKETS), np.uint32))
    expansions: int = 0

    @property
    def digest(self) -> str:
        return self.owner.partition(" ")[0]

    @property
    def follows(self) -> bool:
        return not self.tally.hashed

    def pack(self) -> Parcel:
        facts = {"study": self.study, "owner": self.owner, "data_set": self.data_set}
        arrays = {"hashes": self.hashes, "padded": self.padded, "values": self.values}
        lists = {"tally": self.tally.to_json(), "sources": list(self.sources)}
        gaps = {name: each.to_json() for name, each in self.gaps.items()}
        more = {"gaps": gaps, "sketched": list(self.sketched), "expansions": self.expansions}
        return Parcel(facts | lists | more, arrays | {"sketches": self.sketches})

    @classmethod
    def unpack(cls, parcel: Parcel) -> _Use:
        study, owner, data_set = (parcel.fact(n, str) for n in ("study", "owner", "data_set"))
        tally = Tally.from_json(parcel.fact("tally", list))
        hashes = parcel.array("hashes", (None,), np.uint64)
        padded = parcel.array("padded", (None,), np.int64)
        gaps = {name: Tally.from_json(each) for name, each in parcel.fact("gaps", dict).items()}
        sources = tuple(parcel.names("sources"))
        values = parcel.array("values", (None,), np.uint64)
        sketched = tuple(map(str, parcel.fact("sketched", list)))
        found = sketched, parcel.array("sketches", (len(sketched), BUCKETS), np.uint32)
        known = sources, gaps, values, *found, parcel.fact("expansions", int)
        return cls(study, owner, data_set, tally, hashes, padded, *known)


class _Keyed:
    """A study's rows, as they are remembered."""

    def __init__(self, study: Study, rows: Rows, key: bytes) -> None:
        self._guard, self._rows, self._key = study.guard, rows, key
        named = study.guard.named(rows)
        self.columns = {self._name(n): self._hash(each) for n, each in named.items()}
        # A column that one study reads as numbers and another as levels has unlike hashes.
        self._kinds = {
            self._name(n): np.uint64(int(self._name(f"{type(each).__name__} {n}"), 16))
            for n, each in named.items()
        }
        # A table has no cross-products, but sums each number by group over the rows that have it.
        is_table = study.is_exact and not study.guard.cross_products
        by = str(getattr(study.model, "by", "")).casefold()
        self._groups = Rows({by: named[by]}) if is_table and by in named else None
        self._summed = {
            name: each
            for name, each in named.items()
            if not is_table or name == by or isinstance(each, np.ndarray)
        }
        lacking = {
            self._name(name): each == ABSENT_NUMBER
            for name, each in named.items()
            if is_table and isinstance(each, np.ndarray)
        }
        self._lacking = {name: each for name, each in lacking.items() if each.any()}
        inputs = {*named, *(name.casefold() for name in study.schema.derivation.inputs)}
        self.sources = tuple(
            f"{self._name(column)} {self._name(name)}"
            for column in named
            for name in sorted(inputs)
            if name in column and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", column)
        )

    @cached_property
    def whole(self) -> Tally:
        return self.tally(np.arange(len(self._rows)))

    @cached_property
    def sketches(self) -> list[tuple[Cell, np.ndarray]]:
        found = sketches(self._summed, self._hash, self._key, self._guard.min_rows)
        return [(self._cell(cell), sketch) for cell, sketch in found]

    def spent_by(self, earlier: list[_Use]) -> int:
        """A row a shared column for each expansion. A repeated study has the same points."""
        spent = {}
        for each in earlier:
            differs = self.whole.difference(each.tally)
            is_repeat = {*each.tally.hashed} == {*self.columns} and not any(differs.values())
            if each.expansions and not is_repeat and not self._is_new(each).all():
                shared = columns_of({cell: self.whole.cells.get(cell, [0])[0] for cell in differs})
                spent[each.tally.hashed, each.hashes.tobytes()] = each.expansions * shared
        return sum(spent.values())

    def tally(self, at: np.ndarray) -> Tally:
        hashes = {name: each[at] for name, each in self.columns.items()}
        if self._groups is None:
            plain = Tally.of(self._guard, self._rows[at], hashes)
        else:
            plain = Tally.of(replace(self._guard, cross_products=True), self._groups[at], hashes)
        return replace(plain, cells={self._cell(c): sums for c, sums in plain.cells.items()})

    def values(self, kept: np.ndarray) -> np.ndarray:
        """Hashes of the columns' kinds and, in a small table, of their distinct values."""
        is_small = len(kept) * len(self.columns) <= _MOST_CELLS
        cells = (self.columns[name][kept] ^ kind for name, kind in self._kinds.items() if is_small)
        return np.unique(np.concatenate([np.array([*self._kinds.values()], np.uint64), *cells]))

    def _is_new(self, earlier: _Use) -> np.ndarray:
        """The rows that the earlier study is sure not to have had."""
        alike = [name for name, kind in self._kinds.items() if kind in earlier.values]
        if set(alike) >= set(earlier.tally.hashed):
            return ~np.isin(self.hashes(earlier.tally.hashed), earlier.hashes)
        is_new = np.zeros(len(self._rows), bool)
        for name in alike if len(earlier.values) > len(earlier.tally.hashed) else ():
            is_new |= ~np.isin(self.columns[name] ^ self._kinds[name], earlier.values)
        return is_new

    def gaps(self, out: np.ndarray) -> dict[str, Tally]:
        lacking = self._lacking.items()
        return {n: self.tally(np.setdiff1d(np.flatnonzero(each), out)) for n, each in lacking}

    def hashes(self, columns: tuple[str, ...]) -> np.ndarray:
        halves = (self.columns[name].view(np.uint32)[1::2] for name in columns)
        return row_hashes(Rows(dict(zip(columns, halves, strict=True))))

    def closeness(self, earlier: _Use, sharers: int = 0) -> Callable[[np.ndarray], object]:
        """Gives the objection to these rows, less some, from one who holds the earlier sum.

        A masked total hides the difference among so many `sharers`, if each brings its share.
        """
        is_new = self._is_new(earlier)
        new, before = self.tally(np.flatnonzero(is_new)), earlier.tally.counts
        recoded, guard, near = self._recoded(earlier), self._guard, self._near(earlier)
        padded = self.tally(earlier.padded).counts if near else {}

        def objection(out: np.ndarray) -> object:
            tally = self.whole.plus(gone := self.tally(out), -1)
            if any(gone.counts.get(cell, 0) < guard.min_rows for cell in recoded):
                return True
            if any(abs(gone.counts.get(c, 0) - padded.get(c, 0)) < guard.min_rows for c in near):
                return True
            now, added = tally.counts, new.plus(self.tally(out[is_new[out]]), -1).counts
            # The rows that are known to be new, and as many as must then have gone.
            fewest = {
                cell: max(net, before.get(cell, 0) - now.get(cell, 0) + 2 * added.get(cell, 0))
                for cell, net in tally.difference(earlier.tally).items()
            }
            gaps = self.gaps(out)
            for name in {*gaps, *earlier.gaps} & self.columns.keys() & {*earlier.tally.hashed}:
                mine, theirs = (each.get(name, Tally()).counts for each in (gaps, earlier.gaps))
                for cell in fewest:
                    have = now.get(cell, 0) - mine.get(cell, 0)
                    if 0 < abs(have - before.get(cell, 0) + theirs.get(cell, 0)) < guard.min_rows:
                        return True
            if not sharers:
                return guard.judge(fewest)
            # Any one sharer can take its own part away.
            needed = guard.rows_needed(columns_of({cell: now.get(cell, 0) for cell in fewest}))
            is_short = fewest[ALL] * (sharers - 1) < needed
            return is_short or any(0 < count < guard.min_rows for count in fewest.values())

        return objection

    def _near(self, earlier: _Use) -> set[Cell]:
        """The cells of levels and numbers that are the earlier study's in all but a few rows."""
        if earlier.tally.rows + len(earlier.padded) != len(self._rows):
            return set()
        own, least = {cell.column for cell, _ in self.sketches}, self._guard.min_rows
        others = earlier.sketches[np.array([name not in own for name in earlier.sketched], bool)]
        near = set()
        for cell, sketch in self.sketches:
            if cell.column not in earlier.sketched and is_near(sketch, others, least):
                within = (c for c, n in self.whole.counts.items() if n and c.column == cell.column)
                near |= {cell} if cell.is_level else {ALL, *within}
        return near

    def _recoded(self, earlier: _Use) -> set[Cell]:
        """Cells nearly the size of one of an earlier column with the same input: they may nest."""
        before = [each.split() for each in earlier.sources]
        related = {
            (mine, theirs)
            for mine, source in map(str.split, self.sources)
            for theirs, other in before
            if source == other and mine != theirs and mine not in earlier.tally.hashed
        }
        if not related:
            return set()
        rows, least = min(len(self._rows), earlier.tally.rows), self._guard.min_rows
        # A cell of nearly all the rows stands for their difference, which is judged already.
        cells, old = (
            [(cell, count) for cell, count in each.counts.items() if 0 < count <= rows - least]
            for each in (self.whole, earlier.tally)
        )
        return {
            cell
            for cell, count in cells
            for other, size in old
            if (cell.column, other.column) in related and 0 < abs(count - size) < least
        }

    def _name(self, text: str) -> str:
        return blake2b(text.encode(errors="replace"), digest_size=8, key=self._key).hexdigest()

    def _cell(self, cell: Cell) -> Cell:
        hidden = Cell(self._name(cell.column), cell.is_level, self._name(repr(cell)))
        return ALL if cell == ALL else hidden

    def _hash(self, column: Column) -> np.ndarray:
        """Multiply-shift hashing, of which the high bits are used."""
        if isinstance(column, np.ndarray) and column.ndim > 1:
            column = column.sum(axis=tuple(range(1, column.ndim)), dtype=float)
        mask, factor = np.frombuffer(self._key, np.uint64)[:2]
        return np.asarray((row_hashes(Rows({"": column})) ^ mask) * (factor | np.uint64(1)))


class UsedRows:
    """Agents of several networks may share a `folder`. `agent` then tells them apart."""

    def __init__(self, folder: Path, agent: str = "") -> None:
        self._path, self._agent = folder / "used-rows.safetensors", agent

    def closeness(self, study: Study, site: Site, data_set: str) -> dict[str, bool]:
        """For the digest of each earlier study, whether the site's difference from it is unsafe."""
        try:
            key, uses = self._read()
        except (OSError, InvalidParcel):
            return {}  # `admit` says what is wrong
        if not (study.guard.is_on and uses and len(site.rows)):
            return {}
        keyed, found = _Keyed(study, site.rows, key), dict[str, bool]()
        for each in uses:
            if each.data_set == data_set and not each.follows:
                found[each.digest] = bool(keyed.closeness(each)(np.arange(0)))
        return found

    def admit(
        self,
        study: Study,
        site: Site,
        data_set: str = "",
        sharers: Mapping[str, int] | None = None,
        follows: bool = False,
    ) -> Site:
        """The site, less any padding, once that is on disk. Raises Declined.

        `sharers` counts the sites that hide a difference together with this one, by the earlier
        study's digest. A study that `follows` a file has sums of ever other lengths, beside which
        no other study's is safe.
        """
        if not study.guard.is_on or not (follows or len(site.rows)):
            return site
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                out, spent = self._padding(study, site, data_set, sharers or {}, follows)
        except OSError as error:
            folder = self._path.parent
            raise BaygoError(f"cannot keep state in {folder}: {error.strerror}") from None
        except InvalidParcel as error:
            raise BaygoError(
                f"{self._path} is damaged: {error}. Restore it; without it, the guard cannot "
                "compare a study with earlier ones"
            ) from None
        site = replace(site, spent=spent)
        if not len(out):
            return site
        rows = site.rows[np.delete(np.arange(len(site.rows)), out)]
        return replace(site, rows=rows, left_out={**site.left_out, PADDING: len(out)})

    def _padding(
        self, study: Study, site: Site, data_set: str, sharers: Mapping[str, int], follows: bool
    ) -> tuple[np.ndarray, int]:
        """With the rows that earlier studies' expansions have used up."""
        key, uses = self._read()
        owner, guard, rows = f"{study.digest} {self._agent}", study.guard, site.rows
        own = [each for each in uses if each.owner == owner]
        earlier, out, start = [u for u in uses if u.data_set == data_set], np.arange(0), 0
        name = f"the study {study.name}" + (f" at {self._agent}" if self._agent else "")
        for each in earlier:
            if each.study != name and (follows or each.follows):
                raise Declined(
                    f"{site.id} declines: {each.study} has used this data set, and a followed file "
                    "can serve one study only, since their differences would show single rows. "
                    f"Use another data set, or {LOWER_THE_FLOOR}"
                )
        if follows:
            if not any(each.follows for each in earlier):
                use = _Use(name, owner, data_set, Tally.of_count(0), out.astype(np.uint64), out)
                self._write(key, [*uses, use])
            return out, 0
        earlier, own = ([each for each in some if not each.follows] for some in (earlier, own))
        keyed, points = _Keyed(study, rows, key), study.model.expansions * study.is_exact
        before = list(takewhile(lambda each: each.owner != owner, earlier))
        spent = keyed.spent_by(before) if points else 0
        is_judged = spent and not (own or study.masked)
        if short := is_judged and replace(guard, spent=spent).objection(rows, points):
            raise Declined(
                f"{site.id} declines: earlier studies have expanded the same rows, and each "
                f"expansion gives more equations about them, so {short}. Use fewer columns or "
                f"masks, or {LOWER_THE_FLOOR}"
            )
        if own and study.is_exact:
            # The guard on updates answers for its own changes. Only appended rows can be padding.
            out, start = own[-1].padded, own[-1].tally.rows + len(own[-1].padded)
            earlier = [each for each in earlier if each.owner != owner]
            if len(rows) <= start:
                return np.asarray(out[out < len(rows)]), spent
        sharers = {} if start else sharers
        checks = [(each, keyed.closeness(each, sharers.get(each.digest, 0))) for each in earlier]

        def closest(more: np.ndarray) -> _Use | None:
            without = np.concatenate([out, start + more])
            return next((each for each, objection in checks if objection(without)), None)

        if close := closest(np.arange(0)):
            # Under masks the total of the padding is judged later, against the study's rows.
            share, alone = 0.5 if study.masked else MOST_PADDING, not (study.masked or start)
            most = int(share * len(rows))
            # A sharer's part is never seen alone, so has no leverage.
            judge = replace(guard, cross_products=False) if close.digest in sharers else guard
            if (more := padding(judge, rows[start:], closest, key, most, alone)) is None:
                raise Declined(
                    f"{site.id} declines: its rows differ so little from those of {close.study} "
                    "that the difference would show them, and to hide it would cost over "
                    f"{share:.0%} of its rows. Leave out a column with missing values, a filter "
                    f"or a recoding that only one of the two has, or {LOWER_THE_FLOOR}"
                )
            out = np.concatenate([out, start + more])
        tally, kept = keyed.whole.plus(keyed.tally(out), -1), np.delete(np.arange(len(rows)), out)
        if not any(not any(tally.difference(each.tally).values()) for each in own):
            hashes = np.sort(keyed.hashes(tally.hashed)[kept])
            known = keyed.sources, keyed.gaps(out), keyed.values(kept)
            sketched = tuple(cell.column for cell, _ in keyed.sketches)
            found = np.array([each for _, each in keyed.sketches], np.uint32).reshape(-1, BUCKETS)
            use = _Use(name, owner, data_set, tally, hashes, out, *known, sketched, found, points)
            self._write(key, [*uses, use])
        return out, spent

    def _read(self) -> tuple[bytes, list[_Use]]:
        if not self._path.exists():
            return secrets.token_bytes(32), []
        stored = read_parcel(self._path)
        uses = [_Use.unpack(stored.part(str(at))) for at in range(stored.fact("uses", int))]
        return stored.array("key", (32,), np.uint8).tobytes(), uses

    def _write(self, key: bytes, uses: list[_Use]) -> None:
        stored = Parcel({"uses": len(uses)}, {"key": np.frombuffer(key, np.uint8)})
        for at, use in enumerate(uses):
            stored |= use.pack().under(str(at))
        write_parcel(self._path, stored)
