"""Site intercepts against statsmodels and quadrature, in the open and under masks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.optimize import minimize
from scipy.special import logsumexp
from statsmodels.tools.numdiff import approx_hess

import peer
from peer.data.rows import Labels, Rows
from peer.data.sensors import sensor_rows
from peer.errors import BaygoError
from peer.sim.simulator import Simulation
from peer.study.comparison import compare
from peer.study.plan import plan_network
from peer.study.settings import parse
from peer.wire.parcels import encode_parcel
from tests.site_records import fitted
from tests.survival import simulation

PRIVACY = ["open", "masked"]
FORMULAS = {"linear": smf.ols, "logistic": smf.logit, "poisson": smf.poisson}


def outcome(model, predictor, random):
    if model == "logistic":
        return (random.logistic(predictor) > 0).astype(int)
    return random.poisson(np.exp(predictor)) if model == "poisson" else random.normal(predictor)


def clusters(model, sizes, spread=0.7, seed=0):
    """`z` is constant within sites."""
    random, site = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    z, intercepts = random.normal(size=(2, len(sizes)))[:, site]
    x = random.normal(size=len(site))
    y = outcome(model, 0.5 * x + 0.4 * z + spread * intercepts, random)
    return pd.DataFrame({"site": [f"s{each}" for each in site], "x": x, "z": z, "y": y})


def confounded(model, intercepts=(-0.6, 0.3, 1.2, 2.4), seed=0):
    """The treatment `x` does nothing, and sites that give it more have higher outcomes."""
    random, site = np.random.default_rng(seed), np.repeat(np.arange(4), 300)
    x = (random.random(1200) < 0.2 + 0.2 * site).astype(float)
    y = outcome(model, np.array(intercepts)[site], random)
    return pd.DataFrame({"site": [f"s{each}" for each in site], "x": x, "y": y})


def fit(frame, model, **options):
    result = peer.fit(frame, "y", site="site", model=model, **options)
    assert result.complete
    return result


def used(result):
    return result.outcome.as_json()["site_effects"]


def assert_close(result, means, errors, mean_within=0.1, sd_within=0.05):
    found = list(result.estimates.values())
    assert np.abs((np.array([each.mean for each in found]) - means) / errors).max() < mean_within
    assert [each.sd for each in found] == pytest.approx(list(errors), rel=sd_within)


UNEQUAL = np.append(np.ones(6, int), np.random.default_rng(0).integers(2, 25, 79))


def test_random_intercepts_are_those_of_a_mixed_model():
    frame = clusters("linear", UNEQUAL)
    result = fit(frame, "linear")
    expected = smf.mixedlm("y ~ x + z", frame, groups="site").fit()
    assert used(result) == "random"
    assert_close(result, expected.fe_params.to_numpy(), expected.bse_fe.to_numpy(), 0.01)
    spread = expected.cov_re.iloc[0, 0] ** 0.5
    assert result.outcome.as_json()["site_sd"] == pytest.approx(spread, rel=0.005)
    own = expected.fe_params.iloc[0] + expected.random_effects["s9"].iloc[0]
    assert result.at("s9").saved.posterior.own_intercept().mean == pytest.approx(own, abs=0.005)
    likelihood = smf.mixedlm("y ~ x + z", frame, groups="site").fit(reml=False).llf
    assert result.saved.posterior.statistics.log_likelihood == pytest.approx(likelihood, abs=0.1)


@pytest.mark.parametrize("model", ["logistic", "poisson"])
def test_random_intercepts_are_those_of_the_likelihood_by_quadrature(model):
    frame = clusters(model, UNEQUAL[:60])
    members = pd.get_dummies(frame.site).to_numpy(float).T
    nodes, y = np.linspace(-6, 6, 121), frame.y.to_numpy()[:, None]
    matrix = np.column_stack([np.ones(len(frame)), frame.x, frame.z])

    def loss(point):
        eta = (matrix @ point[:3])[:, None] + point[3] * nodes
        terms = y * eta - (np.logaddexp(0, eta) if model == "logistic" else np.exp(eta))
        return -logsumexp(members @ terms - nodes**2 / 2, axis=1).sum()

    best = minimize(loss, [0, 0.5, 0.4, 0.7]).x
    errors = np.sqrt(np.linalg.inv(approx_hess(best, loss)).diagonal()[:3])

    def rows(own):
        y = own.y.to_numpy()
        target = Labels(y, ("no", "yes")) if model == "logistic" else y.astype(float)
        return Rows({"x": own.x.to_numpy(), "z": own.z.to_numpy()}, target)

    # Driven directly, since 60 simulated agents would take a while.
    found = fitted(model, [rows(own) for _, own in frame.groupby("site")]).posterior
    means, sds = np.transpose([(each.mean, each.sd) for each in found.estimates().values()])
    assert np.abs((means - best[:3]) / errors).max() < 0.1
    assert sds == pytest.approx(errors, rel=0.05)
    assert found.site_sd == pytest.approx(abs(best[3]), rel=0.05)


@pytest.mark.parametrize("privacy", PRIVACY)
@pytest.mark.parametrize("model", FORMULAS)
def test_fixed_intercepts_are_dummies_for_the_sites(model, privacy):
    frame = confounded(model)
    result = fit(frame, model, site_effects="fixed", privacy=privacy)
    expected = FORMULAS[model]("y ~ 0 + site + x", frame).fit(disp=False)
    found, error = result.estimates["x"], expected.bse["x"]
    assert (found.mean, found.sd) == pytest.approx((expected.params["x"], error), abs=0.01 * error)
    own = result.at("s2").saved.posterior
    assert own.own_intercept().mean == pytest.approx(expected.params["site[s2]"], abs=0.002)
    assert own.own_intercept().sd == pytest.approx(expected.bse["site[s2]"], rel=0.01)
    assert own.statistics.aic == pytest.approx(expected.aic, abs=0.02)


@pytest.mark.parametrize("model", FORMULAS)
def test_by_default_a_treatment_that_does_nothing_has_no_effect(model):
    frame = confounded(model, seed=1)
    default, masked = (fit(frame, model, privacy=privacy) for privacy in PRIVACY)
    low, high = default.estimates["x"].interval()
    assert low < 0 < high and used(default) == used(masked) != "none"
    assert_close(masked, *np.transpose([(e.mean, e.sd) for e in default.estimates.values()]), 0.02)
    pooled = FORMULAS[model]("y ~ x", frame).fit(disp=False).params["x"]
    assert pooled > 2 * high
    assert any(f"Ignoring the site gives x {pooled:.3g}" in note for note in default.notes)
    assert not any("check its units" in note for note in default.notes)


@pytest.mark.parametrize("privacy", PRIVACY)
@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_sites_that_are_alike_give_exactly_the_pooled_fit(model, privacy):
    frame = confounded(model, intercepts=[0.3] * 4)
    default = fit(frame, model, privacy=privacy)
    assert default.estimates == fit(frame, model, site_effects="none", privacy=privacy).estimates
    assert used(default) == "none" and default.outcome.as_json()["site_sd"] is None
    if model == "linear":
        small, large = (smf.ols(each, frame).fit() for each in ("y ~ x", "y ~ x + site"))
        found = default.outcome.agents["s0"].report.quality["site_p_value"]
        assert found == pytest.approx(large.compare_f_test(small)[1])


def test_the_shares_of_a_split_are_not_sites():
    frame = confounded("linear").drop(columns="site")
    result = peer.fit(frame, "y", agents=2, split="threshold:y:1")
    assert result.estimates["x"].mean == pytest.approx(smf.ols("y ~ x", frame).fit().params["x"])


def test_sites_of_one_class_each_and_three_classes_stay_pooled_and_say_so():
    frame = confounded("logistic")
    three = frame.assign(y=np.where(frame.index % 3, frame.y, 2))
    for each, reason in ((frame.assign(site=frame.y), "one class"), (three, "more than two")):
        result = fit(each, "logistic")
        assert used(result) == "none" and any(reason in note for note in result.notes)


@pytest.mark.parametrize("kind", ["random", "fixed"])
def test_a_feature_that_is_constant_within_sites_is_judged_by_the_sites_means(kind):
    frame = clusters("linear", [40] * 7).drop(columns="x")
    expected = smf.ols("y ~ z", frame.groupby("site").mean()).fit()
    found = fit(frame, "linear", site_effects=kind).estimates["z"]
    assert found.interval() == pytest.approx(tuple(expected.conf_int().loc["z"]), abs=0.003)


def test_a_site_without_events_leaves_the_slopes_of_the_others():
    frame = confounded("poisson")
    frame.loc[frame.site == "s0", "y"] = 0
    expected = smf.poisson("y ~ site + x", frame[frame.site != "s0"]).fit(disp=False)
    for privacy in PRIVACY:
        found = fit(frame, "poisson", privacy=privacy).estimates["x"].mean
        assert found == pytest.approx(expected.params["x"], abs=0.1 * expected.bse["x"])


@pytest.mark.parametrize("privacy", PRIVACY)
@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_a_site_has_its_own_intercept_again_after_a_restart(model, privacy):
    running = simulation(confounded(model), target="y", model=model, privacy=privacy, min_rows=3)
    name, before = next(iter(running.run().agents.items()))
    agent = running.agents[name]
    state = agent.state(agent.node.rounds)
    running.crash(name)
    running._checkpoints[name][agent.study.name] = encode_parcel(state)  # as on a clean stop
    running.start(name)
    running.run_until(running.now + 3)
    after = running.run().agents[name].posterior.own_intercept()
    assert after and after.mean == pytest.approx(before.posterior.own_intercept().mean, abs=1e-3)


@pytest.mark.parametrize("privacy", PRIVACY)
@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_clustered_errors(model, privacy):
    frame = clusters(model, np.arange(20, 28))
    result = fit(frame, model, site_effects="none", cluster_errors=True, privacy=privacy)
    groups = {"groups": pd.factorize(frame.site)[0]}
    expected = FORMULAS[model]("y ~ x + z", frame).fit(disp=0, cov_type="cluster", cov_kwds=groups)
    assert [e.scale for e in result.estimates.values()] == pytest.approx(list(expected.bse), 0.01)
    assert result.estimates["x"].degrees_of_freedom == 7


def test_each_site_predicts_with_its_own_intercept_and_a_new_one_gets_the_spread(tmp_path):
    frame = confounded("linear")
    result = fit(frame, "linear", site_effects="fixed")
    result.save(tmp_path / "out")
    new = pd.DataFrame({"site": ["s3", "s0", "elsewhere", None], "x": 1.0})
    expected = smf.ols("y ~ site + x", frame).fit().get_prediction(new[:2]).summary_frame()
    for each in (result, peer.load(tmp_path / "out")):
        found = each.predict(new).prediction
        assert found.lower[:2] == pytest.approx(expected.obs_ci_lower.to_numpy())
        extra = found.sd[2:] ** 2 - found.sd[0] ** 2
        assert extra == pytest.approx(1.25 * result.saved.posterior.site_sd**2, rel=0.02)
        assert each.predict(new[["x"]]).prediction.mean == pytest.approx(found.mean[2])
    own = peer.load(tmp_path / "out", "s3").predict(new[["x"]]).prediction
    assert own.mean == pytest.approx(expected["mean"][0])


def test_results_with_different_site_effects_cannot_be_compared():
    frame = clusters("linear", [30] * 5)
    small = fit(frame, "linear", features=["z"], site_effects="none").saved
    with pytest.raises(BaygoError, match="different site effects"):
        compare(small, fit(frame, "linear", site_effects="random").saved)
    with pytest.raises(BaygoError, match="under --algorithm baygo"):
        fit(frame, "linear", site_effects="random", algorithm="diffusion")


FAULTS = {
    "units": ("linear", lambda own: own.assign(x=100 * own.x), "most of all for x"),
    "coding": ("logistic", lambda own: own.assign(y=1 - own.y), "most of all for x"),
    "offset": ("linear", lambda own: own.assign(y=own.y + 5), "above"),
    "noise": ("linear", lambda own: own.assign(y=own.y + 5 * np.sin(own.index)), "noise"),
}


@pytest.mark.parametrize("privacy", PRIVACY)
@pytest.mark.parametrize("fault", FAULTS)
def test_only_the_faulty_site_reports_a_conflict(fault, privacy):
    model, spoil, words = FAULTS[fault]
    frame = clusters(model, [400] * 4, spread=0).drop(columns="z")
    frame["y"] = outcome(model, frame.x.to_numpy(), np.random.default_rng(1))
    frame[frame.site == "s1"] = spoil(frame[frame.site == "s1"])
    result = fit(frame, model, privacy=privacy)
    flags = {name: a.report.quality["site_conflict"] for name, a in result.outcome.agents.items()}
    assert flags == {"s0": 0, "s1": 1, "s2": 0, "s3": 0}
    assert any(note.startswith("s1 has") and words in note for note in result.notes)
    own = (note.removeprefix("s1") for note in result.notes if note.startswith("s1 has"))
    assert privacy == "open" or not any(map(str.isdigit, "".join(own)))


def test_a_sensor_that_fails_on_the_demo_stream_is_caught_and_the_others_stay_quiet():
    plan = plan_network(parse({"data": "demo", "agents": 8, "model": "linear", "feed": 3}))
    simulation, names = Simulation(plan), list(plan.sites)
    for batch in range(1, 9):
        for site, name in enumerate(names):
            rows = sensor_rows(0, site, batch, 30)
            if site == 2 and batch > 4:
                rows = replace(rows, target=1.5 * rows.target)
            simulation.instruct(name, rows)
        agents = simulation.run().agents
        flagged = [name for name in names if agents[name].report.quality["site_conflict"]]
        assert flagged == ([names[2]] if batch > 4 else [])
