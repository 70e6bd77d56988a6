"""Unfamiliar rows are marked and get no confident answer; ordinary ones are left alone."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import peer
from peer.data.rows import Rows
from peer.models.moments import Moments
from peer.models.novelty import Extent

COLUMNS = {
    "lognormal": lambda random, shape: random.lognormal(size=shape),
    "heavy tails": lambda random, shape: random.standard_t(3, shape),
    "mostly zero": lambda random, shape: random.gamma(1, size=shape) * (random.random(shape) < 0.1),
    "a rare code": lambda random, shape: 1.0 + (random.random(shape) < 0.03),
}
FITS = {
    "masked": {"formula": "y ~ x + z + ward", "privacy": "masked"},
    "fading": {"formula": "y ~ x + z + ward", "half_life": 300},
    "sites": {"formula": "y ~ x * ward + z", "site_effects": "random"},
    "spline": {"formula": "y ~ ns(x, 3) + z"},
    "logistic": {"formula": "I(y > 4) ~ x + z + ward", "privacy": "masked"},
    "poisson": {"formula": "visits ~ x + z + ward", "model": "poisson"},
    "gamma": {"formula": "time ~ x + z + ward", "model": "gamma"},
    "cox": {"formula": "Surv(time, event) ~ x + z + ward"},
}


def table(rows, seed):
    random = np.random.default_rng(seed)
    x, z = random.normal(5, 1, rows), random.exponential(size=rows)
    frame = pd.DataFrame({"x": x, "z": z, "y": x - z + random.normal(size=rows)})
    frame["ward"] = random.choice(["a", "b", "rare"], rows, p=[0.6, 0.36, 0.04])
    frame["site"] = random.choice(["north", "south", "east"], rows)
    frame["visits"], frame["time"] = random.poisson(x / 5), random.exponential(x / 5)
    return frame.assign(event=random.integers(2, size=rows))


@pytest.mark.parametrize("width", [1, 2, 10])
@pytest.mark.parametrize("kind", COLUMNS)
def test_few_ordinary_rows_are_marked_whatever_their_tails(kind, width):
    def rows(seed):
        matrix = COLUMNS[kind](np.random.default_rng(seed), (width, 5000))
        return Rows({f"x{at}": each for at, each in enumerate(matrix)}, np.zeros(5000))

    assert np.mean(Extent.of(Moments.of(rows(100)), 5000).novelty(rows(101)) > 1) <= 0.02


@pytest.mark.parametrize("name", FITS)
def test_every_saved_regression_marks_far_rows_and_widens_their_answers(name, tmp_path):
    peer.fit(table(900, 100), site="site", **FITS[name]).save(tmp_path / "out")
    result, new = peer.load(tmp_path / "out"), table(1000, 101)
    assert result.predict(new).columns()["unfamiliar"].mean() <= 0.02
    far = result.predict(new.assign(x=new.x + 12)).columns()
    assert far["unfamiliar"].mean() >= 0.95
    if "class" in far:
        assert np.median(far[list(far)[2]]) < 0.7
    elif name in ("poisson", "gamma", "cox"):
        assert (far["lower"] >= 0).all() and np.median(far["lower"]) == 0
        assert name != "poisson" or (far["upper"] % 1 == 0).all()


def test_novelty_is_leverage_and_scales_the_interval_of_least_squares_only_above_one():
    old, new = table(900, 100), pd.DataFrame({"x": [5.5, 8, 10, 30], "z": [1, 1, 3, 0]})
    answer = peer.fit(old, formula="y ~ x + z").predict(new)
    found, fitted = answer.columns(), smf.ols("y ~ x + z", old).fit()
    expected = fitted.get_prediction(new).summary_frame()
    ratios = (expected.mean_se**2 / fitted.scale - 1 / 900) / found["novelty"]
    np.testing.assert_allclose(ratios, ratios[0], rtol=0.01)
    assert found["unfamiliar"].tolist() == [0, 0, 1, 1] and "2 rows" in answer.notes[-1]
    np.testing.assert_allclose(found["mean"], expected["mean"])
    margin = (expected.obs_ci_upper - expected["mean"]) * np.maximum(found["novelty"], 1)
    np.testing.assert_allclose(found["upper"] - found["mean"], margin)
    np.testing.assert_allclose(found["mean"] - found["lower"], margin)


def test_a_row_is_unfamiliar_if_only_its_combination_is():
    old = table(900, 100).assign(z=lambda frame: frame.x + frame.z / 10)
    new = pd.DataFrame({"x": [4, 4], "z": [4.1, 6]})
    found = peer.fit(old, formula="y ~ x + z").predict(new).columns()
    assert found["unfamiliar"].tolist() == [0, 1]


def test_levels_alone_and_constant_columns_are_no_distance():
    old = table(900, 100).assign(x=0.1)
    for formula in ("y ~ ward", "y ~ ward + x"):
        assert (peer.fit(old, formula=formula).predict(old).columns()["novelty"] == 0).all()
