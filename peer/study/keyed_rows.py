"""A study's rows as a site remembers them: counts and keyed hashes, and how close two are."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.data.cleaning.missing import ABSENT_NUMBER
from peer.data.fingerprints import row_hashes
from peer.data.rows import Column, Rows
from peer.study.sketches import BUCKETS, is_near, sketches
from peer.study.study import Study
from peer.totals.guard import ALL, Cell, columns_of
from peer.totals.guard_differences import Tally

# Of a larger table, whose padding costs little, the cells' hashes are not kept.
MOST_CELLS = 100_000
# How rows came to a study.
FILE, BATCH, REPLACEMENT = "file", "batch", "replacement"


@dataclass(frozen=True)
class Use:
    """One set of rows whose sums a study has released."""

    study: str  # its name, for messages
    owner: str  # its unique id, which starts with its digest
    data_set: str
    tally: Tally
    hashes: np.ndarray  # of its rows, sorted
    padded: np.ndarray  # the positions of the rows that it left out
    sources: tuple[str, ...] = ()  # "COLUMN INPUT", for each input of the formula that a column has
    gaps: Mapping[str, Tally] = field(default_factory=dict)  # the rows that lack each number
    values: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # see `KeyedRows`
    sketched: tuple[str, ...] = ()  # the column of each of the sketches, which include the padding
    sketches: np.ndarray = field(default_factory=lambda: np.zeros((0, BUCKETS), np.uint32))
    expansions: int = 0
    came: str = FILE
    beside: str = ""  # the study whose difference its padding hides
    masked: bool = False
    features: int = 0  # of a frozen body, as in `Guard`

    @property
    def digest(self) -> str:
        return self.owner.partition(" ")[0]

    @property
    def follows(self) -> bool:
        return not self.tally.hashed

    def pack(self) -> Parcel:
        names = {"study": self.study, "owner": self.owner, "data_set": self.data_set}
        facts = {**names, "came": self.came, "beside": self.beside, "masked": self.masked}
        arrays = {"hashes": self.hashes, "padded": self.padded, "values": self.values}
        lists = {"tally": self.tally.to_json(), "sources": list(self.sources)}
        gaps = {name: each.to_json() for name, each in self.gaps.items()}
        more = {"gaps": gaps, "sketched": list(self.sketched), "expansions": self.expansions}
        more |= {"features": self.features}
        return Parcel(facts | lists | more, arrays | {"sketches": self.sketches})

    @classmethod
    def unpack(cls, parcel: Parcel) -> Use:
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
        how = parcel.fact("came", str), parcel.fact("beside", str), parcel.fact("masked", bool)
        return cls(
            study,
            owner,
            data_set,
            tally,
            hashes,
            padded,
            *known,
            *how,
            parcel.fact("features", int),
        )


class KeyedRows:
    """A study's rows, as they are remembered."""

    def __init__(self, study: Study, rows: Rows, key: bytes, features: int = 0) -> None:
        self._guard, self._rows, self._key = replace(study.guard, features=features), rows, key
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

    def spent_by(self, earlier: list[Use]) -> int:
        """The rows that earlier expansions have used up: one for each shared column, each time.

        A repeated study expands at the same points, and so costs nothing.
        """
        spent = {}
        for each in earlier:
            differs = self.whole.difference(each.tally)
            is_repeat = {*each.tally.hashed} == {*self.columns} and not any(differs.values())
            if each.expansions and not is_repeat and not self.is_new(each).all():
                shared = columns_of({cell: self.whole.cells.get(cell, [0])[0] for cell in differs})
                spent[each.tally.hashed, each.hashes.tobytes()] = each.expansions * shared
        return sum(spent.values())

    def would_expose(self, earlier: Use) -> bool:
        """Whether the site's part of that total cannot pass alone, in the columns that both have.

        Sums of each site, less the difference of the two totals, would give that part.
        """
        if not (earlier.masked and self.columns.keys() & {*earlier.tally.hashed}):
            return False
        before, shared = earlier.tally.counts, self.whole.difference(earlier.tally)
        return self._guard.judge({cell: before.get(cell, 0) for cell in shared}) is not None

    def tally(self, at: np.ndarray) -> Tally:
        hashes = {name: each[at] for name, each in self.columns.items()}
        if self._groups is None:
            plain = Tally.of(self._guard, self._rows[at], hashes)
        else:
            plain = Tally.of(replace(self._guard, cross_products=True), self._groups[at], hashes)
        return replace(plain, cells={self._cell(c): sums for c, sums in plain.cells.items()})

    def values(self, kept: np.ndarray) -> np.ndarray:
        """Hashes of the columns' kinds and, in a small table, of their distinct values."""
        is_small = len(kept) * len(self.columns) <= MOST_CELLS
        cells = (self.columns[name][kept] ^ kind for name, kind in self._kinds.items() if is_small)
        return np.unique(np.concatenate([np.array([*self._kinds.values()], np.uint64), *cells]))

    def is_new(self, earlier: Use) -> np.ndarray:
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

    def closeness(self, earlier: Use, sharers: int = 0) -> Callable[[np.ndarray], object]:
        """Gives the objection to these rows, less some, from one who holds the earlier sum.

        A masked total hides the difference among so many `sharers`, if each brings its share.
        """
        is_new = self.is_new(earlier)
        new, before = self.tally(np.flatnonzero(is_new)), earlier.tally.counts
        recoded, near = self._recoded(earlier), self._near(earlier)
        # Sums of features can be subtracted only if both studies have them.
        guard = replace(self._guard, features=min(self._guard.features, earlier.features))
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

    def _near(self, earlier: Use) -> set[Cell]:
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

    def _recoded(self, earlier: Use) -> set[Cell]:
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
