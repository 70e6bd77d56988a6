"""`baygo-paper` and its baselines against the paper's equations, written out in plain numpy."""

import numpy as np
import pytest
from scipy import special, stats

from peer.runtime.launcher import launch
from peer.sim.simulator import Faults, Simulation
from tests.problems import (
    GRAPHS,
    assert_relatively_close,
    design,
    moments_of,
    plan_for,
    pooled,
    regression_sites,
)

SIZES = [40, 3, 9, 5, 17, 4, 6]
NOISE, PRIOR_VARIANCE, DELTA, ROUNDS = 3.0, 0.7, 0.3, 12


def gaussian_kl(own, other):
    (own_precision, own_shift), (precision, shift) = own, other
    gap = np.linalg.solve(precision, shift) - np.linalg.solve(own_precision, own_shift)
    ratio = precision @ np.linalg.inv(own_precision)
    return (np.trace(ratio) + gap @ precision @ gap - len(gap) - np.linalg.slogdet(ratio)[1]) / 2


def algorithm_1(graph, beliefs, update, kl, uniform=False):
    """A belief is a tuple of natural parameters, so log-linear pooling is a weighted sum."""
    for _ in range(ROUNDS):
        updated = {agent: update(agent, belief) for agent, belief in beliefs.items()}
        for agent, own in updated.items():
            if uniform:
                weights = dict.fromkeys([agent, *graph[agent]], 1 / (len(graph[agent]) + 1))
            else:
                divergences = {other: kl(own, updated[other]) for other in graph[agent]}
                weights = {agent: DELTA, max(divergences, key=divergences.get): 1 - DELTA}
            beliefs[agent] = tuple(
                sum(weight * updated[other][part] for other, weight in weights.items())
                for part in range(len(own))
            )
    return beliefs


def linear_reference(sites, graph, uniform=False):
    def update(agent, belief):
        matrix, target = design(sites[agent]), sites[agent].y.to_numpy()
        return belief[0] + matrix.T @ matrix / NOISE**2, belief[1] + matrix.T @ target / NOISE**2

    prior = np.eye(3) / PRIOR_VARIANCE, np.zeros(3)
    return algorithm_1(graph, dict.fromkeys(sites, prior), update, gaussian_kl, uniform)


def linear_plan(sites, **options):
    settings = {"noise": NOISE, "prior_variance": PRIOR_VARIANCE, "delta": DELTA, "rounds": ROUNDS}
    return plan_for(sites, **{"algorithm": "baygo-paper", **settings, **options})


def graph_of(plan):
    return {name: member.neighbours for name, member in plan.network.members.items()}


def assert_equal_to(outcome, reference):
    assert outcome.agents.keys() == reference.keys()
    for name, (precision, shift) in reference.items():
        mean, covariance = moments_of(outcome.agents[name])
        assert_relatively_close(mean, np.linalg.solve(precision, shift))
        assert_relatively_close(covariance, np.linalg.inv(precision))


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("algorithm", ["baygo-paper", "uniform"])
def test_linear_regression_follows_the_paper(graph, algorithm):
    sites = regression_sites(SIZES, seed=len(graph))
    plan = linear_plan(sites, graph=graph, algorithm=algorithm)
    reference = linear_reference(sites, graph_of(plan), uniform=algorithm == "uniform")
    assert_equal_to(Simulation(plan).run(), reference)


def test_lockstep_gives_the_same_when_messages_are_lost_repeated_and_reordered():
    sites = regression_sites(SIZES)
    plan = linear_plan(sites, graph="grid")
    outcome = Simulation(plan, Faults(loss=0.1, duplication=0.3, delay_seconds=0.2)).run()
    assert_equal_to(outcome, linear_reference(sites, graph_of(plan)))


def test_going_alone_and_the_centralised_baseline():
    sites = regression_sites(SIZES)
    alone = Simulation(linear_plan(sites, algorithm="alone")).run()
    assert_equal_to(alone, linear_reference(sites, dict.fromkeys(sites, ()), uniform=True))
    assert not alone.complete

    centre = Simulation(linear_plan(sites, algorithm="centralised")).run()
    assert_equal_to(centre, linear_reference({"centre": pooled(sites)}, {"centre": ()}, True))


@pytest.mark.parametrize("graph", ["ring", "complete", "grid"])
def test_discrete_beliefs_follow_the_paper(graph):
    sites, slopes = regression_sites(SIZES, seed=5, width=1), np.linspace(-1, 1, 5)
    lines = {f"h{k}": {"intercept": 1.0, "x0": slope} for k, slope in enumerate(slopes)}
    plan = linear_plan(sites, graph=graph, hypotheses=lines, noise=20, prior_variance=None)

    def update(agent, belief):
        means = 1 + np.outer(slopes, sites[agent].x0)
        return (belief[0] + stats.norm.logpdf(sites[agent].y.to_numpy(), means, 20).sum(axis=1),)

    def kl(own, other):
        return stats.entropy(special.softmax(own[0]), special.softmax(other[0]))

    reference = algorithm_1(graph_of(plan), dict.fromkeys(sites, (np.zeros(5),)), update, kl)
    for name, agent in Simulation(plan).run().agents.items():
        found = list(agent.posterior.probabilities.values())
        np.testing.assert_allclose(found, special.softmax(reference[name][0]), rtol=1e-8)


@pytest.mark.parametrize(
    "options",
    [{"batch": 4}, {"algorithm": "uniform"}, {"algorithm": "baygo", "lockstep": True, "rounds": 3}],
)
def test_in_lockstep_the_simulator_equals_real_grpc(options):
    plan = linear_plan(regression_sites(SIZES), graph="grid", **options)
    simulated, real = Simulation(plan).run().as_json(), launch(plan).as_json()
    for one, other in zip(simulated["agents"], real["agents"], strict=True):
        assert (one["coefficients"], one["rounds"]) == (other["coefficients"], other["rounds"])


def test_a_link_that_is_redialled_at_once_changes_nothing_in_lockstep():
    sites = regression_sites(SIZES)
    plan = linear_plan(sites, graph="ring", algorithm="uniform")
    simulation = Simulation(plan)
    simulation.at(0.01, lambda: simulation._hang_up("s0", "s1"))
    assert_equal_to(simulation.run(), linear_reference(sites, graph_of(plan), uniform=True))
