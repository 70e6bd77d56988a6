"""Delay, bandwidth and outages on an edge, imposed by its two agents without any privilege."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from peer.membership.members import Edge
from peer.runtime.connection import Stream

_MOST_FRAMES_IN_FLIGHT = 256
_TIMER_SECONDS = 0.001  # the resolution of the event loop's timers


def outage_left(edge: Edge | None) -> float:
    """Seconds until the edge works again. Both ends agree, as far as their clocks do."""
    if edge is None or edge.outage_every_s is None:
        return 0.0
    return max(edge.outage_for_s - time.time() % edge.outage_every_s, 0.0)


class _Shaped:
    """Each end shapes what it sends."""

    def __init__(self, stream: Stream, edge: Edge) -> None:
        self._stream = stream
        self._edge = edge
        self._free_at = 0.0
        self._in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_MOST_FRAMES_IN_FLIGHT)

    async def read(self) -> object:
        return await self._stream.read()

    async def write(self, message: bytes) -> None:
        sending = len(message) / (125 * self._edge.kbit_per_s) if self._edge.kbit_per_s else 0
        # A running total, since timers count whole milliseconds and a short frame takes less.
        self._free_at = max(self._free_at, time.monotonic()) + sending
        await _sleep_until(self._free_at - _TIMER_SECONDS)
        await self._in_flight.put((self._free_at + self._edge.delay_ms / 1000, message))

    async def forward(self) -> None:
        while True:
            due, message = await self._in_flight.get()
            await _sleep_until(due)
            while left := outage_left(self._edge):
                await asyncio.sleep(max(left, _TIMER_SECONDS))
            await self._stream.write(message)


async def _sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0:
        await asyncio.sleep(max(left, _TIMER_SECONDS))


@asynccontextmanager
async def shaped(stream: Stream, edge: Edge | None) -> AsyncIterator[Stream]:
    if edge is None:
        yield stream
        return
    wrapped = _Shaped(stream, edge)
    forwarding = asyncio.create_task(wrapped.forward())
    try:
        yield wrapped
    finally:
        forwarding.cancel()
        await asyncio.gather(forwarding, return_exceptions=True)
