"""Watches every masked addend, for any mask that serves two values."""

from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

from peer.totals.masking import ring
from peer.totals.masking.masks import Masks


@contextmanager
def watching_masks():
    """Gives each addend as (site, plain, masked). At the end, no mask may have hidden two."""
    sent, values, applied = [], defaultdict(set), Masks.applied

    def watched(masks, addend, stage):
        masked = applied(masks, addend, stage)
        sent.append((masks.me, addend, masked))
        if len(masks.sites) > 1:
            values[ring.reduced(masked - addend)[0].tobytes()].add(len(sent))
        return masked

    with patch.object(Masks, "applied", watched):
        yield sent
    assert all(len(uses) == 1 for uses in values.values()), "a mask was used twice"
