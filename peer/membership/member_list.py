"""The list of members that the authority signs: addresses, links, certificates and removals."""

from __future__ import annotations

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

T = TypeVar("T")

LIST = Key("members", "", Role.AUTHORITY, "")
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
            for holder, certificate in certificates.items()
            if holder.agent not in network.removed
        }
        return cls(
            members=members, edges=network.edges, removed=network.removed, certificates=by_uri
        )

    @classmethod
    def read(cls, document: Document) -> MemberList:
        """Raises InvalidParcel."""
        return _parse(document.body)

    def signed(self, authority: Keyring, version: int) -> Document:
        body = self.model_dump_json(exclude_defaults=True).encode()
        return Document.signed(authority, AUTHORITY, LIST.kind, LIST.name, body, version)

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
    """The list that came with a network's file, checked."""
    if network.signed_list is None:
        return None
    try:
        data = zlib.decompressobj().decompress(b64decode(network.signed_list), MOST_BATCH_BYTES)
        (document,) = Batch.decode(data).documents
        if document.key != LIST:
            raise InvalidParcel("it is no list of members")
        document.verify(keyring)
        MemberList.read(document)
    except (ValueError, zlib.error, InvalidParcel):
        raise BaygoError(
            "`signed_list` in the network file is damaged, or is not of this network's name and "
            "authority: take the file from the operator again"
        ) from None
    return document


def trusting(keyring: Keyring, document: Document | None) -> Keyring:
    """With the certificates of a list that has been checked."""
    return replace(keyring, certificates=MemberList.read(document).trusted) if document else keyring


def _graph(members: Mapping[str, Member]) -> dict[str, tuple[str, ...]]:
    return {name: tuple(member.neighbours or ()) for name, member in members.items()}
