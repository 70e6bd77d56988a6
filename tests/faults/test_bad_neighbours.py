"""A mock member sends what a broken one might. The healthy agents must end exact all the same."""

import asyncio
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import zstandard

from peer.algorithms.rule import Round
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.protocol.handshake import Hello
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
from peer.runtime import connection
from peer.study.study import FOUNDING
from peer.wire.baygo_pb2 import Chunk, Frame
from peer.wire.frames import CHUNK_BYTES, encode_frame
from peer.wire.parcels import decode_parcel, encode_parcel
from tests.faults.cluster import BRISK
from tests.faults.fuzzing import unchecked


def publication_of(cluster, name):
    """What that member would publish at its start."""
    study, roster = cluster.plan.study, cluster.network.rosters()[name]
    keyring = replace(cluster["s0"].keyring, credentials=cluster.credentials(name), study=FOUNDING)
    rule = study.algorithm.rule(study, cluster.plan.sites[name], replace(roster, keyring=keyring))
    rule.adapt(Round(1, ()))
    return rule.publish()


def answer(publication, request):
    return publication.payload("s0", decode_parcel(request.body, 1 << 20))


def changed(parcel, name, at, value):
    array = parcel.arrays[name].copy()
    array.reshape(-1)[at] = value
    return parcel | Parcel(arrays={name: array})


def chunk(**fields):
    return Frame(chunk=Chunk(**fields)).SerializeToString()


@pytest.fixture
async def pair(cluster_of):
    """s0 and s1 run. s2, a neighbour of s0 alone, is left to the test."""
    cluster = cluster_of(graph="star", timing=replace(BRISK, stall_seconds=60))
    await cluster.start("s0", "s1")
    await cluster.settled("s0", "s1")
    return cluster


async def dropped(cluster, count, words):
    await cluster.until(lambda: cluster.view("s0", "s2").rejected == count)
    told = cluster.view("s0", "s2").problem
    assert "from s2" in told and words in told
    await cluster.settled("s0", "s1")


async def test_bad_frames_are_dropped_counted_and_named(pair):
    head = encode_frame(Payload(1, b""))
    frames = [
        (b"\xff\xff\xff", "cannot be decoded"),
        (b"", "no known kind"),
        (encode_frame(Hello(1, "s1", "s0", 1, "")), "second hello"),
        (encode_frame(Summary(1, 2**64 - 1, 0, b"")), "out of range"),
        (chunk(total=1 << 60, data=b"x", head=head), "the limit (max_message_mb)"),
        (chunk(total=9, offset=5, data=b"x"), "belongs to no message"),
        (chunk(total=9, data=b"x", head=chunk(total=1)), "no known kind"),
        (chunk(total=2, data=b"xyz", head=head), "out of place"),
    ]
    async with pair.mock("s2", "s0") as mock:
        for harmless in (Payload(7, b"unasked"), Unsubscribe(2**64 - 1), Ack(2**64 - 1)):
            await mock.send(harmless)
        for unknown in (Offer("x", 1), Accept("x", 1, 1, "["), Close("x", 1)):
            await mock.send(unknown)
        await mock.send(encode_frame(Summary(1, 1, 0, b"not zstd"), channel=7))
        for count, (frame, words) in enumerate(frames, 1):
            await mock.send(frame)
            await dropped(pair, count, words)


async def test_bad_summaries_are_never_followed(pair):
    good = publication_of(pair, "s2").summary
    root, mean = "belief.root", "belief.mean"
    bodies = [
        (b"not zstd", "cannot be decoded"),
        (zstandard.compress(bytes(65 << 20)), "over the limit"),
        (zstandard.ZstdCompressor(write_content_size=False).compress(b"x"), "not declared"),
        (unchecked(changed(good, mean, 0, np.nan)), "not finite"),
        (unchecked(changed(good, root, 0, np.inf)), "not finite"),
        (unchecked(changed(good, root, 0, 0)), "not positive"),
        (unchecked(changed(good, root, 0, -1)), "not positive"),
        (unchecked(changed(good, mean, 1, 1e200)), "out of range"),
        (unchecked(good | Parcel(arrays={mean: np.zeros(4)})), "shape"),
        (unchecked(good | Parcel({"extra": np.nan})), "not finite"),
    ]
    async with pair.mock("s2", "s0") as mock:
        for count, (body, words) in enumerate(bodies, 1):
            await mock.publish(body)
            await dropped(pair, count, words)
    assert pair.view("s0", "s2").selections == 0


async def test_bad_payloads_change_nothing_and_a_good_one_is_then_taken(pair):
    publication = publication_of(pair, "s2")

    def other_columns(good):
        return good | Parcel({"headers": ['[["z", null], ["x1", null]]']})

    damages = [
        (lambda good: changed(good, "values", 3, np.nan), "not finite"),
        (lambda good: changed(good, "values", 3, 1e200), "out of range"),
        (lambda good: changed(good, "values", 0, -12), "out of range"),
        (lambda good: changed(good, "values", 1, 0), "variance or weight"),
        (lambda good: changed(good, "values", 5, -100), "negative variance"),
        (lambda good: changed(good, "values", 6, 1e9), "correlation above one"),
        (lambda good: changed(good, "values", 13, 1), "remainders"),
        (lambda good: changed(good, "table", 2, 8), "malformed"),
        (other_columns, "other features"),
    ]
    async with pair.mock("s2", "s0") as mock:
        for count, (damage, words) in enumerate([*damages, (lambda good: good, None)], 1):
            await mock.publish(encode_parcel(publication.summary | Parcel({"edition": count})))
            request = await mock.next(Subscribe)
            body = unchecked(damage(answer(publication, request)))
            await mock.send(Payload(request.subscription, body))
            if words:
                await dropped(pair, count, words)
        await pair.settled()


async def test_a_bad_request_gets_an_empty_payload(pair):
    async with pair.mock("s2", "s0") as mock:
        await mock.next(Summary)
        await mock.send(Subscribe(1, 1, encode_parcel(Parcel({"origins": [1]}))))
        assert await mock.next(Payload) == Payload(1, b"")
        await dropped(pair, 1, "a subscription")


async def test_a_payload_cut_half_way_is_never_used(pair):
    publication = publication_of(pair, "s2")
    padding = np.random.default_rng(0).integers(256, size=3 * CHUNK_BYTES, dtype=np.uint8)
    for whole in (False, True):
        async with pair.mock("s2", "s0") as mock:
            await mock.publish(encode_parcel(publication.summary))
            request = await mock.next(Subscribe)
            body = encode_parcel(answer(publication, request) | Parcel(arrays={"pad": padding}))
            if whole:
                await mock.send(Payload(request.subscription, body))
                await pair.settled()
            else:
                head = encode_frame(Payload(request.subscription, b""))
                await mock.send(chunk(total=len(body), data=body[:CHUNK_BYTES], head=head))
        await pair.until(lambda: pair.view("s0", "s2").state == "down")
        if not whole:
            await pair.settled("s0", "s1")


async def test_a_neighbour_that_offers_and_never_delivers_holds_nobody_up(cluster_of):
    cluster = cluster_of(graph="star", timing=replace(BRISK, stall_seconds=0.1))
    await cluster.start("s0", "s1")
    async with cluster.mock("s2", "s0") as mock:
        await mock.publish(encode_parcel(publication_of(cluster, "s2").summary))
        beating = asyncio.create_task(mock.keep_beating())
        await cluster.until(lambda: cluster.view("s0", "s2").stalls >= 3)
        await cluster.add_rows("s1")
        await cluster.until(lambda: not cluster["s1"].report().pending)
        await cluster.settled("s0", "s1")
        beating.cancel()


async def test_a_flood_is_slowed_and_named(pair, monkeypatch):
    monkeypatch.setattr(connection, "MOST_MESSAGES_A_SECOND", 20)
    async with pair.mock("s2", "s0") as mock:
        for _ in range(500):
            await mock.send(Heartbeat())
        await pair.problem("s0", "s2", "over 20 come a second")
        monkeypatch.undo()
        await pair.add_rows("s1")
        await pair.settled("s0", "s1")


async def test_a_subscriber_that_never_reads_costs_little_and_then_gets_the_latest(cluster_of):
    cluster = cluster_of([6] * 9, graph="star")
    others = list(cluster.sites)[:-1]
    await cluster.start(*others)
    async with cluster.mock("s8", "s0") as mock:
        await cluster.settled(*others)
        for _ in range(12):
            await cluster.add_rows("s0")
            await cluster.until(lambda: not cluster["s0"].report().pending)
        await cluster.settled(*others)
        unacknowledged = [(await mock.next(Summary)).sequence for _ in range(4)]
        await mock.send(Ack(max(unacknowledged)))
        assert (await mock.next(Summary)).sequence == cluster["s0"].report().published > 12


def test_a_bomb_is_refused_before_anything_is_allocated():
    bomb = zstandard.compress(bytes(40 << 20))
    tracemalloc.start()
    try:
        with pytest.raises(InvalidParcel, match="over the limit"):
            decode_parcel(bomb, 1 << 20)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


async def test_an_agent_that_diverges_publishes_nothing_and_is_not_complete(cluster_of):
    cluster = cluster_of([9, 9])
    await cluster.start()
    await cluster.settled()
    rule, before = cluster["s1"].participant.learner.rule, cluster["s0"].report()
    publish = rule.publish

    def diverged():
        good = publish()
        return good and replace(good, summary=changed(good.summary, "belief.mean", 0, np.nan))

    rule.publish = diverged
    await cluster.add_rows("s1")
    await cluster.until(
        lambda: any("has diverged" in each for each in cluster["s1"].report().notes)
    )
    assert cluster["s1"].report().pending
    assert cluster["s0"].report().coefficients == before.coefficients
    assert cluster.view("s0", "s1").rejected == 0
