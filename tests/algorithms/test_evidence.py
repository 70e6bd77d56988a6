from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.protocol.messages import Heartbeat, Subscribe
from peer.sim.simulator import Faults, Simulation
from peer.study.plan import plan_network
from peer.study.settings import parse
from tests import regressions
from tests.problems import (
    GRAPHS,
    assert_relatively_close,
    design,
    moments_of,
    plan_for,
    pooled,
    regression_sites,
    simulate,
)

BAD_LINKS = Faults(loss=0.25, duplication=0.25, delay_seconds=0.3)
splits = st.lists(st.integers(0, 25), min_size=5, max_size=9).filter(lambda sizes: sum(sizes) > 12)
seeds = st.integers(0, 10_000)


def rows_of(frame):
    features = {name: frame[name].to_numpy() for name in frame.columns if name != "y"}
    return Rows(features, frame["y"].to_numpy())


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("lockstep", [False, True])
def test_every_agent_ends_at_least_squares_and_stays(graph, lockstep):
    random = np.random.default_rng(seed := 2 * GRAPHS.index(graph) + lockstep)
    sizes = random.permutation([0, 1, 13, *random.integers(0, 26, 2 + seed % 3)])
    sites = regression_sites(sizes, seed, width=3)
    # Among so many examples, some sites differ by chance.
    plan = plan_for(sites, graph=graph, seed=seed, lockstep=lockstep, site_effects="none")
    simulation = Simulation(plan, BAD_LINKS)
    outcome = simulation.run()

    expected = sm.OLS(pooled(sites)["y"], design(pooled(sites))).fit()
    assert outcome.complete
    for agent in outcome.agents.values():
        mean, scale = moments_of(agent)
        assert_relatively_close(mean, expected.params)
        assert_relatively_close(scale, expected.cov_params())
        assert agent.posterior.dispersion.degrees_of_freedom == expected.df_resid

    simulation.run_until(simulation.now + 5)
    for name, agent in simulation.agents.items():
        assert agent.learner.result()[0].estimates() == outcome.agents[name].posterior.estimates()


@pytest.mark.parametrize("prior_variance", [None, 0.5])
@settings(max_examples=5)
@given(sizes=splits, seed=seeds, graph=st.sampled_from(GRAPHS))
def test_known_noise_gives_the_conjugate_posterior(prior_variance, sizes, seed, graph):
    sites = regression_sites(sizes, seed)
    outcome = simulate(sites, BAD_LINKS, graph=graph, noise=2, prior_variance=prior_variance)

    matrix = design(pooled(sites))
    prior = np.eye(3) / prior_variance if prior_variance else 0
    covariance = np.linalg.inv(matrix.T @ matrix / 4 + prior)
    for agent in outcome.agents.values():
        assert_relatively_close(moments_of(agent)[0], covariance @ matrix.T @ pooled(sites).y / 4)
        assert_relatively_close(moments_of(agent)[1], covariance)


@settings(max_examples=5)
@given(sizes=splits, seed=seeds, graph=st.sampled_from(GRAPHS))
def test_discrete_beliefs_end_at_bayes_rule(sizes, seed, graph):
    sites = regression_sites(sizes, seed, width=1)
    lines = {f"h{k}": {"intercept": 1.5, "x0": slope} for k, slope in enumerate([-1, 0, 0.1, 1])}
    outcome = simulate(sites, BAD_LINKS, graph=graph, hypotheses=lines, noise=4)

    rows = pooled(sites)
    logs = [
        stats.norm.logpdf(rows.y, 1.5 + each["x0"] * rows.x0, 4).sum() for each in lines.values()
    ]
    for agent in outcome.agents.values():
        found = list(agent.posterior.probabilities.values())
        np.testing.assert_allclose(found, special.softmax(logs), rtol=1e-8, atol=1e-300)


def test_hypotheses_about_classes():
    sites = {"a": {"y": ["heads"] * 7 + ["tails"]}, "b": {"y": ["Tails"] * 3}}
    coins = {"fair": {"heads": 0.5, "tails": 0.5}, "bent": {"heads": 0.8, "tails": 0.2}}
    posterior = simulate(sites, hypotheses=coins).agents["b"].posterior

    odds = stats.binom.pmf(7, 11, 0.8) / stats.binom.pmf(7, 11, 0.5)
    assert posterior.probabilities["bent"] == pytest.approx(odds / (1 + odds))


def test_an_idle_network_sends_only_heartbeats():
    simulation = Simulation(plan_for(regression_sites([9] * 6)))
    simulation.run()
    simulation.run_until(simulation.now + 1)
    kinds = Counter()
    simulation.tap = lambda sender, receiver, message: kinds.update([type(message)])
    simulation.run_until(simulation.now + 60)
    assert set(kinds) == {Heartbeat}


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1e-6, 0), (1, 1e9)])
def test_units_do_not_change_predictions(scale, shift):
    # Multiples of 1/1024 survive the shift exactly, so any difference is the model's.
    sites = {
        n: (each * 1024).round() / 1024 for n, each in regression_sites([5, 30, 2, 11]).items()
    }
    moved = {name: site.assign(x0=site.x0 * scale + shift) for name, site in sites.items()}
    before, after = (simulate(each, graph="line").agents["s3"].posterior for each in (sites, moved))

    expected, found = before.predict(rows_of(pooled(sites))), after.predict(rows_of(pooled(moved)))
    for part in ("mean", "sd", "lower", "upper"):
        np.testing.assert_allclose(getattr(found, part), getattr(expected, part), atol=1e-6)


def test_predictive_intervals_are_those_of_least_squares():
    sites = regression_sites([4, 3, 5])
    rows = pooled(sites)
    found = simulate(sites).agents["s0"].posterior.predict(rows_of(rows), level=0.9)

    expected = sm.OLS(rows.y, design(rows)).fit().get_prediction().conf_int(obs=True, alpha=0.1)
    np.testing.assert_allclose(np.column_stack([found.lower, found.upper]), expected, rtol=1e-7)


def test_levels_may_differ_by_site():
    sites = regression_sites([12, 12, 12], width=1)
    for site, levels in zip(sites.values(), (["b", "c"], ["C", "d"], ["a"]), strict=True):
        site["kind"] = np.resize(levels, len(site))
    estimates = simulate(sites, graph="line").agents["s0"].posterior.estimates()

    rows = pooled(sites).assign(kind=lambda frame: frame.kind.str.lower())
    expected = smf.ols("y ~ x0 + kind", rows).fit().params
    found = {name.lower(): each.mean for name, each in estimates.items()}
    for level in "bcd":
        assert found[f"kind={level}"] == pytest.approx(expected[f"kind[T.{level}]"], rel=1e-7)


def test_constant_and_collinear_columns_are_named_and_left_out():
    sites = regression_sites([10, 10, 10])
    wider = {name: site.assign(fixed=0.1, total=site.x0 + site.x1) for name, site in sites.items()}
    outcome = simulate(wider)

    expected = sm.OLS(pooled(sites).y, design(pooled(sites))).fit().params
    assert_relatively_close(moments_of(outcome.agents["s1"])[0], expected)
    assert any(note.startswith("fixed is the same") for note in outcome.notes)
    assert any(note.startswith("total is collinear") for note in outcome.notes)


def test_too_few_rows_give_infinite_intervals():
    outcome = simulate(regression_sites([1, 2], width=4))
    assert outcome.agents["s0"].posterior.estimates()["x0"].interval() == (-np.inf, np.inf)
    assert outcome.as_json()["agents"][0]["coefficients"]["x0"]["sd"] is None


def test_fixed_rows_that_cannot_pass_are_refused_and_none_is_dropped():
    sites = regression_sites([2, 20, 20], width=1)
    sites["s0"]["kind"] = "a"
    sites["s1"]["kind"] = ["a"] * 10 + ["b"] * 9 + ["secret"]
    sites["s2"]["kind"] = ["a"] * 10 + ["b"] * 10
    with pytest.raises(BaygoError, match=r"s0 could .* need at least 9 rows\. Add rows"):
        plan_for(sites, min_rows=3)
    with pytest.raises(BaygoError, match=r"s1 could .* a value of kind has fewer than 3 rows"):
        plan_for({name: sites[name] for name in ("s1", "s2")}, min_rows=3)

    outcome = simulate(sites, min_rows=None)
    assert outcome.complete and not any(each.report.left_out for each in outcome.agents.values())
    expected = smf.ols("y ~ x0 + kind", pd.concat(sites.values())).fit().params
    assert outcome.agents["s0"].posterior.estimates()["x0"].mean == pytest.approx(expected["x0"])


def rounds_until_the_quiet_leaf_is_followed(fair):
    """The centre of a star has three leaves that stream rows, and one with a single dull row."""
    sites = regression_sites([50] * 5)
    simulation = Simulation(plan_for(sites, graph="star", noise=1, site_effects="none"))
    simulation.run()
    simulation.agents["s0"].learner.rule.fair = fair
    # Each streamed row is larger than the last, so the busy leaves always differ the most.
    for tick in range(60):
        for at, leaf in enumerate(("s1", "s2", "s3")):
            rows = rows_of(sites[leaf][:1].assign(y=4.0**tick * 100 * (1 + at)))
            simulation.at(simulation.now + tick / 500, partial(simulation.instruct, leaf, rows))
    dull = partial(simulation.instruct, "s4", rows_of(sites["s4"][:1]))
    simulation.at(since := simulation.now + 0.02, dull)
    follows = []

    def note(sender, receiver, message):
        if sender == "s0" and isinstance(message, Subscribe) and simulation.now > since + 0.003:
            follows.append(receiver)

    simulation.tap = note
    simulation.run_until(since + 0.1)
    assert len(follows) > 16
    return follows.index("s4") if "s4" in follows else None


def test_a_quiet_neighbour_beside_busy_ones_is_heard():
    # Passed over for 2 x degree rounds, and then behind at most the others that are as overdue.
    assert rounds_until_the_quiet_leaf_is_followed(fair=True) < 3 * 4
    assert rounds_until_the_quiet_leaf_is_followed(fair=False) is None


@pytest.mark.parametrize("span", [3e5, 3e6, 3e7])
def test_nearly_collinear_features_are_not_shrunk(span):
    """Two timestamps, of which only the difference matters."""
    random = np.random.default_rng(0)
    start, duration = 1.7e9 + random.uniform(0, span, 200), random.uniform(0, 60, 200)
    rows = pd.DataFrame({"start": start, "end": start + duration})
    rows["y"] = 0.25 * duration + random.normal(size=200)
    rows["duration"] = duration
    estimates = simulate({"a": rows[:90], "b": rows[90:]}).agents["a"].posterior.estimates()
    assert "duration" not in estimates
    found = estimates["end"]

    expected = sm.OLS(rows.y, sm.add_constant(np.column_stack([duration, start - 1.7e9]))).fit()
    assert found.mean == pytest.approx(expected.params.iloc[1], abs=0.05 * expected.bse.iloc[1])
    assert found.scale == pytest.approx(expected.bse.iloc[1], rel=0.02)


def test_discrete_intervals_stay_among_the_hypotheses_and_refutation_is_told():
    coins = {"fair": {"0": 0.5, "1": 0.5}, "loaded": {"0": 0, "1": 1}}
    heads = simulate({"a": {"y": [1, 1, 1, 1]}}, hypotheses=coins).agents["a"].posterior
    assert heads.estimates()["1"].interval() == (0.5, 1)

    coins["fair"] = {"0": 1, "1": 0}
    refuted = simulate({"a": {"y": [1, 1, 1]}, "b": {"y": [0, 0, 0, 0]}}, hypotheses=coins)
    assert any("rule out every hypothesis" in note for note in refuted.notes)


def test_what_is_not_used_is_told():
    sites = regression_sites([10, 10], width=1)
    for site in sites.values():
        site["kind"] = ["a"] * 5 + ["b"] * 5
    network, test = parse({"target": "y", "delta": 0.9}), sites["s0"][:2].assign(kind=["a", "new"])
    notes = " ".join(Simulation(plan_network(network, sites, test=test)).run().notes)
    for told in ("--delta has no effect", "1 test rows have"):
        assert told in notes


@pytest.mark.parametrize(
    ("target", "given", "model", "classifies"),
    [
        ([0, 1, 1, 0], None, "logistic", True),
        ([0, 1, 1, 0], "mlp", "mlp", True),
        ([0, 3, 1, 2], None, "poisson", False),
        ([0, 31, 47, 52], None, "linear", False),
    ],
)
def test_the_target_decides_the_model(target, given, model, classifies):
    study = plan_for({"a": {"x": [1.5, 2, 3, 4], "y": target}}, model=given).study
    assert (study.model.name, "y" in study.schema.categorical) == (model, classifies)


@pytest.mark.parametrize("options", [{"algorithm": "uniform"}, {"model": "mlp"}])
def test_no_algorithm_learns_or_names_a_rare_level(options):
    sites = regression_sites([20, 20], width=1)
    sites["s0"]["kind"], sites["s1"]["kind"] = "a", ["a"] * 10 + ["b"] * 9 + ["secret"]
    with pytest.raises(BaygoError, match="a value of kind has fewer than 3 rows"):
        plan_for(sites, min_rows=3, **options)


def test_a_hub_tells_of_its_first_records_in_batches():
    sites = regression_sites([10] * 40, width=1)
    # With a limit on rounds, they are not gathered along a tree.
    outcome = simulate(sites, graph="star", site_effects="none", rounds=100)
    expected = sm.OLS(pooled(sites)["y"], design(pooled(sites))).fit().params
    for agent in outcome.agents.values():
        assert_relatively_close(moments_of(agent)[0], expected)
    leaves = sorted(agent.report.rounds for agent in outcome.agents.values())[:-1]
    assert max(leaves) <= np.log2(len(sites)) + 3


def test_sites_that_each_hold_their_own_few_of_many_classes_settle():
    random, classes = np.random.default_rng(0), np.arange(600) % 12
    inputs = random.normal(size=(12, 2))[classes] + random.normal(size=(600, 2))
    frame = pd.DataFrame(inputs, columns=["u", "v"]).assign(y=[f"c{each:02}" for each in classes])
    outcome = simulate({f"s{at}": frame[classes // 2 == at] for at in range(6)}, rounds=120)
    assert outcome.ending == "converged"
    regressions.assert_matches(
        outcome.agents["s0"].posterior.estimates(), regressions.reference(frame)
    )
