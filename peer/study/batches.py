"""The guard between studies, for rows that come by `add-rows` and `replace-rows`.

A member that holds a study's sums before and after a batch has the batch's too. So it is compared
with the other studies' batches, and the study's rows with theirs after each of those.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from peer.study.keyed_rows import BATCH, FILE, MOST_CELLS, KeyedRows, Use
from peer.totals.guard import Guard
from peer.totals.guard_differences import Tally, too_close

# A study's older batches are remembered as one.
_REMEMBERED = 32


def joined(first: Use, second: Use) -> Use:
    """The rows of both. Their values are known only if those of both are."""
    fewer = min(first.values, second.values, key=len)
    is_known = len(fewer) > len(second.tally.hashed)
    gaps = {n: each.plus(second.gaps[n]) for n, each in first.gaps.items() if n in second.gaps}
    return replace(
        second,
        tally=first.tally.plus(second.tally),
        hashes=np.sort(np.append(first.hashes, second.hashes), kind="stable"),
        gaps={**first.gaps, **second.gaps, **gaps},
        values=np.union1d(first.values, second.values) if is_known else fewer,
        sketched=(),
        sketches=second.sketches[:0],
    )


def shortened(own: Sequence[Use], kinds: np.ndarray) -> list[Use]:
    """One study's uses, within the limits. `kinds` stand for values that are too many."""
    own = list(own)
    if sum(each.came == BATCH for each in own) > _REMEMBERED:
        for at in range(len(own) - 1):
            if own[at].came == own[at + 1].came == BATCH:
                own[at : at + 2] = [joined(own[at], own[at + 1])]
                break
    return [replace(e, values=kinds) if len(e.values) > MOST_CELLS + len(kinds) else e for e in own]


def totals(uses: Sequence[Use]) -> Iterator[Use]:
    """All the rows that each study had, after each of its `uses`."""
    now: dict[str, Use] = {}
    sent: dict[str, Use] = {}  # the batches that still count
    for each in uses:
        if each.came == FILE:
            total = joined(each, sent[each.owner]) if each.owner in sent else each
        elif each.came == BATCH:
            total = joined(now[each.owner], each) if each.owner in now else each
            sent[each.owner] = joined(sent[each.owner], each) if each.owner in sent else each
        else:
            total = each
            sent.pop(each.owner, None)
        now[each.owner] = total
        yield total


def formed(uses: Sequence[Use]) -> list[Use]:
    """The sets of rows, other than a file's, whose sums a member can form."""
    sent = [each for each in uses if each.came == BATCH]
    return sent + [each for each in totals(uses) if each.came != FILE]


def close_to_batch(
    guard: Guard, rows: KeyedRows, own: Sequence[Use], others: Sequence[Use]
) -> Use | None:
    """The last of `own` is an update: the batch of these `rows`, with any that waited for it."""
    update, total = own[-1].tally, [*totals(own)][-1].tally
    is_whole = update.rows == rows.whole.rows
    for owner in dict.fromkeys(each.owner for each in others):
        theirs = [each for each in others if each.owner == owner]
        sent = [each for each in theirs if each.came == BATCH]
        # Neither the same batch again, nor rows that are all new, can narrow a difference.
        if any(_are_same(update, each.tally) for each in sent) or (
            is_whole and all(rows.is_new(each).all() for each in theirs)
        ):
            continue
        tallies = [each.tally for each in totals(theirs)]
        if too_close(guard, total, tallies):
            return theirs[0]
        for each in (*theirs, *totals(theirs)):
            if not rows.is_new(each).all() and (
                _is_close(rows, each) if is_whole else too_close(guard, update, [each.tally])
            ):
                return each
    return None


def close_to_replacement(
    guard: Guard, rows: KeyedRows, own: Sequence[Use], others: Sequence[Use]
) -> Use | None:
    """Rows that are close to the study's own earlier ones are padded by the guard on updates."""
    if too_close(guard, rows.whole, [each.tally for each in totals(own)]):
        return None
    return next((each for each in (*others, *formed(others)) if _is_close(rows, each)), None)


def _is_close(rows: KeyedRows, other: Use) -> bool:
    return not rows.is_new(other).all() and bool(rows.closeness(other)(np.arange(0)))


def _are_same(one: Tally, other: Tally) -> bool:
    return not any(one.difference(other).values())
