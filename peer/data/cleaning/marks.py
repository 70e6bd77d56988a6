"""What stands for a missing value: the marks that are known, and the codes to ask about."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from peer.data.formats.cells import Cells
from peer.data.rows import Column, Labels
from peer.data.spelling import number_level
from peer.data.values import MISSING, YES_NO, key, parse_number, quoted
from peer.errors import BaygoError

_REGION = re.compile(r"[A-Z]{2,5}")
# What codebooks use, such as 9, 98, 888 and 999.9, and any negative whole number from -9 down.
_CODE = re.compile(r"-?(9+[78]?(\.9+)?|77+|88+)|-(9|\d\d+)")
# The codes that a few rows are enough to doubt: 999, -99, -200.
_WELL_KNOWN_CODE = re.compile(r"(-|9)99+(\.9+)?|-\d00+")
# A code lies at least this many times the range of the other values from them.
_FAR = 3
_FEWEST_ROWS, _MANY_VALUES, _SAMPLE = 5, 10, 50_000


def marks_of(name: str, missing: Sequence[str] | None, has_nulls: bool) -> frozenset[str]:
    """The keys of the marks of one column."""
    if missing is None:
        return frozenset({""}) if has_nulls else MISSING
    return frozenset({"", *(key(mark).removeprefix(f"{key(name)}=") for mark in missing)})


def without_marks(cells: Cells, marks: frozenset[str]) -> Cells:
    """With those cells empty. A mark that is a number matches however that number is written."""
    codes = [value for mark in marks if (value := parse_number(mark, ".")) is not None]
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


def may_name_a_region(words: set[str]) -> bool:
    """Whether NA stands among codes such as EU and APAC."""
    others = {word for word in words if key(word) not in MISSING}
    alike = all(_REGION.fullmatch(word) and key(word) not in YES_NO for word in others)
    return "NA" in words and bool(others) and alike


def refuse_sentinels(where: str, columns: Mapping[str, Sequence[Column]], later: bool) -> None:
    """Asks about all of them at once, since any list of marks is taken as the whole answer."""
    found = {}
    for name, parts in columns.items():
        if (numbers := [*map(_numbers, parts)])[0].ndim == 1 and (
            codes := sentinels(numbers, later)
        ):
            found[name] = codes
    if not found:
        return
    listed = "; ".join(f"{quoted(name)} holds {', '.join(each)}" for name, each in found.items())
    marks = ",".join(dict.fromkeys(code for each in found.values() for code in each))
    raise BaygoError(
        f"{where}: column {listed}, far from all other values. If that stands for a missing value, "
        f"give --missing={marks}; if it is a real value, a list without it, such as --missing NA. "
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
    suspects = {}
    for at in sorted({*range(len(values))[:3], *range(len(values))[-3:]}):
        # Seven digits are those of single precision.
        value = float(values[at])
        text = number_level(value) if value.is_integer() else f"{value:.7g}"
        if _WELL_KNOWN_CODE.fullmatch(text):
            # Once is enough for 9999 in one table, but an endless stream may come to it by chance.
            suspect = counts[at] > 1 or ("-999" if later else "999") in text
        elif _CODE.fullmatch(text):
            suspect = not later and counts[at] > 1 + (abs(value) < 10)
        else:
            common = counts[at] > 2 and len(values) > _MANY_VALUES
            suspect = not later and common and value.is_integer() and value not in (0, 1)
        if suspect:
            suspects[at] = text
    # A suspect that is near the others is one of them, which may bring the next one near.
    while suspects:
        rest = np.delete(values, list(suspects))
        if len(rest) < 2 or np.delete(counts, list(suspects)).sum() < _FEWEST_ROWS:
            return []
        near = [at for at in suspects if not _is_far(float(values[at]), rest, later)]
        if not near:
            break
        suspects = {at: text for at, text in suspects.items() if at not in near}
    return list(suspects.values())


def _is_far(code: float, rest: np.ndarray, later: bool) -> bool:
    """`rest` is sorted. 999 is not far from pressures of 1003 and 1004."""
    low, high = float(rest[0]), float(rest[-1])
    gap, span = max(low - code, code - high), high - low
    if code < 0 <= low and len(rest) >= _MANY_VALUES and not later:
        # The one negative value of a quantity that has none, however wide its range.
        return gap > _FAR * span / len(rest)
    return gap > max(_FAR * span, abs(code) / 2)


def _with_its_ends(parts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Distinct values and their counts: of a sample, but in full for the three at either end."""
    step = 1 + sum(map(len, parts)) // _SAMPLE
    sample = np.concatenate([part[::step] for part in parts])
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    if step == 1 or not len(values):
        return values, counts
    low, high = values[:3][-1], values[-3:][0]
    tally = Counter(dict(zip(values[3:-3].tolist(), counts[3:-3].tolist(), strict=True)))
    for part in parts:
        ends, rows = np.unique(part[(part <= low) | (part >= high)], return_counts=True)
        tally.update(dict(zip(ends.tolist(), rows.tolist(), strict=True)))
    values, counts = np.array(sorted(tally.items())).T
    return values, counts
