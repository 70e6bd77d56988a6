"""Origins sign their records and all check them, so a relay can neither forge nor erase one.

A record whose key is revoked after it was taken stays in the sums, so that the site keeps its rows,
but it is not passed on. Nor is one from a checkpoint that had no signatures.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.membership.credentials import Identity, Role
from peer.membership.members import Roster
from peer.membership.signing import Forged, Keyring, Revoked
from peer.totals.table import LAPSED, REVOKED, SIGNED, TOMBSTONE, UNSIGNED, RecordTable


def signed(record: RecordTable, keyring: Keyring) -> RecordTable:
    """A table of one record, by the keyring's holder."""
    (header,) = record.by_schema
    signatures = np.array([keyring.sign(*_content(record, header, 0))], object)
    parts = record.origins, record.counters, record.bodies.tolist(), record.seals, record.by_schema
    return RecordTable.of(*parts, signatures)


def verified(
    records: RecordTable, keyring: Keyring, which: np.ndarray, stored: bool = False
) -> RecordTable:
    """With the trust in those records set. Raises Forged, unless they are the agent's `stored`."""
    if keyring.credentials is None:
        return records
    trust = records.trust.copy()
    for header, slots in records.among(which).items():
        for at in slots.tolist():
            origin = Identity(Role.AGENT, records.origins[at])
            try:
                keyring.verify(origin, *_content(records, header, at), records.signatures[at])
            except Revoked:
                trust[at] = REVOKED
            except Forged:
                if not stored:
                    raise
                trust[at] = UNSIGNED
    return replace(records, trust=trust)


def judged_again(table: RecordTable, roster: Roster) -> RecordTable:
    """With each record's trust set by a new list of members."""
    trust, keyring, near = table.trust.copy(), roster.keyring, {roster.me, *roster.neighbours}
    for at in ((table.counters > 0) & (trust != UNSIGNED)).nonzero()[0].tolist():
        holds = keyring.still_trusts(Identity(Role.AGENT, table.origins[at]), table.signatures[at])
        trust[at] = SIGNED if holds else REVOKED if table.origins[at] in near else LAPSED
    return replace(table, trust=trust)


def signed_total(total: Parcel, roster: Roster) -> Parcel:
    """What a site has worked out from a stage's addends, or has taken from another site."""
    total |= Parcel({"signer": roster.me})
    signature = roster.keyring.sign("total", _total_content(total))
    return total | Parcel(arrays={"signature": np.frombuffer(signature, np.uint8)})


def is_total_of(sites: Collection[str], total: Parcel, keyring: Keyring) -> bool:
    """Whether one of those sites has signed it, with a key that still counts. Raises Forged."""
    signer, signature = total.fact("signer", str), total.array("signature", (None,), np.uint8)
    try:
        content = _total_content(total)
        keyring.verify(Identity(Role.AGENT, signer), "total", content, signature.tobytes())
    except Revoked:
        return False
    return signer in sites


def _total_content(total: Parcel) -> bytes:
    arrays = {name: total.arrays[name] for name in sorted(total.arrays.keys() - {"signature"})}
    layout = [(name, each.dtype.name, each.shape) for name, each in arrays.items()]
    head = f"{json.dumps([total.facts, layout], sort_keys=True)}\n".encode()
    return b"".join([head, *(each.tobytes() for each in arrays.values())])


def _content(records: RecordTable, header: str, at: int) -> tuple[str, bytes]:
    counter = int(records.counters[at])
    head = f"{json.dumps([records.origins[at], counter, header])}\n".encode()
    label = "withdrawal" if counter == TOMBSTONE else "record"
    return label, head + records.seals[at].tobytes() + records.bodies[at]
