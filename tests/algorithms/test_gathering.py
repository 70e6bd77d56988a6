from random import Random

import pytest
import statsmodels.api as sm

from peer.algorithms import gathering
from peer.graph.topologies import named_graph
from peer.graph.trees import spanning_tree
from peer.protocol.messages import Payload
from peer.protocol.settings import NodeSettings
from peer.sim.simulator import Simulation
from tests.faults.schedules import run_schedule
from tests.problems import (
    GRAPHS,
    assert_relatively_close,
    design,
    moments_of,
    plan_for,
    pooled,
    regression_sites,
)

SITES = regression_sites([8] * 20, width=1)


def assert_pooled(outcome, sites):
    expected = sm.OLS(pooled(sites)["y"], design(pooled(sites))).fit().params
    assert outcome.agents.keys() == sites.keys()
    for agent in outcome.agents.values():
        assert_relatively_close(moments_of(agent)[0], expected)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_tree_spans_the_graph_by_its_edges(name):
    tree = spanning_tree(graph := named_graph(name, list(SITES)))
    reached = [agent for agent, branch in tree.items() if branch.is_root]
    assert len(reached) == 1
    for agent in reached:
        assert tree[agent].children <= set(graph[agent])
        reached += tree[agent].children
    assert sorted(reached) == sorted(graph)


def test_on_a_complete_graph_the_tree_is_binomial():
    tree = spanning_tree(named_graph("complete", [f"a{number}" for number in range(32)]))
    assert max(len(branch.children) for branch in tree.values()) == 5


@pytest.mark.parametrize("graph", ["regular:4", "star", "ring", "complete"])
def test_first_records_cross_each_edge_of_a_tree_twice(graph):
    simulation, sent = Simulation(plan_for(SITES, graph=graph, site_effects="none")), []
    simulation.tap = lambda sender, receiver, message: sent.append(message)
    outcome = simulation.run()
    assert_pooled(outcome, SITES)
    assert outcome.complete and outcome.seconds < 1
    assert sum(isinstance(each, Payload) for each in sent) == 2 * (len(SITES) - 1)


def test_the_others_go_on_without_a_member_that_is_down_and_it_does_not_wait_when_it_comes():
    simulation = Simulation(plan_for(SITES, site_effects="none"))
    simulation.run_until(0.001)
    simulation.crash(late := Random(0).choice(list(SITES)))
    outcome = simulation.run()
    assert_pooled(outcome, {name: rows for name, rows in SITES.items() if name != late})
    assert outcome.seconds < NodeSettings.gather_seconds + 1
    simulation.start(late)
    simulation.run_until(simulation.now + 1)
    assert not any(each.missing for each in simulation.reports().values())
    assert_pooled(simulation.run(), SITES)


@pytest.mark.parametrize("privacy", ["open", "masked"])
def test_faults_while_records_are_gathered_lose_none(privacy, monkeypatch):
    monkeypatch.setattr(gathering, "MOST_GOSSIPING", 1)
    for seed in range(5):
        verdict = run_schedule(seed, privacy=privacy, lockstep=False)
        assert verdict.complete and verdict.counted_once and verdict.error < 1e-8, seed
