"""Least squares and logistic regression by gradient descent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from peer.data.rows import Rows
from peer.models.coefficients import recentred
from peer.models.point.linear import LinearPoint
from peer.models.point.preconditioner import Preconditioner, RegressionForm
from peer.seeds import generator

FOLDS = 3


@dataclass(frozen=True)
class Replica:
    """One of several models that learn side by side from the same batches."""

    held_out: int = -1  # the fold of rows that it must not see
    largest_step: float = inf


class Regression:
    """Weights have shape (replicas, equations, width). The last replica gives `posterior`.

    A site's cost is its mean loss times its rows over the mean site's rows, so that the sum of
    the costs has the minimum of the pooled rows.
    """

    def __init__(
        self,
        form: RegressionForm,
        rows: Rows,
        step: float | None,
        seed: int,
        agent: str,
        replicas: Sequence[Replica] = (Replica(),),
    ) -> None:
        self.form = form
        self._rows, self._step, self._seed, self._agent = rows, step, seed, agent
        self._replicas = replicas
        self._held_out = np.array([replica.held_out for replica in replicas])[:, None, None]
        self._folds = generator(seed, agent, "folds").permutation(len(rows)) % FOLDS
        assert rows.target is not None
        self._likelihood = form.likelihood
        self._response = self._likelihood.response(rows.target)
        self._moments = form.moments(rows)
        self.precondition(self._moments[None], whole=False)

    @property
    def rows(self) -> int:
        return len(self._folds)

    @property
    def rows_a_round(self) -> int:
        return min(self.rows, self.form.batch)

    def moments(self) -> np.ndarray:
        return self._moments

    def precondition(self, site_moments: np.ndarray, whole: bool) -> None:
        self.preconditioner = preconditioner = Preconditioner.of(self.form, site_moments)
        if whole:
            preconditioner.check(self._step)
        step = self._step or 1 / preconditioner.curvature
        self.steps = np.array([min(step, each.largest_step) for each in self._replicas])[
            :, None, None
        ]
        self._matrix = np.zeros((0, self.form.width))
        if self.rows:
            self._matrix = preconditioner.design.matrix(self._rows) @ preconditioner.transform

    def start(self) -> np.ndarray:
        weights = np.zeros((len(self._replicas), self.form.equations, self.form.width))
        if self.form.intercept and self.form.standardise:
            weights[..., 0] = self.preconditioner.target_mean
        return weights

    def descend(self, weights: np.ndarray, round_number: int, rate_factor: float) -> np.ndarray:
        batch: slice | np.ndarray = slice(None)
        if self.rows > self.form.batch:
            random = generator(self._seed, self._agent, round_number, "batch")
            batch = random.integers(self.rows, size=self.form.batch)
        matrix = self._matrix[batch]
        mean = self._likelihood.mean(weights @ matrix.T)
        scores = self._likelihood.score(self._response[:, batch], mean)
        if len(self._replicas) > 1:
            scores *= self._folds[batch] != self._held_out
        share = self.rows / self.preconditioner.mean_rows / max(len(matrix), 1)
        return np.asarray(weights + (rate_factor * share) * self.steps * (scores @ matrix))

    def held_out_losses(self, weights: np.ndarray) -> np.ndarray:
        """Each replica's summed loss on the fold that it has not seen."""
        losses = np.zeros(len(weights))
        for index, replica in enumerate(self._replicas):
            unseen = self._folds == replica.held_out
            predictors, response = (
                weights[index] @ self._matrix[unseen].T,
                self._response[:, unseen],
            )
            mean = self._likelihood.mean(predictors)
            losses[index] = -self._likelihood.log_likelihood(response, predictors, mean).sum()
        # The sd of a categorical target is taken as 1.
        return losses / self.preconditioner.target_sd**2

    def posterior(self, weights: np.ndarray) -> LinearPoint:
        preconditioner, form = self.preconditioner, self.form
        centred = weights[-1] @ preconditioner.transform.T
        return LinearPoint(
            preconditioner.design, form.classes, form.intercept, centred, preconditioner.unseen
        )

    def change(self, weights: np.ndarray) -> float:
        """How far a change of the last replica moves this site's predictors, in the target's sd."""
        moved = self._matrix @ weights[-1].T if self.rows else np.zeros(1)
        return float(np.sqrt(np.mean(moved**2))) / self.preconditioner.target_sd

    def to_weights(self, coefficients: np.ndarray) -> np.ndarray:
        """Vectors of coefficients in the data's own units, one a column, as weights."""
        preconditioner, count = self.preconditioner, coefficients.shape[1]
        if self.form.intercept:
            coefficients = recentred(coefficients, preconditioner.design.centre)
        transform = preconditioner.transform[-self.form.width :]
        equations = coefficients.reshape(self.form.equations, self.form.width, count)
        return np.linalg.solve(transform, equations).reshape(-1, count)
