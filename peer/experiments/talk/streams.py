"""Least-squares streams with a known truth, and how far a run's agents were from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from peer.experiments.bench import Bench
from peer.experiments.findings import Claim, Series
from peer.models.point.linear import LinearPoint
from peer.study.outcome import Outcome
from peer.study.plan import Plan

# So many that drawing from them is as good as a fresh stream, at the steps used here.
_ROWS = 40_000
# Curves have one round in this many. Little is lost: weights change over about 1 / step rounds.
EVERY = 10
# The talk's recursions to the letter: one row a round, in the data's own units.
PLAIN = {"target": "y", "model": "linear", "intercept": False, "standardise": False}


def agent_names(count: int) -> list[str]:
    return [f"a{number:02}" for number in range(1, count + 1)]


@dataclass(frozen=True)
class LinearTasks:
    """At agent k, y = x . tasks[k] + noise; x is white with the variance powers[k]."""

    tasks: np.ndarray
    powers: np.ndarray
    noises: np.ndarray  # variances

    def draw(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Shapes (count, agents, width) and (count, agents)."""
        x = random.normal(size=(count, *self.tasks.shape)) * np.sqrt(self.powers)[:, None]
        noise = random.normal(size=x.shape[:2]) * np.sqrt(self.noises)
        return x, (x * self.tasks).sum(axis=2) + noise

    def run(self, bench: Bench, random: np.random.Generator, **options: Any) -> np.ndarray:
        plan = bench.plan(tables_of(*self.draw(_ROWS, random)), **PLAIN, batch=1, **options)
        return paths_of(bench, plan)


def tables_of(x: np.ndarray, y: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
    return {
        name: {**{f"x{m:02}": x[:, k, m] for m in range(x.shape[2])}, "y": y[:, k]}
        for k, name in enumerate(agent_names(y.shape[1]))
    }


def points_of(outcome: Outcome) -> list[LinearPoint]:
    found = [outcome.agents[name].posterior for name in sorted(outcome.agents)]
    return [each for each in found if isinstance(each, LinearPoint)]


def paths_of(bench: Bench, plan: Plan) -> np.ndarray:
    """Runs it. The weights at every `EVERY`th round have the shape (times, agents, width)."""
    recording = bench.record(plan, every=EVERY)
    paths = map(recording.posteriors, sorted(recording.histories))
    return np.stack([[cast(LinearPoint, each).coefficients for each in path] for path in paths], 1)


def thinned(paths: Sequence[np.ndarray]) -> np.ndarray:
    """From every round to those that `paths_of` gives."""
    return np.array(paths[EVERY - 1 :: EVERY])


def deviation(paths: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The mean over agents of the squared distance, by time."""
    return np.asarray(((paths - truth) ** 2).sum(axis=2).mean(axis=1))


def steady(curve: np.ndarray, step: float) -> float:
    """In dB, after seven time constants of a cost with unit curvature."""
    return decibels(curve[round(7 / step / EVERY) :].mean())


def decibels(power: float) -> float:
    return float(10 * np.log10(power))


def smoothed(label: str, curve: np.ndarray) -> Series:
    """In dB, averaged over up to 200 stretches."""
    size = max(len(curve) // 200, 1)
    means = curve[: len(curve) // size * size].reshape(-1, size).mean(axis=1)
    return Series(label, EVERY * size * np.arange(1, len(means) + 1), 10 * np.log10(means))


def within_a_decibel(claim: str, source: str, ours: float, theirs: float) -> Claim:
    found = f"{ours:.2f} dB, {abs(ours - theirs):.2f} dB apart"
    return Claim(claim, f"{source}: {theirs:.2f} dB", found, abs(ours - theirs) <= 1)
