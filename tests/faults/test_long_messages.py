"""Bodies of any length cross gRPC, whose own limit of 4 MiB is left as it is."""

import asyncio
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peer.protocol.messages import Heartbeat, Payload, Subscribe, Summary, Unsubscribe
from peer.runtime.connection import Connection, Traffic
from peer.wire.frames import CHUNK_BYTES, FrameReader, InvalidFrame, cut
from tests.faults.cluster import Relay, until
from tests.faults.transfer import noise, note_paddings, pad_payloads

SIZES = [1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES, (4 << 20) + 1]
numbers = st.integers(0, 2**40)
bodies = st.builds(lambda some, times: some * times, st.binary(), st.sampled_from([1, 30_000]))


@given(
    st.builds(Summary, numbers, numbers, numbers, bodies)
    | st.builds(Subscribe, numbers, numbers, bodies)
    | st.builds(Payload, numbers, bodies)
    | st.builds(Heartbeat, numbers)
    | st.builds(Unsubscribe, numbers)
)
def test_any_message_comes_back_as_it_was(message):
    reader = FrameReader(1 << 30)
    *pieces, last = [reader.feed(frame) for frame in cut(message)]
    assert last == message and not any(pieces)


def test_a_missing_chunk_spoils_its_message_alone():
    reader, message = FrameReader(1 << 20), Payload(1, bytes(3 * CHUNK_BYTES))
    first, _, third = cut(message)
    reader.feed(first)
    with pytest.raises(InvalidFrame, match="out of place"):
        reader.feed(third)
    assert [reader.feed(frame) for frame in cut(message)][-1] == message


async def test_sizes_around_a_chunk_arrive_bit_for_bit_in_both_directions(cluster_of):
    cluster = cluster_of([9, 9])
    await cluster.start("s0")
    node, heard = cluster["s0"].participant.node, []
    handle = node.handle
    node.handle = lambda event, now: (
        heard.append(getattr(event, "message", 0)),
        handle(event, now),
    )[1]
    async with cluster.mock("s1", "s0") as mock:
        for size in SIZES:
            message = Payload(size, noise(size + 8).tobytes()[:size])
            await mock.send(message)
            await until(lambda message=message: message in heard)
            cluster["s0"]._connections.send("s1", message)
            assert await mock.next(Payload) == message


async def test_a_transfer_that_is_cut_is_made_again_and_used_once(cluster_of):
    cluster = cluster_of([9, 9], members={"s0": {"address": None}})
    behind, padding = next(cluster.addresses), noise(12 << 20)
    sender, receiver = (
        cluster.agent("s1", members=cluster.member("s1", listen=behind)),
        cluster.agent("s0"),
    )
    pad_payloads(sender.participant.learner.rule, padding)
    hashes = note_paddings(receiver.participant.learner.rule)
    async with Relay(cluster.network.members["s1"].address, behind) as relay:
        relay.cut_after = 6 << 20
        async with sender, receiver:
            await until(lambda: receiver.report().rounds and not receiver.report().missing)
    assert relay.cuts == 1 and hashes == [sha256(padding).hexdigest()]


class NarrowPipe:
    def __init__(self):
        self.frames = asyncio.Queue(1)
        self.write, self.read = self.frames.put, asyncio.Event().wait


async def test_short_messages_overtake_a_long_one_and_unsent_ones_are_replaced():
    pipe, reader, long = NarrowPipe(), FrameReader(1 << 30), Payload(1, bytes(20 * CHUNK_BYTES))
    connection = Connection(pipe, Traffic(), 0, print, print)
    running = asyncio.create_task(connection.run())
    connection.send(long)
    arrived = [reader.feed(await pipe.frames.get())]
    for number in range(1, 1001):
        connection.send(Summary(number, 1, 0, b""))
        connection.send(Heartbeat(number))
    while long not in arrived:
        arrived.append(reader.feed(await pipe.frames.get()))
    connection.close()
    await running
    latest = [Summary(999, 1, 0, b""), Summary(1000, 1, 0, b""), Heartbeat(1000), long]
    assert list(filter(None, arrived)) == latest
