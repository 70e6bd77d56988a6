"""Logistic and Poisson regression end where statsmodels does on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import peer
from peer.algorithms.rule import Withdrawal
from peer.data.sources import read_rows
from peer.sim.simulator import Simulation
from tests.problems import GRAPHS, plan_for, simulate
from tests.regressions import MODELS, SPLITS, assert_matches, reference, share, table

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels")


# For sites that do differ: they were made by the outcome, or are real.
POOLED = {"site_effects": "none"}


def option(model):
    return "poisson" if model == "poisson" else "logistic"


def assert_all_match(outcome, expected):
    assert outcome.complete
    for agent in outcome.agents.values():
        assert_matches(agent.posterior.estimates(), expected)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("model", MODELS)
def test_every_hard_split_gives_the_pooled_fit(model, split):
    frame = table(model, 400, seed=1, strength=0.7)
    graph = GRAPHS[(SPLITS.index(split) + 2 * MODELS.index(model)) % len(GRAPHS)]
    outcome = simulate(share(frame, split, 5), model=option(model), graph=graph, **POOLED)
    assert_all_match(outcome, reference(frame))
    assert not any("separates" in note for note in outcome.notes)


@settings(max_examples=10)
@given(
    st.sampled_from(MODELS),
    st.sampled_from(SPLITS),
    st.sampled_from([20, 150]),
    st.sampled_from([0.3, 3, 10]),
    st.sampled_from([-3, 0, 3]),
    st.integers(0, 10**6),
)
def test_no_split_changes_the_result_even_under_separation(
    model, split, rows, strength, base, seed
):
    frame = table(model, rows, seed, strength, base)
    assume(frame.kind.nunique() > 1)
    pooled = simulate({"all": frame}, model=option(model)).agents["all"].posterior.estimates()
    outcome = simulate(share(frame, split, 3, seed), model=option(model), graph="line", **POOLED)
    assert_all_match(outcome, {name: (each.mean, each.sd) for name, each in pooled.items()})
    assert max(agent.report.rounds for agent in outcome.agents.values()) < 200


@pytest.mark.parametrize("base", [12, 22])
def test_huge_counts(base):
    frame = table("poisson", 200, seed=2, strength=0.5, base=base)
    assert_all_match(simulate(share(frame, "by class", 3), model="poisson"), reference(frame))


@pytest.mark.parametrize("model", MODELS)
def test_shifted_constant_and_collinear_columns(model):
    frame = table(model, 300, seed=3, strength=0.5)
    awkward = frame.assign(u=frame.u + 1e9, same=7.0, twice=2 * frame.v - 1)
    outcome = simulate(share(awkward, "by feature", 3), model=option(model))
    slopes = {name: each for name, each in reference(frame).items() if "intercept" not in name}
    found = outcome.agents["s0"].posterior.estimates()
    assert_matches({name: each for name, each in found.items() if "intercept" not in name}, slopes)
    assert outcome.complete
    assert any("same is the same in every row" in note for note in outcome.notes)
    assert any("twice is collinear" in note for note in outcome.notes)


def test_the_prior_shrinks_neither_a_feature_with_an_outlier_nor_a_year_and_its_square():
    frame = table("binary", 600, seed=4)
    likelier = "c1" if reference(frame)["u"][0] > 0 else "c0"
    frame.loc[0, ["u", "y"]] = 1e6, likelier
    assert_all_match(simulate(share(frame, "iid", 3)), reference(frame))
    frame = table("binary", 200, seed=4)
    frame["square"] = frame.u**2
    expected = {"square": reference(frame)["square"]}
    years = frame.assign(u=frame.u + 2000, square=(frame.u + 2000) ** 2)
    found = simulate(share(years, "iid", 3)).agents["s0"].posterior.estimates()
    assert_matches({"square": found["square"]}, expected)


def test_a_separating_feature_is_named_and_no_other():
    frame = table("binary", 300, seed=5)
    frame["leak"] = (frame.y == "c1") + np.random.default_rng(0).random(300) * 0.9
    outcome = simulate(share(frame, "iid", 3))
    assert outcome.complete
    assert [note.split()[0] for note in outcome.notes if "separates" in note] == ["leak"]


def test_a_leak_with_a_narrow_margin_and_a_long_tail_ends_at_the_pooled_posterior():
    frame = table("binary", 1500, seed=11).drop(columns="kind")
    frame["rain"] = np.random.default_rng(0).lognormal(0, 1.5, 1500).round(1)
    frame["y"] = np.where(frame.rain > 1, "yes", "no")
    pooled = simulate({"all": frame}).agents["all"].posterior.estimates()
    outcome = simulate(share(frame, "iid", 6))
    assert_all_match(outcome, {name: (each.mean, each.sd) for name, each in pooled.items()})
    assert [note.split()[0] for note in outcome.notes if "separates" in note] == ["rain"]


def test_overdispersion_is_told():
    frame = table("poisson", 300, seed=6, strength=0.3, base=2)
    assert not any("vary" in note for note in peer.fit(frame, "y", model="poisson").notes)
    result = peer.fit(frame.assign(y=4 * frame.y), "y", model="poisson", agents=3)
    (note,) = (note for note in result.notes if "vary" in note)
    assert 3.4 < float(note.split()[3]) < 4.6


def stream(simulation, name, frame):
    simulation.instruct(name, read_rows(frame, simulation.plan.study.schema.columns)[0])


def test_a_stream_that_brings_a_new_class_and_a_new_level():
    frame = table("multinomial", 500, seed=7, strength=0.5)
    late = (frame.y == "c0") | (frame.kind == "a")
    simulation = Simulation(plan_for(share(frame[~late], "iid", 3)))
    assert_all_match(simulation.run(), reference(frame[~late]))
    for part in share(frame[late], "by class", 4).values():
        stream(simulation, "s1", part)
        simulation.run_until(simulation.now + 0.01)
    assert_all_match(simulation.run(), reference(frame))


@pytest.mark.parametrize("model", MODELS)
def test_after_a_withdrawal_it_is_as_if_the_rows_had_never_been(model):
    frame = table(model, 500, seed=8, strength=0.5)
    own = (frame.kind == "a") | ((frame.y == "c0") & (model == "multinomial"))
    sites = {**share(frame[~own], "iid", 3), "gone": frame[own]}
    simulation = Simulation(plan_for(sites, model=option(model), graph="line"))
    assert_all_match(simulation.run(), reference(frame))
    simulation.instruct("gone", Withdrawal())
    assert_all_match(simulation.run(), reference(frame[~own]))


@pytest.mark.parametrize("model", ["binary", "poisson"])
def test_forgetting_is_the_weighted_fit_however_the_rows_arrive(model):
    frame = table(model, 1500, seed=9, strength=0.3)
    sites = {"busy": frame[:100], "quiet": frame[1400:]}
    simulation = Simulation(plan_for(sites, model=option(model), half_life=25))
    for start in range(100, 1400, 260):
        stream(simulation, "busy", frame[start : start + 260])
        simulation.run_until(simulation.now + 0.05)
    ages = np.concatenate([np.arange(1400)[::-1], np.arange(100)[::-1]])
    assert_all_match(simulation.run(), reference(frame, 0.5 ** (ages / 25)))


def test_the_weather_stations(data_dir):
    features = ["MinTemp", "MaxTemp", "Rainfall", "Humidity3pm", "WindSpeed3pm", "WindDir3pm"]
    frame = pd.read_csv(data_dir / "weather" / "weatherAUS.csv.gz")
    frame = frame[frame.Location < "C"][[*features, "Location", "RainTomorrow"]]
    result = peer.fit(frame, "RainTomorrow", site="Location", **POOLED)
    pooled = frame.dropna().drop(columns="Location").rename(columns={"RainTomorrow": "y"})
    assert_all_match(result.outcome, reference(pooled))


@pytest.mark.parametrize("model", ["binary", "poisson"])
@pytest.mark.parametrize("span", [3e7, 1e9])
def test_two_timestamps_of_which_only_the_difference_matters(model, span):
    frame = table(model, 400, seed=10, strength=0.5)
    start = 1.7e9 + span * np.random.default_rng(0).random(400)
    expected = reference(frame.assign(v=1000 * frame.v, start=(start - start.mean()) / span))
    stamps = frame.drop(columns="v").assign(start=start, end=start + 1000 * frame.v)
    outcome = simulate(share(stamps, "by class", 3), model=option(model), **POOLED)
    found = outcome.agents["s0"].posterior.estimates()
    assert outcome.complete and not any("separates" in note for note in outcome.notes)
    assert_matches({"v": found["end"], "u": found["u"]}, {name: expected[name] for name in "vu"})


def test_the_default_weather_features_leak_the_target_and_empty_sites(data_dir):
    frame = pd.read_csv(data_dir / "weather" / "weatherAUS.csv.gz", nrows=60_000)
    frame = frame[frame.Location.isin(["Albury", "Cobar", "Moree", "Sydney"])]
    result = peer.fit(frame, "RainTomorrow", site="Location")
    assert result.complete
    assert [note.split()[0] for note in result.notes if "separates" in note] == ["RISK_MM"]
    assert any("'Sunshine' has no values at Albury" in note for note in result.notes)
