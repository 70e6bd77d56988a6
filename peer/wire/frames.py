"""Messages as frames, cut into chunks that stay far below gRPC's limit on a message."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from io import BytesIO
from typing import get_args

from google.protobuf.message import DecodeError

from peer.protocol.handshake import Hello
from peer.protocol.messages import Control, Message, Payload, Subscribe, Summary
from peer.wire.baygo_pb2 import Chunk, Frame

# A chunk shows that its sender is alive, so one must cross a 0.5 Mbit/s link in about a second.
CHUNK_BYTES = 64 * 1024
# What gRPC puts before each message.
GRPC_PREFIX_BYTES = 5
# No agent gets this far, and one in lockstep would jump to whatever round it was told.
_MOST_ROUNDS = 2**40

_WithBody = Summary | Subscribe | Payload

Content = Message | Control | Hello

_CLASSES: dict[str, type[Content]] = {kind.__name__.lower(): kind for kind in get_args(Content)}


class InvalidFrame(ValueError):
    pass


def kind_of(message: Content) -> str:
    return type(message).__name__.lower()


def encode_frame(message: Content, channel: int = 0) -> bytes:
    frame = Frame()
    if channel:
        frame.channel = channel
    fields = getattr(frame, kind_of(message))
    fields.SetInParent()
    for name in message.__match_args__:
        setattr(fields, name, getattr(message, name))
    return frame.SerializeToString()


def is_long(message: Content) -> bool:
    return isinstance(message, _WithBody) and len(message.body) > CHUNK_BYTES


def cut(message: Content, channel: int = 0) -> Iterator[bytes]:
    """Its frames. A long body is never copied whole, which would hold up the event loop."""
    if not (isinstance(message, _WithBody) and is_long(message)):
        yield encode_frame(message, channel)
        return
    body, head = message.body, encode_frame(replace(message, body=b""))
    for offset in range(0, len(body), CHUNK_BYTES):
        data = body[offset : offset + CHUNK_BYTES]
        chunk = Chunk(total=len(body), offset=offset, data=data, head=b"" if offset else head)
        yield Frame(chunk=chunk, channel=channel).SerializeToString()


class FrameReader:
    """Decodes the frames of one link, in order. Memory is taken only for bytes that have come."""

    def __init__(self, limit_on: Callable[[int], int]) -> None:
        """`limit_on(channel)` is the most bytes that a body may have, or 0 if it is not open."""
        self._limit_on = limit_on
        self._unfinished: dict[int, tuple[_WithBody, int, BytesIO]] = {}  # by channel

    def feed(self, data: bytes) -> tuple[int, Content | None]:
        """The channel, and the message unless it is a long and unfinished one. Raises InvalidFrame.

        Chunks are kept only while their channel is open.
        """
        frame = _parse(data)
        channel = frame.channel
        for closed in [each for each in self._unfinished if not self._limit_on(each)]:
            del self._unfinished[closed]
        if not frame.HasField("chunk"):
            return channel, _message(frame)
        limit = self._limit_on(channel)
        return channel, self._collect(channel, frame.chunk, limit) if limit else None

    def _collect(self, channel: int, chunk: Chunk, limit: int) -> Message | None:
        unfinished, data = self._unfinished.pop(channel, None), chunk.data
        if chunk.total > limit:
            raise InvalidFrame(
                f"it announces {chunk.total:,} bytes, and the limit (max_message_mb) is {limit:,}"
            )
        if chunk.offset == 0 and isinstance(head := _message(_parse(chunk.head)), _WithBody):
            unfinished = head, chunk.total, BytesIO()
        if unfinished is None:
            raise InvalidFrame("a chunk belongs to no message")
        message, total, body = unfinished
        in_place = (chunk.offset, chunk.total) == (body.tell(), total)
        if not in_place or not 0 < len(data) <= total - body.tell():
            raise InvalidFrame("a chunk is out of place")
        body.write(data)
        if body.tell() == total:
            return replace(message, body=body.getvalue())
        self._unfinished[channel] = unfinished
        return None


def _message(frame: Frame) -> Content:
    kind = frame.WhichOneof("kind")
    if kind is None or kind not in _CLASSES:
        raise InvalidFrame("it is of no known kind")
    fields, message_class = getattr(frame, kind), _CLASSES[kind]
    message = message_class(*(getattr(fields, name) for name in message_class.__match_args__))
    if isinstance(message, Summary) and max(message.round, message.sequence) > _MOST_ROUNDS:
        raise InvalidFrame("its round or its number is out of range")
    return message


def _parse(data: bytes) -> Frame:
    try:
        return Frame.FromString(data)
    except DecodeError as error:
        raise InvalidFrame("it cannot be decoded") from error
