"""Exchanges the list of members with an agent to which there is no link.

Gossip cannot bring a list across a link that the list is needed to open: to a newcomer, to a
neighbour with a new key, or to the new neighbours of an agent that cannot listen.
"""

from __future__ import annotations

from dataclasses import replace

import grpc

from peer.beliefs.parcel import InvalidParcel
from peer.membership.documents import Batch, Document, Rank
from peer.membership.member_list import LIST
from peer.membership.signing import Keyring
from peer.runtime.gossip_service import batches_in, pieces_of
from peer.runtime.transport import open_channel
from peer.wire import baygo_pb2 as messages
from peer.wire.baygo_pb2_grpc import GossipStub

SECONDS = 30.0


async def fetch_list(
    address: str, agent: str, keyring: Keyring, after: int, seconds: float = SECONDS
) -> tuple[int, Document | None]:
    """The version of the list at `agent`, and that list, checked, if it is later than `after`.

    Any key of that agent's may answer, since the list proves itself. Raises AioRpcError, Unresolved
    or InvalidParcel.
    """
    request = messages.DocumentsRequest(kind=LIST.kind, after_version=after)
    async with open_channel(address, agent, keyring.credentials) as channel:
        call = GossipStub(channel).Documents(request, timeout=seconds)
        try:
            async for batch in batches_in(call):
                for document in batch.documents:
                    if document.key != LIST or document.version <= after:
                        raise InvalidParcel("it is not the list that was asked for")
                    document.verify(replace(keyring, certificates={}))
                    return document.version, document
                return max((rank.version for _, rank in batch.have), default=0), None
        finally:
            call.cancel()
    return 0, None


async def hand_over(
    channel: grpc.aio.Channel, documents: tuple[Document, ...], seconds: float = SECONDS
) -> Rank:
    """Returns the rank of the list that the agent then has. Raises AioRpcError."""
    reply = await GossipStub(channel).Publish(pieces_of(Batch(documents).encode()), timeout=seconds)
    return Rank(reply.list_version, reply.list_digest)
