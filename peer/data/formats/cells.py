"""A table's cells as read, before anything is known of what each column means."""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from peer.data.values import first_few, key, parse_number, quoted
from peer.errors import BaygoError

MAX_COLUMNS = 2_000
MAX_LEVELS = 2_000
MAX_CELLS = 1_000_000_000
# Past this many spellings a column is free text, and reading it further would only cost memory.
MAX_WORDS = 5 * MAX_LEVELS
_FEW = 20


@dataclass(frozen=True)
class Cells:
    """Row i holds `numbers[i]`, or `words[codes[i]]`, or nothing (NaN and -1).

    Either array is None where it would hold nothing. Both stop early when `overflowed`.
    """

    numbers: np.ndarray | None
    codes: np.ndarray | None = None
    words: tuple[str, ...] = ()
    overflowed: bool = False
    # How the numbers were written, as words, where that may not be the shortest way: 007, 1.10.
    spellings: Cells | None = None

    def as_text(self) -> Cells:
        """The cells as written, for a column that turns out to hold labels."""
        if self.numbers is None or not self.number_count:
            return replace(self, numbers=None)
        spellings = self.spellings or Cells(None)
        if self.overflowed or spellings.overflowed:
            return Cells(None, overflowed=True)
        words = {word: code for code, word in enumerate(self.words)}
        codes = (
            np.full(len(self.numbers), -1, np.int16) if self.codes is None else self.codes.copy()
        )

        def assign(rows: np.ndarray, texts: Iterable[str], index: np.ndarray) -> None:
            codes[rows] = np.array([words.setdefault(text, len(words)) for text in texts])[index]

        if spellings.codes is not None:
            assign(spelt := spellings.codes >= 0, spellings.words, spellings.codes[spelt])
        plain = (codes < 0) & ~np.isnan(self.numbers)
        values = np.unique(numbers := self.numbers[plain])
        if len(values) > MAX_LEVELS:
            return Cells(None, overflowed=True)
        assign(plain, map(_shortest, values.tolist()), np.searchsorted(values, numbers))
        return Cells(None, codes, tuple(words))

    @cached_property
    def word_counts(self) -> np.ndarray:
        if self.codes is None:
            return np.zeros(0, dtype=np.int64)
        return np.bincount(self.codes + 1, minlength=len(self.words) + 1)[1:]

    @cached_property
    def number_count(self) -> int:
        return 0 if self.numbers is None else int(np.count_nonzero(~np.isnan(self.numbers)))


class CellsBuilder:
    """Gathers a column block by block, in buffers that grow without a second copy."""

    def __init__(self, as_text: bool, mark: str | None, point_is_usual: bool = True) -> None:
        self.as_text = as_text
        self.overflowed = False
        self._mark = mark
        self._point_is_usual = point_is_usual
        self._count = 0
        self._lead = 0  # of numbers over words
        self._numbers = bytearray()
        self._codes = bytearray()
        self._words: dict[str, int] = {}
        self._spellings = None if as_text else CellsBuilder(True, None)

    @property
    def needs_spellings(self) -> bool:
        """Whether the numbers may yet turn out to be labels."""
        return self._spellings is not None

    def add(self, texts: np.ndarray, numbers: np.ndarray | None = None) -> None:
        """Append rows. Where `numbers` has a value already, the text is only its spelling."""
        if self.overflowed:
            return
        if numbers is None:
            numbers = np.full(len(texts), np.nan)
        unread = np.flatnonzero(np.isnan(numbers))
        if len(unread):
            codes = np.full(len(texts), -1, dtype=np.int16)
            numbers[unread], codes[unread] = self._read(texts[unread].tolist())
            self._lead -= int(np.count_nonzero(codes >= 0))
            if self._words:
                self._pad(self._codes, np.int16(-1))
                self._codes += codes.data
        found = ~np.isnan(numbers)
        if self._numbers or found.any():
            self._pad(self._numbers, np.float64("nan"))
            self._numbers += numbers.data
            self._lead += int(np.count_nonzero(found))
            self._add_spellings(texts, found)
        self._count += len(texts)

    def finish(self) -> Cells:
        numbers = codes = None
        if self._numbers:
            numbers = np.frombuffer(self._numbers, dtype=np.float64)
        if self._codes:
            self._pad(self._codes, np.int16(-1))
            codes = np.frombuffer(self._codes, dtype=np.int16)
        spellings = None if self.as_text else Cells(None, overflowed=True)
        if self._spellings is not None:
            self._spellings._count = self._count
            spellings = self._spellings.finish()
        return Cells(numbers, codes, tuple(self._words), self.overflowed, spellings)

    def _add_spellings(self, texts: np.ndarray, found: np.ndarray) -> None:
        spellings = self._spellings
        if spellings is None or not (spelt := found & texts.astype(bool)).any():
            return
        # A column that is mostly numbers holds labels only as a target with a few classes.
        limit = _FEW if self._lead > 0 else MAX_LEVELS
        if len(spellings._words.keys() | texts[spelt][: 10 * limit].tolist()) > limit:
            self._spellings = None
            return
        spellings._count = self._count
        spellings.add(np.where(spelt, texts, ""))

    def _pad(self, buffer: bytearray, nothing: np.generic) -> None:
        buffer += nothing.tobytes() * (self._count - len(buffer) // nothing.itemsize)

    def _read(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        distinct = {text: position for position, text in enumerate(dict.fromkeys(texts))}
        numbers = np.full(len(distinct), np.nan)
        codes = np.full(len(distinct), -1, dtype=np.int16)
        for text, position in distinct.items():
            word = text.strip()
            # DuckDB leaves the quotes on a cell that has two or more spaces before them.
            if text.startswith("  ") and len(word) > 1 and word[0] == word[-1] == '"':
                word = word[1:-1].replace('""', '"').strip()
            mark = self._mark or ("." if self._point_is_usual and "," not in word else None)
            value = None if self.as_text else parse_number(word, mark)
            if value is not None:
                numbers[position] = value
            elif word:
                codes[position] = self._words.setdefault(word, len(self._words))
                if len(self._words) > MAX_WORDS:
                    self.overflowed = True
                    break
        index = np.fromiter(map(distinct.__getitem__, texts), dtype=np.intp, count=len(texts))
        return numbers[index], codes[index]


def _shortest(number: float) -> str:
    if number.is_integer():
        return str(int(number))
    # A frame's or a Parquet file's float32 would otherwise show digits that it never had.
    return str(np.float32(number)) if float(np.float32(number)) == number else repr(number)


@dataclass(frozen=True)
class Sheet:
    """Some columns of a table, by position. A tensor column is its own array."""

    cells: dict[int, Cells | np.ndarray]
    count: int
    # Rows of bare separators. They hold no data, but keep their place among rows to predict.
    blank: np.ndarray | None = None


@dataclass(kw_only=True)
class Table(ABC):
    """A source with named columns. `name` is how messages refer to it."""

    name: str
    header: tuple[str, ...]
    # Rows that came before these, for the row numbers in messages about a growing file.
    rows_before: int = 0
    # What a format knows by itself: other names of its columns, defaults, types, a test set.
    aliases: Mapping[str, str] = field(default_factory=dict)
    usual_target: str | None = None
    usual_features: tuple[str, ...] | None = None
    categorical: tuple[str, ...] = ()
    test: Table | None = None
    # The format has a null of its own, so that a text such as NA is only a text.
    has_nulls: bool = False
    # What the user should know of how it was read.
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.header) > MAX_COLUMNS:
            raise BaygoError(
                f"{self.name} has {len(self.header):,} columns; the limit is {MAX_COLUMNS:,}."
            )

    @abstractmethod
    def read(self, as_text: Mapping[int, bool]) -> Sheet:
        """The columns at these positions; those marked True as written, with no number parsed."""

    def is_categorical_target(self, name: str) -> bool:
        """Whether the format takes this column for class labels when it is the target."""
        return False

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.header):
            positions.setdefault(key(name), []).append(position)
        return positions

    def find(self, name: str) -> int | None:
        found = self._positions.get(key(self.aliases.get(key(name), name)), [])
        if len(found) > 1:
            raise BaygoError(
                f"{self.name} has {len(found)} columns named {quoted(name)}. Rename all but one."
            )
        return found[0] if found else None

    def position(self, name: str) -> int:
        found = self.find(name)
        if found is None:
            advice = suggestion(name, self.header)
            raise BaygoError(f"{self.name} has no column {quoted(name)}. {advice}")
        return found


def check_size(cells: int, name: str) -> None:
    if cells > MAX_CELLS:
        raise BaygoError(f"{name} holds more values than the limit of {MAX_CELLS:,}.")


def suggestion(name: str, header: Sequence[str]) -> str:
    """The nearest column's name, or else a list of the columns."""
    names = {key(column): column for column in header if column}
    if nearest := difflib.get_close_matches(key(name), names, n=1):
        return f"Did you mean {quoted(names[nearest[0]])}?"
    return listing(header)


def listing(header: Sequence[str]) -> str:
    names = [quoted(name) for name in header if name]
    return f"Its columns are {first_few(names, 30)}." if names else "It has no columns."
