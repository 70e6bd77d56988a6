"""The likelihoods of logistic and Poisson regression, and their first two derivatives."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from peer.data.rows import Labels, Rows
from peer.models.design import Design, blocks
from peer.models.moments import row_weights

# exp() of more than this is no plausible count, and would overflow in products.
_LARGEST_LOG_RATE = 100.0


@dataclass(frozen=True)
class Expansion:
    """A log-likelihood to second order at one point, and Pearson's chi-squared there."""

    value: float
    gradient: np.ndarray
    curvature: np.ndarray  # minus the Hessian
    misfit: float


def class_probabilities(predictors: np.ndarray) -> np.ndarray:
    """The last axis holds each class's log-odds against the first, which is put in front."""
    logits = np.concatenate([np.zeros_like(predictors[..., :1]), predictors], axis=-1)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: np.ndarray = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities


def expand(
    rows: Rows, design: Design, classes: tuple[str, ...], at: np.ndarray, half_life: float | None
) -> Expansion:
    """`at` has one row an equation. No `classes` means Poisson."""
    equations, width = at.shape
    value, misfit, weights = 0.0, 0.0, row_weights(len(rows), half_life)
    gradient, curvature = np.zeros(at.shape), np.zeros((equations, width, equations, width))
    for block in blocks(len(rows), width + equations):
        some, weight = rows[block], weights[block]
        matrix = design.matrix(some)
        predictors = at @ matrix.T
        if isinstance(some.target, Labels):
            observed = some.target.positions(classes) == np.arange(1, equations + 1)[:, None]
            top = np.maximum(predictors.max(axis=0), 0)
            normaliser = top + np.log(np.exp(-top) + np.exp(predictors - top).sum(axis=0))
            expected = np.exp(predictors - normaliser)
        else:
            observed = np.asarray(some.target)[None]
            predictors = np.minimum(predictors, _LARGEST_LOG_RATE)
            expected = np.exp(predictors)
            normaliser = expected[0]
            misfit += float(((observed - expected) ** 2 / (expected + 1e-12))[0] @ weight)
        value += float(((observed * predictors).sum(axis=0) - normaliser) @ weight)
        gradient += ((observed - expected) * weight) @ matrix
        for one in range(equations):
            for other in range(one, equations):
                covariance = expected[one] * ((one == other) - bool(classes) * expected[other])
                curvature[one, :, other] += (matrix.T * (covariance * weight)) @ matrix
                curvature[other, :, one] = curvature[one, :, other]
    return Expansion(value, gradient.ravel(), curvature.reshape(at.size, at.size), misfit)
