"""Several studies over one link an edge, in the simulator with faults and on real sockets."""

import asyncio
import gc
import threading
import weakref
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from peer.errors import BaygoError
from peer.runtime import worker
from peer.runtime.agent import Agent
from peer.sim.simulator import Faults, Simulation
from peer.study.reports import is_complete
from tests.faults.cluster import BRISK, assert_least_squares, rows_of, scrape, until
from tests.problems import plan_for, pooled, regression_sites


def study(name, sizes, seed, **options):
    """Its plan, and the pooled rows."""
    sites = regression_sites(sizes, seed, width=seed % 3 + 1)
    plan = plan_for(sites, **options)
    return replace(plan, study=replace(plan.study, name=name)), pooled(sites)


@pytest.mark.parametrize("seed", range(4))
def test_studies_that_come_and_go_among_faults_all_end_exact(seed):
    chance = Random(seed)
    first = study("default", [12] * 5, seed, graph="line", timeout=100)
    late = study("late", [9] * 5, seed + 100, lockstep=seed % 4 == 0, timeout=100)
    some = study("some", [15] * 3, seed + 200, timeout=100)
    faults = Faults(chance.uniform(0, 0.3), chance.uniform(0, 0.3), 10 ** chance.uniform(-3, 0))
    simulation, moments = Simulation(first[0], faults), []

    def in_turn(*actions):
        moment = 0
        for action in actions:
            moments.append(moment := moment + 10 ** chance.uniform(-3, 1.1))
            simulation.at(moment, action)

    for plan, _ in (late, some):
        for name in plan.network.members:
            add = partial(simulation.add_study, name, plan)
            again = [partial(simulation.remove_study, name, plan.study.name), add]
            in_turn(add, *again * (chance.random() < 0.4))
    for name in chance.sample(list(simulation.agents), 2):
        wipe = chance.random() < 0.5
        in_turn(partial(simulation.crash, name, wipe), partial(simulation.start, name))
    in_turn(partial(simulation.partition, ["s0", "s1"]), partial(simulation.partition, ()))
    simulation.run_until(max(moments))
    for plan, rows in (first, late, some):
        outcome = simulation.run(plan=plan)
        assert outcome.complete and outcome.agents.keys() == plan.network.members.keys()
        for agent in outcome.agents.values():
            assert_least_squares(agent.report.coefficients, rows)


async def exact(agents, plan, rows):
    members, name = plan.network.members, plan.study.name

    def reports():
        return {each: agents[each].report(name) for each in members}

    await until(lambda: is_complete(members, reports()), reports)
    for report in reports().values():
        assert_least_squares(report.coefficients, rows)


async def test_three_studies_share_each_link_and_end_exact(cluster_of):
    cluster = cluster_of([9] * 3, graph="line", members={"s1": {"address": None}})
    # The rows that are added later follow another line, which would set their site apart.
    late, late_rows = study("late", [8] * 3, 5, site_effects="none")
    some, some_rows = study("a/b", [7] * 2, 6)
    await cluster.start()
    for name in ("s0", "s1"):
        await cluster[name].add_study(some)
    await cluster["s0"].add_study(late)
    await cluster.settled()
    await exact(cluster.agents, some, some_rows)
    assert "s1 does not hold" in cluster["s0"].report("late").neighbours["s1"].problem
    for name in ("s2", "s1"):
        await cluster[name].add_study(late)
    await exact(cluster.agents, late, late_rows)

    more = regression_sites([5], seed=9, width=3)["s0"]
    await asyncio.to_thread(cluster["s2"].runner("late").intake.add, "", rows_of(more), {})
    await cluster["s2"].remove_study("late")
    await until(lambda: cluster["s1"].report("late").neighbours["s2"].state == "down")
    await cluster["s2"].add_study(late)
    await until(lambda: cluster["s2"].report("late").rows == 13)
    await exact(cluster.agents, late, pooled({"old": late_rows, "new": more}))
    await cluster.settled()

    seen = await scrape(cluster["s1"].report().metrics)
    assert seen["baygo_links_total", "s0", None] == seen["baygo_links_total", "s2", None] == 1
    await cluster.stop()
    folders = {path.parent for path in (cluster.folder / "s0").rglob("checkpoint-*")}
    assert folders == {cluster.folder / "s0" / n for n in ("", "studies/late", "studies/a%2Fb")}


async def test_a_study_that_hangs_or_fails_holds_up_no_other(cluster_of):
    cluster = cluster_of([9, 9])
    (slow, _), (quick, rows) = study("slow", [8, 8], 1), study("quick", [8, 8], 2)
    await cluster.start()
    stuck, freed = threading.Event(), threading.Event()

    def hang_and_fail(job):
        stuck.set(), freed.wait(200)
        raise MemoryError("no room")

    (await cluster["s0"].add_study(slow)).participant.learner.run = hang_and_fail
    try:
        await cluster["s1"].add_study(slow)
        await until(stuck.is_set)
        for agent in cluster.agents.values():
            await agent.add_study(quick)
        await exact(cluster.agents, quick, rows)
    finally:
        freed.set()
    await until(lambda: "no room" in str(cluster["s0"].report("slow").problems))
    await until(lambda: cluster["s1"].report("slow").neighbours["s0"].state == "down")
    await cluster["s0"].remove_study("slow")
    await cluster.add_rows("s0")
    await cluster.settled()


async def test_a_network_without_a_study_takes_one_and_keeps_nothing_idle(cluster_of, monkeypatch):
    monkeypatch.setattr(worker, "IDLE_SECONDS", 0.05)
    cluster, (plan, rows) = cluster_of([9, 9]), study("only", [8, 8], 3)
    agents = {n: Agent(cluster.network, n, cluster.folder / n, timing=BRISK) for n in cluster.sites}
    async with agents["s0"], agents["s1"]:
        for agent in agents.values():
            await agent.add_study(plan)
        with pytest.raises(BaygoError, match="cannot take another study under the name 'only'"):
            await agents["s0"].add_study(plan)
        await exact(agents, plan, rows)
        assert (await scrape(agents["s0"].report("only").metrics))["baygo_members", None, None] == 2
        await until(lambda: not any(" only " in each.name for each in threading.enumerate()))
        learner = weakref.ref(agents["s0"].runner("only").participant.learner)
        await agents["s0"].remove_study("only")
        await until(lambda: (gc.collect(), learner())[1] is None)
