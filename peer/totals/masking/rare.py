"""Whether a column has a level that is rare over all sites, with no name or hash of one told.

The levels' counts go into a count-min sketch. Its total would let anyone test a guess at a name, so
three sites judge it by an oblivious shuffle, in three sums:

1. All add their sketches. Two sites, the shufflers, also add noise of their own.
2. Each shuffler takes its noise out again, under a permutation that only those two know. The judge
   adds noise of its own, so it alone reads the shuffled counts, and it cannot tell whose they are.
3. The judge adds its verdict.

Vectors here have one limb, since counts are small.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from hashlib import blake2b

import numpy as np

from peer.totals.masking import ring
from peer.totals.masking.masks import Masks

SUMS = 3
# A rare level is missed only if it shares a bucket with another under every hash.
_HASHES, _BUCKETS = 4, 1024


def shape(step: int, columns: int) -> tuple[int, int]:
    return (columns if step == SUMS - 1 else columns * _HASHES * _BUCKETS), 1


def addend(
    step: int, counts: Sequence[Mapping[str, int]], last: np.ndarray, masks: Masks, fewest: int
) -> np.ndarray:
    """`counts` has each column's rows by level, and `last` is the total of the step before.

    The total of the last step is 1 for each column with a level of under `fewest` rows, else 0.
    """
    judge, first, second = masks.sites[:3]
    size = shape(0, len(counts))
    noise = masks.noise(masks.me, "shuffle", size)
    if step == 0:
        return ring.reduced(_sketch(counts) + noise * (masks.me in (first, second)))
    if step == 1 and masks.me in (first, second):
        draws = masks.noise(second if masks.me == first else first, "permutation", size)
        order = draws.reshape(-1, _BUCKETS).argsort(kind="stable")
        share = (last * (masks.me == first) - noise).reshape(-1, _BUCKETS)
        return ring.reduced(np.take_along_axis(share, order, axis=1).reshape(size))
    if masks.me != judge:
        return np.zeros(shape(step, len(counts)), np.int64)
    if step == 1:
        return noise
    found = ring.reduced(last - noise).reshape(len(counts), -1)
    return np.array(((found > 0) & (found < fewest)).any(axis=1, keepdims=True), np.int64)


def _sketch(counts: Sequence[Mapping[str, int]]) -> np.ndarray:
    sketch = np.zeros((len(counts), _HASHES, _BUCKETS), np.int64)
    for column, levels in enumerate(counts):
        for level, rows in levels.items():
            digest = blake2b(json.dumps(level).encode(), digest_size=2 * _HASHES).digest()
            sketch[column, range(_HASHES), np.frombuffer(digest, "<u2") % _BUCKETS] += rows
    return sketch.reshape(-1, 1)
