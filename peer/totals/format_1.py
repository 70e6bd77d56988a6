"""What format 1 stored of the sites' moments, and of who had been heard from."""

from __future__ import annotations

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.totals.flood import HEADER
from peer.totals.ledger import alike


def flooded_records(checkpoint: Parcel) -> Parcel:
    """The talk's moments and held-out losses, and the names of those heard from, become records."""
    if isinstance(reached := checkpoint.facts.get("rule.reached"), int):
        return checkpoint | Parcel({"rule.sites.everyone": reached})
    if reached is not None:
        checkpoint |= Parcel({"rule.sites.digest": ""})
        records = alike(checkpoint.names("rule.reached"), 1)
        return checkpoint | records.pack(records.by_schema).under("rule.sites")
    for name in ("rule.sites", "rule.losses"):
        if (part := checkpoint.part(name)).arrays:
            origins = part.names("members")
            values = part.array("table", (len(origins), None))
            # Losses had no count of rows before them.
            values = np.pad(values, ((0, 0), (int(name == "rule.losses"), 0)))
            table = np.tile([1, 0, 8 * values.shape[1]], (len(origins), 1))
            facts = {"origins": list(origins), "headers": [HEADER]}
            checkpoint |= Parcel(facts, {"table": table, "values": values.ravel()}).under(name)
    return checkpoint
