"""The BayGO paper's theorems: how fast belief in a wrong hypothesis decays, and Lemma 1."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from peer.data.sites import agent_ids
from peer.experiments.bench import Bench, Recording
from peer.experiments.findings import Chart, Claim, Findings, Series
from peer.experiments.paper.strategies import (
    DEFAULT,
    NOT_IN_THE_PAPER,
    lemma_1,
    seeded,
    settings_of,
    stays_connected,
)
from peer.models.discrete import DiscretePosterior
from peer.seeds import generator
from peer.study.outcome import Outcome

# By agent, the size of each of three features. Nobody sees them all, so none can learn alone.
_SIZES = np.array([[2, 2, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1], [0, 0, 1]], float)
_FEATURES = ("x1", "x2", "x3")
# In truth every slope is 0. Wrong hypothesis k gives feature k the slope 1.
_HYPOTHESES = {
    "true" if wrong is None else f"wrong {wrong}": {"intercept": 0}
    | {feature: int(feature == wrong) for feature in _FEATURES}
    for wrong in (None, *_FEATURES)
}
_ROWS, _BATCH, _TOLERANCE = 20_000, 10, 0.1
# Theorem 1's I, for one round's batch under noise of sd 1: shape (agents, wrong hypotheses).
_INFORMATION = _BATCH * _SIZES**2 / 2
_FIXED = ("FulCon", "PosM", "NegM")
_ON_A_RING = "BayGO on a ring"


def reproduce(bench: Bench) -> Findings:
    # In many more rounds the divergences would be too small for floating point.
    seeds, rounds = bench.pick((1, 40), (3, 160), (10, 160))
    trials = [_trial(each, rounds) for each in seeded(bench, seeds)]
    runs = {name: [trial[name] for trial in trials] for name in trials[0]}
    curves = {
        name: np.array([_log_beliefs(each) for each in recordings])
        for name, recordings in runs.items()
    }
    # The slope over the second half leaves out the lag of agents that hear news late.
    half = rounds // 2
    rates = {
        name: (each[:, half - 1] - each[:, -1]) / (rounds - half) for name, each in curves.items()
    }
    theory = {name: _centrality(runs[name][0].outcome) @ _INFORMATION for name in _FIXED}
    claims = [
        *(_theorem_1(name, rates[name].mean(axis=0), theory[name]) for name in _FIXED),
        _theorem_2(runs["BayGO"], _slowest(rates["BayGO"]), theory["FulCon"].min()),
        _faster(rates, "FulCon", "section III-D"),
        _faster(rates, "random", NOT_IN_THE_PAPER),
        _faster_on_a_ring(rates[_ON_A_RING], runs[_ON_A_RING][0].outcome),
        lemma_1([stays_connected(each.histories) for each in runs["BayGO"]], "complete"),
        lemma_1([stays_connected(each.histories) for each in runs[_ON_A_RING]], "ring"),
        _adds_evidence(-curves.pop(DEFAULT)[:, -1].mean(axis=0) * _BATCH / _ROWS),
    ]
    times = np.arange(1, rounds + 1)
    series = [Series(name, times, each.max(axis=2).mean(axis=0)) for name, each in curves.items()]
    series.append(Series("theorem 1 for FulCon", times, -theory["FulCon"].min() * times, "dashed"))
    chart = Chart("rate", "The likeliest wrong hypothesis", "round", "log of the belief", series)
    method = (
        f"Six agents, a true and three wrong linear hypotheses, {_BATCH} of {_ROWS:,} rows a "
        f"round; {seeds} seeds of {rounds} rounds. A rate is in nats a round over the second "
        "half, at the agent that believes the hypothesis most."
    )
    return Findings(claims, [chart], method)


def _trial(bench: Bench, rounds: int) -> dict[str, Recording]:
    bench.say(f"seed {bench.seed}")
    random, agents = generator(bench.seed, "rows"), len(_SIZES)
    tables = {
        name: dict(zip(_FEATURES, sizes[:, None] * random.choice((-1, 1), (3, _ROWS)), strict=True))
        | {"y": random.normal(size=_ROWS)}
        for name, sizes in zip(agent_ids(agents), _SIZES, strict=True)
    }
    model = {"target": "y", "hypotheses": _HYPOTHESES, "noise": 1, "batch": _BATCH}
    settings = {
        name: settings_of(name, agents) | {"agents": None}
        for name in (*_FIXED, "BayGO", "random", DEFAULT)
    }
    settings[_ON_A_RING] = settings["BayGO"] | {"graph": "ring"}
    return {
        name: bench.record(bench.plan(tables, rounds=rounds, **model, **options))
        for name, options in settings.items()
    }


def _log_beliefs(recording: Recording) -> np.ndarray:
    """The highest of any agent, with shape (rounds, wrong hypotheses)."""
    paths = map(recording.posteriors, recording.histories)
    logs = [
        [cast(DiscretePosterior, p).belief.log_probabilities[1:] for p in path] for path in paths
    ]
    return np.asarray(np.max(logs, axis=0))


def _centrality(outcome: Outcome) -> np.ndarray:
    """Under uniform weights, the stationary distribution is in proportion to degree plus one."""
    members = outcome.plan.network.members
    shares = np.array([len(members[name].neighbours or ()) + 1 for name in sorted(members)])
    return np.asarray(shares / shares.sum())


def _slowest(rates: np.ndarray) -> float:
    return float(rates.min(axis=1).mean())


def _listed(rates: np.ndarray) -> str:
    return ", ".join(f"{rate:.2f}" for rate in rates)


def _theorem_1(strategy: str, measured: np.ndarray, predicted: np.ndarray) -> Claim:
    return Claim(
        f"{strategy}: each wrong hypothesis decays at the sum of centrality times information",
        f"Theorem 1: {_listed(predicted)}",
        _listed(measured),
        np.allclose(measured, predicted, rtol=_TOLERANCE),
    )


def _theorem_2(runs: Sequence[Recording], measured: float, equal_weights: float) -> Claim:
    """Eq. 12 in the last round, from the divergences that the agents chose by.

    Any rate is above a bound of nearly zero, so the bound must also come near theorem 1's.
    """
    rate = (1 - runs[0].outcome.plan.study.keys["delta"]) * max(
        neighbour.kl or 0.0
        for run in runs
        for agent in run.outcome.agents.values()
        for neighbour in agent.report.neighbours.values()
    )
    return Claim(
        "Eq. 12 bounds BayGO's rate from below, by a tenth or more of what equal weights reach",
        f"Theorem 2; theorem 1 gives equal weights {equal_weights:.2f}",
        f"it decays at {measured:.2f}, and eq. 12 ends at {rate:.0e} or less",
        equal_weights / 10 <= rate <= measured,
    )


def _faster(rates: Mapping[str, np.ndarray], rival: str, source: str) -> Claim:
    ours, theirs = rates["BayGO"].min(axis=1), rates[rival].min(axis=1)
    return Claim(
        f"The slowest wrong hypothesis decays faster under BayGO than under {rival}",
        source,
        f"{ours.mean():.2f} against {theirs.mean():.2f}; "
        f"faster in {(ours > theirs).sum()} of {len(ours)} runs",
        ours.mean() > theirs.mean(),
    )


def _faster_on_a_ring(rates: np.ndarray, outcome: Outcome) -> Claim:
    ours, theirs = rates.min(axis=1), (_centrality(outcome) @ _INFORMATION).min()
    return Claim(
        "On a ring, the slowest wrong hypothesis decays faster under BayGO than with equal weights",
        f"section III-D; theorem 1 gives equal weights {theirs:.2f}",
        f"{ours.mean():.2f}; faster in {(ours > theirs).sum()} of {len(ours)} runs",
        ours.mean() > theirs,
    )


def _adds_evidence(measured: np.ndarray) -> Claim:
    return Claim(
        f"Our default adds the sites' evidence: {_BATCH} rows a site count as if pooled",
        f"Bayes' rule: {_listed(_INFORMATION.sum(axis=0))}",
        _listed(measured),
        np.allclose(measured, _INFORMATION.sum(axis=0), rtol=_TOLERANCE),
    )
