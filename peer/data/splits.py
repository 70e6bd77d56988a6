"""Sharing one source's rows among agents: every row goes to exactly one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from peer.data.rows import Column, Labels
from peer.data.values import parse_number, quoted
from peer.errors import BaygoError
from peer.seeds import generator

PAPER_SHARE = 0.8
QUANTILE_BINS = 10


@dataclass(frozen=True)
class Split:
    kind: str
    # The Dirichlet concentration, or the threshold on `column`.
    value: float = 0.0
    column: str | None = None


def parse_split(text: str) -> Split:
    kind, _, rest = (part.strip() for part in text.partition(":"))
    column, _, last = rest.rpartition(":")
    kind, value = kind.lower(), parse_number(last, ".") or parse_number(last, None)
    if kind in ("iid", "paper") and not rest:
        return Split(kind)
    if kind == "dirichlet" and not column and value is not None and value > 0:
        return Split(kind, value)
    if kind == "threshold" and column and value is not None:
        return Split(kind, value, column.strip())
    raise BaygoError(
        f"{quoted(text)} is not a split. Use iid, paper, dirichlet:A with A above 0, or "
        "threshold:COLUMN:VALUE."
    )


def assign(split: Split, by: Column, agents: int, seed: int) -> np.ndarray:
    """The agent of each row, given the target or, for a threshold, the column that it names."""
    owners = np.zeros(len(by), dtype=np.int16)
    if agents == 1 or not len(by):
        return owners
    random = generator(seed, "split")
    order = random.permutation(len(by))
    if split.kind == "iid":
        owners[order] = np.arange(len(order)) % agents
    elif split.kind == "dirichlet":
        classes = _classes(by)[order]
        for members in group(classes, int(classes.max()) + 1):
            shares = random.dirichlet(np.full(agents, split.value))
            owners[order[members]] = np.repeat(
                np.arange(agents), random.multinomial(len(members), shares)
            )
    else:
        if split.kind == "paper":
            rest = order[round(PAPER_SHARE * len(order)) :]
        elif isinstance(by, Labels) or by.ndim > 1:
            raise BaygoError(f"A threshold needs numbers; {quoted(split.column or '')} has none.")
        else:
            rest = order[by[order] < split.value]
        owners[rest] = 1 + np.arange(len(rest)) % (agents - 1)
    return owners


def group(owners: np.ndarray, count: int) -> list[np.ndarray]:
    """The rising positions that belong to each of `count` owners. Those of -1 belong to none."""
    order = np.argsort(owners, kind="stable")
    sizes = np.bincount(owners + 1, minlength=count + 1)
    return np.split(order, np.cumsum(sizes)[:-1])[1:]


def _classes(target: Column) -> np.ndarray:
    if isinstance(target, Labels):
        return target.codes
    # A target such as 0 and 1 has classes of its own, which quantiles would merge if one is rare.
    values, classes = np.unique(target, return_inverse=True)
    if len(values) <= QUANTILE_BINS:
        return classes
    return np.searchsorted(np.quantile(target, np.arange(1, QUANTILE_BINS) / QUANTILE_BINS), target)
