"""Predictions of logistic and Poisson regression, averaged over the coefficients' Gaussian."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.models.coefficients import Coefficients
from peer.models.design import blocks
from peer.models.likelihoods import class_probabilities
from peer.models.posterior import Classes, Estimate, Numbers, Prediction
from peer.seeds import generator

_QUADRATURE_NODES = 32
_DRAW_PAIRS = 128


@dataclass(frozen=True)
class GeneralisedPosterior:
    """No `classes` means Poisson. The first class is the reference."""

    coefficients: Coefficients
    classes: tuple[str, ...]

    def estimates(self) -> dict[str, Estimate]:
        return self.coefficients.estimates()

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        if not self.classes:
            return self._counts(rows, level)
        average = self._by_quadrature if len(self.classes) == 2 else self._by_draws
        probabilities = np.empty((len(rows), len(self.classes)))
        for block in blocks(len(rows), _QUADRATURE_NODES * len(self.classes)):
            probabilities[block] = average(rows[block])
        return Classes(self.classes, probabilities)

    def _by_quadrature(self, rows: Rows) -> np.ndarray:
        nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODES)
        mean, variance = self.coefficients.predictor(rows)
        predictors = mean[:, None] + np.sqrt(variance)[:, None] * nodes
        second = (1 + np.tanh(predictors / 2)) @ weights / (2 * weights.sum())
        return np.column_stack([1 - second, second]).clip(0, 1)

    def _by_draws(self, rows: Rows) -> np.ndarray:
        belief, matrix = self.coefficients.belief, self.coefficients.design.matrix(rows)
        offsets = generator(0, "draws").normal(size=(_DRAW_PAIRS, len(belief.mean))) @ belief.root.T
        draws = (belief.mean + np.vstack([offsets, -offsets])).reshape(-1, matrix.shape[1])
        predictors = (matrix @ draws.T).reshape(len(rows), 2 * _DRAW_PAIRS, -1)
        return np.asarray(class_probabilities(predictors).mean(axis=1))

    def _counts(self, rows: Rows, level: float) -> Numbers:
        """The interval is that of the negative binomial with the predictive's two moments."""
        from scipy.stats import nbinom

        log_rate, variance = self.coefficients.predictor(rows)
        variance = variance.clip(1e-9, 20)
        mean, shape = np.exp((log_rate + variance / 2).clip(-15, 30)), 1 / np.expm1(variance)
        success = np.minimum(shape / (shape + mean), 1 - 1e-16)
        lower, upper = (nbinom.ppf((1 + side) / 2, shape, success) for side in (-level, level))
        return Numbers(mean, np.sqrt(mean + mean**2 / shape), lower, upper)

    def pack(self) -> Parcel:
        facts = {"kind": "generalised", "classes": list(self.classes)}
        return self.coefficients.pack() | Parcel(facts)


def unpack_posterior(parcel: Parcel) -> GeneralisedPosterior:
    posterior = GeneralisedPosterior(Coefficients.unpack(parcel), parcel.names("classes"))
    if len(posterior.coefficients.equations) != max(len(posterior.classes) - 1, 1):
        raise InvalidParcel("the equations do not match the classes")
    return posterior
