"""Predictions of logistic and Poisson regression, averaged over the coefficients' Gaussian."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.models.coefficients import Coefficients
from peer.models.design import blocks
from peer.models.likelihoods import class_probabilities
from peer.models.posterior import Classes, Estimate, Numbers, Prediction
from peer.seeds import generator

_NODES = 65
_DRAW_PAIRS = 256
# Under separation, a standardised direction with more variance than this is one of no evidence.
_LOOSE_VARIANCE = 100.0
# Above this mean, a count is as good as continuous.
_LARGE_COUNT = 1e6


@dataclass(frozen=True)
class GeneralisedPosterior:
    """No `classes` means Poisson. The first class is the reference.

    `metric` is given when the target is separated: the squared size of a vector of coefficients.
    """

    coefficients: Coefficients
    classes: tuple[str, ...]
    metric: np.ndarray | None = None

    def estimates(self) -> dict[str, Estimate]:
        return self.coefficients.estimates()

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        if not self.classes:
            return _counts(*self._averaged.predictor(rows), level)
        binary, probabilities = len(self.classes) == 2, np.empty((len(rows), len(self.classes)))
        for block in blocks(len(rows), _NODES if binary else _DRAW_PAIRS * len(self.classes)):
            some = rows[block]
            probabilities[block] = (
                _two_classes(*self._averaged.predictor(some)) if binary else self._by_draws(some)
            )
        return Classes(self.classes, probabilities)

    @cached_property
    def _averaged(self) -> Coefficients:
        """What predictions average over.

        Along a separating direction the true posterior lies wholly on one side, while its Gaussian
        straddles both and would give even odds to a level that has only ever had one class.
        """
        if self.metric is None:
            return self.coefficients
        belief, scale = self.coefficients.belief, np.sqrt(self.metric.diagonal())
        to_standard = _root(self.metric / scale / scale[:, None]).T * scale
        values, vectors = np.linalg.eigh(to_standard @ belief.covariance @ to_standard.T)
        sds = np.sqrt(np.where(values > _LOOSE_VARIANCE, 1, values.clip(0)))
        root = np.linalg.solve(to_standard, vectors * sds)
        return replace(self.coefficients, belief=Gaussian(belief.mean, root @ root.T))

    @cached_property
    def _draws(self) -> np.ndarray:
        belief = self._averaged.belief
        scale = np.sqrt(belief.covariance.diagonal())
        root = scale[:, None] * _root(belief.covariance / scale / scale[:, None])
        offsets = generator(0, "draws").normal(size=(_DRAW_PAIRS, len(scale))) @ root.T
        return np.asarray(belief.mean + np.vstack([offsets, -offsets]))

    def _by_draws(self, rows: Rows) -> np.ndarray:
        matrix = self.coefficients.design.matrix(rows)
        predictors = matrix @ self._draws.reshape(-1, matrix.shape[1]).T
        drawn = class_probabilities(predictors.reshape(len(rows), len(self._draws), -1))
        return np.asarray(drawn.mean(axis=1))

    def pack(self) -> Parcel:
        facts = {"kind": "generalised", "classes": list(self.classes)}
        arrays = {} if self.metric is None else {"metric": self.metric}
        return self.coefficients.pack() | Parcel(facts, arrays)


def unpack_posterior(parcel: Parcel) -> GeneralisedPosterior:
    coefficients, classes = Coefficients.unpack(parcel), parcel.names("classes")
    if len(coefficients.equations) != max(len(classes) - 1, 1):
        raise InvalidParcel("the equations do not match the classes")
    shape = coefficients.belief.covariance.shape
    metric = parcel.array("metric", shape) if "metric" in parcel.arrays else None
    return GeneralisedPosterior(coefficients, classes, metric)


def _root(correlation: np.ndarray) -> np.ndarray:
    """The symmetric square root: unlike Cholesky's, it exists for a matrix that is all but flat."""
    values, vectors = np.linalg.eigh(correlation)
    return np.asarray(vectors * np.sqrt(np.maximum(values, 1e-15)) @ vectors.T)


def _two_classes(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """P(normal predictor + logistic noise > 0), by the trapezoid rule over the narrower of them."""
    from scipy.special import expit, ndtr

    against, sd = -np.abs(mean)[:, None], np.sqrt(variance)[:, None]
    normal, logistic = np.linspace(-8, 8, _NODES // 2), np.linspace(-32, 32, _NODES)
    wide, rarer = variance > 1, np.empty(len(mean))
    rarer[~wide] = np.average(
        expit(against[~wide] + sd[~wide] * normal), axis=1, weights=np.exp(-(normal**2) / 2)
    )
    rarer[wide] = np.average(
        ndtr((against[wide] + logistic) / sd[wide]), axis=1, weights=np.cosh(logistic / 2) ** -2
    )
    both = np.column_stack([1 - rarer, rarer])
    return np.where(mean[:, None] > 0, both[:, ::-1], both)


def _counts(log_rate: np.ndarray, variance: np.ndarray, level: float) -> Numbers:
    """The interval is that of the negative binomial with the predictive's two moments."""
    from scipy.special import gammaincinv
    from scipy.stats import nbinom

    mean = np.exp(np.minimum(log_rate + variance / 2, 200))
    excess = np.expm1(np.minimum(variance, 200))
    total = mean + mean**2 * excess
    # Beyond these bounds the shape makes no difference, and the quantiles lose their accuracy.
    small = mean.clip(1e-6, _LARGE_COUNT)
    shape = np.clip(1 / np.maximum(excess, 1e-30), 1e-2, 1e8 * small)
    large = np.maximum(mean, _LARGE_COUNT)
    large_shape = 1 / (1 / large + np.minimum(excess, 100))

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
    return Numbers(mean, np.sqrt(total), lower, upper)
