"""Parcels as bytes."""

import json
from math import isfinite, prod

import numpy as np
import zstandard
from google.protobuf.message import DecodeError

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.wire import baygo_pb2

_DTYPES = {np.dtype(code).str: np.dtype(code) for code in "?bBhHiIqQfd"}
# As Python objects, facts and arrays take many times the room that they take on the wire.
_MOST_FACT_BYTES, _MOST_ARRAYS = 32 << 20, 100_000


def encode_parcel(parcel: Parcel) -> bytes:
    """Raises InvalidParcel rather than let a diverged agent publish what is not finite."""
    try:
        facts = json.dumps(parcel.facts, separators=(",", ":"), allow_nan=False)
    except ValueError as error:
        raise InvalidParcel("a fact is not finite") from error
    message = baygo_pb2.Parcel(facts=facts)
    for name, array in parcel.arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InvalidParcel(f"{name} is not finite")
        message.arrays.add(
            name=name, dtype=array.dtype.str, shape=array.shape, data=array.tobytes()
        )
    return zstandard.compress(message.SerializeToString())


def decode_parcel(body: bytes, limit: int) -> Parcel:
    """`limit` bounds the size after decompression, and is checked before anything is allocated."""
    try:
        if not 0 <= zstandard.frame_content_size(body) <= limit:
            raise InvalidParcel(f"its size is not declared, or is over the limit of {limit:,}")
        message = baygo_pb2.Parcel.FromString(zstandard.decompress(body))
        if len(message.arrays) > _MOST_ARRAYS:
            raise InvalidParcel(f"it has over {_MOST_ARRAYS:,} arrays")
        return Parcel(
            _facts(message.facts), {tensor.name: _array(tensor) for tensor in message.arrays}
        )
    except InvalidParcel:
        raise
    except (zstandard.ZstdError, DecodeError, ValueError, RecursionError) as error:
        raise InvalidParcel(f"it cannot be decoded ({error})") from error


def _finite(text: str) -> float:
    if not isfinite(number := float(text)):
        raise InvalidParcel("a fact is not finite")
    return number


def _whole(text: str) -> int:
    if len(text) > 40:
        raise InvalidParcel("a fact is out of range")
    return int(text)


_FACTS = json.JSONDecoder(parse_float=_finite, parse_int=_whole, parse_constant=_finite)


def _facts(text: str) -> dict[str, object]:
    if len(text) > _MOST_FACT_BYTES:
        raise InvalidParcel(f"its facts are over the limit of {_MOST_FACT_BYTES >> 20} MiB")
    facts = _FACTS.decode(text)
    if not isinstance(facts, dict):
        raise InvalidParcel("its facts are not a JSON object")
    if "\\u" in text:
        # Raises for half of a surrogate pair, which JSON allows and no terminal or label takes.
        json.dumps(facts, ensure_ascii=False).encode()
    return facts


def _array(tensor: baygo_pb2.Tensor) -> np.ndarray:
    dtype, data, shape = _DTYPES.get(tensor.dtype), tensor.data, tuple(tensor.shape)
    if dtype is None or len(shape) > 32 or prod(shape) * dtype.itemsize != len(data):
        raise InvalidParcel("an array's type, shape and length do not agree")
    return np.frombuffer(data, dtype).reshape(shape)
