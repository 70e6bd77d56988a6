import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from peer.algorithms.rule import Round
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Labels, Rows
from peer.errors import BaygoError
from peer.models.design import UnknownLevel
from peer.models.posterior import unpack_posterior
from peer.protocol.settings import NodeSettings
from peer.sim.simulator import Faults
from peer.study.participant import Participant
from peer.study.plan import plan_agent
from peer.study.reports import Ending
from peer.study.settings import parse
from tests.heterogeneous import cases
from tests.heterogeneous.cases import AGES, PLANTS, assert_same_fits, coefficients, plants

TREND = {name: (1, age) for name, age in AGES.items()}


def learn(tables, algorithm, faults=None, **options):
    options = {"target": "output", "rounds": 300, **options}
    return cases.simulation(tables, faults, algorithm=algorithm, **options)


def pooled_fit(tables, weights=1.0):
    rows = pd.concat(tables.values())
    return sm.WLS(rows.output, cases.matrix(rows), weights).fit().params.to_numpy()


def smooth_optimum(tables, everyone, edges, eta):
    """The penalty is the mean squared difference of predictions over everyone's rows."""
    coupling = np.zeros((len(tables), len(tables)))
    for one, other, weight in edges:
        ends = np.eye(len(tables))[one] - np.eye(len(tables))[other]
        coupling += weight * np.outer(ends, ends)
    rows = cases.matrix(pd.concat(everyone.values()))
    gram, moment = cases.normal_equations(tables)
    penalty = eta * np.kron(coupling, rows.T @ rows / len(everyone))
    return np.linalg.solve(gram + penalty, moment).reshape(len(tables), -1)


def constrained_optimum(tables, basis):
    gram, moment = cases.normal_equations(tables)
    return (basis @ np.linalg.solve(basis.T @ gram @ basis, basis.T @ moment)).reshape(4, -1)


def test_diffusion_ends_at_the_pooled_fit_and_claims_no_uncertainty():
    outcome = learn(plants(), "diffusion", graph="ring", rounds=None).run()
    assert outcome.complete
    assert_same_fits(plants(), coefficients(outcome), pooled_fit(plants()), 0.2)
    assert outcome.as_json()["agents"][0]["coefficients"]["heat"]["sd"] is None


def test_a_round_is_the_talks_recursion():
    random = np.random.default_rng(1)
    x, y = random.normal(size=(3, 8)), random.normal(size=(3, 8))
    tables = {name: {"x": x[at], "output": y[at]} for at, name in enumerate("abc")}
    given = {"a": {"b": 0.1, "c": 0.3}, "b": {"a": 0.2, "c": 0.2}, "c": {"a": 0.5, "b": 0.1}}
    plain = {"standardise": False, "intercept": False, "step": 0.2, "rounds": 6}
    outcome = learn(tables, "diffusion", weights=given, **plain).run()
    expected, mixing = np.zeros(3), np.array([[0.6, 0.1, 0.3], [0.2, 0.6, 0.2], [0.5, 0.1, 0.4]])
    for _ in range(5):  # the first round only tells the sites' sizes
        expected = mixing @ (expected - 0.2 * (x * (x * expected[:, None] - y)).mean(axis=1))
    assert coefficients(outcome, "abc", ["x"])[:, 0] == pytest.approx(expected)


def test_uniform_weights_count_a_site_by_its_degree():
    outcome = learn(plants(), "diffusion", graph="star", weights="uniform", rounds=600).run()
    expected = pooled_fit(plants(), np.repeat([4, 2, 2, 2], [30, 60, 20, 45]))
    assert_same_fits(plants(), coefficients(outcome), expected, 0.15)


def test_diffusion_fits_three_classes_and_a_categorical_feature():
    random = np.random.default_rng(2)
    rows = cases.machines(400, random).assign(shift=random.choice(["day", "night"], 400))
    outcome = learn([rows], "diffusion", target="state", agents=3).run()
    inputs = sm.add_constant(rows[["hum", "warmth", "current"]].assign(night=rows["shift"] > "e"))
    expected = sm.MNLogit(rows.state, inputs.astype(float)).fit(disp=0).params.T.to_numpy()
    terms = ("intercept", "hum", "warmth", "current", "shift=night")
    names = [f"{state}: {term}" for state in ("idle", "worn") for term in terms]
    assert coefficients(outcome, ["a2"], names)[0] == pytest.approx(expected.ravel(), abs=0.01)


def test_an_empty_site_relays_and_collinear_columns_do_no_harm():
    tables = {n: t.assign(twice=2 * t.heat, same=7.1) for n, t in plants((30, 0, 20, 45)).items()}
    outcome = learn(tables, "diffusion", graph="line", rounds=600).run()
    found = outcome.agents["east"].posterior.predict(outcome.plan.sites["west"].rows).mean
    assert found == pytest.approx(cases.matrix(tables["west"]) @ pooled_fit(tables), abs=0.3)


def test_survivors_of_diffusion_go_on_to_their_own_fit():
    simulated = learn(tables := plants(), "diffusion", graph="ring", rounds=600)
    cases.run_to(simulated, "north", 50)
    simulated.crash("west")
    outcome, survivors = simulated.run(), {name: tables[name] for name in PLANTS[:3]}
    assert outcome.missing == ["west"]
    assert_same_fits(survivors, coefficients(outcome, PLANTS[:3]), pooled_fit(survivors), 0.1)


@pytest.mark.parametrize("wipe", [False, True])
def test_a_restarted_agent_rejoins_over_faulty_links(wipe):
    simulated = learn(plants(), "diffusion", Faults(0.01, 0.1, 0.02), graph="ring")
    simulated.run_until(4)
    assert 5 < simulated.agents["east"].node.rounds < 150
    simulated.crash("east", wipe)
    simulated.at(4.3, lambda: simulated.start("east"))
    simulated.run_until(4.4)
    assert_same_fits(plants(), coefficients(simulated.run()), pooled_fit(plants()), 0.3)


@pytest.mark.parametrize(
    "options", [{"algorithm": "diffusion"}, {"algorithm": "subspace", "subspace": TREND}]
)
def test_an_agent_that_is_wiped_near_the_end_does_not_spoil_the_result(options):
    simulated = learn(plants(), **options, rounds=200)
    cases.run_to(simulated, "north", 180)
    simulated.crash("east", wipe=True)
    simulated.start("east")
    expected = coefficients(learn(plants(), **options, rounds=200).run())
    assert_same_fits(plants(), coefficients(simulated.run()), expected, 0.3)


def test_a_site_that_joins_too_late_to_count_leaves_the_run_incomplete():
    simulated = learn(plants(), "diffusion", rounds=100)
    simulated.crash("west")
    cases.run_to(simulated, "north", 80)
    simulated.start("west")
    outcome = simulated.run()
    assert not outcome.complete and any("joined after" in note for note in outcome.notes)


def test_multitask_reaches_the_regularised_optimum_of_given_weights(tmp_path):
    (path := tmp_path / "edges.csv").write_text(
        "Source;Target;Weight\nnorth;east;0,5\nEAST;south;2\nsouth;west;1\n"
    )
    outcome = learn(plants(), "multitask", eta=0.4, weights=str(path), rounds=600).run()
    expected = smooth_optimum(plants(), plants(), [(0, 1, 0.5), (1, 2, 2), (2, 3, 1)], 0.4)
    assert_same_fits(plants(), coefficients(outcome), expected, 0.1)


def test_survivors_of_multitask_go_on_to_their_own_optimum():
    simulated = learn(tables := plants(), "multitask", graph="ring", eta=0.5, rounds=600)
    cases.run_to(simulated, "north", 50)
    simulated.crash("west")
    survivors = {name: tables[name] for name in PLANTS[:3]}
    expected = smooth_optimum(survivors, tables, [(0, 1, 1), (1, 2, 1)], 0.5)
    assert_same_fits(survivors, coefficients(simulated.run(), PLANTS[:3]), expected, 0.1)


def test_validation_pulls_hard_only_when_sites_are_alike():
    def chosen(spread):
        random, tables = np.random.default_rng(3), {}
        for name in PLANTS:
            x = random.normal(size=(15, 4))
            output = x @ (1 + spread * random.normal(size=4)) + random.normal(size=15)
            tables[name] = {**dict(zip("pqrs", x.T, strict=True)), "output": output}
        outcome = learn(tables, "multitask", graph="line", rounds=200).run()
        assert outcome.complete
        (eta,) = {agent.report.quality["eta"] for agent in outcome.agents.values()}
        return eta

    assert chosen(10) < 0.05 and chosen(0) > 0.4


def test_subspace_relates_single_coefficients_in_the_datas_units(tmp_path):
    # Each site has its own intercept; heat is linear in age; load is the same everywhere.
    basis = np.zeros((4, 3, 7))
    basis[:, 0, :4], basis[:, 1, 4:6], basis[:, 2, 6] = np.eye(4), list(TREND.values()), 1
    index = pd.MultiIndex.from_product([PLANTS, cases.TERMS], names=["site", "coefficient"])
    pd.DataFrame(basis.reshape(12, 7), index).add_prefix("u").to_csv(path := tmp_path / "u.csv")
    outcome = learn(plants(), "subspace", subspace=str(path)).run()
    expected = constrained_optimum(plants(), basis.reshape(12, 7))
    assert_same_fits(plants(), coefficients(outcome), expected, 0.01)


def test_subspace_pauses_for_a_lost_neighbour_and_goes_on_when_it_is_back():
    simulated = learn(plants(), "subspace", Faults(), subspace=TREND, graph="ring", rounds=600)
    cases.run_to(simulated, "north", 30)
    simulated.crash("south")
    simulated.run_until(simulated.now + 60)
    paused = simulated.run()
    assert paused.ending is Ending.STUCK and not paused.complete
    assert all(agent.report.rounds < 35 for agent in paused.agents.values())
    assert any("paused until south is back" in note for note in paused.notes)
    simulated.start("south")
    outcome = simulated.run()
    expected = constrained_optimum(plants(), np.kron(list(TREND.values()), np.eye(3)))
    assert outcome.complete
    assert_same_fits(plants(), coefficients(outcome), expected, 0.15)


def test_a_level_that_no_site_has_is_neither_estimated_nor_predicted():
    tables = {n: t.assign(fuel=np.resize(["gas", "oil"], len(t))) for n, t in plants().items()}
    point = unpack_posterior(
        learn(tables, "diffusion", rounds=10, levels={"fuel": "coal,gas,oil,wood"})
        .run()
        .agents["west"]
        .posterior.pack()
    )
    assert "fuel=oil" in point.estimates() and "fuel=wood" not in point.estimates()
    numbers = {"heat": np.ones(1), "load": np.ones(1)}
    for fuel in ("coal", "wood"):
        with pytest.raises(UnknownLevel, match=fuel):
            point.predict(Rows({**numbers, "fuel": Labels(np.zeros(1, int), (fuel,))}))


@pytest.mark.parametrize(
    "options", [{"algorithm": "multitask", "eta": 1e4}, {"algorithm": "diffusion", "step": 0.001}]
)
def test_steps_too_small_to_arrive_are_reported(options):
    assert any("not settled" in note for note in learn(plants(), **options, rounds=40).run().notes)


def test_agents_are_not_complete_while_rounds_remain():
    simulated = learn(plants(), "diffusion", rounds=60)
    cases.run_to(simulated, "north", 20)
    assert all(each.pending and not each.missing for each in simulated.reports().values())
    assert simulated.run().complete


def test_a_run_that_is_too_short_says_so():
    assert not learn(plants(), "diffusion", rounds=1).run().complete
    assert any("not settled" in note for note in learn(plants(), "diffusion", rounds=8).run().notes)
    assert not any("not settled" in note for note in learn(plants(), "diffusion").run().notes)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("diffusion", {"step": 2.0}, "unstable on this data: it must be below"),
        ("multitask", {"step": 0.1, "eta": 4}, "unstable with eta 4.* above 0.0833"),
        ("multitask", {"model": "mlp"}, "takes a linear or logistic model"),
        ("diffusion", {"model": "mlp", "step": 1e9}, "at most 1"),
        ("diffusion", {"eta": 1}, "--eta is for multitask"),
        ("diffusion", {"weights": {n: dict.fromkeys(PLANTS, 0.4) for n in PLANTS}}, "below 1"),
        ("subspace", {}, "needs --subspace"),
        ("subspace", {"subspace": {"north": (1,)}}, "says nothing of east"),
        (
            "subspace",
            {"subspace": {n: (1, a, a * a) for n, a in AGES.items()}, "graph": "line"},
            "no combination matrix exists",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_it_starts(algorithm, options, message):
    with pytest.raises(BaygoError, match=message):
        cases.plan(plants(), target="output", algorithm=algorithm, **options)


def lone_agent(name):
    members = {each: {} for each in PLANTS}
    network = parse({"target": "output", "algorithm": "multitask", "members": members})
    plan = plan_agent(network, name, plants()[name])
    return Participant(plan, plan.network.rosters()[name], NodeSettings())


def test_agents_that_see_only_their_own_rows_agree_on_what_they_learn():
    assert lone_agent("north").specification() == lone_agent("west").specification()


def test_a_neighbours_bad_message_is_refused():
    rule = lone_agent("north").learner.rule
    rule.adapt(Round(1, ()))
    rule.combine(Round(1, ()), {})
    good = rule.state() | Parcel({"sites.digest": "other"})
    rule.read("east", good)
    for bad in (
        Parcel({"degree": -1}),
        Parcel(arrays={"weights": good.arrays["weights"][1:]}),
        Parcel(arrays={"weights": good.arrays["weights"] * np.nan}),
        Parcel(arrays={"sites.values": -good.arrays["sites.values"]}),
        Parcel({"losses.digest": 3}),
    ):
        with pytest.raises(InvalidParcel):
            rule.read("east", good | bad)
