"""Sums and products in higher precision, against exact fractions."""

from fractions import Fraction

import numpy as np
import pytest

from peer.totals.cross_products import CrossProducts, collinear
from peer.totals.double_double import DoubleDouble, gram
from peer.totals.records import to_record, total_of

fractions = np.vectorize(Fraction, otypes=[object])


def exact(numbers):
    return fractions(numbers.high) + fractions(numbers.low)


def drawn(random, shape):
    high = random.normal(size=shape) * 10.0 ** random.integers(-3, 4, shape)
    return DoubleDouble(high, high * random.uniform(-5e-17, 5e-17, shape))


def assert_close(found, expected, size):
    assert (np.abs((exact(found) - expected).astype(float)) <= 1e-31 * size).all()


@pytest.mark.parametrize("sites", [1, 2, 1000])
def test_a_total_has_thirty_digits(sites):
    addends = drawn(np.random.default_rng(sites), (sites, 4))
    records = np.array([to_record(addends[site]) for site in range(sites)])
    assert_close(total_of(records), exact(addends).sum(axis=0), np.abs(addends.high).sum(axis=0))


@pytest.mark.parametrize("rows", [3, 1000])
def test_products_have_thirty_digits(rows):
    random = np.random.default_rng(rows)
    numbers, matrix = drawn(random, (rows, 3)), random.uniform(1, 2, (rows, 2))
    assert_close(numbers * matrix[:, :1], exact(numbers) * fractions(matrix[:, :1]), 1e4)
    found = numbers.premultiplied(matrix, np.ones(rows))
    assert_close(found, fractions(matrix).T @ exact(numbers), matrix.T @ np.abs(numbers.high))
    assert_close(gram(matrix), fractions(matrix).T @ fractions(matrix), 4 * rows)


def pooled(parts, columns):
    records = np.array([to_record(each.folded()) for each in parts])
    return CrossProducts.unfolded(total_of(records), columns)


def of(rows):
    return CrossProducts.of([(rows, np.ones(len(rows)))])


def test_means_and_variances_of_separate_columns_pool_far_from_the_origin():
    rows = np.random.default_rng(0).normal(size=(90, 4)).round(2) * [1, 1, 0, 1e-6]
    rows += [0, 1.7e9, 0.1, 1]
    parts = [
        CrossProducts.from_moments(len(s), s.mean(0)[:, None], len(s) * s.var(0)[:, None, None])
        for s in np.split(rows, [1, 40])
    ]
    whole = CrossProducts(parts[0].matrix + parts[1].matrix + parts[2].matrix)
    assert whole.weight == 90 and whole.varies[:, 0].tolist() == [True, True, False, True]
    np.testing.assert_allclose(whole.mean[:, 0], rows.mean(axis=0), rtol=1e-14)
    np.testing.assert_allclose(whole.scatter[:, 0, 0] / 90, rows.var(axis=0), 1e-6, 1e-30)


@pytest.mark.parametrize("seed", range(5))
def test_the_factor_of_a_total_is_the_qr_factor_of_the_pooled_rows(seed):
    random = np.random.default_rng(seed)
    year = np.sort(random.integers(2016, 2024, 300)).astype(float)
    other, noise = random.normal(size=(2, 300))
    rows = np.column_stack([year, year**2, year**3, other, other + 1e-10 * noise])
    whole = pooled(map(of, np.split(rows, [2, 50, 200])), 5)
    found = np.linalg.qr(whole.factor(np.arange(5)), mode="r").diagonal()

    t = year - 2020
    plain = np.column_stack([t**0, t, t**2, t**3, other, rows[:, 4] - other])
    np.testing.assert_allclose(abs(found), abs(np.linalg.qr(plain, mode="r").diagonal()), 1e-5)


@pytest.mark.parametrize("sites", [1, 2, 7, 30, 150])
def test_only_what_is_collinear_but_for_rounding_is_found(sites):
    random = np.random.default_rng(sites)
    start, duration, x, z = random.uniform(0, 60, (4, 300))
    start += 1.7e9
    written = np.array([float(f"{each:.15g}") for each in x / 3 + 7])
    rows = np.column_stack([start, start + duration, duration, x, written, x + 1e-9 * z, z**2])
    whole = pooled(map(of, np.array_split(rows, sites)), 7)
    found = collinear(whole.factor(np.arange(7))[:, 1:], whole.rounding)
    assert np.flatnonzero(found).tolist() == [2, 4]
