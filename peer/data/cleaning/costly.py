"""Which default features would cost a site, or much of the data, for the values that they lack."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from peer.data.cleaning.missing import gaps
from peer.data.cleaning.reader import Typed

# Features go until no more than this share of the rows is lost, but none that is nearly complete.
_MOST_LOST, _NEARLY_COMPLETE = 1 / 3, 0.9
# Fewer rows may lack a value by chance.
_FEWEST_ROWS = 5


def costly_features(
    tables: Sequence[Typed], names: Sequence[str], optional: Sequence[str], keep_one: bool
) -> dict[str, str]:
    """The features to drop, each with what it lacks. `keep_one` spares the last.

    If every table alone gives the same answer, that is used, as separate agents would use it.
    """
    if not optional:
        return {}
    pooled = _costly(tables, names, optional, keep_one)
    if len(tables) == 1:
        return pooled
    alone = [
        _costly([table], [name], optional, keep_one)
        for table, name in zip(tables, names, strict=True)
    ]
    if all(each.keys() == alone[0].keys() for each in alone):
        return {name: pooled.get(name, why) for name, why in alone[0].items()}
    return pooled


def _costly(
    tables: Sequence[Typed], names: Sequence[str], optional: Sequence[str], keep_one: bool
) -> dict[str, str]:
    wanted = [_otherwise_usable(table, optional) for table in tables]
    lacking: dict[str, np.ndarray] = {}
    emptied: dict[str, list[str]] = {}
    for column in sorted(optional, key=str.casefold):
        parts = [gaps(each.values[column])[rows] for each, rows in zip(tables, wanted, strict=True)]
        if any(part.any() for part in parts):
            lacking[column] = np.concatenate(parts)
            each_table = zip(tables, names, wanted, parts, strict=True)
            emptied[column] = [site for each in each_table for site in _emptied(*each)]
    dropped = {
        column: f"has no values at {', '.join(sites[:10])}" + ", ..." * (len(sites) > 10)
        for column, sites in emptied.items()
        if sites
    }
    total = sum(int(rows.sum()) for rows in wanted)
    counts = {column: int(rows.sum()) for column, rows in lacking.items() if column not in dropped}
    gaps_in_row = sum((lacking[column] for column in counts), np.zeros(total, dtype=np.int16))
    for column in sorted(counts, key=lambda column: -counts[column]):
        if np.count_nonzero(gaps_in_row) <= _MOST_LOST * total:
            break
        if counts[column] >= max((1 - _NEARLY_COMPLETE) * total, _FEWEST_ROWS):
            dropped[column] = f"is missing in {counts[column]:,} of {total:,} rows"
            gaps_in_row -= lacking[column]
    if keep_one and dropped and len(dropped) == len(optional):
        del dropped[min(dropped, key=lambda column: int(lacking[column].sum()))]
    return dropped


def _otherwise_usable(table: Typed, optional: Sequence[str]) -> np.ndarray:
    rows = table.asked_for
    for name, column in table.values.items():
        if name not in optional:
            rows &= ~gaps(column)
    return rows if table.site is None else rows & ~gaps(table.site)


def _emptied(table: Typed, name: str, wanted: np.ndarray, lacking: np.ndarray) -> list[str]:
    if table.site is None:
        return [name] if len(lacking) >= _FEWEST_ROWS and lacking.all() else []
    sites = table.site[wanted]
    lost = (sites.counts() >= _FEWEST_ROWS) & (sites[~lacking].counts() == 0)
    return [sites.levels[at] for at in np.flatnonzero(lost)]
