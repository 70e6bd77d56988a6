"""Least squares: normal noise, whose variance is the dispersion."""

from __future__ import annotations

import numpy as np

from peer.data.rows import Rows
from peer.models.coefficients import Coefficients
from peer.models.likelihoods.base import Dispersion, Likelihood
from peer.models.posterior import Estimate, Numbers, Prediction


class Normal(Likelihood):
    name = "linear"
    # The most that the loss can curve along a predictor.
    curvature_bound = 1.0

    def start(self, mean: float) -> float:
        return mean

    def mean(self, predictors: np.ndarray) -> np.ndarray:
        return predictors

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return np.ones_like(mean)

    def log_likelihood(
        self, response: np.ndarray, predictors: np.ndarray, mean: np.ndarray
    ) -> np.ndarray:
        return -self.chi_square(response, mean) / 2

    def dispersion(self, chi_square: float, degrees_of_freedom: float) -> Dispersion:
        """Under the reference prior, 1 / variance."""
        return Dispersion(chi_square / degrees_of_freedom, degrees_of_freedom)

    def predict(
        self, coefficients: Coefficients, rows: Rows, dispersion: Dispersion, level: float
    ) -> Prediction:
        mean, variance = coefficients.predictor(rows)
        scale = np.sqrt(variance + dispersion.value)
        unit = Estimate(0, 1, dispersion.degrees_of_freedom)
        margin = scale * unit.interval(level)[1]
        return Numbers(mean, scale * unit.sd, mean - margin, mean + margin)

    def plug_in(self, predictors: np.ndarray) -> Prediction:
        """The prediction of a point estimate, which has no interval."""
        return Numbers.bare(predictors[0])
