"""Gamma regression with a log link, for positive amounts whose spread grows with their mean."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from peer.data.rows import Column, Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.coefficients import Coefficients
from peer.models.design import weights_of
from peer.models.glm import GeneralisedLinearModel
from peer.models.likelihoods.base import Dispersion, LogLink
from peer.models.posterior import Numbers

# The prior is weighed at a dispersion of 1, where it would count against far smaller weights.
_LEAST_MEAN_WEIGHT = 0.01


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
        low, high = (mean * spread * gammaincinv(1 / spread, (1 + p) / 2) for p in (-level, level))
        return Numbers(mean, mean * np.sqrt(spread), low, high, support="positive")


class GammaRegression(GeneralisedLinearModel):
    family = Gamma

    def schema_for(self, schema: Schema, batches: Sequence[Rows]) -> Schema:
        means = [weights_of(rows).mean() for rows in batches if len(rows)]
        if max(means, default=1) < _LEAST_MEAN_WEIGHT:
            raise BaygoError(
                f"a gamma model's weights must average at least {_LEAST_MEAN_WEIGHT:g}. Only their "
                f"ratios matter: give --row-weights '{1 / max(means):.0e} * ({schema.row_weights})'"
            )
        return super().schema_for(schema, batches)
