"""The default rule for networks, in the simulator and over gRPC."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from peer.algorithms.rule import Withdrawal
from peer.beliefs.parcel import Parcel
from peer.models.scoring import score
from peer.protocol.messages import Subscribe
from peer.runtime.launcher import launch
from peer.sim.simulator import Faults, Simulation
from peer.study.plan import plan_network
from peer.study.reports import Ending
from peer.study.settings import parse
from tests.networks import blobs, disjoint_sites, neural_plan

TEST = blobs(500, seed=99)


def simulation(sizes, faults=None, **options):
    return Simulation(neural_plan(disjoint_sites(sizes), TEST, **options), faults)


def worst(outcome):
    return min(agent.test["accuracy"] for agent in outcome.agents.values())


def assert_learned(outcome):
    assert outcome.complete and outcome.ending is Ending.CONVERGED
    assert worst(outcome) > 0.97


def test_every_site_learns_the_classes_that_only_others_hold():
    assert_learned(simulation([300, 200, 250]).run())
    assert worst(simulation([300, 200, 250], algorithm="alone", rounds=5).run()) < 0.55


def test_a_small_site_with_classes_of_its_own_is_not_outvoted():
    assert_learned(simulation([300, 60], hidden=64).run())


def test_learning_over_grpc():
    assert_learned(launch(neural_plan(disjoint_sites([300, 200]), TEST)))


def test_learning_crosses_agents_without_rows():
    assert_learned(simulation([300, 0, 0, 300], graph="line").run())


def test_no_live_edge_is_starved():
    """Even the edge to a site so small that its score is next to nothing."""
    sites = {"big": blobs(3000), "other": blobs(2000, seed=1), "tiny": blobs(3, seed=2)}
    run, followed = Simulation(neural_plan(sites, local_steps=2)), []

    def tap(sender, receiver, message):
        if sender == "big" and isinstance(message, Subscribe):
            followed.append(receiver)

    run.tap = tap
    assert run.run().complete
    turns = [-1, *(turn for turn, name in enumerate(followed) if name == "tiny")]
    assert len(turns) > 5 and max(b - a for a, b in pairwise(turns)) <= 2 * 2 + 1


def test_small_sites_go_at_the_pace_of_the_large():
    sites = {f"s{at}": blobs(size, seed=at) for at, size in enumerate([4000, 100, 100])}
    outcome = Simulation(neural_plan(sites, local_steps=10)).run()
    large, *small = (agent.report.rounds for agent in outcome.agents.values())
    assert outcome.complete and max(small) <= large + 2


def test_a_run_repeats_bit_for_bit_and_depends_on_its_seed():
    def means(seed):
        return simulation([60, 60], rounds=4, seed=seed).run().agents["s0"].posterior.belief.mean

    assert np.array_equal(means(1), means(1)) and not np.array_equal(means(1), means(2))


def test_every_agent_runs_the_rounds_asked_for():
    outcome = simulation([300, 20, 100], rounds=7).run()
    assert [agent.report.rounds for agent in outcome.agents.values()] == [7, 7, 7]


@pytest.mark.parametrize("wipe", [False, True])
def test_lost_messages_and_a_crash_do_not_spoil_the_result(wipe):
    run = simulation([300, 200, 250], Faults(loss=0.1, duplication=0.1, delay_seconds=0.05))
    run.run_until(5)
    assert 0 < run.reports()["s1"].quality["progress"] < 1
    run.crash("s1", wipe)
    run.run_until(8)
    run.start("s1")
    assert_learned(run.run())


def test_a_site_that_starts_after_the_rest_have_finished_is_learned_from():
    run = simulation([300, 300, 300], Faults())
    run.crash("s2", wipe=True)
    run.run_until(100)
    early = run.reports()["s0"]
    assert early.missing == ("s2",) and not early.pending
    run.start("s2")
    assert_learned(run.run())


def test_new_rows_are_learned_after_the_end():
    run = Simulation(neural_plan(disjoint_sites([300, 300]), TEST))
    late, first = run.plan.sites["s1"].rows, run.plan.sites["s0"]
    sites = {"s0": first, "s1": replace(first, id="s1")}
    run = Simulation(replace(run.plan, sites=sites))
    assert worst(run.run()) < 0.55
    run.instruct("s1", late)
    assert_learned(outcome := run.run())
    # The surprise of the new rows must not hold Adam's steps down for the rest of the run.
    assert outcome.agents["s0"].test["nll"] < 0.2


def test_a_withdrawal_leaves_no_trace_in_the_weights():
    def after_withdrawal(leaving):
        sites = {"s0": blobs(300, [0, 1]), "s1": blobs(300, leaving, 1)}
        run = Simulation(neural_plan(sites, TEST, classes="c0,c1,c2,c3"))
        run.run_until(0.3)
        assert run.reports()["s0"].rounds > 10
        run.instruct("s1", Withdrawal())
        outcome = run.run()
        assert outcome.complete and outcome.agents["s1"].report.rows == 0
        return outcome.agents["s0"].posterior, run.plan.test

    (one, test), (other, _) = after_withdrawal([2]), after_withdrawal([3])
    assert np.array_equal(one.belief.mean, other.belief.mean)
    assert score(one, test[test.target.positions(["c0", "c1"]) >= 0])["accuracy"] > 0.97


@pytest.mark.parametrize("part", ["summary", "payload"])
def test_a_broken_neighbour_is_refused_and_holds_no_training_up(part):
    sites = {f"s{at}": blobs(200, seed=at) for at in range(3)}
    run = Simulation(neural_plan(sites, TEST))
    rule = run.agents["s2"].learner.rule
    honest = rule.publish

    def broken():
        if (publication := honest()) is None:
            return None
        if part == "summary":
            return replace(publication, summary=publication.summary | Parcel({"rows": -1}))
        return replace(publication, payload=lambda *asked: Parcel({"gain": -1.0}))

    rule.publish = broken
    outcome = run.run()
    for name in ("s0", "s1"):
        agent = outcome.agents[name]
        assert agent.report.neighbours["s2"].rejected and agent.report.quality["progress"] == 1
        assert agent.test["accuracy"] > 0.97


def test_the_history_has_a_posterior_a_round(tmp_path):
    simulation([60, 60], rounds=3, history=str(tmp_path)).run()
    assert len(list((tmp_path / "s1").glob("*.safetensors"))) == 3


@pytest.mark.parametrize("algorithm", ["baygo-paper", "uniform"])
def test_the_papers_update_learns_across_sites(algorithm):
    sites = {"s0": blobs(200, [0, 1, 2]), "s1": blobs(0), "s2": blobs(200, [1, 2, 3], 1)}
    assert worst(Simulation(neural_plan(sites, TEST, algorithm=algorithm, rounds=25)).run()) > 0.95


def test_the_last_round_is_served_when_there_is_nobody_to_hear(tmp_path):
    Simulation(neural_plan({"s0": blobs(60)}, rounds=3, history=str(tmp_path))).run()
    assert len(list((tmp_path / "s0").glob("*.safetensors"))) == 3


def test_many_classes_with_few_rows_at_a_site_are_learned_nearly_as_if_pooled():
    """Each class is at two or three of six sites. Plain local Adam ends at 2.4 times the loss."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(40, 24))

    def rows(classes):
        inputs = centres[classes] + 0.8 * random.normal(size=(len(classes), 24))
        return {**{f"x{at}": each for at, each in enumerate(inputs.T)}, "y": classes}

    train, test = rows(np.arange(400) % 40), rows(np.arange(1000) % 40)
    options = {"model": "mlp", "hidden": 256, "target": "y", "categorical": "y"}

    def scores(**sites):
        outcome = Simulation(plan_network(parse(options | sites), [train], test)).run()
        return worst(outcome), max(agent.test["nll"] for agent in outcome.agents.values())

    pooled, apart = scores(agents=1), scores(agents=6, split="dirichlet:0.2", graph="complete")
    assert apart[0] > pooled[0] - 0.03 and apart[1] < 1.6 * pooled[1]


def test_an_agent_that_has_learned_nothing_keeps_its_rounds_for_when_it_has():
    outcome = simulation([300, 0, 0, 0], graph="line", rounds=30).run()
    assert outcome.complete and all(agent.posterior for agent in outcome.agents.values())
