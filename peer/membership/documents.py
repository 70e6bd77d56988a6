"""Signed documents, and the batches in which they are sent and stored."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import blake2b
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from peer.beliefs.parcel import InvalidParcel
from peer.membership.credentials import Identity, Role
from peer.membership.signing import Keyring

MOST_BATCH_BYTES = 24 << 20
MOST_NAME_CHARACTERS = 256
MOST_VERSION = 2**62


class Key(NamedTuple):
    """Names a document through its versions. No origin can take the place of another's."""

    kind: str
    name: str
    role: Role
    agent: str


class Rank(NamedTuple):
    """Of two documents with one key, the greater stands."""

    version: int
    digest: str


@dataclass(frozen=True)
class Document:
    kind: str
    name: str
    origin: Identity
    version: int
    body: bytes
    signature: bytes = b""

    @classmethod
    def signed(
        cls, keyring: Keyring, origin: Identity, kind: str, name: str, body: bytes, version: int = 1
    ) -> Document:
        """`keyring` must hold the key of `origin`."""
        draft = cls(kind, name, origin, version, body)
        return replace(draft, signature=keyring.sign(f"{kind} document", draft._content))

    def verify(self, keyring: Keyring) -> None:
        """Raises Forged or Revoked."""
        keyring.verify(self.origin, f"{self.kind} document", self._content, self.signature)

    @property
    def key(self) -> Key:
        return Key(self.kind, self.name, self.origin.role, self.origin.agent)

    @cached_property
    def rank(self) -> Rank:
        return Rank(self.version, blake2b(self.body + self.signature, digest_size=16).hexdigest())

    @property
    def _content(self) -> bytes:
        return f"{json.dumps([*self.key, self.version])}\n".encode() + self.body


@dataclass(frozen=True)
class Kind:
    """Who may sign a kind of document, and how much of it an agent keeps."""

    name: str
    roles: Collection[Role]
    most_bytes: int = 64 << 10
    most_per_origin: int = 1000
    check: Callable[[Document], object] = lambda document: None  # raises InvalidParcel


@dataclass(frozen=True)
class Batch:
    """A line of JSON, and then the body and signature of each document."""

    documents: tuple[Document, ...] = ()
    have: tuple[tuple[Key, Rank], ...] = ()
    want: tuple[Key, ...] = ()

    def encode(self) -> bytes:
        sizes = [(d.key, d.version, len(d.body), len(d.signature)) for d in self.documents]
        head = f"{json.dumps([sizes, self.have, self.want], separators=(',', ':'))}\n".encode()
        return b"".join([head, *(part for d in self.documents for part in (d.body, d.signature))])

    @classmethod
    def decode(cls, data: bytes) -> Batch:
        """Raises InvalidParcel. It checks no signature."""
        head, _, rest = data.partition(b"\n")
        try:
            sizes, have, want = _head().validate_json(head)
        except ValidationError:
            raise InvalidParcel("its documents are malformed") from None
        if sum(body + signature for *_, body, signature in sizes) != len(rest):
            raise InvalidParcel("its documents have the wrong length")
        documents, end = [], 0
        for (kind, name, role, agent), version, body, signature in sizes:
            start, middle, end = end, end + body, end + body + signature
            parts = rest[start:middle], rest[middle:end]
            documents.append(Document(kind, name, Identity(role, agent), version, *parts))
        announced = tuple((Key(*key), Rank(*rank)) for key, rank in have)
        return cls(tuple(documents), announced, tuple(Key(*key) for key in want))


_Name = Annotated[str, Field(max_length=MOST_NAME_CHARACTERS)]
_Count = Annotated[int, Field(ge=0, le=MOST_VERSION)]
_Key = tuple[_Name, _Name, Role, _Name]
_Head = tuple[
    list[tuple[_Key, _Count, _Count, _Count]], list[tuple[_Key, tuple[_Count, _Name]]], list[_Key]
]


@cache
def _head() -> TypeAdapter[_Head]:
    return TypeAdapter(_Head)
