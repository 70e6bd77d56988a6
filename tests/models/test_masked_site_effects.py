"""What the stages of site effects show a member, and what their noise costs."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from peer.models.site_effects.stages import _Stages
from peer.models.site_effects.sums import SiteMeans, Sums
from tests.models.staged_sites import fitter
from tests.models.test_site_effects import FORMULAS, confounded, outcome
from tests.survival import simulation

TERMS = ["a", "b", "c"]


def table(model, sizes, intercepts, seed=0):
    random, site = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    frame = pd.DataFrame(random.normal(size=(len(site), 3)), columns=TERMS)
    y = outcome(model, 0.5 * frame.a.to_numpy() + np.array(intercepts)[site], random)
    return frame.assign(site=[f"s{each}" for each in site], y=y)


def run(frame, model, **options):
    keys = {"target": "y", "model": model, "privacy": "masked", "min_rows": 3, **options}
    result = simulation(frame, **keys).run()
    assert result.complete and result.rows_used == len(frame), result.shortfall()
    return result


@pytest.fixture
def seen(monkeypatch):
    """By site: the state before each of these stages, the frame, and the site's own addend."""
    stages, addend = {}, _Stages.addend

    def noting(self, state):
        own = addend(self, state)
        if "sites.kind" in state.facts:
            stages.setdefault(self.site.name, []).append((state, self._fitted(state)[1], own.high))
        return own

    monkeypatch.setattr(_Stages, "addend", noting)
    return stages


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_like_sites_sum_a_few_numbers_and_small_ones_count_in_the_pooled_fit(model, seen):
    frame = table(model, [200, 200, 9, 2, 1], [0] * 5)
    found = run(frame, model).agents["s4"].posterior.estimates()["a"]
    expected = FORMULAS[model]("y ~ a + b + c", frame).fit(disp=False)
    assert found.mean == pytest.approx(expected.params["a"], abs=0.01 * expected.bse["a"])
    assert [len(own) for *_, own in seen["s0"]] == [8]


@pytest.mark.parametrize("min_rows", [1, 3])
def test_a_site_of_one_row_from_the_products_of_the_sites_means(min_rows, seen):
    """Less the member's own, they are of two points. Those lie on a line through their mean."""
    errors = []
    for seed in range(3):
        seen.clear()
        frame = table("linear", [150, 150, 1], [-1, 1, 0], seed)
        run(frame, "linear", min_rows=min_rows)
        (_, whitening, own), (state, *_) = seen["s0"][1:3]
        mine = Sums.unflat(np.r_[own[1:31], np.zeros(50)], 4).between[0]
        rest = Sums.unflat(state.arrays["sites.sums"], 4).between[0] - mine
        both = SiteMeans.of_gram(whitening, rest)
        _, vectors = np.linalg.eigh((rest - both.weighted(both.weights))[:-1, :-1])
        coefficients = whitening.pooled.coefficients
        back = np.linalg.inv(whitening.root)[:, 1:]
        centre = both.means[0, :-1] @ back + coefficients.design.centre
        line, row = vectors[:, -1] @ back, frame[TERMS].iloc[-1].to_numpy() - centre
        # The sine of the angle between that line and the row.
        errors.append(
            np.linalg.norm(row - line * (row @ line) / (line @ line)) / np.linalg.norm(row)
        )
    assert max(errors) < 1e-6 if min_rows == 1 else np.median(errors) > 0.3


@pytest.mark.parametrize("min_rows", [1, 3])
def test_a_single_event_from_the_clustered_errors(min_rows, seen):
    """A site's score is its event's row, less what the fit expects of rows like the rest."""
    frame = table("logistic", [300, 300, 40], [-3, -3, -30], seed=4)
    frame.loc[639, "y"] = 1
    run(frame, "logistic", min_rows=min_rows, site_effects="none", cluster_errors=True)
    _, whitening, own = seen["s2"][-1]
    values, vectors = np.linalg.eigh(own[1:].reshape(8, 8)[:4, :4])
    score = values[-1] ** 0.5 * vectors[:, -1] @ np.linalg.inv(whitening.root)
    coefficients = whitening.pooled.coefficients
    matrix = np.column_stack([np.ones(40), frame[TERMS][600:] - coefficients.design.centre])
    expected = expit(matrix @ coefficients.belief.mean) @ matrix
    error = min(np.linalg.norm(sign * score + expected - matrix[-1]) for sign in (1, -1))
    assert error < 1e-3 if min_rows == 1 else error > 1


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_sites_that_differ_get_their_intercepts_beside_small_ones(model):
    frame = confounded(model, seed=1)
    frame.loc[:11, "site"] = ["one"] + ["two"] * 2 + ["nine"] * 9
    expected = FORMULAS[model]("y ~ site + x", frame[3:]).fit(disp=False)
    found = run(frame, model).agents["one"].posterior.estimates()["x"]
    assert found.mean == pytest.approx(expected.params["x"], abs=0.3 * expected.bse["x"])
    assert found.scale == pytest.approx(expected.bse["x"], rel=0.05)


def small_sites(model, seed, sites=40):
    random = np.random.default_rng(seed)
    return table(model, random.integers(2, 15, sites), random.normal(-0.5, 0.8, sites), seed)


def test_the_intervals_hold_the_noise_and_the_notes_say_so():
    """Other secrets give other noise. With so few rows the intervals gain more than enough."""
    fit = fitter(
        table("linear", [30, 30, 8, 2], [-1, 1, 0, 0]), model="linear", site_effects="fixed"
    )
    exact, noisy = fit(1), [fit(3, str(secret)) for secret in range(15)]
    assert "not exact" not in str(exact.notes) and "not exact" in str(noisy[0].notes)
    before, after = exact.posterior.estimates(), [each.posterior.estimates() for each in noisy]
    moved, gained = np.mean(
        [
            [
                ((e[n].mean - before[n].mean) / before[n].scale) ** 2,
                (e[n].scale / before[n].scale) ** 2 - 1,
            ]
            for e in after
            for n in TERMS
        ],
        axis=0,
    )
    assert 0.1 < moved < gained < 2.5 * moved


def test_many_small_sites_keep_their_intercept():
    fit = fitter(small_sites("logistic", 100, sites=20), model="logistic", site_effects="random")
    exact = fit(1).posterior.estimates()["intercept"]
    moves = [fit(3, key).posterior.estimates()["intercept"].mean - exact.mean for key in "ab"]
    assert np.abs(moves).max() < 0.7 * exact.scale
