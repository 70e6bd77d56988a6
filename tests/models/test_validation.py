"""The AUC and calibration that sites compute, against scipy and statsmodels on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit

import peer
from peer.models.validation import stages
from peer.models.validation.scores import Scores
from tests.separate import separately

FORMULA = "y ~ age + arm"


def patients(count=1600, spread=0.0, seed=3):
    random = np.random.default_rng(seed)
    site = random.choice(4, count, p=[0.4, 0.3, 0.2, 0.1])
    frame = pd.DataFrame({"age": random.normal(site, 9), "arm": random.choice([*"ab"], count)})
    odds = frame.age / 8 + 0.5 * (frame.arm == "b") - 1 + spread * np.array([1, -1, 0, 0.5])[site]
    return frame.assign(y=(random.logistic(size=count) < odds) * 1, site=[f"s{n}" for n in site])


def auc(risks, y):
    return stats.mannwhitneyu(risks[y == 1], risks[y == 0]).statistic / y.sum() / (1 - y).sum()


def pooled_risks(frame):
    def risks(learned, scored):
        return smf.logit(FORMULA, learned).fit(disp=False).predict(scored)

    left_out = pd.concat(risks(frame[frame.site != s], own) for s, own in frame.groupby("site"))
    return {"apparent": risks(frame, frame), "leave_one_site_out": left_out.sort_index()}


def fit(frame, **options):
    return peer.fit(frame, formula=FORMULA, site="site", validation=True, **options)


def assert_scores(found, frame, most_bound):
    for kind, risks in pooled_risks(frame).items():
        scores, groups = found[kind], pd.DataFrame(found[kind]["calibration"])
        assert abs(scores["auc"] - auc(risks, frame.y)) <= scores["auc_bound"] <= most_bound
        assert scores["auc"] == pytest.approx(auc(risks, frame.y), abs=0.002)
        ends, order = groups.rows.cumsum() - groups.rows, np.argsort(risks.to_numpy())
        assert groups.rows.sum() == len(frame) and len(groups) >= 6
        # One Newton step may swap neighbours in the order of risk.
        events, expected = (np.add.reduceat(v.to_numpy()[order], ends) for v in (frame.y, risks))
        assert groups.events.to_numpy() == pytest.approx(events, abs=kind != "apparent")
        assert groups.expected.to_numpy() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("privacy", ["open", "masked"])
def test_separate_agents_score_the_fit_as_the_pooled_rows_would(privacy, tmp_path):
    frame, files = patients(), {}
    for name, own in frame.groupby("site"):
        own.drop(columns="site").to_csv(
            files.setdefault(name, tmp_path / f"{name}.csv"), index=False
        )
    options = {"model": "logistic", "validation": True, "privacy": privacy, "site_effects": "none"}
    first, *others = separately(files, **options)
    assert all(each.validation == first.validation for each in others)
    assert_scores(first.validation, frame, 0.001)


@pytest.mark.parametrize("privacy", ["open", "masked"])
def test_no_bin_that_a_member_can_form_is_under_the_floor(privacy, monkeypatch):
    sent, addend = {}, stages._FitThenScore.addend

    def watched(self, state):
        found = addend(self, state)
        sent.setdefault(len(state.arrays.get("totals", ())), []).append(found.high[1:])
        return found

    monkeypatch.setattr(stages._FitThenScore, "addend", watched)
    result = fit(frame := patients(), privacy=privacy, min_rows=4, site_effects="none")
    assert_scores(result.validation, frame, 0.1)
    counts = np.array(sent[sorted(sent)[-3]])
    assert counts.sum() == 2 * len(frame)
    seen = counts if privacy == "open" else counts.sum(axis=0) - counts
    assert seen[seen > 0].min() >= 4


def test_each_site_is_scored_with_its_own_intercept_and_left_out_without_it(tmp_path):
    frame = patients(spread=1)
    found = fit(frame, site_effects="fixed", out=tmp_path).validation
    apparent = smf.logit(f"{FORMULA} + site", frame).fit(disp=False).predict(frame)
    left_out = np.zeros(len(frame))
    for site, own in frame.groupby("site"):
        others = smf.logit(f"{FORMULA} + C(site, Sum)", frame[frame.site != site]).fit(disp=False)
        slopes = others.params.age * own.age + others.params["arm[T.b]"] * (own.arm == "b")
        left_out[own.index] = expit(others.params.Intercept + slopes)
    assert found["apparent"]["auc"] == pytest.approx(auc(apparent, frame.y), abs=0.001)
    assert found["leave_one_site_out"]["auc"] == pytest.approx(auc(left_out, frame.y), abs=0.003)
    assert peer.load(tmp_path).validation == found
    assert f"{found['apparent']['auc']:.3f}" in (tmp_path / "report.html").read_text()


def test_a_level_that_one_site_alone_has_is_no_effect_when_it_is_left_out():
    frame = patients()
    marked = frame.assign(arm=frame.arm.where((frame.site != "s3") | (frame.arm == "b"), "c"))
    found = fit(marked, site_effects="none").validation["leave_one_site_out"]
    assert found["auc"] == pytest.approx(
        auc(pooled_risks(frame)["leave_one_site_out"], frame.y), abs=0.005
    )


def test_the_standard_error_is_delongs():
    random = np.random.default_rng(0)
    others, events = random.integers(0, 8, 70), random.integers(2, 10, 40)
    wins = np.sign(events[:, None] - others) / 2 + 0.5
    variance = wins.mean(axis=1).var(ddof=1) / 40 + wins.mean(axis=0).var(ddof=1) / 70
    bins = np.column_stack([np.bincount(each, minlength=10) for each in (others, events)])
    scores = Scores(bins, np.zeros((0, 3)))
    assert (scores.auc, scores.auc_sd) == pytest.approx((wins.mean(), variance**0.5))


def test_what_cannot_be_scored_says_why():
    frame = patients(300)
    three = fit(frame.assign(y=np.where(frame.age > 9, "old", frame.y.map({0: "n", 1: "m"}))))
    assert not three.validation and "an AUC needs a fit of two classes" in three.notes
    assert list(peer.fit(frame, formula=FORMULA, agents=1, validation=True).validation) == [
        "apparent"
    ]
    for options in ({"model": "linear"}, {"algorithm": "diffusion"}, {"half_life": 50}):
        with pytest.raises(peer.BaygoError, match="--validation is for"):
            fit(frame, **options)
