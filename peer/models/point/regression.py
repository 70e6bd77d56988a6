"""Least squares and logistic regression by gradient descent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from peer.data.rows import Labels, Rows
from peer.models.coefficients import recentred
from peer.models.likelihoods import class_probabilities
from peer.models.point.linear import LinearPoint
from peer.models.point.survey import RegressionForm, Survey
from peer.seeds import generator

FOLDS = 3


@dataclass(frozen=True)
class Copy:
    """One of several models that learn side by side from the same batches."""

    held_out: int = -1  # the fold of rows that it must not see
    largest_step: float = inf


class Regression:
    """Weights have shape (copies, equations, width). The last copy gives `posterior`.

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
        copies: Sequence[Copy] = (Copy(),),
    ) -> None:
        self.form = form
        self._rows, self._step, self._seed, self._agent = rows, step, seed, agent
        self._copies = copies
        self._held_out = np.array([copy.held_out for copy in copies])[:, None, None]
        self._folds = generator(seed, agent, "folds").permutation(len(rows)) % FOLDS
        self._targets = np.zeros((len(rows), form.equations))
        if isinstance(rows.target, Labels):
            classes = np.arange(1, 1 + form.equations)
            self._targets[:] = rows.target.positions(form.classes)[:, None] == classes
        else:
            self._targets[:, 0] = rows.target
        self._profile = form.profile(rows)
        self.calibrate(self._profile[None], whole=False)

    @property
    def rows(self) -> int:
        return len(self._targets)

    @property
    def rows_a_round(self) -> int:
        return min(self.rows, self.form.batch)

    def profile(self) -> np.ndarray:
        return self._profile

    def calibrate(self, profiles: np.ndarray, whole: bool) -> None:
        self.survey = survey = Survey.of(self.form, profiles)
        if whole:
            survey.check(self._step)
        step = self._step or 1 / survey.curvature
        self.steps = np.array([min(step, each.largest_step) for each in self._copies])[
            :, None, None
        ]
        self._matrix = np.zeros((0, self.form.width))
        if self.rows:
            self._matrix = survey.design.matrix(self._rows) @ survey.spread

    def start(self) -> np.ndarray:
        weights = np.zeros((len(self._copies), self.form.equations, self.form.width))
        if self.form.intercept and self.form.standardise:
            weights[..., 0] = self.survey.target_mean
        return weights

    def descend(self, weights: np.ndarray, round_number: int, pace: float) -> np.ndarray:
        batch: slice | np.ndarray = slice(None)
        if self.rows > self.form.batch:
            random = generator(self._seed, self._agent, round_number, "batch")
            batch = random.integers(self.rows, size=self.form.batch)
        matrix = self._matrix[batch]
        errors = matrix @ weights.mT
        if self.form.classes:
            errors = class_probabilities(errors)[..., 1:]
        errors -= self._targets[batch]
        if len(self._copies) > 1:
            errors *= self._folds[batch, None] != self._held_out
        share = self.rows / self.survey.mean_rows / max(len(matrix), 1)
        return np.asarray(weights - (pace * share) * self.steps * (errors.mT @ matrix))

    def held_out_losses(self, weights: np.ndarray) -> np.ndarray:
        """Each copy's summed loss on the fold that it has not seen."""
        losses = np.zeros(len(weights))
        for index, copy in enumerate(self._copies):
            unseen = self._folds == copy.held_out
            predictors, targets = self._matrix[unseen] @ weights[index].T, self._targets[unseen]
            if self.form.classes:
                normaliser = np.logaddexp.reduce(predictors, axis=1, initial=0)
                losses[index] = normaliser.sum() - (predictors * targets).sum()
            else:
                losses[index] = (((predictors - targets) / self.survey.target_sd) ** 2).sum() / 2
        return losses

    def posterior(self, weights: np.ndarray) -> LinearPoint:
        survey, form = self.survey, self.form
        centred = weights[-1] @ survey.spread.T
        return LinearPoint(survey.design, form.classes, form.intercept, centred, survey.unseen)

    def change(self, weights: np.ndarray) -> float:
        """How far a change of the last copy moves this site's predictors, in the target's sd."""
        moved = self._matrix @ weights[-1].T if self.rows else np.zeros(1)
        return float(np.sqrt(np.mean(moved**2))) / self.survey.target_sd

    def to_weights(self, coefficients: np.ndarray) -> np.ndarray:
        """Vectors of coefficients in the data's own units, one a column, as weights."""
        survey, count = self.survey, coefficients.shape[1]
        if self.form.intercept:
            coefficients = recentred(coefficients, survey.design.centre)
        spread = survey.spread[-self.form.width :]
        equations = coefficients.reshape(self.form.equations, self.form.width, count)
        return np.linalg.solve(spread, equations).reshape(-1, count)
