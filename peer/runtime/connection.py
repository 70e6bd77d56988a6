"""One open link: a reader that checks and paces what comes in, and the link's only writer."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from peer.protocol.events import ControlReceived, Received
from peer.protocol.handshake import Hello
from peer.protocol.messages import Close, Control, Message, Payload, Subscribe, Summary
from peer.wire.frames import (
    CHUNK_BYTES,
    GRPC_PREFIX_BYTES,
    FrameReader,
    InvalidFrame,
    cut,
    encode_frame,
    is_long,
    kind_of,
)

# Beyond this many messages a second, and as many in a burst, a neighbour is read more slowly.
MOST_MESSAGES_A_SECOND = 4000

# The metrics count these messages under the kind whose purpose they share.
_COUNTED_AS = {"ack": "heartbeat", "offer": "hello", "accept": "hello", "close": "hello"}
_COUNTED_AS |= {"piece": "gossip", "taken": "gossip"}


class Stream(Protocol):
    async def read(self) -> object:
        """A frame's bytes, or anything else at the end."""

    async def write(self, message: bytes) -> None: ...


@dataclass
class Traffic:
    """With one neighbour, over all links. Bytes are by kind of message, before TLS and HTTP/2."""

    sent: Counter[str] = field(default_factory=Counter)
    received: Counter[str] = field(default_factory=Counter)
    links: int = 0
    subscription_seconds: float | None = None  # the founding study's last request, to its payload


class Connection:
    def __init__(
        self,
        neighbour: str,
        stream: Stream,
        traffic: Traffic,
        frames: FrameReader,
        deliver: Callable[[Received | ControlReceived], None],
        reject: Callable[[str], None],
    ) -> None:
        self._neighbour = neighbour
        self._stream = stream
        self._traffic = traffic
        self._frames = frames
        self._deliver = deliver
        self._reject = reject
        # Unsent messages with their channels, oldest first, by study, kind and slot.
        self._waiting: dict[tuple[str, str, int], tuple[Message | Control, int]] = {}
        self._transfers: dict[str, tuple[str, Iterator[bytes]]] = {}  # kind and chunks, by study
        self._wake = asyncio.Event()
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._subscribed_at = 0.0
        self._chunk_bytes = 0  # counted when a long message is whole, and its kind known

    def send(self, study: str, message: Message | Control, channel: int = 0) -> None:
        """Replaces the study's unsent message of that kind, so a slow reader gets the latest."""
        if isinstance(message, Close):
            self._transfers.pop(study, None)
            self._waiting = {key: each for key, each in self._waiting.items() if key[0] != study}
        # Lockstep needs the last two summaries.
        key = study, kind_of(message), message.sequence % 2 if isinstance(message, Summary) else 0
        self._waiting.pop(key, None)
        self._waiting[key] = message, channel
        self._wake.set()
        if isinstance(message, Subscribe) and not channel:
            self._subscribed_at = self._closed.get_loop().time()

    def close(self) -> None:
        self._closed.cancel()

    async def closed(self) -> None:
        await asyncio.wait([self._closed])

    async def run(self) -> None:
        """Until it is closed or the stream ends. Raises what broke the stream."""
        tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]
        try:
            await asyncio.wait([*tasks, self._closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.close()
            for task in tasks:
                task.cancel()
            endings = await asyncio.gather(*tasks, return_exceptions=True)
        for ending in endings:
            if isinstance(ending, Exception):
                raise ending

    async def _read(self) -> None:
        clock = self._closed.get_loop().time
        paid_until = clock()
        while isinstance(data := await self._stream.read(), bytes) and not self._closed.done():
            self._take(data)
            if len(data) < CHUNK_BYTES:
                paid_until = max(paid_until, clock()) + 1 / MOST_MESSAGES_A_SECOND
                if paid_until > clock() + 1:
                    self._reject(f"over {MOST_MESSAGES_A_SECOND} come a second, so it is slowed")
                    await asyncio.sleep(0.1)

    def _take(self, data: bytes) -> None:
        size = len(data) + GRPC_PREFIX_BYTES
        try:
            channel, message = self._frames.feed(data)
            if isinstance(message, Hello):
                raise InvalidFrame("it is a second hello")
        except InvalidFrame as error:
            self._traffic.received["invalid"] += size
            self._reject(str(error))
            return
        if message is None:
            self._chunk_bytes += size
        else:
            if is_long(message):
                size, self._chunk_bytes = size + self._chunk_bytes, 0
            self._traffic.received[_counted_as(kind_of(message))] += size
        if isinstance(message, Payload) and not channel:
            now = self._closed.get_loop().time()
            self._traffic.subscription_seconds = now - self._subscribed_at
        if isinstance(message, Control):
            self._deliver(ControlReceived(self._neighbour, message))
        else:
            self._deliver(Received(self._neighbour, message, channel))

    async def _write(self) -> None:
        """Short messages pass between chunks, and the studies' long messages take turns."""
        while True:
            for _ in range(len(self._waiting)):
                await self._start_oldest()
            if self._transfers:
                await self._put_chunk(next(iter(self._transfers)))
            elif not self._waiting:
                self._wake.clear()
                await self._wake.wait()

    async def _start_oldest(self) -> None:
        for key, (message, channel) in self._waiting.items():
            study, kind, _ = key
            if not is_long(message):
                del self._waiting[key]
                await self._put(kind, encode_frame(message, channel))
                return
            if study not in self._transfers:
                del self._waiting[key]
                self._transfers[study] = kind, cut(message, channel)
                return

    async def _put_chunk(self, study: str) -> None:
        kind, chunks = self._transfers.pop(study)
        if chunk := next(chunks, None):
            self._transfers[study] = kind, chunks
            await self._put(kind, chunk)

    async def _put(self, kind: str, frame: bytes) -> None:
        self._traffic.sent[_counted_as(kind)] += len(frame) + GRPC_PREFIX_BYTES
        await self._stream.write(frame)


def _counted_as(kind: str) -> str:
    return _COUNTED_AS.get(kind, kind)
