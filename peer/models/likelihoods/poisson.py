"""Counts with a log link: Poisson, or quasi-Poisson where they are clearly overdispersed."""

from __future__ import annotations

from math import lgamma, log
from statistics import NormalDist

import numpy as np

from peer.data.rows import Column, Rows
from peer.errors import BaygoError
from peer.models.coefficients import Coefficients
from peer.models.glm import GeneralisedLinearModel
from peer.models.likelihoods.base import Dispersion, LogLink
from peer.models.posterior import Numbers, Prediction

# A dispersion up to this widens intervals by under a tenth, and is not allowed for.
_NEGLIGIBLE_DISPERSION = 1.2
# Pearson's estimate must pass that by this many of its standard errors.
_STANDARD_ERRORS = 4
# Above this mean, a count is as good as continuous.
_LARGE_COUNT = 1e6
# The log-probability of a count at a mean equal to it. Larger counts use Stirling's series.
_AT_OWN_MEAN = np.array([y * log(y or 1) - y - lgamma(y + 1) for y in range(1000)])


class Poisson(LogLink):
    name, ratio = "poisson", "rate ratio"
    coverage_note = "Intervals of small counts hold more than their level, since they end on one."

    def check_target(self, target: Column, name: str) -> None:
        super().check_target(target, name)
        counts = np.asarray(target)
        if len(odd := counts[(counts < 0) | (counts % 1 != 0)]):
            raise BaygoError(f"a poisson model needs counts, but {name} holds {odd[0]:g}")

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def log_likelihood(
        self, response: np.ndarray, predictors: np.ndarray, mean: np.ndarray
    ) -> np.ndarray:
        return np.asarray((response * predictors - mean).sum(axis=-2))

    def saturated(self, target: Column) -> tuple[np.ndarray, np.ndarray]:
        counts, last = np.asarray(target), len(_AT_OWN_MEAN) - 1
        logs = np.log(at_least_one := np.maximum(counts, 1))
        series = -(np.log(2 * np.pi) + logs + 1 / (6 * at_least_one)) / 2
        listed = _AT_OWN_MEAN[np.minimum(counts, last).astype(int)]
        return counts * (logs - 1), np.where(counts > last, series, listed)

    def dispersion(self, chi_square: float, degrees_of_freedom: float) -> Dispersion:
        if degrees_of_freedom <= 0:
            return Dispersion()
        bound = _NEGLIGIBLE_DISPERSION + _STANDARD_ERRORS * (2 / degrees_of_freedom) ** 0.5
        estimate = chi_square / degrees_of_freedom
        return Dispersion(estimate if estimate > bound else 1.0)

    def notes(self, dispersion: Dispersion) -> tuple[str, ...]:
        note = (
            f"the counts vary {dispersion.value:.1f} times more than a Poisson model allows, so "
            f"intervals are widened {dispersion.value**0.5:.1f} times (quasi-Poisson)"
        )
        return (note,) if dispersion.value > 1 else ()

    def predict(
        self, coefficients: Coefficients, rows: Rows, dispersion: Dispersion, level: float
    ) -> Prediction:
        """The interval is that of the negative binomial with the predictive's two moments."""
        from scipy.special import gammaincinv
        from scipy.stats import nbinom

        log_rate, variance = coefficients.predictor(rows)
        mean = np.exp((log_rate + variance / 2).clip(-200, 200))
        uncertainty = np.expm1(np.minimum(variance, 200))
        total = dispersion.value * mean + mean**2 * uncertainty
        # Beyond these bounds the shape makes no difference, and the quantiles lose their accuracy.
        small, large = mean.clip(1e-6, _LARGE_COUNT), np.maximum(mean, _LARGE_COUNT)
        excess = np.minimum(uncertainty, 100)
        shape = 1 / np.maximum(excess + (dispersion.value - 1) / small, 1e-8 / small)
        large_shape = 1 / (excess + dispersion.value / large)

        def quantile(share: float) -> tuple[np.ndarray, np.ndarray]:
            """Of the count, and of its rate alone, whose long tail two moments do not capture."""
            count = np.where(
                mean > _LARGE_COUNT,
                np.round(gammaincinv(large_shape, share) * large / large_shape),
                nbinom.ppf(share, shape, shape / (shape + small)),
            )
            rate = log_rate + NormalDist().inv_cdf(share) * np.sqrt(variance)
            return count, np.exp(np.minimum(rate, 200))

        (lower, low_rate), (upper, high_rate) = quantile((1 - level) / 2), quantile((1 + level) / 2)
        lower, upper = np.minimum(lower, np.ceil(low_rate)), np.maximum(upper, np.floor(high_rate))
        return Numbers(mean, np.sqrt(total), lower, upper, support="counts")


class PoissonRegression(GeneralisedLinearModel):
    family = Poisson
