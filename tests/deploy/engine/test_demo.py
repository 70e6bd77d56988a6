"""The committed docker-compose.yml, started once, without Grafana."""

import json
import time
import tomllib
from pathlib import Path

import pytest

from peer.data.sensors import TRUTH
from tests.deploy.engine.stack import by_agent, docker, eventually, query, running

ROOT = Path(__file__).parents[3]
MEMBERS = tomllib.loads((ROOT / "deploy/network/network.toml").read_text())["members"]
pytestmark = pytest.mark.timeout(900)

# Prints those of its arguments at which the agents' port is open.
KNOCK = """
import socket, sys
from concurrent.futures import ThreadPoolExecutor
def is_open(host):
    with socket.socket() as s:
        s.settimeout(2)
        return s.connect_ex((host, 7701)) == 0
hosts = sys.argv[1:]
print(*(host for host, yes in zip(hosts, ThreadPoolExecutor(40).map(is_open, hosts)) if yes))
"""


@pytest.fixture(scope="module")
def stack():
    with running(ROOT) as stack:
        eventually(all_linked, 120)
        yield stack


def all_linked():
    links = by_agent('sum by (agent) (baygo_neighbour_state{state="up"})')
    return links == {name: len(each["neighbours"]) for name, each in MEMBERS.items()}


def scraped_since(moment, series):
    """Empty unless every agent has been scraped since."""
    found = by_agent(f"{series} and timestamp({series}) > {moment}")
    return found if found.keys() == MEMBERS.keys() else {}


def agreed_since(moment):
    return len(set(scraped_since(moment, "baygo_posterior_checksum").values())) == 1


def test_prometheus_scrapes_every_agent_and_rows_arrive_unevenly(stack):
    assert len(MEMBERS) >= 8
    assert by_agent("up") == dict.fromkeys(MEMBERS, 1)
    before = by_agent("baygo_rows")

    def gains():
        return {rows - before[agent] for agent, rows in by_agent("baygo_rows").items()}

    eventually(lambda: len(gains()) > 2)


def test_an_agent_reaches_its_neighbours_and_no_other_on_any_address(stack):
    owners = {
        network["IPAddress"]: agent
        for agent in stack.agents
        for network in stack.inspect(agent)["NetworkSettings"]["Networks"].values()
    }
    for agent, reached in stack.in_each("python", "-S", "-c", KNOCK, *owners).items():
        assert {owners[each] for each in reached.split()} == {agent, *MEMBERS[agent]["neighbours"]}


def test_each_agent_sees_its_own_key_alone_and_has_no_privilege(stack):
    for agent in stack.agents:
        found = stack.inside(agent, "find", "/credentials", "/keys", "/etc/baygo", "-name", "*.key")
        assert found.split() == [f"/credentials/agent-{agent}.key"]
        process = dict(
            line.split(":", 1) for line in stack.inside(agent, "cat", "/proc/1/status").splitlines()
        )
        assert process["Uid"].split()[0] == "10001" and int(process["CapBnd"], 16) == 0
    installed = stack.inside("a1", "sh", "-c", "ls /usr/local/lib/python3*/site-packages").split()
    assert "grpc" in installed and "torch" not in installed


def test_every_container_is_healthy(stack):
    for service in (*stack.agents, "prometheus"):
        eventually(lambda s=service: stack.inspect(s)["State"]["Health"]["Status"] == "healthy")


def test_the_slow_edge_measures_its_delay_and_the_others_do_not(stack):
    # The least of each edge's samples, since a busy machine can only add to them.
    least = "min_over_time((baygo_subscription_seconds > 0)[10m:5s])"

    def round_trips():
        return {(s["agent"], s["neighbour"]): seconds for s, seconds in query(least)}

    def as_set():
        others = round_trips()
        slow = [others.pop(edge, 0) for edge in (("a7", "a8"), ("a8", "a7"))]
        quick = len(others) >= 9 and max(others.values()) < 0.1
        return quick and all(0.4 <= seconds < 0.55 for seconds in slow)

    try:
        eventually(as_set, 90)
    finally:
        print(round_trips())


def test_every_dashboard_query_returns_data(stack):
    board = json.loads((ROOT / "deploy/grafana/dashboards/baygo.json").read_text())
    asked = [target for panel in board["panels"] for target in panel.get("targets", ())]
    assert len(asked) > 10
    for target in asked:
        expression = target["expr"].replace("$job", "baygo-demo").replace("$study", "default")
        series = eventually(lambda asked=expression: query(asked), 30)
        if target["refId"] == "edges":
            for labels, _ in series:
                assert labels["target"] in MEMBERS[labels["source"]]["neighbours"]
                assert labels["id"] and float(labels["mainstat"]) > 0
    assert len(query("agent:baygo_leader:route")) == len(MEMBERS)
    eventually(lambda: [count for _, count in query("job:baygo_cut_off:agents")] == [0])
    assert query('ALERTS{alertstate="firing"}') == []


def test_status_is_healthy_while_rows_keep_arriving(stack):
    def rows():
        done = stack.compose("run", "--rm", "operator", "status", ".", "--json")  # fails unless 0
        return sum(each["rows"] for each in json.loads(done)["agents"])

    assert rows() < rows() < rows()


def test_posteriors_are_equal_within_ten_seconds_of_the_feed_pausing(stack):
    stack.set_feed(flowing=False)
    paused = time.time()
    try:
        time.sleep(10.5)
        # The samples that Prometheus took between 5 and 10 seconds after the pause.
        means = query(f"baygo_coefficient_mean @ {paused + 10}")
        checksums = by_agent(f"baygo_posterior_checksum @ {paused + 10}")
        assert checksums.keys() == MEMBERS.keys() and len(set(checksums.values())) == 1
        status = stack.status()
    finally:
        stack.set_feed(flowing=True)
    assert status["complete"]
    for name, truth in TRUTH.items():
        estimate = status["agents"][0]["coefficients"][name]
        held = [value for labels, value in means if labels["coefficient"] == name]
        assert held == pytest.approx([estimate["mean"]] * len(MEMBERS), rel=1e-9)
        assert abs(estimate["mean"] - truth) < 6 * estimate["sd"]


def test_an_edge_that_is_unplugged_goes_down_and_comes_back(stack):
    edge = f"{stack.name}_a7_a8", stack.container("a8")
    docker("network", "disconnect", *edge)
    down = 'baygo_neighbour_state{state="down"} == 1'
    eventually(lambda: by_agent(down).keys() == {"a7", "a8"})
    docker("network", "connect", "--alias", "a8", *edge)
    eventually(all_linked)


def test_a_killed_container_rejoins_with_its_rows(stack):
    rows = by_agent("baygo_rows")["a2"]
    docker("kill", stack.container("a2"))
    eventually(lambda: by_agent("up")["a2"] == 0)
    rounds = by_agent("baygo_rounds_total")["a1"]
    eventually(lambda: by_agent("baygo_rounds_total")["a1"] > rounds)
    docker("start", stack.container("a2"))
    stack.set_feed(flowing=False)
    paused = time.time()
    eventually(lambda: agreed_since(paused) and all_linked())
    assert by_agent("baygo_rows")["a2"] >= rows
    stack.set_feed(flowing=True)


def test_agents_stop_cleanly_and_keep_keys_and_state_through_down_and_up(stack):
    def certificate():
        return stack.inside("a1", "cat", "/credentials/agent-a1.crt")

    def held():
        status = stack.status()
        return status["complete"] and status["agents"]

    stack.set_feed(flowing=False)
    issued, before = certificate(), eventually(held)
    stack.compose("stop")
    assert {stack.inspect(agent)["State"]["ExitCode"] for agent in stack.agents} == {0}
    stack.compose("down")
    stack.up()
    assert certificate() == issued
    for old, new in zip(before, eventually(held), strict=True):
        assert new["rows"] == old["rows"] and new["rounds"] >= old["rounds"] > 0
        for name, estimate in old["coefficients"].items():
            assert new["coefficients"][name] == pytest.approx(estimate, rel=1e-9)
    stack.set_feed(flowing=True)


def test_one_command_adds_a_study_whose_releases_are_logged(stack):
    operator = "run", "--rm", "-T", "operator"
    options = "--name", "flow", "--formula", "power_kw ~ flow_l_per_s", "--wait", "--json"
    result = json.loads(stack.compose(*operator, "study", "submit", ".", *options))
    assert result["complete"] and list(result["coefficients"]) == ["intercept", "flow_l_per_s"]
    assert eventually(lambda: by_agent('baygo_rows{study="flow"}').keys() == MEMBERS.keys())
    audit = json.loads(stack.compose(*operator, "audit", ".", "--id", "a1", "--json"))
    assert audit["intact"] and {each["study"] for each in audit["entries"]} == {"default", "flow"}
    # With a site's own key, and no route to any agent but its neighbours.
    fetch = "baygo", "result", "/etc/baygo", "--study", "flow", "--out", "/tmp/flow", "--json"
    assert json.loads(stack.inside("a8", *fetch))["coefficients"] == result["coefficients"]
    stack.compose(*operator, "study", "stop", ".", "flow")
