"""One open link: a reader that checks and paces what comes in, and the link's only writer."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from peer.protocol.handshake import Hello
from peer.protocol.messages import Message, Payload, Subscribe, Summary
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
    subscription_seconds: float | None = None  # from the last request to its payload


class Connection:
    def __init__(
        self,
        stream: Stream,
        traffic: Traffic,
        limit: int,
        deliver: Callable[[Message | None], None],
        reject: Callable[[str], None],
    ) -> None:
        self._stream = stream
        self._traffic = traffic
        self._frames = FrameReader(limit)
        self._deliver = deliver
        self._reject = reject
        self._waiting: dict[tuple[str, int], Message] = {}
        self._wake = asyncio.Event()
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._subscribed_at = 0.0

    def send(self, message: Message) -> None:
        """A message replaces an unsent one of its kind, so a slow reader gets the latest only."""
        # Lockstep needs the last two summaries.
        key = kind_of(message), message.sequence % 2 if isinstance(message, Summary) else 0
        self._waiting.pop(key, None)
        self._waiting[key] = message
        self._wake.set()
        if isinstance(message, Subscribe):
            self._subscribed_at = self._closed.get_loop().time()

    def close(self) -> None:
        self._closed.cancel()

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
        clock, unfinished = self._closed.get_loop().time, 0
        paid_until = clock()
        while isinstance(data := await self._stream.read(), bytes) and not self._closed.done():
            unfinished += len(data) + GRPC_PREFIX_BYTES
            try:
                message = self._frames.feed(data)
                if isinstance(message, Hello):
                    raise InvalidFrame("it is a second hello")
            except InvalidFrame as error:
                self._traffic.received["invalid"] += unfinished
                unfinished = 0
                self._reject(str(error))
            else:
                if message is not None:
                    self._traffic.received[kind_of(message)] += unfinished
                    unfinished = 0
                if isinstance(message, Payload):
                    self._traffic.subscription_seconds = clock() - self._subscribed_at
                self._deliver(message)
                del message  # it may be long, and the next one may be long in coming
            if len(data) < CHUNK_BYTES:
                paid_until = max(paid_until, clock()) + 1 / MOST_MESSAGES_A_SECOND
                if paid_until > clock() + 1:
                    self._reject(f"over {MOST_MESSAGES_A_SECOND} come a second, so it is slowed")
                    await asyncio.sleep(0.1)

    async def _write(self) -> None:
        """Short messages pass between the chunks of a long one."""
        long: tuple[str, Iterator[bytes]] | None = None
        while True:
            for key in list(self._waiting):
                if not is_long(self._waiting[key]):
                    await self._put(key[0], encode_frame(self._waiting.pop(key)))
                elif long is None:
                    long = key[0], cut(self._waiting.pop(key))
            if long and (chunk := next(long[1], None)):
                await self._put(long[0], chunk)
                continue
            long = None
            if not self._waiting:
                self._wake.clear()
                await self._wake.wait()

    async def _put(self, kind: str, frame: bytes) -> None:
        self._traffic.sent[kind] += len(frame) + GRPC_PREFIX_BYTES
        await self._stream.write(frame)
