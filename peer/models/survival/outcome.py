"""The outcome Surv(time, event): how long a row was followed, and whether it had the event then."""

from __future__ import annotations

import numpy as np

from peer.data.rows import Labels, Rows
from peer.data.schema import Schema
from peer.errors import BaygoError

_ANSWERS = (("no", "yes"), ("0", "1"), ("false", "true"))


def times(rows: Rows) -> np.ndarray:
    return np.asarray(rows.roles["time"], dtype=float)


def events(rows: Rows) -> np.ndarray:
    """1 for an event and 0 for a censoring. Any other number marks a value that is neither."""
    if not isinstance(column := rows.roles["event"], Labels):
        return np.asarray(column, dtype=float)
    return np.max([column.positions(pair) for pair in _ANSWERS], axis=0).astype(float)


def check_outcome(model: str, schema: Schema, rows: Rows) -> None:
    if "time" not in rows.roles:
        raise BaygoError(f'{model} needs a time and an event: --formula "Surv(time, event) ~ ..."')
    if (earliest := times(rows).min(initial=0)) < 0:
        raise BaygoError(f"{schema.roles['time']} holds {earliest:g}, but a time is never negative")
    if not np.isin(events(rows), (0, 1)).all():
        raise BaygoError(
            f"{schema.roles['event']} holds other values than 0 and 1, or no and yes: say which "
            "one is the event, with --event"
        )


def concordance(hazards: np.ndarray, rows: Rows) -> float:
    """Harrell's C: how often a row with the event has a higher hazard than one that outlived it."""
    order = np.lexsort((events(rows), -times(rows)))
    ranks, died = np.unique(hazards, return_inverse=True)[1][order], events(rows)[order] == 1
    falling = -times(rows)[order][died]
    # Those that outlived a row are a prefix: a sorted block for each bit of its length.
    lengths, own, lower = np.flatnonzero(died)[falling.searchsorted(falling)], ranks[died], 0.0
    for bit in range(len(ranks).bit_length()):
        keys = np.sort((np.arange(len(ranks)) >> bit) * len(ranks) + ranks)
        block = (lengths >> bit)[has := (lengths >> bit) % 2 == 1] - 1
        for side in ("left", "right"):
            lower += (keys.searchsorted(block * len(ranks) + own[has], side) - (block << bit)).sum()
    return float(lower / 2 / lengths.sum()) if lengths.any() else np.nan
