"""Turning the words of a categorical column into levels that every site spells alike."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from peer.data.formats.cells import Cells
from peer.data.rows import Labels
from peer.data.spelling import level_key
from peer.data.values import MISSING, NO_NUMBER, YES_NO, YES_NO_WORDS, tidy

# Three zeros are left alone: 1.000 may be a thousand.
_WHOLE = re.compile(r"(-?\d+)[.,](?:00?|0{4,}(?:e\+00)?)")
BINARY = ("no", "yes")

LevelOf = Callable[[str], str | None]


def plain_level(word: str) -> str | None:
    """The level that a word names, or None if it means missing. 2.0 is 2, and true is yes."""
    level = tidy(word)
    if level.casefold() in MISSING:
        return None
    if whole := _WHOLE.fullmatch(level):
        return whole[1]
    return YES_NO_WORDS.get(level.casefold().removesuffix("."), level)


def yes_no_level(word: str) -> str | None:
    level = plain_level(word)
    if level is None or level.casefold() in NO_NUMBER:
        return None
    return YES_NO.get(level.casefold().removesuffix("."), level)


def site_level(word: str) -> str | None:
    """A site's id is what was written: NA may be North America, and 01 is not 1."""
    return tidy(word) or None


def to_labels(sites: Sequence[Cells], counts: Sequence[int], level_of: LevelOf) -> list[Labels]:
    """Each site's column of `counts` rows, with the code -1 for a missing value.

    Of spellings that differ in case or by a closing full stop, the commonest wins.
    """
    named = [[level_of(word) for word in cells.words] for cells in sites]
    uses: Counter[str] = Counter()
    for cells, own in zip(sites, named, strict=True):
        for level, count in zip(own, cells.word_counts.tolist(), strict=True):
            if level is not None:
                uses[level] += count
    spelling: dict[str, str] = {}
    for level in sorted(uses, key=lambda level: (-uses[level], level)):
        spelling.setdefault(_stem(level), level)

    columns = []
    for cells, own, count in zip(sites, named, counts, strict=True):
        spelt = [None if level is None else spelling[_stem(level)] for level in own]
        present = {level for level in spelt if level is not None}
        if level_of is yes_no_level:
            present.update(BINARY)
        levels = tuple(sorted(present, key=str.casefold))
        position: dict[str | None, int] = {level: code for code, level in enumerate(levels)}
        # The last entry is the one that the code -1 picks.
        recode = np.array([*(position.get(level, -1) for level in spelt), -1], dtype=np.int32)
        codes = np.full(count, -1, dtype=np.int32) if cells.codes is None else recode[cells.codes]
        columns.append(Labels(codes, levels))
    return columns


def without_unused(labels: Labels) -> Labels:
    """Drop the levels that only rows left out had. A yes/no column keeps both."""
    used = labels.counts() > 0
    if used.all() or labels.levels == BINARY:
        return labels
    levels = tuple(level for level, kept in zip(labels.levels, used, strict=True) if kept)
    return Labels((np.cumsum(used, dtype=np.int32) - 1)[labels.codes], levels)


def _stem(level: str) -> str:
    return level_key(level)
