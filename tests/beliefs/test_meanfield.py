"""Mean-field beliefs against scipy, the full Gaussian's formulas and their own dense forms."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from peer.beliefs.meanfield import SKETCH_SIZE, MeanField
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.beliefs.tempered import Blocks, Tempered

SHAPES = st.lists(st.lists(st.integers(1, 7), max_size=4), min_size=1, max_size=5)


def mean_field(size, seed):
    random = np.random.default_rng(seed)
    return MeanField(*np.float32([random.normal(size=size), random.uniform(0.2, 5, size)]))


def normal(belief, at):
    return stats.norm(belief.mean[at], belief.precision[at] ** -0.5)


def tempered(shapes, seed):
    """With the dense Fisher information, of rank one in each block, that its factors stand for."""
    random, blocks = np.random.default_rng(seed), Blocks.of(shapes)
    dense = [np.outer(random.random(rows), random.random(width)) for rows, width in blocks.shapes]
    fisher = np.float32(np.concatenate([each.mean(axis) for each in dense for axis in (1, 0)]))
    displacement = random.normal(size=blocks.size).astype(np.float32)
    belief = Tempered(blocks, 2.0, 50.0, displacement, fisher, random.random(3))
    return belief, np.concatenate([each.ravel() for each in dense])


def test_kl_is_the_integral():
    own, other = mean_field(2, 0), mean_field(2, 1)
    grid = np.linspace(-25, 25, 20_001)
    densities = [(normal(own, at).logpdf(grid), normal(other, at).logpdf(grid)) for at in (0, 1)]
    expected = sum(integrate.simpson(np.exp(p) * (p - q), x=grid) for p, q in densities)
    assert own.kl(other) == pytest.approx(expected, rel=1e-5)


def test_the_pool_is_the_normalised_geometric_mean():
    beliefs, weights = [mean_field(1, seed) for seed in range(3)], [0.5, 0.3, 0.2]
    grid = np.linspace(-15, 15, 3001)
    density = np.exp(np.dot(weights, [normal(each, 0).logpdf(grid) for each in beliefs]))
    density /= integrate.simpson(density, x=grid)
    pooled = normal(MeanField.pool(beliefs, weights), 0)
    np.testing.assert_allclose(pooled.pdf(grid), density, atol=1e-5)


def test_a_sketch_estimates_the_kl_of_the_whole():
    size = 50 * SKETCH_SIZE
    own, other = mean_field(size, 0), mean_field(size, 1)
    estimates = [50 * own.sketch(0, key).kl(other.sketch(0, key)) for key in range(3)]
    assert len(set(estimates)) == 3
    np.testing.assert_allclose(estimates, own.kl(other), rtol=0.15)


@pytest.mark.parametrize("name", ["mean", "precision"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30, 1e30])
def test_numbers_that_would_spread_nan_are_refused(name, value):
    parcel = mean_field(3, 0).pack() | Parcel(arrays={name: np.float32([1, value, 1])})
    with pytest.raises(InvalidParcel, match=name):
        MeanField.unpack(parcel)


@given(SHAPES, st.integers(0, 99))
def test_factors_give_back_a_fisher_information_of_rank_one(shapes, seed):
    belief, dense = tempered(shapes, seed)
    whole = belief.expanded(np.float32(0))
    np.testing.assert_allclose(whole.precision, 2 + 50 * dense, rtol=1e-5)
    np.testing.assert_allclose(belief.sketch(0, 0).kl(whole.sketch(0)), 0, atol=1e-9)


@pytest.mark.parametrize("shapes", [[(3, 4), (3,), ()], [(300, 250), (2, 40_000)]])
@pytest.mark.parametrize("weight", [0.05, 0.5, 1.0])
def test_tempered_means_are_pooled_by_precision(shapes, weight):
    (own, _), (other, _) = tempered(shapes, 0), tempered(shapes, 1)
    dense = [each.expanded(np.float32(0)) for each in (own, other)]
    expected, found = MeanField.pool(dense, [1 - weight, weight]), own.pooled(other, weight)
    np.testing.assert_allclose(found.displacement, expected.mean, atol=1e-5)
    np.testing.assert_allclose(found.statistics, expected.statistics)


def test_pooling_with_an_equal_changes_nothing():
    own, _ = tempered([(5, 6)], 0)
    again = own.pooled(replace(own), 0.3)
    assert np.array_equal(again.displacement, own.displacement) and np.array_equal(
        again.fisher, own.fisher
    )
