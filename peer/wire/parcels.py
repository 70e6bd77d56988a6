"""Parcels as bytes."""

import json
import threading
from collections.abc import Iterable, Mapping
from math import isfinite, prod
from weakref import WeakValueDictionary

import numpy as np
import zstandard
from google.protobuf.message import DecodeError

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.wire import baygo_pb2

_DTYPES = {np.dtype(code).str: np.dtype(code) for code in "?bBhHiIqQfd"}
# As Python objects, facts take many times the room that they take on the wire.
_MOST_HEADER_BYTES = 32 << 20
# Repeats among quantised weights are accidents, and looking for them costs both time and bytes.
_FOR_CODES = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, hash_log=6, write_content_size=1
)
_JSON = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


class _Contexts(threading.local):
    """Making one costs more than a short parcel does, and no two threads may share one."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor()
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()
_in_use: WeakValueDictionary[tuple[bytes, int], Parcel] = WeakValueDictionary()


def encode_parcel(parcel: Parcel) -> bytes:
    """Raises InvalidParcel rather than let a diverged agent publish what is not finite."""
    try:
        facts = _JSON.encode(parcel.facts)
    except ValueError as error:
        raise InvalidParcel("a fact is not finite") from error
    for name, array in parcel.arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InvalidParcel(f"{name} is not finite")
    return lay_out(facts, parcel.arrays)


def lay_out(facts: str, arrays: Mapping[str, np.ndarray]) -> bytes:
    """The arrays follow the header, since protobuf would copy them while it held up all threads."""
    header = baygo_pb2.Parcel(facts=facts)
    for name, array in arrays.items():
        header.arrays.add(name=name, dtype=array.dtype.str, shape=array.shape)
    head = header.ByteSize().to_bytes(4, "little") + header.SerializeToString()
    starts = [0, _aligned(len(head))]
    for array in arrays.values():
        starts.append(_aligned(starts[-1] + array.nbytes))
    data = np.zeros(starts[-1], np.uint8)
    for start, array in zip(
        starts, (np.frombuffer(head, np.uint8), *arrays.values()), strict=False
    ):
        np.ndarray(array.shape, array.dtype, data, start)[...] = array
    if sum(array.nbytes for array in arrays.values() if array.itemsize <= 2) > 1 << 16:
        return zstandard.ZstdCompressor(compression_params=_FOR_CODES).compress(data.data)
    return _contexts.compressor.compress(data.data)


def decode_parcel(body: bytes, limit: int) -> Parcel:
    """`limit` bounds the size after decompression, and is checked before anything is allocated."""
    try:
        if not 0 <= zstandard.frame_content_size(body) <= limit:
            raise InvalidParcel(f"its size is not declared, or is over the limit of {limit:,}")
        data = _contexts.decompressor.decompress(body)
        if (size := int.from_bytes(data[:4], "little")) > _MOST_HEADER_BYTES:
            raise InvalidParcel(f"its header is over the limit of {_MOST_HEADER_BYTES >> 20} MiB")
        header = baygo_pb2.Parcel.FromString(data[4 : 4 + size])
        return Parcel(_facts(header.facts), _arrays(header.arrays, data, 4 + size))
    except InvalidParcel:
        raise
    except (zstandard.ZstdError, DecodeError, ValueError, RecursionError) as error:
        raise InvalidParcel(f"it cannot be decoded ({error})") from error


def decode_shared(body: bytes, limit: int) -> Parcel:
    """Agents in one process, as in a simulation, share a summary that they have all been sent."""
    if (parcel := _in_use.get((body, limit))) is None:
        parcel = _in_use[body, limit] = decode_parcel(body, limit)
    return parcel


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
    facts = _FACTS.decode(text)
    if not isinstance(facts, dict):
        raise InvalidParcel("its facts are not a JSON object")
    if "\\u" in text:
        # Raises for half of a surrogate pair, which JSON allows and no terminal or label takes.
        json.dumps(facts, ensure_ascii=False).encode()
    return facts


def _arrays(tensors: Iterable[baygo_pb2.Tensor], data: bytes, start: int) -> dict[str, np.ndarray]:
    arrays = {}
    for tensor in tensors:
        dtype, shape, start = _DTYPES.get(tensor.dtype), tuple(tensor.shape[:33]), _aligned(start)
        if dtype is None or len(shape) > 32 or prod(shape) * dtype.itemsize > len(data) - start:
            raise InvalidParcel("an array's type, shape and length do not agree")
        arrays[tensor.name] = array = np.ndarray(shape, dtype, data, start)
        start += array.nbytes
    if _aligned(start) != len(data):
        raise InvalidParcel("its length is not that of its arrays")
    return arrays


def _aligned(offset: int) -> int:
    return offset + -offset % 8
