"""Bodies of any length cross gRPC, whose own limit of 4 MiB is left as it is."""

import asyncio
import tracemalloc
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peer.protocol.messages import (
    Accept,
    Ack,
    Close,
    Heartbeat,
    Offer,
    Payload,
    Subscribe,
    Summary,
    Unsubscribe,
)
from peer.runtime.connection import Connection, Traffic
from peer.wire.frames import CHUNK_BYTES, FrameReader, InvalidFrame, cut, encode_frame
from tests.faults.cluster import Relay, until
from tests.faults.transfer import noise, note_paddings, pad_payloads

SIZES = [1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES, (4 << 20) + 1]
numbers = st.integers(0, 2**40)
bodies = st.builds(lambda some, times: some * times, st.binary(), st.sampled_from([1, 30_000]))


@given(
    st.builds(Summary, numbers, numbers, numbers, bodies)
    | st.builds(Subscribe, numbers, numbers, bodies)
    | st.builds(Payload, numbers, bodies)
    | st.builds(Ack, numbers)
    | st.builds(Unsubscribe, numbers)
    | st.builds(Heartbeat)
    | st.builds(Offer, st.text(), numbers)
    | st.builds(Accept, st.text(), numbers, numbers, st.text())
    | st.builds(Close, st.text(), numbers),
    numbers,
)
def test_any_message_comes_back_as_it_was(message, channel):
    reader = FrameReader(lambda channel: 1 << 30)
    *pieces, last = [reader.feed(frame) for frame in cut(message, channel)]
    assert last == (channel, message) and set(pieces) <= {(channel, None)}


def test_a_missing_chunk_spoils_its_message_alone():
    reader, message = FrameReader(lambda channel: 1 << 20), Payload(1, bytes(3 * CHUNK_BYTES))
    first, _, third = cut(message)
    reader.feed(first)
    with pytest.raises(InvalidFrame, match="out of place"):
        reader.feed(third)
    assert [reader.feed(frame) for frame in cut(message)][-1] == (0, message)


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
            cluster["s0"]._connections.send("s1", "any", message)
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


@pytest.fixture
async def narrow():
    """A connection on a pipe that holds one frame, and a way to read the next."""
    pipe, reader = NarrowPipe(), FrameReader(lambda channel: 1 << 30)
    connection = Connection("b", pipe, Traffic(), reader, print, print)
    running = asyncio.create_task(connection.run())

    async def read():
        return reader.feed(await pipe.frames.get())

    yield connection, read
    connection.close()
    await running


async def test_short_messages_overtake_a_long_one_and_unsent_ones_are_replaced(narrow):
    (connection, read), long = narrow, Payload(1, bytes(20 * CHUNK_BYTES))
    connection.send("a", long)
    arrived = [(await read())[1]]
    for number in range(1, 1001):
        connection.send("a", Summary(number, 1, 0, b""))
        connection.send("a", Ack(number))
    while long not in arrived:
        arrived.append((await read())[1])
    latest = [Summary(999, 1, 0, b""), Summary(1000, 1, 0, b""), Ack(1000), long]
    assert list(filter(None, arrived)) == latest


async def test_a_long_payload_holds_up_no_other_study(narrow):
    connection, read = narrow
    longest, long = (Payload(1, noise(count * CHUNK_BYTES).tobytes()) for count in (50, 3))
    connection.send("a", longest, 1)
    arrived = [await read()]
    connection.send("b", long, 2)
    connection.send("c", Payload(1, b"short"), 3)
    while (1, longest) not in arrived:
        arrived.append(await read())
    assert arrived.index((3, Payload(1, b"short"))) < 5 and arrived.index((2, long)) < 12
    assert len(arrived) == 50 + 3 + 1


async def test_a_study_that_is_closed_sends_no_more_of_its_payload(narrow):
    connection, read = narrow
    connection.send("a", Payload(1, bytes(50 * CHUNK_BYTES)), 1)
    await read()
    connection.send("a", Close("a", 1))
    while (await read())[1] is None:
        pass
    connection.send("", Heartbeat())
    assert await read() == (0, Heartbeat())


def test_no_chunk_is_kept_for_a_study_that_is_unknown_or_gone():
    held, frames = {1}, [list(cut(Payload(1, bytes(64 * CHUNK_BYTES)), n))[:-1] for n in (1, 2)]
    reader, kept = FrameReader(lambda channel: (channel in held) << 30), []
    tracemalloc.start()
    try:
        for some in (frames[1], frames[0]):
            assert all(reader.feed(frame)[1] is None for frame in some)
            kept.append(tracemalloc.get_traced_memory()[0] / CHUNK_BYTES)
        held.clear()
        reader.feed(encode_frame(Heartbeat()))
        assert (
            kept[0] < 8 and kept[1] >= 63 and tracemalloc.get_traced_memory()[0] < 8 * CHUNK_BYTES
        )
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("channel", "extra"), [(0, 0), (1, 2), (127, 2), (16_000, 3)])
def test_naming_the_study_takes_a_few_bytes(channel, extra):
    assert len(encode_frame(Ack(1), channel)) == len(encode_frame(Ack(1))) + extra
