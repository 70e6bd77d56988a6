"""Messages as frames, cut into chunks that stay far below gRPC's limit on a message."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

from peer.protocol.handshake import Hello
from peer.protocol.messages import Heartbeat, Message, Payload, Subscribe, Summary, Unsubscribe
from peer.wire.baygo_pb2 import Chunk, Frame

# A chunk shows that its sender is alive, so one must cross a 0.5 Mbit/s link in about a second.
CHUNK_BYTES = 64 * 1024
# What gRPC puts before each message.
GRPC_PREFIX_BYTES = 5

_CLASSES: dict[str, type[Message | Hello]] = {
    kind.__name__.lower(): kind
    for kind in (Hello, Summary, Heartbeat, Subscribe, Payload, Unsubscribe)
}


class InvalidFrame(ValueError):
    pass


def kind_of(message: Message | Hello) -> str:
    return type(message).__name__.lower()


def encode_frame(message: Message | Hello) -> bytes:
    frame = Frame()
    fields = getattr(frame, kind_of(message))
    fields.SetInParent()
    for name in message.__match_args__:
        setattr(fields, name, getattr(message, name))
    return frame.SerializeToString()


def cut(frame: bytes) -> Iterator[bytes]:
    if len(frame) <= CHUNK_BYTES:
        yield frame
        return
    for offset in range(0, len(frame), CHUNK_BYTES):
        chunk = Chunk(total=len(frame), offset=offset, data=frame[offset : offset + CHUNK_BYTES])
        yield Frame(chunk=chunk).SerializeToString()


class FrameReader:
    """Decodes the frames of one link, in order."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Message | Hello | None:
        """None while a long frame is unfinished. Raises InvalidFrame."""
        frame = _parse(data)
        if frame.HasField("chunk"):
            whole = self._collect(frame.chunk)
            if whole is None:
                return None
            frame = _parse(whole)
        kind = frame.WhichOneof("kind")
        if kind is None or kind not in _CLASSES:
            raise InvalidFrame("it is of no known kind")
        fields, message_class = getattr(frame, kind), _CLASSES[kind]
        return message_class(*(getattr(fields, name) for name in message_class.__match_args__))

    def _collect(self, chunk: Chunk) -> bytearray | None:
        buffer, self._buffer, data = self._buffer, bytearray(), chunk.data
        if chunk.total > self._limit:
            raise InvalidFrame(f"it announces {chunk.total} bytes; the limit is {self._limit}")
        if chunk.offset == 0:
            buffer, self._total = bytearray(), chunk.total
        in_place = (chunk.offset, chunk.total) == (len(buffer), self._total)
        if not in_place or not 0 < len(data) <= self._total - len(buffer):
            raise InvalidFrame("a chunk is out of place")
        buffer += data
        if len(buffer) == self._total:
            return buffer
        self._buffer = buffer
        return None


def _parse(data: bytes | bytearray) -> Frame:
    frame = Frame()
    try:
        frame.MergeFromString(memoryview(data))  # type: ignore[arg-type]
    except DecodeError as error:
        raise InvalidFrame("it cannot be decoded") from error
    return frame
