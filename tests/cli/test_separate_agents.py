"""`init`, `agent` and `status`, as sites on separate machines use them."""

import json
import signal
import socket
import time

import grpc
import pytest
import statsmodels.api as sm
from grpc_health.v1 import health_pb2, health_pb2_grpc

from peer.membership.credentials import Credentials, Identity, Role
from peer.membership.members import split_address
from peer.runtime.ports import free_addresses
from peer.runtime.transport import open_channel
from peer.study.files import read_network
from tests.problems import design


@pytest.fixture
def network(baygo, table, tmp_path):
    names, addresses = ("a1", "a2", "a3"), free_addresses()
    places = [f"--address={name}={next(addresses)}" for name in names]
    baygo("init", "net", "table.csv", "--target", "y", "--agents", 3, "--graph", "line", *places)
    return tmp_path / "net" / "network.toml"


@pytest.fixture
def agent(start, network):
    def started(name, path=network):
        process = start("agent", path, "--id", name, "--metrics", next(free_addresses()))
        assert "listens on" in process.stderr.readline()
        return process

    return started


def status_when(baygo, network, condition):
    deadline = time.monotonic() + 90
    while not condition(
        status := json.loads(baygo("status", network, "--json", status=None).stdout)
    ):
        assert time.monotonic() < deadline, status
    return status


def test_agents_started_one_by_one_agree_and_status_says_who_is_down(baygo, agent, network, table):
    agent("a3"), agent("a2")
    partial = status_when(baygo, network, lambda status: len(status["agents"]) == 2)
    assert not partial["complete"] and "nothing is listening" in partial["down"]["a1"]
    assert "lacks the data of a1" in baygo("status", network, status=1).stdout

    last = agent("a1")
    whole = status_when(baygo, network, lambda status: status["complete"])
    expected = sm.OLS(table.y, design(table)).fit().params.iloc[1]
    slopes = [each["coefficients"]["x0"]["mean"] for each in whole["agents"]]
    assert slopes == pytest.approx([expected] * 3)
    last.terminate()
    assert last.wait(60) == 0


def test_a_watched_status_follows_the_network_until_it_is_interrupted(start, agent, network):
    watching = start("status", network, "--watch")
    lines = iter(watching.stdout.readline, "")
    assert "Not complete.\n" in lines
    agent("a1"), agent("a2"), agent("a3")
    assert "Complete.\n" in lines
    watching.send_signal(signal.SIGINT)
    assert watching.wait(60) == 130 and "Traceback" not in watching.stderr.read()


async def test_the_standard_health_service_answers(agent, network):
    agent("a1")
    settings = read_network(network)
    credentials = Credentials.load(settings.credentials, Identity(Role.OPERATOR))
    async with open_channel(settings.members["a1"].address, "a1", credentials) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        reply = await check(health_pb2.HealthCheckRequest(), timeout=60)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
            await check(health_pb2.HealthCheckRequest(service="nothing"), timeout=60)


@pytest.mark.parametrize("command", [["agent", "--id", "a2"], ["run"]])
def test_a_taken_port_is_named(baygo, network, command):
    address = read_network(network).members["a2"].address
    with socket.create_server(split_address(address)):
        done = baygo(command[0], network, *command[1:], status=1)
    assert (
        done.stderr.splitlines()[-1] == f"Error: cannot listen on {address}: address already in use"
    )


def test_a_newcomer_with_another_model_stops_and_the_other_carries_on(baygo, agent, network):
    healthy, other = agent("a2"), network.with_name("other.toml")
    other.write_text("noise = 2\n" + network.read_text())
    done = baygo("agent", other, "--id", "a1", "--metrics", next(free_addresses()), status=1)

    assert "noise is 2.0 at a1 but None at a2" in done.stderr.splitlines()[-1]
    assert healthy.poll() is None
    agent("a1"), agent("a3")
    status_when(baygo, network, lambda status: status["complete"])


def test_init_overwrites_nothing(baygo, network):
    before = network.read_text()
    assert "exists already" in baygo("init", "net", "--agents", 2, status=1).stderr
    assert network.read_text() == before
