"""The calls that hand signed documents to an agent, and fetch them from it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass

import grpc

from peer.beliefs.parcel import InvalidParcel
from peer.membership.credentials import OPERATOR
from peer.membership.documents import MOST_BATCH_BYTES, Batch
from peer.membership.gossip import Gossip
from peer.membership.member_list import LIST
from peer.runtime.gate import Gate
from peer.runtime.transport import Context, abort, caller
from peer.wire import baygo_pb2 as messages

_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class GossipService:
    gossip: Gossip
    gate: Gate
    is_member: Callable[[str], bool]
    stored: Callable[[], Awaitable[None]]  # waits until all that was taken is on disk
    reject: Callable[[str, str, InvalidParcel], None]

    async def Publish(
        self, pieces: AsyncIterator[messages.Piece], context: Context
    ) -> messages.PublishReply:
        try:
            async for batch in batches_in(pieces):
                for document in batch.documents:
                    if document.key != LIST:
                        await self._allow(context)
                    self.gossip.submit(document)
                break
        except InvalidParcel as error:
            holder = caller(context)
            self.reject(holder.agent or holder.role if holder else "a caller", "a document", error)
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        await self.stored()
        version, digest = held.rank if (held := self.gossip.member_list) else (0, "")
        return messages.PublishReply(list_version=version, list_digest=digest)

    async def Documents(self, request: messages.DocumentsRequest, context: Context) -> None:
        if request.kind != LIST.kind:
            await self._allow(context)
        for document in self.gossip.documents(request.kind):
            if document.version > request.after_version:
                batch = Batch((document,))
            else:
                batch = Batch(have=((document.key, document.rank),))
            for piece in pieces_of(batch.encode()):
                await context.write(piece)

    async def _allow(self, context: Context) -> None:
        """All but the list of members is for members and the operator."""
        await self.gate.admit(context)
        holder = caller(context) if self.gossip.keyring.credentials else OPERATOR
        if holder is None or not (holder == OPERATOR or self.is_member(holder.agent)):
            problem = f"the certificate of {holder} does not allow this call"
            await abort(context, grpc.StatusCode.PERMISSION_DENIED, problem)


def pieces_of(data: bytes) -> Iterator[messages.Piece]:
    """At least one, each well within gRPC's limit on a message."""
    for start in range(0, max(len(data), 1), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        yield messages.Piece(data=data[start:end], last=end >= len(data))


async def batches_in(pieces: AsyncIterator[messages.Piece]) -> AsyncIterator[Batch]:
    """Raises InvalidParcel."""
    data = bytearray()
    async for piece in pieces:
        data += piece.data
        if len(data) > MOST_BATCH_BYTES:
            raise InvalidParcel(f"the documents are over {MOST_BATCH_BYTES >> 20} MiB")
        if piece.last:
            yield Batch.decode(bytes(data))
            data.clear()
    if data:
        raise InvalidParcel("the documents end before their last piece")
