"""The real commands, with processes that are killed and frozen, and members that come and go."""

import json
import os
import signal
from dataclasses import replace
from itertools import islice
from multiprocessing import active_children

import pytest

from peer.errors import BaygoError
from peer.membership.credentials import Credentials, Identity, Role
from peer.provision.folder import add_member, create, remove_member
from peer.runtime import launcher
from peer.runtime.ports import free_addresses
from peer.study.files import read_network
from peer.study.reports import Ending
from peer.study.settings import parse
from tests.faults.cluster import assert_least_squares, until
from tests.faults.fleet import Fleet, baygo
from tests.problems import plan_for, pooled, regression_sites

SITES = regression_sites([12, 9, 15])


def assert_all_hold(reports, *names):
    for report in reports:
        assert_least_squares(report.coefficients, pooled({name: SITES[name] for name in names}))


@pytest.fixture
def tables(tmp_path):
    for name, site in SITES.items():
        site.to_csv(tmp_path / f"{name}.csv", index=False)
    return [tmp_path / f"{name}.csv" for name in SITES]


async def test_members_join_and_leave_a_running_network(tmp_path, tables):
    addresses = dict(zip(("s0", "s1"), free_addresses(), strict=False))
    with Fleet(tmp_path / "net", addresses, *tables[:2], "--target", "y") as fleet:
        fleet.start()
        assert_all_hold((await fleet.complete()).values(), "s0", "s1")

        place = "--address", next(fleet.ports), "--data", tables[2]
        fleet.member("add", "s2", "--neighbours", "s1", *place)
        await fleet.until(lambda reports: reports["s0"].missing == ("s2",), "s0")
        fleet.start("s2")
        assert_all_hold((await fleet.complete()).values(), *SITES)

        good = (path := fleet.folder / "network.toml").read_text()
        path.write_text("members = [")
        await until(lambda: "s0 keeps its settings" in fleet.log("s0"))
        path.write_text("noise = 2\n" + good)
        await until(lambda: "s0 takes its new noise only when restarted" in fleet.log("s0"))
        path.write_text(good)

        assert "Linked s0 and s2" in fleet.member("remove", "s1")
        assert fleet.processes["s1"].wait(120) == 1 and "has been removed" in fleet.log("s1")
        await fleet.until(
            lambda r: list(r["s0"].neighbours) == ["s2"] and "s0" in r["s2"].neighbours
        )
        assert_all_hold((await fleet.complete()).values(), "s0", "s2")

        fleet.kill("s2")
        fleet.processes["s0"].terminate()
        assert fleet.processes["s0"].wait(120) == 0
        fleet.start("s2")
        alone = await fleet.until(lambda reports: not reports["s2"].pending, "s2")
        assert alone["s2"].rows == len(SITES["s2"])


def striking(victim, signal_number, times):
    """A watcher that signals the victim's first few processes as soon as each exists."""
    struck = set()

    def watch(seconds, reports):
        for child in active_children():
            if child.name == victim and child.pid not in struck and len(struck) < times:
                struck.add(child.pid)
                os.kill(child.pid, signal_number)

    return watch


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_run_restarts_an_agent_that_dies_or_freezes(signal_number, monkeypatch, caplog):
    start = launcher._Cluster.start

    def start_and_strike(cluster, name):
        start(cluster, name)
        if name == "s1" and not cluster._deaths[name]:
            child = list(cluster._children.values())[-1]
            os.kill(child.process.pid, signal_number)
            child.grace = 1

    monkeypatch.setattr(launcher._Cluster, "start", start_and_strike)
    outcome = launcher.launch(plan_for(SITES))
    assert outcome.complete and "s1 died (status -9), and is restarted" in caplog.text
    assert_all_hold([agent.report for agent in outcome.agents.values()], *SITES)
    assert not active_children()


def test_run_restarts_an_agent_that_dies_as_its_result_is_asked_for(monkeypatch):
    results, strike = launcher._Cluster.results, striking("s1", signal.SIGKILL, 1)
    monkeypatch.setattr(
        launcher._Cluster, "results", lambda *given: strike(0, {}) or results(*given)
    )
    outcome = launcher.launch(plan_for(SITES))
    assert outcome.complete
    assert_all_hold([agent.report for agent in outcome.agents.values()], *SITES)


def test_run_goes_on_if_the_reports_with_the_results_show_work_left(monkeypatch):
    results, calls = launcher._Cluster.results, []

    def unsettled_at_first(cluster, patience):
        found, whole = results(cluster, patience)
        calls.append(found)
        report = replace(found["s1"].report, pending=len(calls) == 1)
        found["s1"] = replace(found["s1"], report=report)
        return found, whole

    monkeypatch.setattr(launcher._Cluster, "results", unsettled_at_first)
    outcome = launcher.launch(plan_for(SITES))
    assert outcome.complete and len(calls) == 2
    assert_all_hold([agent.report for agent in outcome.agents.values()], *SITES)


def test_run_gives_up_on_an_agent_that_keeps_dying_and_names_it(monkeypatch, caplog):
    """Each of its processes gets as far as a result, so its neighbours know that it is down."""
    results, strike = launcher._Cluster.results, striking("s1", signal.SIGKILL, 99)
    monkeypatch.setattr(
        launcher._Cluster, "results", lambda *given: strike(0, {}) or results(*given)
    )
    monkeypatch.setattr(launcher, "MOST_RESTARTS", 1)
    outcome = launcher.launch(plan_for(SITES))
    assert caplog.text.count("is restarted") == caplog.text.count("is given up") == 1
    assert (outcome.ending, outcome.complete, outcome.missing) == (Ending.STUCK, False, ["s1"])


def test_the_same_out_resumes_and_other_work_there_is_refused(tmp_path, tables):
    out, paper = tmp_path / "out", ("--algorithm", "baygo-paper", "--json", "--target", "y")

    def run(rounds, *more, status=0, sites=tables):
        return baygo("run", *sites, *paper, "--rounds", rounds, *more, status=status)

    def files():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    run(4, "--out", out)
    before = files()
    assert "differs in data" in run(4, "--out", out, sites=tables[:2], status=1).stderr
    assert "differs in noise" in run(4, "--out", out, "--noise", 3, status=1).stderr
    assert files() == before

    resumed = json.loads(run(9, "--out", out).stdout)
    at_once = baygo("simulate", *tables, *paper, "--rounds", 9)
    whole = json.loads(at_once.stdout)
    assert resumed["agents"][0]["coefficients"] == whole["agents"][0]["coefficients"]
    # Five rounds and not nine; a link that is replaced can repeat a subscription.
    assert all(5 <= sum(agent["followed"].values()) < 9 for agent in resumed["agents"])


@pytest.fixture
def network(tmp_path):
    addresses = dict(zip("abc", islice(free_addresses(), 3), strict=True))
    create(parse({"agents": "a,b,c", "graph": "line"}), tmp_path, {**addresses, "a": ""})
    return tmp_path / "network.toml"


def test_a_change_that_could_never_work_is_refused_and_writes_nothing(network):
    before, taken = network.read_text(), read_network(network).members["b"].address
    for changes, words in [
        ({}, "needs --neighbours"),
        ({"neighbours": "z"}, "names z, which is not a member"),
        ({"neighbours": "d"}, "lists itself"),
        ({"neighbours": "a"}, "d could never link"),
        ({"neighbours": "b", "address": taken}, "b and d both have the address"),
        ({"neighbours": "b", "address": "0.0.0.0:7000"}, "put the wildcard under `listen`"),
    ]:
        with pytest.raises(BaygoError, match=words):
            add_member(network, "d", changes, days=1)
    assert network.read_text() == before and not list(network.parent.rglob("agent-d*"))


def test_renewal_changes_the_certificate_alone_and_removal_is_for_good(network):
    def expiry():
        return Credentials.load(network.parent / "credentials", Identity(Role.AGENT, "b")).expires

    before, first = read_network(network), expiry()
    assert add_member(network, "b", {}, days=2000) == (False, True)
    assert read_network(network).members == before.members and (expiry() - first).days > 1000
    assert remove_member(network, "b") == [("c", "a")]
    with pytest.raises(BaygoError, match="removed for good"):
        add_member(network, "b", {"neighbours": "a"}, days=1)
