import numpy as np
import pytest
from scipy import stats

from peer.beliefs.gaussian import Gaussian
from peer.data.rows import Rows
from peer.models.design import Layout
from peer.models.linear import Linear

ONE = Gaussian.from_root(np.array([0.0, 1.0]), np.linalg.cholesky([[1.0, 0.9], [0.9, 1.0]]))
OTHER = Gaussian.from_root(np.array([0.5, 0.0]), np.linalg.cholesky([[2.0, -0.3], [-0.3, 0.7]]))


def density(belief):
    return stats.multivariate_normal(belief.mean, belief.covariance)


def test_kl_is_the_expected_log_ratio():
    draws = density(ONE).rvs(200_000, random_state=0)
    expected = np.mean(density(ONE).logpdf(draws) - density(OTHER).logpdf(draws))
    assert ONE.kl(OTHER) == pytest.approx(expected, rel=0.01)


def test_the_pool_is_the_weighted_product_of_densities():
    points = np.random.default_rng(0).normal(size=(20, 2))
    product = 0.3 * density(ONE).logpdf(points) + 0.7 * density(OTHER).logpdf(points)
    pooled = density(Gaussian.pool([ONE, OTHER], [0.3, 0.7])).logpdf(points)
    assert np.ptp(pooled - product) < 1e-9


def fitted(seed, width, shift):
    random = np.random.default_rng(seed)
    features = {f"x{at}": random.normal(seed, 1, 300).round(3) + shift for at in range(width)}
    rows = Rows(features, random.normal(size=300))
    model = Linear(Layout.of(rows))
    model.add(rows)
    header, values = model.addend({})
    return model.fit({header: values}).belief


@pytest.mark.parametrize("width", [3, 80])
def test_kl_between_sites_does_not_depend_on_where_a_feature_starts(width):
    near, far = (
        fitted(1, width, shift).kl(fitted(2, width, shift).summary()) for shift in (0, 1e9)
    )
    assert far == pytest.approx(near, rel=1e-4)


def test_a_long_summary_carries_variances_alone():
    assert sum(each.size for each in fitted(1, 80, 0).summary().arrays.values()) < 250
