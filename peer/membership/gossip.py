"""Gossip of signed documents between neighbours, with no I/O, clock or randomness.

An agent announces each document that it takes, and all of them on a new link (anti-entropy). The
neighbour asks for those that it lacks. The list of members always goes first, as it says whose keys
count. A link carries one piece at a time, so a slow reader costs its neighbour no memory.

A document whose key is later revoked stays with those that have it, since they may have acted on
it. It is passed on no more, and gives way to any version under its origin's new key.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from peer.beliefs.parcel import InvalidParcel
from peer.membership import member_list
from peer.membership.credentials import Identity, Role
from peer.membership.documents import (
    MOST_BATCH_BYTES,
    MOST_NAME_CHARACTERS,
    MOST_VERSION,
    Batch,
    Document,
    Key,
    Kind,
    Rank,
)
from peer.membership.member_list import LIST
from peer.membership.signing import Keyring, Revoked
from peer.protocol import events
from peer.protocol.messages import Piece, Taken

MOST_DOCUMENTS = 100_000
MOST_STORED_BYTES = 256 << 20
PIECE_BYTES = 48 << 10
_MOST_KEYS_A_BATCH = 500
_NOTHING = Rank(0, "")


@dataclass(slots=True)
class _Link:
    # What is still to be announced, asked for and delivered, as ordered sets.
    have: dict[Key, None]
    want: dict[Key, None] = field(default_factory=dict)
    owed: dict[Key, None] = field(default_factory=dict)
    unsent: memoryview = field(default_factory=lambda: memoryview(b""))
    awaits_taken: bool = False
    received: bytearray = field(default_factory=bytearray)
    their_list: Rank = _NOTHING


class Gossip:
    """`send` and `reject` take the neighbour first. `keep` is to store a document."""

    def __init__(
        self,
        me: str,
        keyring: Keyring,
        send: Callable[[str, Piece | Taken], None],
        reject: Callable[[str, str, InvalidParcel], None],
        keep: Callable[[Document], None],
    ) -> None:
        self.keyring = keyring  # trusts what the newest list does
        self._me = Identity(Role.AGENT, me)
        self._send, self._reject, self._keep = send, reject, keep
        self._kinds = {LIST.kind: member_list.KIND}
        self._listeners: dict[str, list[Callable[[Document], None]]] = {}
        self._held: dict[Key, Document] = {}
        self._counts: Counter[tuple[str, Identity]] = Counter()
        self._bytes = 0
        self._links: dict[str, _Link] = {}

    def register(self, kind: Kind, on_document: Callable[[Document], None] | None = None) -> None:
        """Before any link opens. `on_document` gets each document that is taken or replayed."""
        self._kinds[kind.name] = kind
        if on_document:
            self._listeners.setdefault(kind.name, []).append(on_document)

    def restore(self, document: Document) -> None:
        """One that this agent took earlier, and so checked then. `replay` tells the listeners."""
        self._hold(document)

    def replay(self) -> None:
        """Kind by kind, in the order of registration."""
        for document in [each for kind in self._kinds for each in self.documents(kind)]:
            self._notify(document)

    @property
    def member_list(self) -> Document | None:
        return self._held.get(LIST)

    def documents(self, kind: str) -> list[Document]:
        return [self._held[key] for key in sorted(key for key in self._held if key.kind == kind)]

    def find(self, kind: str, name: str, origin: Identity) -> Document | None:
        return self._held.get(Key(kind, name, origin.role, origin.agent))

    def is_current(self, document: Document) -> bool:
        """Whether its key has been neither revoked nor replaced."""
        return self.keyring.still_trusts(document.origin, document.signature)

    def publish(self, kind: str, name: str, body: bytes) -> Document:
        """Signs the next version with this agent's key. Raises InvalidParcel."""
        old = self.find(kind, name, self._me)
        if old and old.body == body and self.is_current(old):
            return old
        version = old.version + 1 if old and self.is_current(old) else 1
        self.submit(document := Document.signed(self.keyring, self._me, kind, name, body, version))
        return document

    def submit(self, document: Document, sender: str | None = None) -> bool:
        """Returns whether it is new. Raises InvalidParcel, changing nothing."""
        key, kind = document.key, self._kinds.get(document.kind)
        if kind is None or document.origin.role not in kind.roles:
            raise InvalidParcel(f"{document.origin} may not sign a document of kind {key.kind!r}")
        if key.kind == LIST.kind and key != LIST:
            raise InvalidParcel("a list of members has no name")
        if len(document.body) > kind.most_bytes:
            raise InvalidParcel(f"a {key.kind} document is over {kind.most_bytes:,} bytes")
        if len(key.name) > MOST_NAME_CHARACTERS or not 0 < document.version <= MOST_VERSION:
            raise InvalidParcel("a document's name or version is out of range")
        if document == self._held.get(key) and self.is_current(document):
            return False
        document.verify(self.keyring)
        if document.rank <= self._rank(key):
            return False
        kind.check(document)
        count = self._counts[key.kind, document.origin]
        if key not in self._held and count >= kind.most_per_origin:
            raise InvalidParcel(f"{document.origin} has {count:,} {key.kind} documents already")
        # The list must get through, since it can revoke whoever has filled the store.
        is_full = len(self._held) >= MOST_DOCUMENTS or self._bytes >= MOST_STORED_BYTES
        if is_full and key != LIST:
            raise InvalidParcel("the store of documents is full")
        self._hold(document)
        self._keep(document)
        for name, link in self._links.items():
            if name != sender:
                link.have[key] = None
        self._notify(document)
        if sender is None:
            self._flush()
        return True

    def handle(self, event: events.LinkEvent) -> None:
        match event:
            case events.LinkOpened(neighbour):
                self._links[neighbour] = _Link(dict.fromkeys(self._held))
                self._flush()
            case events.LinkClosed(neighbour):
                self._links.pop(neighbour, None)
            case events.ControlReceived(neighbour, Piece() | Taken() as message):
                self._receive(neighbour, message)

    def _receive(self, neighbour: str, message: Piece | Taken) -> None:
        if (link := self._links.get(neighbour)) is None:
            return
        if isinstance(message, Taken):
            link.awaits_taken = False
        else:
            self._send(neighbour, Taken())
            if len(link.received) <= MOST_BATCH_BYTES:
                link.received += message.data
            if message.last:
                data, link.received = bytes(link.received), bytearray()
                self._take(neighbour, link, data)
        self._flush()

    def _take(self, neighbour: str, link: _Link, data: bytes) -> None:
        try:
            if len(data) > MOST_BATCH_BYTES:
                raise InvalidParcel(f"they are over {MOST_BATCH_BYTES >> 20} MiB")
            batch = Batch.decode(data)
        except InvalidParcel as error:
            self._reject(neighbour, "documents", error)
            return
        for document in batch.documents:
            try:
                self.submit(document, neighbour)
            except Revoked:
                pass  # the sender has yet to hear of it
            except InvalidParcel as error:
                self._reject(neighbour, "a document", error)
        link.owed |= dict.fromkeys(key for key in batch.want if key in self._held)
        for key, rank in batch.have:
            if key == LIST:
                link.their_list = rank
            ours = self._rank(key)
            # Their newer list may revoke the key of our version, however high that is.
            wanted = rank != ours if link.their_list > self._rank(LIST) else rank > ours
            if wanted and key.kind in self._kinds and len(link.want) < MOST_DOCUMENTS:
                link.want[key] = None

    def _rank(self, key: Key) -> Rank:
        held = self._held.get(key)
        return held.rank if held and self.is_current(held) else _NOTHING

    def _hold(self, document: Document) -> None:
        old, self._held[document.key] = self._held.get(document.key), document
        self._counts[document.kind, document.origin] += old is None
        self._bytes += len(document.body) - (len(old.body) if old else 0)
        if document.key == LIST:
            self.keyring = member_list.trusting(self.keyring, document)

    def _notify(self, document: Document) -> None:
        for listener in self._listeners.get(document.kind, ()):
            listener(document)

    def _flush(self) -> None:
        for name, link in list(self._links.items()):
            if link.awaits_taken or self.keyring.is_revoked(name):
                continue
            if not link.unsent and (link.have or link.want or link.owed):
                link.unsent = memoryview(self._next_batch(link).encode())
            if link.unsent:
                piece, link.unsent = link.unsent[:PIECE_BYTES], link.unsent[PIECE_BYTES:]
                link.awaits_taken = True
                self._send(name, Piece(bytes(piece), not link.unsent))

    def _next_batch(self, link: _Link) -> Batch:
        documents, size = [], 0
        while link.owed and size < PIECE_BYTES:
            (key,) = _pop(link.owed, 1)
            if self.is_current(document := self._held[key]):
                documents.append(document)
                size += len(document.body) + len(document.signature) + 100
        have = [(key, self._rank(key)) for key in _pop(link.have, _MOST_KEYS_A_BATCH)]
        current = tuple(each for each in have if each[1] != _NOTHING)
        return Batch(tuple(documents), current, tuple(_pop(link.want, _MOST_KEYS_A_BATCH)))


def _pop(keys: dict[Key, None], most: int) -> list[Key]:
    """The oldest, but the list of members before all."""
    first = [LIST] if LIST in keys else []
    chosen = first + list(islice((key for key in keys if key != LIST), most - len(first)))
    for key in chosen:
        del keys[key]
    return chosen
