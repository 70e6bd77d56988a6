"""One run of the BayGO paper's image classification, scored after every round."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from peer.data.rows import Labels, Rows
from peer.experiments.bench import Bench
from peer.experiments.paper.strategies import DEFAULT, first_two, settings_of
from peer.models.posterior import Classes, Posterior

_AGENTS, _TEST_STRIDE = 6, 5
# The paper states neither. A share of 1 costs twenty times as much.
SHARE, MINIBATCH = 0.05, 256


@dataclass(frozen=True)
class LearningCurves:
    """Arrays have the shape (rounds, 2), for agents 1 and 2."""

    accuracy: np.ndarray
    confidence: np.ndarray  # the mean probability of a 2 on the images of a 2
    payloads: float  # whole posteriors sent a round
    bytes: float  # a round, summaries included


def run(bench: Bench, strategy: str, hidden: int, rounds: int) -> LearningCurves:
    bench.say(f"seed {bench.seed}: {strategy}")
    options: dict[str, Any] = settings_of(strategy, _AGENTS)
    if strategy != DEFAULT:
        options |= {"batch": MINIBATCH, "round_share": SHARE, "prior_variance": 1}
    plan = bench.plan(data="mnist", split="paper", hidden=hidden, rounds=rounds, **options)
    assert plan.test is not None
    test = plan.test[::_TEST_STRIDE]
    recording = bench.record(replace(plan, test=None), first=2)
    scores = np.array([[_score(each, test) for each in path] for path in first_two(recording)]).T
    outcome = recording.outcome
    links = [each for agent in outcome.agents.values() for each in agent.report.neighbours.values()]
    # Under uniform weights nobody is selected: every link carries a posterior every round.
    payloads = sum(link.selections for link in links) / rounds or len(links)
    return LearningCurves(scores[0], scores[1], payloads, outcome.bytes / rounds)


def _score(posterior: Posterior, test: Rows) -> tuple[float, float]:
    prediction = posterior.predict(test)
    assert isinstance(prediction, Classes) and isinstance(test.target, Labels)
    truth, two = test.target.positions(prediction.classes), prediction.classes.index("2")
    probabilities = prediction.probabilities
    return (probabilities.argmax(axis=1) == truth).mean(), probabilities[truth == two, two].mean()
