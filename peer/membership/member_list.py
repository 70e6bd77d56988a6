"""The list of members that the authority signs: addresses, links, certificates and removals."""

from __future__ import annotations

import logging
import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from peer.beliefs.parcel import InvalidParcel
from peer.errors import BaygoError
from peer.membership.credentials import AUTHORITY, Identity, Role
from peer.membership.documents import MOST_BATCH_BYTES, Batch, Document, Key, Kind
from peer.membership.members import AgentId, Edge, Member
from peer.membership.network import Network
from peer.membership.signing import Keyring

log = logging.getLogger(__name__)

T = TypeVar("T")

LIST = Key("members", "", Role.AUTHORITY, "")
# In the folder of credentials, for a network file that has no `signed_list`.
LIST_FILE = "members.signed"
_MOST_BYTES = MOST_BATCH_BYTES - (4 << 20)


class MemberList(BaseModel):
    model_config = ConfigDict(
        frozen=True, defer_build=True, ser_json_bytes="base64", val_json_bytes="base64"
    )

    members: dict[AgentId, Member]  # with only an address and neighbours
    edges: tuple[Edge, ...] = ()
    removed: tuple[AgentId, ...] = ()
    # By holder's URI, in DER. Empty where the key is revoked and has no successor yet.
    certificates: dict[str, bytes]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        named = {other for member in self.members.values() for other in member.neighbours or ()}
        if named - self.members.keys() or self.members.keys() & set(self.removed):
            raise ValueError("it contradicts itself")
        return self

    @classmethod
    def of(cls, network: Network, certificates: Mapping[Identity, bytes]) -> MemberList:
        """`network` is linked."""
        members = {
            name: Member(address=each.address, neighbours=each.neighbours)
            for name, each in network.members.items()
        }
        by_uri = {
            holder.uri: certificate
            for holder, certificate in sorted(certificates.items(), key=lambda pair: pair[0].uri)
            if holder.agent not in network.removed
        }
        return cls(
            members=members, edges=network.edges, removed=network.removed, certificates=by_uri
        )

    @classmethod
    def read(cls, document: Document) -> MemberList:
        """Raises InvalidParcel."""
        return _parse(document.body)

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()

    def signed(self, authority: Keyring, version: int) -> Document:
        return Document.signed(authority, AUTHORITY, LIST.kind, LIST.name, self.encode(), version)

    @cached_property
    def trusted(self) -> dict[Identity, bytes]:
        """For a keyring. A removed member has no key."""
        listed = ((Identity.from_uri(uri), each) for uri, each in self.certificates.items())
        removed = {Identity(Role.AGENT, name): b"" for name in self.removed}
        return {holder: each for holder, each in listed if holder} | removed

    def over(self, network: Network, base: MemberList | None) -> Network:
        """A three-way merge with a linked network, whose file came with the list `base`.

        Who is a member is the list's to say. An address or the links, if edited in the file, stand
        until the authority changes them: they only steer this site's own dialling.
        """

        def merged(listed: T, before: T, own: T) -> T:
            return own if base and listed == before else listed

        known, before = network.members, base.members if base else {}
        graph = _graph(self.members)
        if known.keys() == graph.keys():
            graph = merged(graph, _graph(before), _graph(known))
        members = {}
        for name, listed in self.members.items():
            own, address = known.get(name, Member()), listed.address
            if name in known and name in before:
                address = merged(address, before[name].address, own.address)
            members[name] = own.model_copy(update={"address": address, "neighbours": graph[name]})
        edges = merged(self.edges, base.edges if base else (), network.edges)
        update = {"members": members, "edges": edges, "removed": self.removed}
        return network.model_copy(update=update)


@lru_cache(maxsize=2)
def _parse(body: bytes) -> MemberList:
    try:
        return MemberList.model_validate_json(body)
    except ValidationError:
        raise InvalidParcel("its list of members is malformed") from None


KIND = Kind(LIST.kind, [Role.AUTHORITY], _MOST_BYTES, 1, MemberList.read)


def as_text(document: Document) -> str:
    """For the key `signed_list` of a network file."""
    return b64encode(zlib.compress(Batch((document,)).encode())).decode()


def list_in(network: Network, keyring: Keyring) -> Document | None:
    """The list that came with a network's file, unless it is forged or damaged."""
    try:
        return checked_list_in(network, keyring)
    except BaygoError as error:
        log.warning("%s", error)
        return None


def checked_list_in(network: Network, keyring: Keyring) -> Document | None:
    """For the authority, which would bring revoked keys back if it went on without its list."""
    beside = network.credentials and network.credentials / LIST_FILE
    try:
        if (text := network.signed_list) is None:
            if not (beside and os.path.isfile(beside)):
                return None
            text = beside.read_text()
        data = zlib.decompressobj().decompress(b64decode(text), MOST_BATCH_BYTES)
        (document,) = Batch.decode(data).documents
        if document.key != LIST:
            raise InvalidParcel("it is no list of members")
        document.verify(keyring)
        MemberList.read(document)
    except (OSError, ValueError, zlib.error):
        place = "`signed_list` in the network file" if network.signed_list else beside
        raise BaygoError(
            f"{place} is damaged, or was not signed for the network {network.name} by the "
            "authority of these credentials: take it from the operator again. For a network with "
            "a new name or authority, delete it and run `baygo member sync`"
        ) from None
    return document


def with_list(network: Network, newer: Document) -> Network:
    """A linked network as a later list, which has been checked, has it."""
    base = list_in(network, Keyring())
    merged = MemberList.read(newer).over(network, MemberList.read(base) if base else None)
    return merged.model_copy(update={"signed_list": as_text(newer)})


def trusting(keyring: Keyring, document: Document | None) -> Keyring:
    """With the certificates of a list that has been checked."""
    return replace(keyring, certificates=MemberList.read(document).trusted) if document else keyring


def _graph(members: Mapping[str, Member]) -> dict[str, tuple[str, ...]]:
    return {name: tuple(member.neighbours or ()) for name, member in members.items()}
