"""Cox regression against statsmodels on the pooled rows, with a stratum for each site."""

import numpy as np
import pytest
import statsmodels.api as sm

import peer
from peer.algorithms.rule import Withdrawal
from tests.regressions import assert_matches
from tests.separate import separately
from tests.survival import BAD_LINKS, files_of, patients, simulation

FORMULA = "Surv(t, e) ~ x + age + arm"


def reference(frame, matrix=None, **options):
    if matrix is None:
        matrix = frame[["x", "age"]].assign(**{"arm=b": (frame.arm == "b") * 1.0})
    model = sm.PHReg(
        frame.t, matrix, frame.e, strata=frame.site.to_numpy(), ties="efron", **options
    )
    found = model.fit()
    return dict(zip(matrix, zip(found.params, found.bse, strict=True), strict=True)), found


def assert_pooled(outcome, frame, *arguments, **options):
    expected, found = reference(frame, *arguments, **options)
    assert outcome.complete, outcome.shortfall()
    for agent in outcome.agents.values():
        assert_matches(agent.posterior.estimates(), expected)
        assert agent.report.quality["events"] == frame.e.sum()
        assert agent.posterior.statistics.log_likelihood == pytest.approx(found.llf, abs=1e-3)


@pytest.mark.parametrize("privacy", ["open", "masked"])
@pytest.mark.parametrize(("sites", "whole_days"), [(4, True), (3, False)])
def test_generated_tables_over_bad_links(privacy, sites, whole_days):
    frame = patients(500, sites=sites, whole_days=whole_days)
    outcome = simulation(frame, BAD_LINKS, formula=FORMULA, privacy=privacy).run()
    assert outcome.plan.study.model.name == "cox"
    assert_pooled(outcome, frame)


def test_small_sites_some_without_events_or_a_level():
    frame = patients(60, seed=1, sites=14)
    frame.loc[frame.site == "s3", "e"] = 0
    assert_pooled(simulation(frame, formula=FORMULA).run(), frame)


def test_the_stanford_heart_transplants():
    frame = sm.datasets.heart.load_pandas().data.rename(columns={"survival": "t", "censors": "e"})
    frame["site"] = [f"s{at % 3}" for at in range(len(frame))]
    assert_pooled(simulation(frame, formula="Surv(t, e) ~ age").run(), frame, frame[["age"]])


def test_heavy_ties_across_blocks_with_an_offset_an_interaction_and_a_named_event(monkeypatch):
    monkeypatch.setattr("peer.models.design._BLOCK_NUMBERS", 1)
    frame = patients(1500, seed=2, sites=2).assign(t=lambda rows: rows.t // 8)
    treated = (frame.arm == "b") * 1.0
    matrix = frame[["x"]].assign(**{"arm=b": treated, "x:arm=b": frame.x * treated})
    named = frame.assign(e=np.where(frame.e, "died", "left"))
    formula = "Surv(t, e) ~ x * arm + offset(age / 50)"
    outcome = simulation(named, formula=formula, event="died").run()
    assert_pooled(outcome, frame, matrix, offset=frame.age.to_numpy() / 50)


def test_a_timestamp_and_an_outlier_that_no_exponential_could_hold():
    frame = patients(300, seed=3, whole_days=False)
    first = frame.t.idxmin()
    odd = frame.assign(age=frame.age + 1.7e9)
    odd.loc[first, ["x", "e"]] = 5000, 1
    # Its event was certain, so it says nothing.
    assert_matches(
        peer.fit(odd, formula=FORMULA, site="site").estimates, reference(frame.drop(first))[0]
    )


def test_a_withdrawal_takes_its_stratum_out():
    running = simulation(frame := patients(400, seed=4), BAD_LINKS, formula=FORMULA)
    running.run()
    running.instruct("s0", Withdrawal())
    running.run_until(running.now + 1)
    assert_pooled(running.run(), frame[frame.site != "s0"])


def test_separate_agents(tmp_path):
    frame = patients(600, seed=5, sites=3)
    for result in separately(files_of(frame, tmp_path), target=None, formula=FORMULA):
        assert_matches(result.estimates, reference(frame)[0])


def test_what_the_strata_absorb_is_named_and_harms_no_other_term():
    frame = patients(400, seed=6).assign(beds=lambda rows: rows.site.str[1].astype(int) ** 2 + 5)
    result = peer.fit(frame, formula=f"{FORMULA} + beds", site="site")
    assert [note.split()[0] for note in result.notes if "only by the prior" in note] == ["beds"]
    assert_matches({k: v for k, v in result.estimates.items() if k != "beds"}, reference(frame)[0])


def test_a_saved_result_predicts_relative_hazards_and_is_scored_by_concordance(tmp_path):
    frame = patients(200, seed=7)
    result = peer.fit(frame, formula=FORMULA, site="site", test=frame, out=tmp_path / "out")
    found, predicted = reference(frame)[1], peer.load(tmp_path / "out").predict(frame).prediction
    centred = found.model.exog - found.model.exog.mean(axis=0)
    log, sd = centred @ found.params, np.sqrt((centred @ found.cov_params() * centred).sum(axis=1))
    np.testing.assert_allclose(predicted.mean, np.exp(log), rtol=1e-3)
    np.testing.assert_allclose(predicted.upper, np.exp(log + 1.959964 * sd), rtol=1e-3)
    t, e, hazard = frame.t.to_numpy(), frame.e.to_numpy(), predicted.mean
    pairs = (e[:, None] == 1) & ((t > t[:, None]) | ((t == t[:, None]) & (e == 0)))
    expected = (np.sign(hazard[:, None] - hazard)[pairs].mean() + 1) / 2
    assert result.outcome.best_informed.test["concordance"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"e": lambda rows: rows.e + 1}, {}, "which one is the event"),
        ({"t": lambda rows: rows.t - 5}, {}, "never negative"),
        ({}, {"formula": "t ~ x", "model": "cox"}, "needs a time and an event"),
        ({}, {"formula": "Surv(t, e) ~ 1", "model": "cox"}, "needs a feature"),
        ({}, {"model": "kaplan-meier"}, "one column of groups"),
    ],
)
def test_refusals(change, options, message):
    with pytest.raises(peer.BaygoError, match=message):
        peer.fit(patients(50).assign(**change), **{"formula": FORMULA, "site": "site", **options})
