"""Turning the words of a categorical column into levels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from peer.data.formats.cells import Cells
from peer.data.rows import Labels
from peer.data.spelling import BINARY, level_key, sorted_levels
from peer.data.values import NO_NUMBER, YES_NO, YES_NO_WORDS, tidy

# Three zeros are left alone: 1.000 may be a thousand.
_WHOLE = re.compile(r"(-?\d+)[.,](?:00?|0{4,}(?:e\+00)?)")

# The level that a word names, or None if it means missing.
LevelOf = Callable[[str], str | None]


def plain_level(word: str) -> str:
    """2.0 is 2, and true is yes."""
    level = tidy(word)
    if whole := _WHOLE.fullmatch(level):
        return whole[1]
    return YES_NO_WORDS.get(level.casefold().removesuffix("."), level)


def yes_no_level(word: str) -> str | None:
    level = plain_level(word)
    if level.casefold() in NO_NUMBER:
        return None
    return YES_NO.get(level.casefold().removesuffix("."), level)


def site_level(word: str) -> str | None:
    """A site's id is what was written: NA may be North America, and 01 is not 1."""
    return tidy(word) or None


def to_labels(cells: Cells, count: int, level_of: LevelOf) -> Labels:
    """A column of `count` rows, with the code -1 for a missing value.

    Of a level's spellings the commonest wins. Tables are read apart, as their sites read them.
    """
    named = [level_of(word) for word in cells.words]
    uses: Counter[str] = Counter()
    for level, rows in zip(named, cells.word_counts.tolist(), strict=True):
        if level is not None:
            uses[level] += rows
    spelling = {level: level for level in BINARY} if level_of is yes_no_level else {}
    for level in sorted(uses, key=lambda level: (-uses[level], level)):
        spelling.setdefault(level_key(level), level)
    levels = sorted_levels(spelling.values())
    position = {level_key(level): code for code, level in enumerate(levels)}
    # The last entry is the one that the code -1 picks.
    recode = [*(-1 if level is None else position[level_key(level)] for level in named), -1]
    if cells.codes is None:
        return Labels(np.full(count, -1, dtype=np.int32), levels)
    return Labels(np.array(recode, dtype=np.int32)[cells.codes], levels)


def spellings_of(words: Iterable[str], level_of: LevelOf) -> list[list[str]]:
    """The words that name each level."""
    spellings: dict[str, list[str]] = {}
    for word in sorted(set(map(tidy, words))):
        if (level := level_of(word)) is not None:
            spellings.setdefault(level_key(level), []).append(word)
    return list(spellings.values())


def without_unused(labels: Labels) -> Labels:
    """Drop the levels that only rows left out had. A yes/no column keeps both."""
    used = labels.counts() > 0
    if used.all() or labels.levels == BINARY:
        return labels
    levels = tuple(level for level, kept in zip(labels.levels, used, strict=True) if kept)
    return Labels((np.cumsum(used, dtype=np.int32) - 1)[labels.codes], levels)
