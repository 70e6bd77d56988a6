"""Nearly collinear designs give what a well-conditioned form of the same model gives."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from peer.data.rows import Rows
from peer.models.design import Layout
from peer.models.linear import Linear
from tests.problems import simulate
from tests.regressions import assert_matches, share, table

FAMILIES = {
    "linear": sm.families.Gaussian(),
    "logistic": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
}


def drawn(model, predictor, random):
    if model == "logistic":
        return (predictor + random.logistic(size=len(predictor)) > 0).astype(int)
    if model == "poisson":
        return random.poisson(np.exp(predictor))
    return predictor + 0.3 * random.normal(size=len(predictor))


def designs(name, random):
    """The awkward columns, and plain ones with the same span and the same last coefficient."""
    if name == "timestamps":
        start, duration = random.integers(0, 10**8, 600), random.integers(0, 4, 600)
        awkward = {"u": 1.7e12 + 1000 * start, "last": 1.7e12 + 1000 * start + 1000 * duration}
        return awkward, [start / 1e8, 1000.0 * duration]
    year = random.integers(name, 2024, 600).astype(float)
    return {"u": year, "square": year**2, "last": year**3}, [(year - 2019) ** k for k in (1, 2, 3)]


def rows_of(frame):
    return Rows(
        {name: frame[name].to_numpy() for name in frame.columns if name != "y"}, frame.y.to_numpy()
    )


@pytest.mark.parametrize("split", ["iid", "by feature"])
@pytest.mark.parametrize("design", [2016, 2010, "timestamps"])
@pytest.mark.parametrize("model", FAMILIES)
def test_estimates_and_predictions_are_those_of_the_plain_design(model, design, split):
    random = np.random.default_rng(0)
    awkward, plain = designs(design, random)
    target = drawn(model, 0.5 - 0.4 * plain[-1] / plain[-1].std(), random)
    frame = pd.DataFrame({**awkward, "y": target})
    # In two of these cases the sites differ by chance, at p = 0.005 and 0.01.
    outcome = simulate(share(frame, split, 4), model=model, graph="line", site_effects="none")
    expected = sm.GLM(target, sm.add_constant(np.column_stack(plain)), FAMILIES[model]).fit()

    assert outcome.complete and not any("left out" in n or "separates" in n for n in outcome.notes)
    posterior, tolerance = outcome.agents["s0"].posterior, 1e-5 if model == "linear" else 1e-2
    found, error = posterior.estimates()["last"], expected.bse[-1]
    assert found.mean == pytest.approx(expected.params[-1], abs=tolerance * error)
    assert found.scale == pytest.approx(error, rel=tolerance)
    mean, variance = posterior.coefficients.predictor(rows_of(frame))
    predicted = expected.get_prediction(which="linear")
    assert (abs(mean - predicted.predicted) < 2 * tolerance * predicted.se).all()
    np.testing.assert_allclose(np.sqrt(variance), predicted.se, rtol=tolerance)


def test_noise_of_a_billionth_of_the_signal():
    random = np.random.default_rng(1)
    frame = pd.DataFrame({"u": random.normal(size=300), "kind": random.choice(list("abc"), 300)})
    noise = 1e-9 * random.normal(size=300)
    frame["y"] = 3 + 2 * frame.u + (frame.kind == "b") + noise
    found = simulate(share(frame, "by level", 5)).agents["s0"].posterior.estimates()["u"]

    matrix = np.column_stack([frame.u, pd.get_dummies(frame.kind, dtype=float)])
    expected = sm.OLS(noise, matrix).fit()
    assert found.mean - 2 == pytest.approx(expected.params[0], abs=1e-3 * expected.bse[0])
    assert found.scale == pytest.approx(expected.bse[0], rel=1e-4)


@pytest.mark.parametrize("model", FAMILIES)
def test_true_collinearity_is_named_beside_near_collinearity(model):
    random = np.random.default_rng(2)
    awkward, plain = designs(2016, random)
    frame = pd.DataFrame({**awkward, "age": 2024 - awkward["u"], "cube": plain[-1]})
    frame["y"] = drawn(model, 0.1 * plain[0], random)
    outcome = simulate(share(frame, "by feature", 4), model=model)
    assert [note.split()[0] for note in outcome.notes if "collinear" in note] == ["age", "cube"]


def test_kl_does_not_depend_on_the_form_of_the_design():
    def beliefs(seed):
        random = np.random.default_rng(seed)
        awkward, plain = designs(2016, random)
        target = drawn("linear", 0.1 * plain[0], random)
        for columns in (awkward.values(), plain):
            rows = Rows(dict(zip("abc", columns, strict=True)), target)
            model = Linear(Layout.of(rows))
            model.add(rows)
            yield model.fit(dict([model.addend({})])).belief

    awkward, plain = (a.kl(b.summary()) for a, b in zip(beliefs(3), beliefs(4), strict=True))
    assert awkward == pytest.approx(plain, rel=1e-5)


def test_near_collinearity_where_a_site_is_certain_of_a_class():
    frame = table("multinomial", 150, seed=975071, strength=10)
    gap = np.random.default_rng(0).normal(size=150)
    expected = simulate({"all": frame.assign(w=gap)}).agents["all"].posterior.estimates()
    outcome = simulate(share(frame.assign(w=frame.u + 1e3 + 1e-6 * gap), "opposed", 3), rounds=100)
    found = outcome.agents["s0"].posterior.estimates()
    assert outcome.complete
    for name in ("c1: v", "c2: v", "c3: v"):
        assert_matches({name: found[name]}, {name: (expected[name].mean, expected[name].sd)})
