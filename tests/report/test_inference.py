"""Ratios, p-values, AIC and tests of nested models, against statsmodels on the pooled rows."""

import csv
import io
import json
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from click.testing import CliRunner
from scipy import stats

import peer
from peer.cli.main import baygo


def patients(count=900, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.normal(60, 10, count),
            "arm": random.choice(["a", "b", "c"], count),
            "years": random.uniform(0.5, 2, count),
            "site": random.choice(["w", "x", "y", "z"], count),
        }
    )
    risk = (frame.age - 60) / 20 + 0.3 * (frame.arm == "b")
    return frame.assign(
        level=risk + random.normal(size=count),
        ill=(random.logistic(size=count) < risk).astype(int),
        visits=random.poisson(frame.years * np.exp(risk)),
        cells=random.poisson(np.exp(risk + 7)),
        bursts=random.poisson(np.exp(risk + 1) * random.gamma(1, 1, count)),
        cost=random.gamma(3, np.exp(risk)),
        time=np.ceil(random.exponential(20 * np.exp(-risk))),
        died=(random.random(count) < 0.7).astype(int),
    )


ROWS = patients()
POISSON, GAMMA = sm.families.Poisson(), sm.families.Gamma(sm.families.links.Log())
CASES = {
    "linear": ("level ~ {}", lambda f: smf.ols(f"level ~ {f}", ROWS)),
    "logistic": ("ill ~ {}", lambda f: smf.glm(f"ill ~ {f}", ROWS, family=sm.families.Binomial())),
    "poisson": (
        "visits ~ {} + offset(log(years))",
        lambda f: smf.glm(f"visits ~ {f}", ROWS, family=POISSON, exposure=ROWS.years),
    ),
    "poisson, large": ("cells ~ {}", lambda f: smf.glm(f"cells ~ {f}", ROWS, family=POISSON)),
    "cox": (
        "Surv(time, died) ~ {}",
        lambda f: smf.phreg(f"time ~ {f}", ROWS, status="died", strata="site", ties="efron"),
    ),
}


def fit(formula, model=None, rows=ROWS, **more):
    return peer.fit(rows, formula=formula, model=model, site="site", **more)


@pytest.fixture(scope="module")
def by_age():
    return fit("ill ~ age")


@pytest.mark.parametrize("privacy", ["open", "masked"])
@pytest.mark.parametrize("case", CASES)
def test_the_table_the_likelihood_and_the_test_are_those_of_the_pooled_rows(case, privacy):
    (formula, pooled), model, terms = CASES[case], case.split(",")[0], ("age", "arm + age")
    small, large = (fit(formula.format(each), model, privacy=privacy) for each in terms)
    less, more = (pooled(each).fit() for each in terms)
    table, ends = large.to_frame(0.9), np.asarray(more.conf_int(0.1))
    assert table.p_value.to_numpy() == pytest.approx(np.asarray(more.pvalues), rel=0.02, abs=1e-6)
    assert table[["lower", "upper"]].to_numpy() == pytest.approx(ends, rel=1e-4, abs=1e-4)
    if model != "linear":
        assert table.ratio_upper.iloc[-3:].to_numpy() == pytest.approx(np.exp(ends[-3:, 1]), 1e-4)
        assert table.ratio.isna().sum() == (model != "cox")
    assert large.log_likelihood == pytest.approx(more.llf, abs=1e-3)
    assert large.aic == pytest.approx(2 * (len(more.params) - more.llf), abs=1e-3)
    found, gain = large.compare(small), 2 * (more.llf - less.llf)
    expected = more.compare_f_test(less) if model == "linear" else (gain, stats.chi2.sf(gain, 2), 2)
    assert (found.statistic, found.p_value, found.degrees_of_freedom) == pytest.approx(
        expected, 1e-3
    )
    assert found == small.compare(large) and found.added == ("arm=b", "arm=c")


@pytest.mark.parametrize(("target", "family"), [("bursts", POISSON), ("cost", GAMMA)])
def test_under_dispersion_there_is_an_f_test_and_no_aic(target, family):
    model, formulas = type(family).__name__.lower(), (f"{target} ~ age", f"{target} ~ age + arm")
    small, large = (fit(each, model) for each in formulas)
    less, more = (smf.glm(each, ROWS, family=family).fit(scale="X2") for each in formulas)
    statistic, found = (less.deviance - more.deviance) / 2 / more.scale, small.compare(large)
    assert (found.test, large.aic, large.log_likelihood) == ("F", None, None)
    assert found.statistic == pytest.approx(statistic, rel=0.005)
    assert found.p_value == pytest.approx(stats.f.sf(statistic, 2, more.df_resid), rel=0.05)


@pytest.mark.parametrize(
    ("other", "refusal"),
    [
        ({"formula": "ill ~ age + arm", "rows": ROWS[1:]}, "different rows: 900 and 899"),
        ({"formula": "ill ~ age + arm", "rows": ROWS.assign(age=ROWS.age + 1e-4)}, "other values"),
        ({"formula": "ill ~ age + arm", "rows": ROWS.assign(ill=ROWS.died)}, "other values"),
        ({"formula": "ill ~ years + arm"}, "the larger lacks age"),
        ({"formula": "ill ~ age:years + arm"}, "the larger lacks age"),
        ({"formula": "ill ~ age"}, "are the same"),
        ({"formula": "died ~ age + arm"}, "their outcome"),
        ({"formula": "ill ~ age + arm", "model": "linear"}, "their model"),
        ({"formula": "ill ~ age + arm + offset(years)"}, "their offset"),
        ({"formula": "ill ~ age + arm", "half_life": 50}, "half-life"),
    ],
)
def test_results_of_other_rows_or_that_are_not_nested_are_refused(other, refusal, by_age):
    with pytest.raises(peer.BaygoError, match=refusal):
        by_age.compare(fit(**other))


@pytest.mark.parametrize(
    ("small", "large", "degrees"),
    [
        ("age", "ns(age, 3)", 2),
        ("1", "arm", 2),
        ("ill", "C(ill) + age", 1),
        ("arm + age", "age * C(arm, ref='b')", 2),
    ],
)
def test_a_model_is_nested_in_one_that_spells_its_terms_otherwise(small, large, degrees):
    assert fit(f"level ~ {small}").compare(fit(f"level ~ {large}")).degrees_of_freedom == degrees


def test_the_remedy_for_missing_values_gives_the_same_rows():
    rows = ROWS.assign(years=ROWS.years.where(ROWS.index % 9 > 0))
    large = fit("ill ~ age + years", rows=rows)
    assert large.compare(fit("ill ~ age", rows=rows, where="!is.na(years)")).rows == 800


def test_saved_results_are_compared_and_tabulated_as_fresh_ones(tmp_path, monkeypatch):
    small, large = (fit(f"ill ~ {each}", out=tmp_path / each) for each in ("age", "age+arm"))
    folders = [str(tmp_path / each) for each in ("age", "age+arm")]
    printed = json.loads(CliRunner().invoke(baygo, ["compare", *folders, "--json"]).output)
    assert printed["p_value"] == small.compare(large).p_value
    assert "chi-square = " in CliRunner().invoke(baygo, ["compare", *folders]).output
    loaded, saved = (
        peer.load(folders[1]),
        json.loads((tmp_path / "age+arm/result.json").read_text()),
    )
    pd.testing.assert_frame_equal(loaded.to_frame(), large.to_frame())
    written = pd.read_csv(tmp_path / "age+arm/coefficients.csv", index_col="term")
    pd.testing.assert_frame_equal(written, large.to_frame())
    assert (saved["ratio"], saved["aic"]) == ("odds ratio", loaded.aic)
    assert saved["coefficients"]["arm=b"] == large.to_frame().loc["arm=b"].to_dict()
    assert f"{large.to_frame().ratio['arm=b']:.2f}" in repr(loaded)
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert loaded.to_csv() == large.to_csv()
    with pytest.raises(peer.BaygoError, match="needs pandas"):
        loaded.to_frame()


def test_a_description_and_curves_are_tables_too():
    described = peer.describe(ROWS[["age", "arm", "ill"]], by="arm")
    table = pd.read_csv(io.StringIO(described.to_csv())).set_index(["group", "column", "level"])
    ages = ROWS.age[ROWS.arm == "b"]
    found = table.loc[("arm=b", "age", np.nan), ["count", "mean", "q3"]]
    assert list(found) == pytest.approx([len(ages), ages.mean(), ages.quantile(0.75)])
    assert table.share["all", "arm", "c"] == pytest.approx((ROWS.arm == "c").mean())
    curve = fit("Surv(time, died) ~ 1").to_frame().query("events > 0")
    expected = sm.SurvfuncRight(ROWS.time, ROWS.died).surv_prob
    assert curve.survival.to_numpy()[:20] == pytest.approx(expected[:20])


def test_a_table_of_the_users_is_not_overwritten(tmp_path):
    (tmp_path / "coefficients.csv").write_text("mine")
    with pytest.raises(peer.BaygoError, match="would be overwritten"):
        fit("ill ~ age", out=tmp_path)


def test_a_name_that_a_spreadsheet_would_run_stays_text():
    rows = ROWS[["level", "age"]].rename(columns={"age": '=HYPERLINK("x",1)'})
    lines = list(csv.reader(io.StringIO(peer.fit(rows, "level").to_csv())))
    assert lines[2][0] == '\'=HYPERLINK("x",1)' and float(lines[1][1]) < 0
