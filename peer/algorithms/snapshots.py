"""What an agent held at the end of each round, kept on request for learning curves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from peer.beliefs.parcel import Parcel
from peer.models.posterior import Posterior, unpack_posterior


@dataclass(frozen=True)
class Snapshot:
    posterior: Posterior
    heard: tuple[str, ...]  # the neighbours that the round combined


# By round. It starts afresh when an agent restarts.
Snapshots = Mapping[int, Snapshot]


def pack_snapshots(snapshots: Snapshots) -> Parcel:
    parcel = Parcel({"rounds": list(snapshots)})
    for number, snapshot in snapshots.items():
        packed = snapshot.posterior.pack() | Parcel({"heard": list(snapshot.heard)})
        parcel |= packed.under(str(number))
    return parcel


def unpack_snapshots(parcel: Parcel) -> Snapshots:
    parts = {number: parcel.part(str(number)) for number in parcel.facts.get("rounds", ())}
    return {
        number: Snapshot(unpack_posterior(part), part.names("heard"))
        for number, part in parts.items()
    }
