"""Dispersion, and that a family is all that a new regression needs."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import peer
from peer.data.rows import Rows
from peer.models.design import Layout
from peer.models.generalised.model import Generalised
from peer.models.likelihoods.base import LogLink
from tests.regressions import assert_matches, design, reference, table


def overdispersed(rows, seed):
    random = np.random.default_rng(seed)
    u = random.normal(size=rows)
    # A negative binomial whose variance is 6 times its mean.
    return pd.DataFrame({"u": u, "y": random.poisson(random.gamma(np.exp(3 + 0.3 * u) / 5, 5))})


def test_overdispersion_widens_intervals_and_predictions(tmp_path):
    frame, new = overdispersed(900, 0), overdispersed(4000, 1)
    peer.fit(frame, "y", model="poisson", agents=3).save(tmp_path / "saved.safetensors")
    result = peer.load(tmp_path / "saved.safetensors")

    expected = sm.GLM(frame.y, design(frame), sm.families.Poisson()).fit(scale="X2")
    assert_matches(
        result.estimates, {n: (expected.params[n], expected.bse[n]) for n in design(frame)}
    )
    found = result.predict(new, 0.9).prediction
    assert np.mean((found.lower <= new.y) & (new.y <= found.upper)) == pytest.approx(0.91, abs=0.02)
    assert np.std((new.y - found.mean) / found.sd) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("rows", [25, 2000])
def test_poisson_counts_keep_the_poisson_errors(rows):
    frame = table("poisson", rows, seed=3, strength=0.3, base=1)
    assert_matches(peer.fit(frame, "y", model="poisson", min_rows=1).estimates, reference(frame))


class InverseGaussian(LogLink):
    name, canonical = "inverse Gaussian", False

    def variance(self, mean):
        return mean**3

    def log_likelihood(self, response, predictors, mean):
        return (1 / mean - response / mean**2 / 2).sum(axis=-2)

    def predict(self, coefficients, rows, dispersion, level):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore:::statsmodels")
@pytest.mark.parametrize("shape", [4, 4000])
def test_a_family_with_a_dispersion_and_a_link_that_is_not_canonical(shape):
    random = np.random.default_rng(0)
    u = np.sort(random.normal(size=300))
    y = random.wald(np.exp(0.3 * u), shape)
    models, addends = [], {}
    for part in np.split(np.arange(300), 3):
        models.append(Generalised(Layout.of(Rows({"u": u})), InverseGaussian()))
        models[-1].add(Rows({"u": u[part]}, y[part]))

    def totals(but=None):
        parts = [each for site, each in addends.items() if site != but]
        return {h: sum((v for _, v in parts[1:]), first) for h, first in parts[:1]}

    for site in [0, 1, 2] * 10:
        if site not in addends or models[site].is_stale(models[site].fit(totals())):
            addends[site] = models[site].addend(totals(but=site))

    family = sm.families.InverseGaussian(sm.families.links.Log())
    expected = sm.GLM(y, sm.add_constant(u), family).fit(tol=1e-12)
    pairs = zip(expected.params, expected.bse, strict=True)
    found = models[0].fit(totals()).posterior.estimates()
    assert_matches(found, dict(zip(("intercept", "u"), pairs, strict=True)))
