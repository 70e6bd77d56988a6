"""What stands for a missing value: the marks that are known, and the codes to ask about."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from peer.data.formats.cells import Cells
from peer.data.rows import Column, Labels
from peer.data.spelling import number_level
from peer.data.values import MISSING, key, parse_number, quoted
from peer.errors import BaygoError

# The regions beside which NA is North America. Beside codes of two letters it may be Namibia.
_REGIONS = frozenset({"EU", "EUR", "EMEA", "APAC", "ASIA", "LATAM", "MEA", "MENA", "ROW", "SA"})
_COUNTRY, _NO_PLACE = re.compile(r"[A-Z]{2}"), re.compile(r"[ACGT]{2}|NO")
# No level is spelt like #N/A or <NA>, so no list takes such marks away.
_UNMISTAKABLE = frozenset(mark for mark in MISSING if mark[:1] in "#<($\\")
# What codebooks use: 9, 98, 777, 999.9, -1 to -9, -88, and whole numbers from -100 down.
_CODE = re.compile(r"-?(9+[78]?(\.9+)?|7+|8+)|-([1-9]|\d{3,})")
# The codes that a few rows are enough to doubt: 999, -99, -200.
_WELL_KNOWN_CODE = re.compile(r"(-|9)99+(\.9+)?|-\d00+")
# How many ranges of the other values lie between them and a code, or any other repeated value.
_FAR, _VERY_FAR = 3, 10
_FEWEST_ROWS, _MANY_VALUES, _SAMPLE, _MOST_CODES = 5, 10, 50_000, 5


def marks_of(name: str, missing: Sequence[str] | None, has_nulls: bool) -> frozenset[str]:
    """The keys of the marks of one column."""
    usual = MISSING if is_open(name, missing) else _UNMISTAKABLE
    return frozenset({"", *_given(name, missing), *(() if has_nulls else usual)})


def is_open(name: str, missing: Sequence[str] | None) -> bool:
    """Whether the usual marks apply: numbers add to them; a word or an empty list replaces them."""
    if missing is not None and not missing:
        return False
    return all(parse_number(mark, ".") is not None for mark in _given(name, missing))


def _given(name: str, missing: Sequence[str] | None) -> list[str]:
    entries = (key(each).rpartition("=") for each in missing or ())
    return [mark for column, _, mark in entries if column in ("", key(name), key(_listed(name)))]


def _listed(name: str) -> str:
    """A column's name as a list of marks can hold it."""
    return name.replace(",", "")


def _option(missing: Sequence[str] | None, marks: Mapping[str, Sequence[str]]) -> str:
    """The option as it was given, with more marks for some columns."""
    added = (f"{_listed(name)}={mark}" for name, each in marks.items() for mark in each)
    return "--missing " + shlex.quote(",".join([*(missing or ()), *added]))


@lru_cache(maxsize=64)
def _numeric(marks: frozenset[str]) -> list[float]:
    return [value for mark in marks if (value := parse_number(mark, ".")) is not None]


def without_marks(cells: Cells, marks: frozenset[str]) -> Cells:
    """With those cells empty. A mark that is a number matches however that number is written."""
    codes = _numeric(marks)
    if codes and cells.numbers is not None:
        # Single precision too, in which a code such as -999.9 may have been stored.
        with np.errstate(over="ignore"):
            stored = [*codes, *(float(np.float32(code)) for code in codes if code % 1)]
        numbers = np.where(np.isin(cells.numbers, stored), np.nan, cells.numbers)
        cells = replace(cells, numbers=numbers)
    kept = [
        at
        for at, word in enumerate(cells.words)
        if key(word) not in marks and not (codes and parse_number(word, None) in codes)
    ]
    if cells.codes is None or len(kept) == len(cells.words):
        return cells
    recode = np.full(len(cells.words) + 1, -1, dtype=cells.codes.dtype)
    recode[kept] = np.arange(len(kept))
    return replace(cells, codes=recode[cells.codes], words=tuple(cells.words[at] for at in kept))


def refuse_doubtful_na(
    where: str, words: Mapping[str, set[str]], missing: Sequence[str] | None
) -> None:
    """Asks about NA in the columns where it stands among regions or countries."""
    names = [name for name in words if _may_name_a_region(words[name]) and is_open(name, missing)]
    if names:
        raise BaygoError(
            f"{where}: in column {', '.join(map(quoted, names))}, NA stands among codes like it. "
            f"Give {_option(missing, {name: [''] for name in names})} if it is one of them, or "
            f"{_option(missing, {name: ['NA'] for name in names})} if it means missing. "
            "In a network file the key is `missing`."
        )


def _may_name_a_region(words: set[str]) -> bool:
    if "NA" not in words:
        return False
    others = {word for word in words if key(word) not in MISSING}
    countries = all(map(_COUNTRY.fullmatch, others)) and not all(map(_NO_PLACE.fullmatch, others))
    return countries or bool(others & _REGIONS)


def refuse_sentinels(
    where: str, columns: Mapping[str, Sequence[Column]], missing: Sequence[str] | None, later: bool
) -> None:
    """The advice is by column, since 99 may be a code in one and an age in another."""
    found = {}
    for name, parts in columns.items():
        if is_open(name, missing) and (numbers := [*map(_numbers, parts)])[0].ndim == 1:
            found[name] = sentinels(numbers, later)
    if not (found := {name: codes for name, codes in found.items() if codes}):
        return
    listed = "; ".join(f"{quoted(name)} holds {', '.join(each)}" for name, each in found.items())
    raise BaygoError(
        f"{where}: column {listed}, far from all other values. "
        f"Give {_option(missing, found)} if that stands for a missing value, or "
        f"{_option(missing, {name: ['NA'] for name in found})} if it is a real value. "
        "In a network file the key is `missing`."
    )


def _numbers(column: Column) -> np.ndarray:
    if not isinstance(column, Labels):
        return column
    values = [parse_number(level, ".") for level in column.levels]
    return np.asarray(np.array([*values, None], dtype=float)[column.codes])


def sentinels(parts: Sequence[np.ndarray], later: bool = False) -> list[str]:
    """The repeated codes at either end of a numeric column that lie far from its other values.

    `later` rows, of a stream or to predict, may be few and alike, so only well-known codes count.
    """
    values, counts = _with_its_ends(parts)
    suspects: dict[int, tuple[str, bool]] = {}
    for at in sorted({*range(len(values))[:_MOST_CODES], *range(len(values))[-_MOST_CODES:]}):
        value, count = float(values[at]), counts[at]
        # Seven digits are those of single precision.
        text = number_level(value) if value.is_integer() else f"{value:.7g}"
        if _WELL_KNOWN_CODE.fullmatch(text):
            # Once is enough for 9999 in one table, but an endless stream may come to it by chance.
            is_code = count > 1 or ("-999" if later else "999") in text
            if is_code or not later:
                suspects[at] = text, is_code
        elif later:
            continue
        elif _CODE.fullmatch(text) and (value not in (7, 8) or 9 in values):
            if count > 1 + (abs(value) < 10):
                suspects[at] = text, True
        elif count > 2 and len(values) > _MANY_VALUES and value not in (0, 1):
            suspects[at] = text, False
    # A suspect near the other values joins them and widens their range, so this is repeated.
    while suspects:
        rest = np.delete(values, list(suspects))
        if len(rest) < 2 or np.delete(counts, list(suspects)).sum() < _FEWEST_ROWS:
            return []
        far = {
            at: each for at, each in suspects.items() if _is_far(values[at], rest, each[1], later)
        }
        if far == suspects:
            break
        suspects = far
    return [text for text, _ in suspects.values()]


def _is_far(value: float, rest: np.ndarray, is_code: bool, later: bool) -> bool:
    """`rest` is sorted. 999 is not far from pressures of 1003 and 1004."""
    low, high = float(rest[0]), float(rest[-1])
    gap, span = max(low - value, value - high), high - low
    step = span / (len(rest) - 1)
    # Below a quantity that is never negative, or above a scale of 1 to 5, a few steps are far.
    if is_code and not later and (value < 0 <= low or (low in (0, 1) and step == 1)):
        return gap >= _FAR * step
    return gap > max((_FAR if is_code else _VERY_FAR) * span, abs(value) / 2)


def _with_its_ends(parts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Distinct values and their counts: of a sample, but in full for those at either end."""
    step = 1 + sum(map(len, parts)) // _SAMPLE
    sample = np.concatenate([part[::step] for part in parts])
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    if step == 1 or not len(values):
        return values, counts
    low, high = values[:_MOST_CODES][-1], values[-_MOST_CODES:][0]
    inner = slice(_MOST_CODES, -_MOST_CODES)
    tally = Counter(dict(zip(values[inner].tolist(), counts[inner].tolist(), strict=True)))
    for part in parts:
        ends, rows = np.unique(part[(part <= low) | (part >= high)], return_counts=True)
        tally.update(dict(zip(ends.tolist(), rows.tolist(), strict=True)))
    values, counts = np.array(sorted(tally.items())).T
    return values, counts
