"""Columns with two values, which one site may code 0 and 1 and another 1 and 2."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from peer.data.rows import Column, Labels, Site
from peer.data.spelling import BINARY, number_level, sorted_levels
from peer.data.values import key, parse_number, quoted
from peer.errors import BaygoError

# Other pairs in a feature, such as two years or two doses, may well differ between sites.
_USUAL_PAIRS = {("0", "1"), ("1", "2"), ("-1", "1")}
# Fewer rows may show just two values by chance.
_FEWEST_ROWS = 10


def few_values(column: Column | None) -> tuple[str, ...] | None:
    """The values of a column in order, or None if there are more than two."""
    if isinstance(column, Labels):
        used = [column.levels[at] for at in np.flatnonzero(column.counts())]
        return sorted_levels(used) if len(used) <= 2 else None
    if column is None or column.ndim > 1 or len(ends := np.unique(column[:100])) > 2:
        return None
    if len(column):
        ends = np.unique([column.min(), column.max()])
    alone = np.isin(column, ends).all()
    return tuple(number_level(float(value)) for value in ends) if alone else None


def pairs_of(site: Site, target: str | None) -> dict[str, str]:
    """How each numeric feature with two values is coded, and the target too if it is named."""
    pairs = {}
    for name, column in site.rows.features.items() if len(site.rows) >= _FEWEST_ROWS else ():
        if isinstance(column, np.ndarray) and (values := few_values(column)) in _USUAL_PAIRS:
            pairs[name] = " and ".join(values or ())
    if target and len(classes := few_values(site.rows.target) or ()) == 2:
        pair = ("0", "1") if classes == BINARY else classes
        numbers = all(parse_number(value, ".") is not None for value in pair)
        pairs[target] = " and ".join(pair) if numbers else "words"
    return pairs


def with_codings(site: Site, target: str | None) -> Site:
    """For a site that reads alone, so that `refuse_recoded` can be done between neighbours."""
    found = {f"values of {key(name)}": pair for name, pair in pairs_of(site, target).items()}
    if target and isinstance(site.rows.target, np.ndarray):
        digits = set(few_values(site.rows.target) or ("",)) <= {"0", "1"}
        found[f"kind of {key(target)}"] = "yes or no" if digits else "numbers"
    return replace(site, codings={**site.codings, **found})


def refuse_recoded(sites: Sequence[Site], target: str | None) -> None:
    """Refuses a column that has two values at every site, but not the same two."""
    holders: dict[str, dict[str, list[Site]]] = {}
    for site in sites:
        for name, pair in pairs_of(site, target).items() if len(site.rows) >= _FEWEST_ROWS else ():
            holders.setdefault(name, {}).setdefault(pair, []).append(site)
    for name, by_pair in holders.items():
        columns = (site.rows.features.get(name, site.rows.target) for site in sites)
        if len(by_pair) == 1 or any(few_values(column) is None for column in columns):
            continue
        odd, *_, usual = (group[0] for group in sorted(by_pair.values(), key=len))
        found = [
            " and ".join(few_values(site.rows.features.get(name, site.rows.target)) or ())
            + f" at site {site.id}"
            for site in (odd, usual)
        ]
        other = ", or give --model linear or poisson" if name == target else ""
        raise BaygoError(
            f"Column {quoted(name)} holds {found[0]}, but {found[1]}. Code it alike at every site. "
            f"If the values are right as they are, name it in --categorical{other}."
        )
