"""An agent's observations for social learning: from the stream's table, or handed to it alone."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from peer.algorithms.heterogeneous.pretraining import Observations
from peer.assembly.loading import columns_of
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.config.network import Network
from peer.data.formats.opening import open_table
from peer.data.rows import Labels, Rows, Site
from peer.data.sources import read_rows
from peer.errors import BaygoError
from peer.models.point.decisions import FeatureView
from peer.wire.parcels import decode_parcel, encode_parcel
from peer.wire.rows import pack_rows, unpack_rows


def stream_of(network: Network, site: Site, feature_view: FeatureView) -> Observations:
    if network.stream is not None:
        return _read(network, network.stream, feature_view)
    try:
        parcel = decode_parcel(site.stream, 1 << 31)
        rows = unpack_rows(parcel.part("rows"), Rows(feature_view.of(site.rows).features))
        seen = parcel.array("seen", (None,), np.int32) > 0
        return Observations(rows, seen, parcel.array("truth", seen.shape, np.int32))
    except InvalidParcel as error:
        raise BaygoError(f"its observations do not fit ({error}): deploy it again") from None


def encode_stream(stream: Observations) -> bytes:
    arrays = {"seen": stream.seen.astype(np.int32), "truth": stream.truth.astype(np.int32)}
    return encode_parcel(pack_rows(stream.rows).under("rows") | Parcel(arrays=arrays))


def _read(network: Network, path: Path, feature_view: FeatureView) -> Observations:
    """The true classes, where the table has them, are only for scoring."""
    assert network.classes and network.target
    columns = replace(columns_of(network), site=None)
    rows, seen = read_rows(path, replace(columns, target=None, features=feature_view.features))
    truth = np.full(len(seen), -1)
    if open_table(path, columns, str(path)).find(network.target) is not None:
        labelled, known = read_rows(path, replace(columns, features=()))
        assert isinstance(labelled.target, Labels)
        truth = np.full(max(len(seen), len(known)), -1)
        truth[np.flatnonzero(known)] = labelled.target.positions(network.classes)
    return Observations(feature_view.of(rows), seen, truth[: len(seen)])
