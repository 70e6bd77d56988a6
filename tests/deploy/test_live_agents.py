"""The metrics of real agents, and the conditions that they impose on their edges."""

import asyncio
import json
import re
import time
from contextlib import AsyncExitStack
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from peer.membership.authority import issue_network
from peer.membership.members import Edge
from peer.provision.alerts import rule_groups
from peer.provision.dashboard import dashboard
from peer.runtime import shaping
from peer.runtime.agent import Agent
from peer.runtime.ports import free_addresses
from peer.study.plan import plan_network
from peer.study.settings import parse, with_member

ODD = 'b "\\ {x}'


def have_agreed(reports):
    at_rest = all(each.phase == "idle" and not (each.missing or each.pending) for each in reports)
    return at_rest and len({each.agreement for each in reports}) == 1


@pytest.fixture
async def pair(tmp_path):
    """Two agents on demo data, 50 ms apart, that have agreed."""
    issue_network(tmp_path / "credentials", ["a", ODD])
    settings = parse({"data": "demo", "credentials": tmp_path / "credentials"})
    network = settings.network
    for name, address in zip(["a", ODD], free_addresses(), strict=False):
        network = with_member(network, name, {"address": address})
    plan = plan_network(
        settings.with_network(network) | {"edges": (Edge(between=("a", ODD), delay_ms=50),)}
    )
    async with AsyncExitStack() as stack:
        agents = [
            await stack.enter_async_context(Agent(plan, name, tmp_path / str(n)))
            for n, name in enumerate(plan.sites)
        ]
        async with asyncio.timeout(60):
            while not have_agreed([each.report() for each in agents]):
                await asyncio.sleep(0.02)
        yield agents


async def scrape(agent):
    def get(address):
        connection = HTTPConnection(address)
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()

    return await asyncio.to_thread(get, urlsplit(agent.report().metrics).netloc)


def value(text, name, **labels):
    [found] = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"baygo_{name}" and labels.items() <= sample.labels.items()
    ]
    return found


async def test_metrics_tell_what_the_agents_hold(pair):
    one, other = [await scrape(agent) for agent in pair]
    assert (value(one, "rows", agent="a"), value(other, "rows", agent=ODD)) == (200, 8)
    assert value(one, "posterior_checksum") == value(other, "posterior_checksum")
    assert value(one, "neighbour_state", neighbour=ODD, state="up") == 1
    sent = value(one, "sent_bytes_total", kind="payload")
    assert sent >= value(other, "received_bytes_total", kind="payload") > 0
    slope = (await pair[0].posterior()).estimates()["flow_l_per_s"]
    assert value(other, "coefficient_sd", coefficient="flow_l_per_s") == pytest.approx(slope.sd)
    assert min(value(each, "subscription_seconds") for each in (one, other)) >= 0.099


async def test_promtool_accepts_the_metrics(pair, tool):
    assert tool("promtool", "check", "metrics", input=await scrape(pair[0])) == ""


async def test_the_dashboard_alerts_and_manual_name_the_metrics_that_exist(pair):
    served = set(re.findall(r"^# TYPE (baygo_\w+(?<!_created)) ", await scrape(pair[0]), re.M))
    assert set(re.findall(r"(?<!:)baygo_\w+", json.dumps([dashboard(), rule_groups()]))) <= served
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    assert set(re.findall(r"`(baygo_\w+)`", manual)) == served


def queries():
    panels = dashboard()["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]


async def test_queries_choose_one_study_of_just_the_metrics_that_have_one(pair):
    families = text_string_to_metric_families(await scrape(pair[0]))
    labels = {each.name: {*each.labels} for family in families for each in family.samples}
    selectors = re.findall(r"(?<!:)\b((?:baygo|process)_\w+)\{(.*?)\}", " ".join(queries()))
    assert len(selectors) > 20
    for name, matchers in selectors:
        used = set(re.findall(r'(\w+)=~?"', matchers)) - {"job"}
        assert used <= labels[name] and ("study" in used) == ("study" in labels[name]), name


def test_promtool_accepts_the_dashboards_queries(tool, tmp_path):
    rules = [{"record": f"panel:{at}", "expr": each} for at, each in enumerate(queries())]
    (tmp_path / "rules.yml").write_text(yaml.dump({"groups": [{"name": "all", "rules": rules}]}))
    assert f"{len(rules)} rules found" in tool("promtool", "check", "rules", tmp_path / "rules.yml")


class Recorder:
    def __init__(self):
        self.arrived = asyncio.Queue()

    async def write(self, message):
        self.arrived.put_nowait((message, time.monotonic()))


@pytest.mark.parametrize("size", [20, 10_000])
async def test_frames_arrive_in_order_and_never_before_the_edge_could_carry_them(size):
    line, frames = Recorder(), [n.to_bytes(size) for n in range(min(400, 50_000 // size))]
    async with shaping.shaped(line, Edge(between=("a", "b"), delay_ms=30, kbit_per_s=2000)) as edge:
        started = time.monotonic()
        for frame in frames:
            await edge.write(frame)
        for count, frame in enumerate(frames, start=1):
            message, moment = await line.arrived.get()
            assert message == frame
            assert moment - started >= 0.03 + count * size * 8 / 2e6 - 1e-6


async def test_an_outage_holds_frames_until_it_ends(monkeypatch):
    line, edge = Recorder(), Edge(between=("a", "b"), outage_every_s=60, outage_for_s=10)
    for clock, left in ((120, 10), (127, 3), (130, 0), (179, 0), (129.99, 0.01)):
        monkeypatch.setattr(shaping.time, "time", lambda clock=clock: clock)
        assert shaping.outage_left(edge) == pytest.approx(left)
    async with shaping.shaped(line, edge) as stream:
        await stream.write(b"held")
        await asyncio.sleep(0.1)
        assert line.arrived.empty()
        monkeypatch.setattr(shaping.time, "time", lambda: 130)
        assert (await line.arrived.get())[0] == b"held"
