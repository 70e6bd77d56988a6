"""Agents on real sockets with mutual TLS: streams, withdrawal and predictions, across restarts."""

import asyncio
import io
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import pandas as pd
import pytest
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import peer
from peer.membership.credentials import Credentials, Identity, Role
from peer.runtime.transport import open_channel
from peer.study.files import read_network
from peer.wire import baygo_pb2 as messages
from peer.wire.baygo_pb2_grpc import SiteStub
from tests.deploy.test_live_agents import scrape, value
from tests.ports import on_free_ports
from tests.regressions import assert_matches, reference, table

FRAME = table("binary", 600, seed=1, strength=0.5)
NETWORK = "net/network.toml"
# For tests that bring a few rows at a time.
unguarded = partial(peer.serve, min_rows=1)


@pytest.fixture
def ask(command):
    async def run(*arguments):
        return await asyncio.to_thread(command, *arguments)

    return run


def initialise(command, *options):
    FRAME[:100].to_csv("a.csv", index=False)
    FRAME[100:200].to_csv("b.csv", index=False)
    command("init", "net", "a.csv", "b.csv", "--target", "y", *options)
    on_free_ports(NETWORK)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)


async def assert_they_reach(agents, frame):
    def agreed():
        reports = [agent.report() for agent in agents]
        settled = not any(each.pending or each.missing for each in reports)
        rows = sum(each.rows for each in reports)
        return settled and len({each.agreement for each in reports}) == 1 and rows == len(frame)

    await until(agreed)
    for agent in agents:
        assert_matches((await agent.result()).estimates, reference(frame))


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def lines(frame):
    return frame.to_csv(index=False, header=False)


async def test_a_followed_file_counts_each_row_once_through_half_lines_and_restarts(command):
    initialise(command, "--follow")
    async with peer.serve(NETWORK, "b") as b:
        async with peer.serve(NETWORK, "a") as a:
            append("a.csv", lines(FRAME[200:300]) + (rest := lines(FRAME[300:400]))[:9])
            await assert_they_reach([a, b], FRAME[:300])
        async with peer.serve(NETWORK, "a") as a:
            await assert_they_reach([a, b], FRAME[:300])
            append("a.csv", rest[9:])
            await assert_they_reach([a, b], FRAME[:400])
            good = Path("a.csv").read_text()
            append("a.csv", "1,oops,a,c0\n")
            await until(lambda: any("row 301" in note for note in a.report().problems))
        async with peer.serve(NETWORK, "a") as a:
            await until(lambda: any("row 301" in note for note in a.report().problems))
            await assert_they_reach([a, b], FRAME[:400])
            Path("edited.csv").write_text(good + lines(FRAME[400:]))
            Path("edited.csv").replace("a.csv")
            await assert_they_reach([a, b], FRAME)


async def test_rows_sent_last_through_a_restart_and_so_does_a_withdrawal(command, ask):
    initialise(command)
    FRAME[200:].to_csv("more.csv", index=False)
    adding = "add-rows", NETWORK, "more.csv", "--id", "a"
    async with peer.serve(NETWORK, "b") as b:
        async with peer.serve(NETWORK, "a") as a:
            assert "stored 400 rows" in (await ask(*adding)).stdout
        async with peer.serve(NETWORK, "a") as a:
            assert "stored 0 rows" in (await ask(*adding)).stdout
            await a.add_rows(FRAME[:0], "week")
            with pytest.raises(peer.BaygoError, match="other rows were added under"):
                await a.add_rows(FRAME[:5], "week")
            await assert_they_reach([a, b], FRAME)
            await ask("withdraw", NETWORK, "--id", "a", "--yes")
            await assert_they_reach([a, b], FRAME[100:200])
        async with peer.serve(NETWORK, "a") as a:
            await assert_they_reach([a, b], FRAME[100:200])
            with pytest.raises(peer.BaygoError, match="has withdrawn"):
                await ask(*adding)


async def test_rows_to_add_can_be_given_the_decimal_mark_that_the_message_asks_for(command, ask):
    initialise(command)
    Path("more.csv").write_text("u;v;kind;y\n" + "1,234;2;a;c0\n" * 3)
    adding = "add-rows", NETWORK, "more.csv", "--id", "a"
    async with unguarded(NETWORK, "a") as a, unguarded(NETWORK, "b") as b:
        with pytest.raises(peer.BaygoError, match="--decimal"):
            await ask(*adding)
        await ask(*adding, "--decimal", ",")
        more = pd.DataFrame({"u": [1.234] * 3, "v": 2.0, "kind": "a", "y": "c0"})
        await assert_they_reach([a, b], pd.concat([FRAME[:200], more], ignore_index=True))


async def test_rows_of_other_sites_and_ever_more_classes_are_kept_out(command):
    FRAME[:200].assign(site=["a", "b"] * 100).to_csv("all.csv", index=False)
    command("init", "net", "all.csv", "--target", "y", "--site", "site")
    on_free_ports(NETWORK)
    async with peer.serve(NETWORK, "a") as a:
        assert await a.add_rows(FRAME[:9].assign(site=["A", "b", "b"] * 3)) == 3
        assert await a.add_rows(FRAME[:100].assign(y=[f"p{n}" for n in range(100)])) == 100
        with pytest.raises(peer.BaygoError, match="the limit is 1,000"):
            await a.add_rows(FRAME[:100].assign(y=[f"q{n}" for n in range(100)]))


async def test_a_live_agent_predicts_with_columns_that_only_it_knows(command, ask):
    command("init", "net", "--agents", "a,b", "--target", "y", "--model", "logistic")
    on_free_ports(NETWORK)
    new = FRAME[:6].assign(kind=["a", None, "z", "b", "c", "a"], u=[0, 0, 0, 0, 1, 50])
    new.to_csv("new.csv", index=False)
    async with peer.serve(NETWORK, "a", FRAME) as a:
        await until(lambda: a.report().rows and not a.report().pending)
        done = await ask("predict", NETWORK, "new.csv", "--id", "a")
        metrics = await scrape(a)
    columns = peer.fit(FRAME, "y").predict(new).columns()
    expected = columns["p(c1)"]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(done.stdout)).novelty, columns["novelty"])
    assert value(metrics, "predicted_rows_total", kind="familiar", study="default") == 3
    assert value(metrics, "predicted_rows_total", kind="unfamiliar") == 1
    assert np.isnan(expected).tolist() == [False, True, True, False, False, False]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(done.stdout))["p(c1)"], expected)
    assert "'kind' is 'z'" in done.stderr and "lacks the data of b" in done.stderr


async def test_any_grpc_client_can_find_and_call_predict_and_roles_are_kept(command):
    initialise(command)
    network, rows = read_network(NETWORK), messages.Table(csv=FRAME[:4].to_csv(index=False))

    def channel(*holder):
        credentials = Credentials.load(network.credentials, Identity(*holder))
        return open_channel(network.members["a"].address, "a", credentials)

    async def refusal(call):
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await call
        return caught.value.code().name

    async with (
        unguarded(NETWORK, "a") as a,
        channel(Role.PREDICTOR) as predictor,
        channel(Role.AGENT, "b") as neighbour,
        channel(Role.OPERATOR) as operator,
    ):
        await until(lambda: a.report().rows)
        question = reflection_pb2.ServerReflectionRequest(file_containing_symbol="baygo.v1.Site")
        mirror = reflection_pb2_grpc.ServerReflectionStub(predictor)
        (reply,) = [each async for each in mirror.ServerReflectionInfo([question])]
        assert b"PredictRequest" in reply.file_descriptor_response.file_descriptor_proto[0]

        site, request = SiteStub(predictor), messages.PredictRequest(table=rows)
        reply = await site.Predict(request)
        expected = (await a.result()).predict(FRAME[:4]).prediction.probabilities
        assert (reply.classes, reply.missing) == (["c0", "c1"], ["b"])
        np.testing.assert_allclose(reply.probabilities, expected.ravel())
        assert not reply.novelty and not reply.unfamiliar
        far = messages.Table(csv=FRAME[:2].assign(u=[0, 50]).to_csv(index=False))
        reply = await site.Predict(messages.PredictRequest(table=far, novelty=True))
        assert reply.unfamiliar == [False, True] and reply.novelty[1] > 50
        assert reply.probabilities[2:] == pytest.approx([0.5, 0.5], abs=0.01)
        for bad in ({"table": messages.Table(csv="u\n1\n")}, {"table": rows, "level": 95}, {}):
            assert await refusal(site.Predict(messages.PredictRequest(**bad))) == "INVALID_ARGUMENT"

        adding = messages.AddRowsRequest(table=rows, batch="one")
        for call in (
            site.AddRows(adding),
            site.Withdraw(messages.WithdrawRequest()),
            site.Status(messages.StatusRequest()),
            SiteStub(neighbour).Predict(request),
            SiteStub(neighbour).Describe(messages.DescribeRequest()),
            SiteStub(neighbour).AddRows(adding),
        ):
            assert await refusal(call) == "PERMISSION_DENIED"
        replies = await asyncio.gather(*(SiteStub(operator).AddRows(adding) for _ in range(3)))
        assert sorted(each.repeated for each in replies) == [False, True, True]
        await until(lambda: a.report().rows == 104)
