"""The BayGO paper's figures 5 to 7 and table I: six agents learn digits, and one has 80%."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from peer.experiments.bench import Bench
from peer.experiments.findings import Chart, Claim, Findings
from peer.experiments.paper import digits
from peer.experiments.paper.digits import MINIBATCH, SHARE, LearningCurves
from peer.experiments.paper.race import Race, at_every_line, pairs
from peer.experiments.paper.strategies import DEFAULT, NOT_IN_THE_PAPER, seeded

_STRATEGIES = ("BayGO", "Cen", "FulCon", "PosM", "NegM", "random", DEFAULT)
_POINT = 0.01  # of accuracy
# The paper names no finish line, and any one line may favour someone. So a race has all these.
_LINES = (0.90, 0.92, 0.94, 0.96, 0.98)
_FIGURES = {
    "figure-5": ("BayGO", "Cen"),
    "figure-6": ("BayGO", "FulCon"),
    "figure-7": ("BayGO", "PosM", "NegM"),
    "baselines": ("BayGO", "random", DEFAULT),
}

# By strategy, and then by seed.
Runs = Mapping[str, Sequence[LearningCurves]]


def reproduce(bench: Bench) -> Findings:
    seeds, hidden, rounds = bench.pick((1, 8, 3), (2, 128, 10), (2, 1024, 20))
    runs = {
        name: [digits.run(each, name, hidden, rounds) for each in seeded(bench, seeds)]
        for name in _STRATEGIES
    }
    accuracy = {name: np.array([run.accuracy for run in each]) for name, each in runs.items()}
    charts = [
        Chart(f"mnist-{name}", "MNIST", "round", "test accuracy", pairs(accuracy, strategies))
        for name, strategies in _FIGURES.items()
    ]
    method = (
        f"784-{hidden}-10, {seeds} seeds of {rounds} rounds, scored on every fifth test image. "
        f"Each round a site draws {SHARE:.0%} of its images and makes five passes over them, in "
        f"minibatches of {MINIBATCH}. Rounds are until agents 1 and 2 are both at an accuracy, as "
        "the median and range over seeds. A race must be won at each of "
        f"{', '.join(f'{line:.0%}' for line in _LINES)} that either side reaches."
    )
    return Findings(list(_claims(runs)), charts, method)


def _claims(runs: Runs) -> Iterator[Claim]:
    worse = {name: np.array([run.accuracy.min(axis=1) for run in runs[name]]) for name in runs}
    races = {line: Race({name: each >= line for name, each in worse.items()}) for line in _LINES}
    best = {name: each.max(axis=1).mean() for name, each in worse.items()}
    yield Claim(
        "BayGO's best accuracy is within a point of Cen's",
        "fig. 5",
        f"{best['BayGO']:.1%} against {best['Cen']:.1%}",
        best["BayGO"] >= best["Cen"] - _POINT,
    )
    yield at_every_line(races, Race.faster, "FulCon", "fig. 6: 12 against 60")
    yield _mismatch(runs["FulCon"])
    yield at_every_line(races, Race.comparable, "PosM", "fig. 7: 12 and 12 to 18")
    yield at_every_line(races, Race.faster, "NegM", "fig. 7: 12 against 70 to 80")
    yield _confidence(runs)
    yield _messages(runs, races)
    yield at_every_line(races, Race.faster, "random", NOT_IN_THE_PAPER)
    yield Claim(
        "Our default's best accuracy is at least BayGO's",
        NOT_IN_THE_PAPER,
        f"{best[DEFAULT]:.1%} against {best['BayGO']:.1%}; "
        f"{np.mean([run.bytes for run in runs[DEFAULT]]) / 1e6:,.1f} MB a round",
        best[DEFAULT] >= best["BayGO"],
    )


def _mismatch(runs: Sequence[LearningCurves]) -> Claim:
    gap = max(np.ptp(run.accuracy, axis=1).max() for run in runs)
    return Claim(
        "Under FulCon, agents 1 and 2 differ by over a point",
        "fig. 6: until round 60",
        f"by {100 * gap:.1f} points at most",
        gap > _POINT,
    )


def _confidence(runs: Runs) -> Claim:
    rounds = [number for number in (1, 10, 20) if number <= len(runs["BayGO"][0].confidence)]
    table = {
        name: np.mean([run.confidence for run in runs[name]], axis=0)[np.array(rounds) - 1]
        for name in ("FulCon", "PosM", "NegM", "BayGO")
    }
    highest = table["BayGO"] >= np.max(list(table.values()), axis=0)
    cells = "; ".join(
        f"{name} " + ", ".join(f"{first:.2f}/{second:.2f}" for first, second in rows)
        for name, rows in table.items()
    )
    return Claim(
        "BayGO is the most confident of a 2 in most cells of table I",
        "table I: in 4 of 6; it has 0.35/0.09, 0.66/0.60, 0.74/0.73",
        f"in {highest.sum()} of {highest.size}. Agent 1/2 after rounds {rounds}: {cells}",
        highest.mean() > 0.5,
    )


def _messages(runs: Runs, races: Mapping[float, Race]) -> Claim:
    both = (n for n, race in races.items() if race.rounds("BayGO") + race.rounds("FulCon") < np.inf)
    race = races[line := max(both, default=_LINES[0])]
    sent = {name: race.rounds(name) * runs[name][0].payloads for name in ("FulCon", "BayGO")}
    many, few = (f"{sent[name]:g}{_megabytes(runs[name], race.rounds(name))}" for name in sent)
    ratio = sent["FulCon"] / sent["BayGO"]
    return Claim(
        "FulCon sends 25 times as many posteriors as BayGO, to the highest line that both reach",
        "section IV-B: 1,800 against 72",
        f"{many} against {few} to {line:.0%}: {ratio:.1f} times",
        25 <= ratio < np.inf,
    )


def _megabytes(runs: Sequence[LearningCurves], rounds: float) -> str:
    """At the runs' mean bytes a round."""
    sent = rounds * np.mean([run.bytes for run in runs])
    return f" ({sent / 1e6:,.1f} MB)" if rounds < np.inf else ""
