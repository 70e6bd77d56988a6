"""The guard on two studies over nearly the same sites, whose totals differ by the others' sums."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from peer.data.values import key
from peer.errors import BaygoError, Declined
from peer.study.register import Dossier


def require_safe_sites(
    me: str, dossier: Dossier, others: Iterable[Dossier], removed: Collection[str]
) -> None:
    """Raises Declined if a site whose rows cannot pass alone is in just one of two studies."""
    sites, small = _sites(dossier, removed)
    for other in others:
        if other is dossier or not _share_columns(dossier, other):
            continue
        before, was_small = _sites(other, removed)
        name = other.submission.name
        if me in before and (gone := sorted(was_small - sites)):
            raise Declined(
                f"{me} declines: the sums of the study {name}, less this one's, would show rows "
                f"of {', '.join(gone):.300}, which cannot pass the guard alone. Submit it again "
                "once they can take part"
            )
        # A newcomer stays out by itself, so that the others can go on.
        if me in small - before and sites & before:
            raise Declined(
                f"{me} declines: its rows cannot pass the guard alone, and this study's sums, less "
                f"those of the study {name}, would show them. Add rows, or use fewer columns"
            )


def _sites(dossier: Dossier, removed: Collection[str]) -> tuple[set[str], set[str]]:
    """Those whose sums are out or about to be, and the ones that only masks protect."""
    if dossier.submission.is_masked and dossier.awaited(removed):
        return set(), set()
    try:
        sites = dossier.agreement(removed).sites
    except BaygoError:
        return set(), set()
    readings = {n: each.reading for n, each in dossier.answers.items() if each.reading}
    found = readings.keys() & set(sites)
    return found, {name for name in found if not readings[name].alone}


def _share_columns(one: Dossier, two: Dossier) -> bool:
    """A study that names no data set, or no columns, may mean any."""
    first, second = one.submission, two.submission
    if first.data_set and second.data_set and first.data_set != second.data_set:
        return False
    if not (first.columns and second.columns):
        return True
    return not set(map(key, first.columns)).isdisjoint(map(key, second.columns))
