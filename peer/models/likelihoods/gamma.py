"""Gamma regression with a log link, for positive amounts whose spread grows with their mean."""

from __future__ import annotations

import numpy as np

from peer.data.rows import Column, Rows
from peer.errors import BaygoError
from peer.models.coefficients import Coefficients
from peer.models.glm import GeneralisedLinearModel
from peer.models.likelihoods.base import Dispersion, LogLink
from peer.models.posterior import Numbers


class Gamma(LogLink):
    name, canonical, ratio = "gamma", False, "ratio of means"

    def check_target(self, target: Column, name: str) -> None:
        super().check_target(target, name)
        if (least := np.asarray(target).min(initial=1)) <= 0:
            raise BaygoError(f"a gamma model needs values above 0, but {name} holds {least:g}")

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return mean**2

    def log_likelihood(
        self, response: np.ndarray, predictors: np.ndarray, mean: np.ndarray
    ) -> np.ndarray:
        return np.asarray(-(response / mean + predictors).sum(axis=-2))

    def saturated(self, target: Column) -> tuple[np.ndarray, np.ndarray]:
        return (kernel := -1 - np.log(np.asarray(target))), kernel

    def predict(
        self, coefficients: Coefficients, rows: Rows, dispersion: Dispersion, level: float
    ) -> Numbers:
        """The interval is that of the gamma distribution with the predictive's two moments."""
        from scipy.special import gammaincinv

        log_mean, variance = coefficients.predictor(rows)
        mean = self.mean(log_mean + variance / 2)
        # The squared coefficient of variation of a log-normal mean times gamma noise.
        spread = np.expm1(np.minimum(variance, 100) + np.log1p(dispersion.value))
        ends = (mean * spread * gammaincinv(1 / spread, (1 + p) / 2) for p in (-level, level))
        return Numbers(mean, mean * np.sqrt(spread), *ends)


class GammaRegression(GeneralisedLinearModel):
    family = Gamma
