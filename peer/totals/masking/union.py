"""The union of the sites' sets of strings, as a sum that does not show who, or how many, had each.

It is an invertible Bloom lookup table. A site adds each piece of
a string to four cells, with a random weight, so the weight in the total is uniform for any holders.
"""

from __future__ import annotations

import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import count, takewhile

import numpy as np

from peer.beliefs.parcel import InvalidParcel
from peer.totals.masking import ring

_MODULUS = 1 << ring.BITS * ring.LIMBS
_HASHES = 4
# A piece is its string's hash, its number, some text and a checksum. It leaves 112 bits of the ring
# to spare, since dividing by an even weight loses some.
_ID, _NUMBER, _TEXT, _CHECKSUM = 8, 4, 44, 8
_PIECE = _ID + _NUMBER + _TEXT + _CHECKSUM


def table(strings: Iterable[str], cells: int) -> np.ndarray:
    """Each cell is two elements: the sum of the weights, and that of the weighted pieces."""
    sums = [0] * (2 * cells)
    for string in strings:
        for piece in _pieces(string):
            _add(sums, piece, secrets.randbelow(_MODULUS))
    return ring.from_integers(sums)


def strings_in(total: np.ndarray) -> list[str] | None:
    """Sorted. None if the table has too few cells for them."""
    sums, texts = ring.to_integers(total), defaultdict[bytes, dict[int, bytes]](dict)
    unread = list(range(0, len(sums), 2))
    # A table holds fewer pieces than cells, whatever a broken member has added to it.
    for _ in range(len(sums) * _HASHES):
        if unread and (piece := _only_piece(*sums[(at := unread.pop()) : at + 2])):
            unread += _add(sums, piece, -sums[at])
            number, text = piece[_ID : _ID + _NUMBER], piece[_ID + _NUMBER : -_CHECKSUM]
            texts[piece[:_ID]][int.from_bytes(number)] = text
    if any(sums):
        return None
    try:
        parts = (
            [each[n] for n in takewhile(each.__contains__, count())] for each in texts.values()
        )
        return sorted(str(json.loads(b"".join(each))) for each in parts)
    except (ValueError, RecursionError):
        raise InvalidParcel("a name in it is malformed") from None


def _pieces(string: str) -> Iterator[bytes]:
    text = json.dumps(string).encode()
    for number, start in enumerate(range(0, len(text), _TEXT)):
        body = (
            _hash(text, _ID) + number.to_bytes(_NUMBER) + text[start : start + _TEXT].ljust(_TEXT)
        )
        yield body + _hash(body, _CHECKSUM)


def _add(sums: list[int], piece: bytes, weight: int) -> list[int]:
    """To one cell in each of the table's equal parts. Returns where."""
    part, places = len(sums) // 2 // _HASHES, np.frombuffer(_hash(piece, 4 * _HASHES), "<u4")
    cells = [2 * (number * part + place % part) for number, place in enumerate(places.tolist())]
    for at in cells:
        sums[at] = (sums[at] + weight) % _MODULUS
        sums[at + 1] = (sums[at + 1] + weight * int.from_bytes(piece)) % _MODULUS
    return cells


def _only_piece(weight: int, weighted: int) -> bytes | None:
    if not weight:
        return None
    twos, modulus = (weight & -weight).bit_length() - 1, 1 << 8 * _PIECE
    piece = ((weighted >> twos) * pow(weight >> twos, -1, modulus) % modulus).to_bytes(_PIECE)
    return piece if _hash(piece[:-_CHECKSUM], _CHECKSUM) == piece[-_CHECKSUM:] else None


def _hash(data: bytes, size: int) -> bytes:
    return blake2b(data, digest_size=size).digest()
