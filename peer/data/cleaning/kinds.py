"""Deciding what a column is from its cells at every site."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum

import numpy as np

from peer.data.cleaning.levels import plain_level
from peer.data.formats.cells import MAX_LEVELS, Cells
from peer.data.values import MISSING, NO_NUMBER, YES_NO, YES_NO_WORDS, is_date, key, readings

# Up to this many different values, a column is plausibly a set of categories.
_FEW = 10
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|row(_?names?| ?number)?|unnamed: \d+|#"
    r"|__index_level_\d+__)|.*[a-z]I[Dd]"
)
_DATE_NAME = re.compile(r"(?i:(.*[\W_])?date([\W_].*)?)|.*[a-z]Date")
_SYMBOLS = "$\u20ac\xa3\xa5\u20b9%() -"
_WITH_UNIT = re.compile(r"([-+]?[\d.,]+)\D{1,8}")
_INFINITY = re.compile(r"[-+]?inf(inity)?")


class ColumnKind(Enum):
    """The values after the first three complete the sentence "The column ..."."""

    NUMBERS = "numbers"
    LABELS = "labels"
    YES_NO = "yes or no"
    EMPTY = "is empty"
    IDS = "looks like an identifier"
    DATES = "holds dates or times"
    TEXT = "holds free text or identifiers"


def infer(name: str, sites: Sequence[Cells], named: bool, target: bool) -> ColumnKind:
    """The column's kind. It is NUMBERS too if a few cells hold words, which are then refused.

    A `named` column is one that the user asked for, and so is not judged by its name.
    """
    counts = [_words(cells) for cells in sites]
    words: Counter[str] = Counter()
    for own in counts:
        words.update(own)
    if not named and _ID_NAME.fullmatch(name):
        return (
            ColumnKind.IDS
            if words or any(cells.number_count for cells in sites)
            else ColumnKind.EMPTY
        )
    numbers = [cells.numbers for cells in sites if cells.number_count and cells.numbers is not None]
    if not words:
        if not numbers and any(key(word) in MISSING for cells in sites for word in cells.words):
            return ColumnKind.LABELS  # such as NA, where that is not a mark
        if not numbers:
            return ColumnKind.NUMBERS if named else ColumnKind.EMPTY
        serial = not named and _DATE_NAME.fullmatch(name) and np.nanmin(numbers[0]) > 10_000
        return ColumnKind.DATES if serial else ColumnKind.NUMBERS
    if _mostly(words, is_date) and words.total() > sum(cells.number_count for cells in sites):
        return ColumnKind.DATES
    if is_yes_no(sites):
        return ColumnKind.YES_NO
    if any(0 < cells.number_count >= own.total() for cells, own in zip(sites, counts, strict=True)):
        return ColumnKind.NUMBERS
    if any(cells.spellings and cells.spellings.overflowed for cells in sites):
        return ColumnKind.NUMBERS  # A long run of them came before the words.
    if _mostly(words, _is_formatted_number) or (len(words) > _FEW and _mostly(words, _has_unit)):
        return ColumnKind.NUMBERS
    if numbers and len(np.unique(np.concatenate(numbers))) > max(_FEW, len(words)):
        return ColumnKind.NUMBERS
    if len(words) > MAX_LEVELS or any(cells.overflowed for cells in sites):
        return ColumnKind.TEXT
    # Each site's own counts are judged too, so that separate agents infer the same kind.
    unique = _mostly_unique(words) and any(
        _mostly_unique(own) or _all_unique(own) for own in counts
    )
    unique = unique or (not named and all(map(_surely_text, counts)))
    if unique and _mostly(words, _has_unit):
        return ColumnKind.NUMBERS
    return ColumnKind.TEXT if unique and not target else ColumnKind.LABELS


def is_unclear(name: str, site: Sequence[Cells], optional: bool) -> bool:
    """Whether other sites' rows could change the kind of this site's column, unnoticed."""
    kind = infer(name, site, not optional, target=True)
    if kind is not ColumnKind.LABELS:
        return False
    words, levels = _words(site[0]), _keys(site)
    # "None" beside yes is the other answer, unless another site has no as well.
    if levels & (NO_NUMBER - MISSING) and levels - NO_NUMBER <= YES_NO_WORDS.keys():
        return True
    return optional and (_mostly_unique(words) or _all_unique(words)) and not _surely_text(words)


def yes_no_codings(name: str, site: Sequence[Cells], kind: ColumnKind) -> dict[str, str]:
    """What a site's reading of a column assumes of the other sites', as in `Site.codings`."""
    keys, column, initials = _keys(site), f"kind of {key(name)}", f"kind of Y and N in {key(name)}"
    if kind is ColumnKind.YES_NO:
        translated = site[0].number_count or keys - YES_NO_WORDS.keys()
        return dict.fromkeys([initials, *[column] * bool(translated)], "yes or no")
    if keys <= YES_NO.keys():
        return {}
    has_initials = keys & (YES_NO.keys() - YES_NO_WORDS.keys())
    return dict.fromkeys([column, *[initials] * bool(has_initials)], "other categories")


def is_yes_no(sites: Sequence[Cells]) -> bool:
    """Whether a column holds only answers of yes and no."""
    words = _keys(sites)
    # N alone may be north and F female, so initials count only as a pair or beside a full word.
    shown = words & YES_NO_WORDS.keys() or {"y", "n"} <= words or {"t", "f"} <= words
    if not shown or not words - NO_NUMBER <= YES_NO.keys():
        return False
    numbers = [cells.numbers for cells in sites if cells.numbers is not None]
    if not all(np.isin(values[~np.isnan(values)], (0, 1)).all() for values in numbers):
        return False
    # Beside yes alone, "none" or a dash is the other answer and not a missing one.
    return not words & NO_NUMBER or len({YES_NO[word] for word in words - NO_NUMBER}) == 2


def _keys(sites: Sequence[Cells]) -> set[str]:
    levels = {plain_level(word).casefold() for cells in sites for word in cells.words}
    return {level if level in NO_NUMBER else level.removesuffix(".") for level in levels}


def _mostly_unique(words: Counter[str]) -> bool:
    return len(words) == words.total() > 4 or _FEW < len(words) > words.total() / 2


def _all_unique(words: Counter[str]) -> bool:
    return len(words) == words.total() > 2


def _surely_text(words: Counter[str]) -> bool:
    return len(words) > max(2 * _FEW, 0.9 * words.total())


def _words(cells: Cells) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word, count in zip(cells.words, cells.word_counts.tolist(), strict=True):
        if (folded := key(word)) not in NO_NUMBER:
            counts[folded] += count
    return counts


def _mostly(words: Counter[str], test: Callable[[str], bool]) -> bool:
    return 2 * sum(count for word, count in words.items() if test(word)) > words.total()


def _is_formatted_number(word: str) -> bool:
    """Such as $12, 45%, (3.5), an ambiguous 1,234, or infinity."""
    return bool(readings(word.strip(_SYMBOLS)) or _INFINITY.fullmatch(word))


def _has_unit(word: str) -> bool:
    match = _WITH_UNIT.fullmatch(word)
    return match is not None and bool(readings(match[1]))
