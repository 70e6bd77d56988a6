"""Neighbours that start late, move, freeze, crawl or hide behind NAT."""

import asyncio
import gc
import random
import socket
import threading
import time
from dataclasses import replace

import psutil
import pytest

from peer.errors import BaygoError
from peer.membership.members import split_address
from peer.protocol.jobs import Step
from peer.runtime import transport
from tests.faults.cluster import BRISK, Relay, scrape

WATCHFUL = replace(BRISK, silence_seconds=1.5)


async def test_twelve_agents_in_any_order_and_one_late_link_as_configured(cluster_of):
    cluster = cluster_of([6] * 12)
    late, *others = random.Random(7).sample(list(cluster.sites), 12)
    await cluster.start(*others)
    await cluster.settled(*others)
    neighbour = cluster.network.members[late].neighbours[0]
    told = await cluster.problem(neighbour, late, "nothing is listening there")
    assert cluster.network.members[late].address in told

    await cluster.start(late)
    await cluster.settled()

    def linked(report):
        return tuple(name for name, each in report.neighbours.items() if each.state == "up")

    members = cluster.network.members
    await cluster.until(
        lambda: all(linked(r) == members[n].neighbours for n, r in cluster.reports().items())
    )


async def test_every_byte_sent_on_an_edge_is_accounted_for_in_the_metrics(cluster_of):
    cluster = cluster_of(
        [6] * 5, members={f"s{n}": {"address": None} for n in (1, 3)}, graph="line"
    )
    await cluster.start()
    await cluster.add_rows("s0")
    await cluster.settled()
    edges = [(n, other) for n, each in cluster.network.members.items() for other in each.neighbours]
    async with asyncio.timeout(120):
        while True:
            seen = {
                name: await scrape(agent.report().metrics) for name, agent in cluster.agents.items()
            }
            pairs = [
                (
                    seen[one]["baygo_sent_bytes_total", other, kind],
                    seen[other]["baygo_received_bytes_total", one, kind],
                )
                for one, other in edges
                for kind in ("summary", "subscribe", "payload")
            ]
            if all(sent == received > 0 for sent, received in pairs):
                break
            await asyncio.sleep(0.1)


async def test_an_agent_whose_neighbours_are_all_down_learns_from_its_own_rows(cluster_of):
    cluster = cluster_of()
    await cluster.start("s1")
    await cluster.add_rows("s1")
    await cluster.settled("s1")


async def test_an_agent_without_a_listener_relays_between_two_that_have_one(cluster_of):
    cluster = cluster_of(graph="line", members={"s1": {"address": None}})
    await cluster.start("s1", "s0", "s2")
    await cluster.settled()
    await cluster.stop("s0")
    await cluster.add_rows("s1")
    await cluster.start("s0", sites={**cluster.sites})
    await cluster.settled()


async def test_two_neighbours_without_addresses_say_so_and_meet_through_a_third(cluster_of):
    cluster = cluster_of(members={"s1": {"address": None}, "s2": {"address": None}})
    await cluster.start()
    await cluster.settled()
    await cluster.problem("s1", "s2", "neither s1 nor s2 has an address")


async def test_a_neighbour_is_found_at_its_new_address(cluster_of):
    cluster = cluster_of([9, 9], members={"s0": {"address": None}})
    await cluster.start()
    await cluster.settled()
    await cluster.stop("s1")
    await cluster.add_rows("s0")
    await cluster.start("s1", members=cluster.member("s1", address=next(cluster.addresses)))
    cluster["s0"].update(cluster.plan.settings.with_network(cluster["s1"].network))
    await cluster.settled()


async def test_the_file_of_another_network_changes_nothing(cluster_of):
    cluster = cluster_of([9, 9])
    await cluster.start("s0")
    with pytest.raises(BaygoError, match="of the network other"):
        cluster["s0"].update(cluster.plan.settings | {"name": "other", "removed": ("s1",)})


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
async def test_names_and_ipv6_are_dialled_and_proxy_variables_ignored(
    cluster_of, monkeypatch, host
):
    if "::" in host and not has_ipv6():
        pytest.skip("this machine has no IPv6")
    cluster = cluster_of([9, 9], members={"s0": {"address": None}})
    port = split_address(cluster.network.members["s1"].address)[1]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        await cluster.start(members=cluster.member("s1", address=f"{host}:{port}"))
        await cluster.settled()


async def test_edges_change_while_rows_stream(cluster_of):
    cluster = cluster_of([9] * 4, graph="star")
    await cluster.start()
    await cluster.add_rows("s3")
    cluster.rewire(s1=["s0", "s2"], s2=["s3"])
    await cluster.add_rows("s0")
    await cluster.settled()
    await cluster.until(lambda: cluster.view("s3", "s2").state == "up")
    assert list(cluster["s3"].report().neighbours) == ["s2"]


async def test_a_silent_partition_is_noticed_and_heals(cluster_of):
    cluster = cluster_of(graph="line", timing=WATCHFUL, members={"s1": {"address": None}})
    behind = next(cluster.addresses)
    async with Relay(cluster.network.members["s2"].address, behind) as relay:
        await cluster.start(members=cluster.member("s2", listen=behind))
        await cluster.settled()
        relay.flowing.clear()
        await cluster.until(lambda: cluster.view("s1", "s2").state == "down")
        await cluster.add_rows("s0")
        await cluster.until(lambda: not cluster["s0"].report().pending)
        await cluster.until(
            lambda: cluster["s1"].report().agreement == cluster["s0"].report().agreement
        )
        assert cluster["s2"].report().agreement != cluster["s0"].report().agreement
        await cluster.add_rows("s2")
        relay.flowing.set()
        await cluster.settled()


@pytest.mark.parametrize("algorithm", ["baygo-paper", "uniform"])
@pytest.mark.parametrize("fate", ["dies", "freezes"])
async def test_lockstep_goes_on_without_a_neighbour_that(cluster_of, algorithm, fate):
    cluster = cluster_of([9] * 4, WATCHFUL, graph="ring", algorithm=algorithm, rounds=12)
    await cluster.start("s0", "s1", "s2")
    async with cluster.mock("s3", "s0") as one, cluster.mock("s3", "s2") as other:
        if fate == "dies":
            one.call.cancel(), other.call.cancel()
        await cluster.until(lambda: all(r.phase == "finished" for r in cluster.reports().values()))
    for name in ("s0", "s2"):
        assert cluster.view(name, "s3").state == "down" and "s3" in cluster[name].report().missing


async def test_during_a_long_step_heartbeats_and_metrics_go_on_and_nobody_waits(cluster_of):
    cluster = cluster_of(timing=replace(BRISK, heartbeat_seconds=0.02))
    await cluster.start()
    await cluster.settled()
    learner, stuck, freed = cluster["s2"].participant.learner, threading.Event(), threading.Event()
    run = learner.run
    learner.run = lambda job: (stuck.set(), freed.wait(200), run(job))[-1]
    try:
        await cluster.add_rows("s0")
        await cluster.until(stuck.is_set)
        beats = cluster.view("s2", "s0").bytes
        await cluster.until(lambda: cluster.view("s2", "s0").bytes > beats + 200)
        assert (await scrape(cluster["s2"].report().metrics))["baygo_busy", None, None] == 1
        await cluster.add_rows("s1")
        await cluster.until(lambda: not cluster["s1"].report().pending)
        await cluster.until(
            lambda: cluster["s1"].report().agreement == cluster["s0"].report().agreement
        )
    finally:
        freed.set()
    await cluster.settled()


async def test_a_far_slower_neighbour_skips_to_the_latest(cluster_of):
    cluster = cluster_of()
    await cluster.start()
    learner = cluster["s2"].participant.learner
    run = learner.run
    learner.run = lambda job: (time.sleep(0.3 * isinstance(job, Step)), run(job))[-1]
    for _ in range(20):
        await cluster.add_rows("s0")
    await cluster.settled()


async def test_frequent_pings_on_a_silent_link_do_not_break_it(cluster_of, monkeypatch):
    keen = [
        (key, 50 if key == "grpc.keepalive_time_ms" else value)
        for key, value in transport._CHANNEL_OPTIONS
    ]
    monkeypatch.setattr(transport, "_CHANNEL_OPTIONS", keen)
    quiet = replace(BRISK, heartbeat_seconds=100, silence_seconds=300)
    cluster = cluster_of([9, 9], quiet, members={"s0": {"address": None}})
    await cluster.start("s1", "s0")
    await cluster.settled()
    await asyncio.sleep(2)
    assert (await scrape(cluster["s0"].report().metrics))["baygo_links_total", "s1", None] == 1


async def test_stopping_leaves_no_task_and_frees_the_ports(cluster_of):
    before = asyncio.all_tasks()
    cluster = cluster_of()
    for _ in range(2):
        await cluster.start()
        await cluster.settled()
        await cluster.stop()
    await cluster.until(lambda: asyncio.all_tasks() <= before)


async def test_a_stopped_agent_leaves_no_connection_open_at_its_neighbour(cluster_of):
    cluster = cluster_of([9, 9], members={"s1": {"address": None}})
    port = split_address(cluster.network.members["s0"].address)[1]

    def connections():
        return [each for each in psutil.Process().net_connections() if each.raddr[1:] == (port,)]

    await cluster.start()
    await cluster.settled()
    assert connections()
    gc.disable()
    try:
        await cluster.stop("s1")
        await cluster.until(lambda: not connections())
    finally:
        gc.enable()
