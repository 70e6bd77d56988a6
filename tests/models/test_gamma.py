import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import peer
from tests.separate import separately

FAMILY = sm.families.Gamma(sm.families.links.Log())


def costs(count, shape, seed, scale=1.0):
    random = np.random.default_rng(seed)
    age, ward = random.normal(50, 10, count), random.choice(["a", "b", "c"], count)
    mean = scale * np.exp(0.02 * age + 0.5 * (ward == "c"))
    return pd.DataFrame({"age": age, "ward": ward, "y": random.gamma(shape, mean / shape)})


def assert_as_statsmodels(result, rows):
    expected = smf.glm("y ~ ward + age", rows, family=FAMILY).fit(tol=1e-12)
    terms = ("intercept", "ward=b", "ward=c", "age")
    for term, mean, error in zip(terms, expected.params, expected.bse, strict=True):
        assert abs(result.estimates[term].mean - mean) < 0.01 * error
        assert result.estimates[term].sd == pytest.approx(error, rel=0.01)


@pytest.mark.parametrize(("shape", "scale"), [(0.5, 1), (5, 1e6), (200, 1e-6)])
def test_it_equals_statsmodels_on_the_pooled_rows(shape, scale):
    rows = costs(900, shape, 0, scale)
    assert_as_statsmodels(peer.fit(rows, "y", model="gamma", agents=4, graph="ring"), rows)


def test_separate_agents_have_the_same(tmp_path):
    sites = {name: costs(200, 3, seed) for seed, name in enumerate("abc")}
    for name, rows in sites.items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    files = {name: tmp_path / f"{name}.csv" for name in sites}
    for result in separately(files, model="gamma"):
        assert_as_statsmodels(result, pd.concat(sites.values()))


def test_a_saved_result_has_intervals_that_hold_their_level(tmp_path):
    peer.fit(costs(3000, 2, 0), "y", model="gamma", agents=3, out=tmp_path / "out")
    new = costs(5000, 2, 1)
    found = peer.load(tmp_path / "out").predict(new, level=0.9).columns()
    assert np.mean(new.y < found["lower"]) == pytest.approx(0.05, abs=0.012)
    assert np.mean(new.y > found["upper"]) == pytest.approx(0.05, abs=0.012)


def test_a_zero_is_refused():
    with pytest.raises(peer.BaygoError, match="needs values above 0, but y holds 0"):
        peer.fit(costs(50, 2, 0).assign(y=np.arange(50.0)), "y", model="gamma")
