"""Rows as parcels, between a site's own programs and its agent. Agents never exchange them."""

from __future__ import annotations

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Column, Labels, Rows


def pack_rows(rows: Rows) -> Parcel:
    parcel = Parcel() if rows.target is None else _pack(rows.target).under("target")
    for name, column in rows.features.items():
        parcel |= _pack(column).under(_key(name))
    for role, column in rows.roles.items():
        parcel |= _pack(column).under(f"role {role}")
    return parcel


def unpack_rows(parcel: Parcel, like: Rows) -> Rows:
    """With the columns, kinds and shapes of `like`."""
    features = {name: _unpack(parcel, _key(name), each) for name, each in like.features.items()}
    target = None if like.target is None else _unpack(parcel, "target", like.target)
    roles = {role: _unpack(parcel, f"role {role}", each) for role, each in like.roles.items()}
    rows = Rows(features, target, roles, like.terms)
    if len({len(column) for column in rows.columns}) > 1:
        raise InvalidParcel("its columns differ in length")
    return rows


def _key(name: str) -> str:
    return f"feature {name.casefold()}"


def _pack(column: Column) -> Parcel:
    if isinstance(column, Labels):
        return Parcel({"levels": list(column.levels)}, {"codes": column.codes.astype(np.int32)})
    return Parcel(arrays={"values": column.astype(np.float64)})


def _unpack(parcel: Parcel, key: str, like: Column) -> Column:
    if not isinstance(like, Labels):
        values = parcel.array(f"{key}.values", (None, *like.shape[1:]))
        # Images keep their type, which tells a model their range.
        return values.astype(like.dtype) if like.ndim > 1 else values
    levels, codes = parcel.names(f"{key}.levels"), parcel.array(f"{key}.codes", (None,), np.int32)
    if not ((codes >= 0) & (codes < len(levels))).all():
        raise InvalidParcel(f"{key} has a code without a level")
    return Labels(codes, levels)
