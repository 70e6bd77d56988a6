"""Which levels are common over all sites, with no name or hash told of one that is rare.

The levels' counts go into a count-min sketch. Its total would let anyone test a guess at a name, so
three sites apply the threshold by an oblivious shuffle, in four sums:

0. All add their sketches. Two sites, the shufflers, also add noise of their own.
1. Each shuffler takes its noise out again, under a permutation that only those two know. The judge
   adds noise of its own, so it alone reads the shuffled counts, and it cannot tell whose they are.
2. The judge adds a 1 for each count that is high enough.
3. A shuffler puts those back in order, which gives a Bloom filter of the common levels.

Vectors here have one limb, since counts are small.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from hashlib import blake2b

import numpy as np

from peer.totals.masking import ring
from peer.totals.masking.masks import Masks

SUMS, HASHES = 4, 4
# The judge's answer if over an eighth of the buckets are taken. Below that, a rare level shares all
# its buckets with common ones less than once in 4,000 times.
CROWDED = 2


def shape(columns: int, buckets: int) -> tuple[int, int]:
    return columns * HASHES * buckets, 1


def addend(step: int, own: np.ndarray, last: np.ndarray, masks: Masks, fewest: int) -> np.ndarray:
    """`own` is this site's `sketch`, and `last` the total of the step before."""
    judge, first, second = masks.sites[:3]
    me, size, buckets = masks.me, (own.size, 1), own.shape[-1]
    noise = masks.noise(me, f"shuffle {buckets}", size)
    if step == 0:
        return ring.reduced(own.reshape(size) + noise * (me in (first, second)))
    if step == 1 and me == judge:
        return noise
    if step == 2 and me == judge:
        counts = ring.reduced(last - noise)
        if ((counts.reshape(-1, buckets) > 0).mean(axis=1) > 1 / 8).any():
            return np.full(size, CROWDED)
        return np.array(counts >= fewest, np.int64)
    if (step, me) not in ((1, first), (1, second), (3, first)):
        return np.zeros(size, np.int64)
    draws = masks.noise(second if me == first else first, f"permutation {buckets}", size)
    order = draws.reshape(-1, buckets).argsort(kind="stable")
    share, order = (last * (me == first) - noise, order) if step == 1 else (last, order.argsort())
    return ring.reduced(np.take_along_axis(share.reshape(-1, buckets), order, 1).reshape(size))


def sketch(counts: Sequence[Mapping[str, int]], buckets: int) -> np.ndarray:
    """Of each column's rows by level. Shape (columns, hashes, buckets)."""
    sums = np.zeros((len(counts), HASHES, buckets), np.int64)
    for column, levels in enumerate(counts):
        for level, rows in levels.items():
            sums[column, range(HASHES), _places(level, buckets)] += rows
    return sums


def is_common(total: np.ndarray, buckets: int, column: int, level: str) -> bool:
    """By the total of the last step."""
    passed = total.reshape(-1, HASHES, buckets)
    return bool(passed[column, range(HASHES), _places(level, buckets)].all())


def _places(level: str, buckets: int) -> np.ndarray:
    digest = blake2b(json.dumps(level).encode(), digest_size=4 * HASHES).digest()
    return np.frombuffer(digest, "<u4") % buckets
