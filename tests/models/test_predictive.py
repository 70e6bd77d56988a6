"""Predictions against direct integration, and where a Gaussian posterior would mislead."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import peer
from tests.regressions import design, table, unwidened


def predictors(result, frame):
    belief, matrix = result.saved.posterior.coefficients.in_own_units(), design(frame).to_numpy()
    return matrix @ belief.mean, np.sqrt(np.diag(matrix @ belief.covariance @ matrix.T))


def far_rows(*distances):
    return pd.DataFrame({"u": distances, "v": 1.0, "kind": np.resize(list("abc"), len(distances))})


def test_two_classes_are_averaged_over_the_posterior_near_and_far():
    result, new = peer.fit(table("binary", 80, 1, 0.3), "y"), far_rows(0, 1, -3, 5, 30, -1000)
    found = unwidened(result.predict(new).prediction)[:, 1]
    for probability, mean, sd in zip(found, *predictors(result, new), strict=True):
        expected, _ = integrate.quad(
            lambda z, mean=mean, sd=sd: special.expit(mean + sd * z) * stats.norm.pdf(z),
            *(-9, 9),
            points=[np.clip(-mean / sd, -8, 8)],
        )
        assert probability == pytest.approx(expected, abs=1e-6)


def test_several_classes_are_averaged_over_the_posterior():
    result, new = peer.fit(table("multinomial", 150, 2, 0.3), "y"), far_rows(0, 2, -8)
    belief = result.saved.posterior.coefficients.in_own_units()
    draws = np.random.default_rng(0).multivariate_normal(belief.mean, belief.covariance, 40_000)
    logits = draws.reshape(len(draws), 3, -1) @ design(new).to_numpy().T
    expected = special.softmax(np.pad(logits, [(0, 0), (1, 0), (0, 0)]), axis=1).mean(axis=0).T
    assert unwidened(result.predict(new).prediction) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("base", [0, 4, 20])
def test_intervals_of_counts_are_those_of_draws(base):
    result = peer.fit(table("poisson", 60, 3, 0.2, base), "y", model="poisson")
    new, random = far_rows(0, 2, 5), np.random.default_rng(0)
    counts = random.poisson(np.exp(random.normal(*predictors(result, new), (100_000, 3))))
    found = result.predict(new, 0.9).prediction
    assert found.sd == pytest.approx(counts.std(axis=0), rel=0.05)
    for end, share in ((found.lower, 0.05), (found.upper, 0.95)):
        assert (abs(end - np.quantile(counts, share, axis=0)) <= 1 + 0.1 * found.sd).all()


def test_a_far_row_gets_a_wide_interval_and_not_an_empty_one():
    result = peer.fit(table("poisson", 30, 4, 0.05), "y", model="poisson")
    new = far_rows(40, -40, 1e6)
    mean, sd = predictors(result, new)
    upper = result.predict(new).prediction.upper
    assert (sd > 4).all()
    assert (np.log1p(upper) >= np.minimum(mean + 1.9 * sd, 100)).all()


@pytest.mark.parametrize("model", ["binary", "multinomial", "poisson"])
def test_a_level_that_has_only_had_one_outcome_predicts_it(model, tmp_path):
    frame = table(model, 300, 5, 0.3)
    frame.loc[frame.kind == "c", "y"] = 0 if model == "poisson" else "c0"
    peer.fit(frame, "y", agents=3).save(tmp_path / "saved.safetensors")
    found = peer.load(tmp_path / "saved.safetensors").predict(far_rows(0, 0, 0)).columns()
    if model == "poisson":
        assert found["mean"][2] < 0.01 and found["upper"][2] == 0 and found["mean"][0] > 0.3
    else:
        assert found["p(c0)"][2] > 0.99 and found["p(c0)"][0] < 0.9


def test_one_class_in_all_is_told_and_predicted():
    result = peer.fit(table("binary", 40, 6).assign(y="well"), "y", agents=2)
    assert any("every row has the class well" in note for note in result.notes)
    assert (result.predict(far_rows(0, 1, -1)).columns()["p(well)"] > 0.99).all()
