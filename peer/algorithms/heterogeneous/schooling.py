"""The part of social learning that an agent does alone: it trains, and weighs each observation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import exp

import numpy as np

from peer.algorithms.rule import Round, Rule
from peer.data.rows import Labels, Rows
from peer.models.design import UnknownLevel, feature_of
from peer.models.point.decisions import Decisions, Sight
from peer.models.posterior import Classes, Posterior, spread
from peer.seeds import generator

# No one observation may be so sure that the stream could never outweigh it.
_LEAST_PROBABILITY = 1e-6
_MARGINAL_ROWS = 5000


@dataclass(frozen=True)
class Stream:
    """`rows` are the observations that this agent can use, and `seen` says which those are.

    `truth` holds the position of each observation's class, or -1 where that is not known.
    """

    rows: Rows
    seen: np.ndarray
    truth: np.ndarray


@dataclass(frozen=True)
class Schooling:
    """How an agent trains alone: `rule` has it as the only member."""

    rule: Callable[[], Rule]
    rounds: int
    rows: Rows
    sight: Sight
    # Gives a classifier from a checkpoint the code of its model.
    revive: Callable[[Decisions], Decisions]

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
        self, classifier: Posterior | None, stream: Stream, classes: tuple[str, ...]
    ) -> np.ndarray:
        """log p(class | view) / p(class), by observation. What the agent cannot judge is zero."""
        ratios = np.zeros((len(stream.seen), len(classes)))
        if classifier is None or not len(stream.rows):
            return ratios
        # The classifier's own p(class), not the labels', so that a lopsided one adds no drift.
        sample = generator(0, "marginal").permutation(len(self.rows))[:_MARGINAL_ROWS]
        usual, seen = (_predict(classifier, each) for each in (self.rows[sample], stream.rows))
        marginal = np.nanmean(usual.probabilities, axis=0)
        logs = np.log(
            seen.probabilities.clip(_LEAST_PROBABILITY) / marginal.clip(_LEAST_PROBABILITY)
        )
        places = Labels(np.arange(len(seen.classes)), seen.classes).positions(classes)
        ratios[np.flatnonzero(stream.seen)[:, None], places] = np.nan_to_num(logs)
        return np.asarray(ratios - ratios.mean(axis=1, keepdims=True))


def consistency_bound(
    most_rows: int, imbalance: float, logit_bound: float, margin: float, complexity: float
) -> float:
    """A lower bound on the probability that training gives a network which learns the truth.

    In the authors' symbols the arguments are N_max, alpha, beta, epsilon and rho. It says nothing,
    and so is 0, unless the classifiers' Rademacher complexity rho is below the margin epsilon.
    """
    if min(most_rows, imbalance, logit_bound) <= 0 or min(margin, complexity) < 0:
        raise ValueError(
            "rows, imbalance and logit bound must be positive; the others not negative"
        )
    exponent = 8 * most_rows * (max(margin - complexity, 0) / (imbalance * logit_bound)) ** 2
    return max(0.0, 1 - 2 * exp(-exponent))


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
