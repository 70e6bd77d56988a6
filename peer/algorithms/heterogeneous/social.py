"""Social machine learning (Bordignon, Vlaski, Matta and Sayed, 2023).

Each agent trains a classifier alone. Then each round is one observation of a stream: the agent
adds its log likelihood ratios to its belief, and averages that with its neighbours' beliefs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import exp

import numpy as np

from peer.algorithms.heterogeneous.descending import degree_in, mixed, roster_in
from peer.algorithms.reach import Reach
from peer.algorithms.rule import Instruction, Publication, Roster, Round, Rule, Standing
from peer.beliefs.parcel import Parcel
from peer.data.rows import Labels, Rows
from peer.graph.weights import Weighting
from peer.models.design import UnknownLevel, feature_of
from peer.models.point.decisions import Decisions, Sight
from peer.models.posterior import Classes, Posterior, spread
from peer.seeds import generator

# No one observation may be so sure that the stream could never outweigh it.
_LEAST_PROBABILITY = 1e-6
_MARGINAL_ROWS = 5000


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


@dataclass(frozen=True)
class Stream:
    """`rows` are the observations that this agent can use, and `seen` says which those are.

    `truth` holds the position of each observation's class, or -1 where that is not known.
    """

    rows: Rows
    seen: np.ndarray
    truth: np.ndarray


@dataclass(frozen=True)
class Pooling:
    weighting: Weighting
    forgetting: float = 0.0
    episode: int | None = None
    rounds: int | None = None

    def memory(self, observation: int) -> float:
        """The share of the belief that is kept on meeting an observation, counted from 0."""
        return 0.0 if self.episode and observation % self.episode == 0 else 1 - self.forgetting


@dataclass(frozen=True)
class Schooling:
    """How an agent trains alone: `rule` has it as the only member."""

    rule: Callable[[], Rule]
    rounds: int
    rows: Rows
    sight: Sight
    # Gives a classifier from a checkpoint the code of its model.
    revive: Callable[[Decisions], Decisions]


@dataclass(frozen=True)
class _Heard:
    belief: np.ndarray
    degree: int
    reached: frozenset[str]


class Social:
    def __init__(
        self,
        schooling: Schooling,
        stream: Stream,
        classes: tuple[str, ...],
        roster: Roster,
        pooling: Pooling,
    ) -> None:
        self._schooling, self._stream, self._classes = schooling, stream, classes
        self._pooling = pooling
        self._reach = Reach(roster)
        self._classifier: Posterior | None = None
        self._trained = Standing(len(schooling.rows), ())
        self._evidence: np.ndarray | None = None
        self._belief = self._adapted = np.zeros(len(classes))
        self._chosen = np.full(len(stream.seen), -1, np.int32)
        self._truth = stream.truth
        self._degree = self._decided = self._judged = self._right = 0

    def instruct(self, instruction: Instruction) -> None:
        self._reach.roster = roster_in(instruction)

    def adapt(self, round: Round) -> int:
        if self._evidence is None:
            self._classifier = self._classifier or self._train()
            self._evidence = self._log_ratios()
        self._degree, self._adapted = len(round.reachable), self._belief
        if (now := round.number - 1) < len(self._evidence):
            self._adapted = self._pooling.memory(now) * self._belief + self._evidence[now]
        return 1

    def publish(self) -> Publication:
        return Publication(self._pack(self._adapted))

    def read(self, neighbour: str, parcel: Parcel) -> _Heard:
        belief = parcel.array("belief", self._belief.shape)
        return _Heard(belief, degree_in(parcel), self._reach.read(parcel))

    def combine(self, round: Round, heard: Mapping[str, _Heard]) -> None:
        degrees = {name: each.degree for name, each in heard.items()}
        row = self._pooling.weighting(self._degree, degrees)
        self._belief = mixed(
            self._adapted, {name: each.belief for name, each in heard.items()}, row
        )
        for each in heard.values():
            self._reach.add(each.reached)
        if (now := round.number - 1) < len(self._chosen):
            self._chosen[now] = self._belief.argmax() if np.ptp(self._belief) else -1
            self._decided = round.number
            self._judged += int(self._truth[now] >= 0)
            self._right += int(0 <= self._truth[now] == self._chosen[now])

    def has_work(self, round: Round) -> bool:
        return not round.reachable

    def standing(self) -> Standing:
        notes, quality = self._trained.notes, {}
        if self._decided == len(self._chosen) and (last := self._chosen[-1]) >= 0:
            notes += (f"After the last observation the decision is {self._classes[last]}",)
        if self._evidence is not None and self._classifier is None:
            notes += (f"{self._reach.roster.me} has no rows of two classes, so it only relays",)
        if self._decided == self._pooling.rounds and self._decided < len(self._chosen):
            notes += (
                f"The rounds ended at observation {self._decided:,} of {len(self._chosen):,}",
            )
        if self._judged:
            quality["stream_accuracy"] = self._right / self._judged
        return Standing(
            self._trained.rows,
            self._reach.missing,
            pending=self._evidence is None,
            left_out=self._trained.left_out,
            quality=quality,
            notes=notes,
        )

    def posterior(self) -> Decisions:
        chosen = self._chosen[: self._decided].copy()
        return Decisions(self._classifier, self._schooling.sight, self._classes, chosen)

    def state(self) -> Parcel:
        return self._pack(self._belief) | self.posterior().pack().under("result")

    def restore(self, state: Parcel) -> None:
        saved, result = self.read("", state), Decisions.unpack(state.part("result"))
        self._classifier = self._schooling.revive(result).classifier
        self._belief, chosen = saved.belief, result.chosen[: len(self._chosen)]
        self._decided, truth = len(chosen), self._truth[: len(chosen)]
        self._chosen[: len(chosen)] = chosen
        self._judged, self._right = (
            int((truth >= 0).sum()),
            int((truth == chosen)[truth >= 0].sum()),
        )
        self._reach.add(saved.reached)

    def _pack(self, belief: np.ndarray) -> Parcel:
        return Parcel({"degree": self._degree}, {"belief": belief}) | self._reach.pack()

    def _train(self) -> Posterior | None:
        labels = self._schooling.rows.target
        if not isinstance(labels, Labels) or np.count_nonzero(labels.counts()) < 2:
            return None
        rule = self._schooling.rule()
        for number in range(1, self._schooling.rounds + 1):
            rule.adapt(Round(number, ()))
            rule.publish()
            rule.combine(Round(number, ()), {})
        self._trained = replace(rule.standing(), missing=())
        return rule.posterior()

    def _log_ratios(self) -> np.ndarray:
        """log p(class | view) / p(class), by observation. What the agent cannot judge is zero."""
        ratios = np.zeros((len(self._chosen), len(self._classes)))
        if (classifier := self._classifier) is None or not len(self._stream.rows):
            return ratios
        # The classifier's own p(class), not the labels', so that a lopsided one adds no drift.
        rows = self._schooling.rows
        sample = generator(0, "marginal").permutation(len(rows))[:_MARGINAL_ROWS]
        usual, seen = (_predict(classifier, each) for each in (rows[sample], self._stream.rows))
        marginal = np.nanmean(usual.probabilities, axis=0)
        logs = np.log(
            seen.probabilities.clip(_LEAST_PROBABILITY) / marginal.clip(_LEAST_PROBABILITY)
        )
        places = Labels(np.arange(len(seen.classes)), seen.classes).positions(self._classes)
        ratios[np.flatnonzero(self._stream.seen)[:, None], places] = np.nan_to_num(logs)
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
