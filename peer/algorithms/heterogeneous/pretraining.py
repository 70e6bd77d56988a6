"""Local pretraining for social learning, and the log likelihood ratios of its classifier."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from peer.algorithms.rule import Round, Rule
from peer.data.rows import Labels, Rows
from peer.models.design import UnknownLevel, feature_of
from peer.models.point.decisions import Decisions, FeatureView
from peer.models.posterior import Classes, Posterior, spread
from peer.seeds import generator

# Clipping bounds each log ratio, so that later observations can outweigh a wrong one.
_LEAST_PROBABILITY = 1e-6
_MARGINAL_ROWS = 5000


@dataclass(frozen=True)
class Observations:
    """`rows` are the observations that this agent can use, and `seen` says which those are.

    `truth` holds the position of each observation's class, or -1 where that is not known.
    """

    rows: Rows
    seen: np.ndarray
    truth: np.ndarray


@dataclass(frozen=True)
class Pretraining:
    """How an agent trains alone: `rule` has it as the only member."""

    rule: Callable[[], Rule]
    rounds: int
    rows: Rows
    feature_view: FeatureView
    # Gives a classifier from a checkpoint the code of its model.
    with_code: Callable[[Decisions], Decisions]

    def train(self) -> Rule | None:
        """None where the rows are not of two classes or more."""
        labels = self.rows.target
        if not isinstance(labels, Labels) or np.count_nonzero(labels.counts()) < 2:
            return None
        rule = self.rule()
        for number in range(1, self.rounds + 1):
            rule.adapt(Round(number, ()))
            rule.publish()
            rule.combine(Round(number, ()), {})
        return rule

    def log_ratios(
        self, classifier: Posterior | None, stream: Observations, classes: tuple[str, ...]
    ) -> np.ndarray:
        """log p(class | view) / p(class), by observation. What the agent cannot judge is zero."""
        ratios = np.zeros((len(stream.seen), len(classes)))
        if classifier is None or not len(stream.rows):
            return ratios
        # Debiasing: p(class) is the classifier's mean output, so a biased one adds no drift.
        sample = generator(0, "marginal").permutation(len(self.rows))[:_MARGINAL_ROWS]
        usual, seen = (_predict(classifier, each) for each in (self.rows[sample], stream.rows))
        marginal = np.nanmean(usual.probabilities, axis=0)
        logs = np.log(
            seen.probabilities.clip(_LEAST_PROBABILITY) / marginal.clip(_LEAST_PROBABILITY)
        )
        places = Labels(np.arange(len(seen.classes)), seen.classes).positions(classes)
        ratios[np.flatnonzero(stream.seen)[:, None], places] = np.nan_to_num(logs)
        return np.asarray(ratios - ratios.mean(axis=1, keepdims=True))


def _predict(classifier: Posterior, rows: Rows) -> Classes:
    """NaN for a row with a level that the classifier has never seen."""
    try:
        prediction = classifier.predict(rows)
    except UnknownLevel as unknown:
        column = feature_of(rows, unknown.column)
        assert isinstance(column, Labels)
        known = column.positions(unknown.known) >= 0
        prediction = spread(_predict(classifier, rows[known]), known)
    assert isinstance(prediction, Classes)
    return prediction
