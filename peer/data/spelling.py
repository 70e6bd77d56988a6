"""Which spellings name one level, and the order of levels.

A level's key depends on its own text alone, so that sites, streams and predictions agree without
seeing each other's rows.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from peer.data.values import YES_NO, parse_number, quoted

BINARY = ("no", "yes")
# Before the class that `--event` names, it names all the others together.
OTHER_THAN = "other than "
_GENOTYPE = re.compile(r"(?:([a-z])[/|]?\1[ ;,]?)+")


def level_key(level: str) -> str:
    """Letter case and a closing full stop do not count, except case in genotypes: Aa, AaBb."""
    stem = level.removesuffix(".")
    return stem if _GENOTYPE.fullmatch(folded := stem.casefold()) else folded


def number_level(value: float) -> str:
    if value.is_integer():
        return str(int(value)) if abs(value) < 1e15 else repr(value)
    # A value stored in single precision would otherwise show digits that it never had.
    return str(single) if float(single := np.float32(value)) == value else repr(value)


def class_level(level: str, mark: str | None = None) -> str:
    """A class that is a number is named by its value: 01 and 1.0 are 1."""
    value = parse_number(level, mark or ".")
    value = parse_number(level, None) if value is None else value
    return level if value is None or abs(value) >= 1e15 else number_level(value)


def sorted_levels(levels: Collection[str]) -> tuple[str, ...]:
    """Numbers by value, and then words by the alphabet. An event comes after its complement."""
    if len(levels) == 2 and max(levels, key=len) == OTHER_THAN + min(levels, key=len):
        return tuple(sorted(levels, key=len, reverse=True))

    def place(level: str) -> tuple[bool, float, str, str]:
        value = parse_number(level, ".")
        return value is None, value or 0.0, level.casefold(), level

    return tuple(sorted(levels, key=place))


def merge_levels(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """The sorted union. Of a level's spellings, the first by code point stands for all.

    Where some lists have no and yes, and the others 0 and 1 or initials, it is no and yes.
    """
    spellings: dict[str, str] = {}
    for level in sorted({level for levels in lists for level in levels}):
        spellings.setdefault(level_key(level), level)
    keys = spellings.keys()
    if keys <= YES_NO.keys() and keys & BINARY and keys - BINARY:
        answers = [[YES_NO[key] for key in set(map(level_key, levels))] for levels in lists]
        if all(len(own) == len(set(own)) for own in answers):
            return tuple(sorted({YES_NO[key] for key in keys}))
    return sorted_levels(spellings.values())


def merge_notes(column: str, groups: Iterable[Collection[str]]) -> list[str]:
    """Names the spellings that are taken for one level, from those of each level."""
    named = (" = ".join(map(quoted, sorted(group))) for group in groups if len(group) > 1)
    merged = "; ".join(named)
    return [f"Spellings merged in column {quoted(column)}: {merged}."] if merged else []


def level_positions(levels: Sequence[str], among: Sequence[str]) -> list[int]:
    """The position of each of `levels` in `among`, however it is spelt there, or else -1."""
    exact = {level: at for at, level in enumerate(among)}
    if all(level in exact for level in levels):
        return [exact[level] for level in levels]
    known = {level_key(level): at for at, level in enumerate(among)}
    if known.keys() <= set(BINARY):
        known |= {word: known[answer] for word, answer in YES_NO.items() if answer in known}
    # A list of classes may spell the class 1 as 01.
    known = {class_level(level): at for at, level in enumerate(among)} | known
    return [exact.get(level, known.get(level_key(level), -1)) for level in levels]
