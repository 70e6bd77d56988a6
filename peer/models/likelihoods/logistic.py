"""Logistic regression, of two classes or more: each has log-odds against the first."""

from __future__ import annotations

import numpy as np

from peer.data.rows import Column, Labels, Rows
from peer.models.coefficients import Coefficients
from peer.models.design import blocks
from peer.models.glm import GeneralisedLinearModel
from peer.models.likelihoods.base import Dispersion, Likelihood
from peer.models.posterior import Classes, Prediction
from peer.models.validation.options import Validation

_NODES = 65
_NORMAL, _LOGISTIC = np.linspace(-8, 8, _NODES // 2), np.linspace(-32, 32, _NODES)
# The nodes and weights of the trapezoid rule, over each of the two distributions.
NORMAL_RULE = _NORMAL, np.exp(-(_NORMAL**2) / 2)
LOGISTIC_RULE = _LOGISTIC, np.cosh(_LOGISTIC / 2) ** -2


class Logistic(Likelihood):
    name = "logistic"
    categorical = True
    ratio = "odds ratio"

    @property
    def curvature_bound(self) -> float:
        """The most that the loss can curve along the predictors (Böhning's bound)."""
        return 0.25 if self.equations == 1 else 0.5

    def response(self, target: Column) -> np.ndarray:
        assert isinstance(target, Labels)
        modelled = np.arange(1, self.equations + 1)[:, None]
        return np.asarray(target.positions(self.classes) == modelled, dtype=float)

    def start(self, mean: float) -> float:
        return 0.0

    def mean(self, predictors: np.ndarray) -> np.ndarray:
        return _probabilities(predictors)[..., 1:, :]

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return np.asarray(mean * (1 - mean))

    def log_likelihood(
        self, response: np.ndarray, predictors: np.ndarray, mean: np.ndarray
    ) -> np.ndarray:
        # The normaliser follows from the likeliest class, whose probability cannot underflow.
        likeliest = np.maximum(mean.max(axis=-2), 1 - mean.sum(axis=-2))
        own = (response * predictors).sum(axis=-2)
        return np.asarray(own - predictors.max(axis=-2, initial=0) + np.log(likeliest))

    def weights(self, mean: np.ndarray, one: int) -> np.ndarray:
        return np.asarray(mean[one] * (np.eye(len(mean) - one, 1) - mean[one:]))

    def chi_square(self, response: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Single trials say nothing about dispersion."""
        return np.zeros(mean.shape[-1])

    def dispersion(self, chi_square: float, degrees_of_freedom: float) -> Dispersion:
        return Dispersion()

    def quality(self, chi_square: float, degrees_of_freedom: float) -> dict[str, float]:
        return {}

    def predict(
        self, coefficients: Coefficients, rows: Rows, dispersion: Dispersion, level: float
    ) -> Prediction:
        """By quadrature for two classes, and over fixed draws for more."""
        probabilities = np.empty((len(rows), len(self.classes)))
        if self.equations == 1:
            for block in blocks(len(rows), _NODES):
                probabilities[block] = _two_classes(*coefficients.predictor(rows[block]))
        else:
            draws = coefficients.draws.reshape(len(coefficients.draws), self.equations, -1)
            for block in blocks(len(rows), len(draws) * len(self.classes)):
                predictors = draws @ coefficients.design.matrix(rows[block]).T
                probabilities[block] = _probabilities(predictors).mean(axis=0).T
        return Classes(self.classes, probabilities)

    def plug_in(self, predictors: np.ndarray) -> Prediction:
        """The prediction of a point estimate."""
        return Classes(self.classes, _probabilities(predictors).T)


def _probabilities(predictors: np.ndarray) -> np.ndarray:
    """The softmax, with the reference class in front."""
    logits = np.concatenate([np.zeros_like(predictors[..., :1, :]), predictors], axis=-2)
    odds = np.exp(logits - logits.max(axis=-2, keepdims=True))
    return np.asarray(odds / odds.sum(axis=-2, keepdims=True))


def _two_classes(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """P(normal predictor + logistic noise > 0), by the trapezoid rule over the narrower of them."""
    from scipy.special import expit, ndtr

    against, sd = -np.abs(mean)[:, None], np.sqrt(variance)[:, None]
    (normal, normal_weights), (logistic, logistic_weights) = NORMAL_RULE, LOGISTIC_RULE
    wide, rarer = variance > 1, np.empty(len(mean))
    rarer[~wide] = np.average(
        expit(against[~wide] + sd[~wide] * normal), axis=1, weights=normal_weights
    )
    rarer[wide] = np.average(
        ndtr((against[wide] + logistic) / sd[wide]), axis=1, weights=logistic_weights
    )
    both = np.column_stack([1 - rarer, rarer])
    return np.where(mean[:, None] > 0, both[:, ::-1], both)


class LogisticRegression(GeneralisedLinearModel, Validation):
    family, is_smooth = Logistic, True
