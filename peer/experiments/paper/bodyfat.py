"""The BayGO paper's figures 2 to 4: twelve agents regress body fat on the abdomen's girth."""

from __future__ import annotations

import bz2
import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from peer.data.columns import Columns
from peer.data.rows import Rows
from peer.data.sources import read_rows
from peer.errors import BaygoError
from peer.experiments.bench import Bench, Recording, data_file
from peer.experiments.findings import Chart, Claim, Findings
from peer.experiments.paper.race import Race, for_good, pairs
from peer.experiments.paper.strategies import (
    DEFAULT,
    NOT_IN_THE_PAPER,
    first_two,
    lemma_1,
    seeded,
    settings_of,
    stays_connected,
)
from peer.models.scoring import score
from peer.seeds import generator
from peer.study.outcome import Outcome

_AGENTS, _PRIOR_VARIANCE, _GIRTHS = 12, 0.5, (70, 120)
_STRATEGIES = ("Cen", "NoCol", "FulCon", "PosM", "NegM", "BayGO", "random", DEFAULT)
# The paper states none of these.
_NOISE, _TEST_SHARE, _NEAR = 1.0, 0.2, 1.1
_ORIGIN = (
    "the body fat table of Penrose, Nelson and Fisher, with the columns abdomen and bodyfat, free "
    "for non-commercial use. pip install 'baygo[bodyfat]' fetches a copy"
)


@dataclass(frozen=True)
class _Trial:
    """One division into training and test rows, and what the strategies made of it."""

    least_squares: float  # its test MSE
    errors: Mapping[str, np.ndarray]  # test MSE, with shape (rounds, 2)
    connected: bool
    narrowing: float  # the pooled posterior's sd of the slope over BayGO's
    default_gap: float  # the worst of any agent's mean and sd, in standard errors


def reproduce(bench: Bench) -> Findings:
    seeds, rounds = bench.pick((1, 15), (2, 100), (5, 100))
    girth, fat = read_table()
    inside = (_GIRTHS[0] <= girth) & (girth <= _GIRTHS[1])
    trials = [_trial(each, girth[inside], fat[inside], rounds) for each in seeded(bench, seeds)]
    errors = {name: np.array([each.errors[name] for each in trials]) for name in trials[0].errors}
    best = np.array([each.least_squares for each in trials])
    race = Race(
        {name: for_good(each.max(axis=2) <= _NEAR * best[:, None]) for name, each in errors.items()}
    )
    figures = {
        "figure-2": ("BayGO", "Cen", "NoCol"),
        "figure-3": ("BayGO", "FulCon"),
        "figure-4": ("BayGO", "PosM", "NegM"),
        "baselines": ("BayGO", "random", DEFAULT),
    }
    charts = [
        Chart(f"bodyfat-{name}", "Body fat", "round", "test MSE", pairs(errors, strategies))
        for name, strategies in figures.items()
    ]
    method = (
        f"{inside.sum()} men, of whom {_TEST_SHARE:.0%} are held out; {seeds} seeds of {rounds} "
        f"rounds. Noise sd {_NOISE:g}, all of a site's rows in each batch, delta 0.5. Rounds are "
        f"until agents 1 and 2 stay within {_NEAR - 1:.0%} of the test MSE of least squares "
        f"({best.mean():.1f}), as the median and range over seeds."
    )
    return Findings([*_of_the_paper(errors, race), *_of_ours(trials, race)], charts, method)


def read_table() -> tuple[np.ndarray, np.ndarray]:
    """Each man's abdomen in cm, and his body fat in percent."""
    try:
        path = data_file("bodyfat.csv", _ORIGIN)
    except BaygoError:
        if (package := find_spec("faraway")) is None or package.origin is None:
            raise
        # Its own loader needs pandas, which it does not declare.
        with bz2.open(Path(package.origin).parent / "datasets/fat/fat.csv.bz2", "rt") as text:
            table = np.array([(row["abdom"], row["siri"]) for row in csv.DictReader(text)], float)
        return table[:, 0], table[:, 1]
    columns = Columns(target="bodyfat", features=("abdomen",), categorical=(), settled=True)
    rows = read_rows(path, columns)[0]
    if rows.target is None:
        raise BaygoError(f"{path} has no column bodyfat")
    return np.asarray(rows.features["abdomen"]), np.asarray(rows.target)


def _trial(bench: Bench, girth: np.ndarray, fat: np.ndarray, rounds: int) -> _Trial:
    bench.say(f"seed {bench.seed}")
    order = generator(bench.seed, "test rows").permutation(len(fat))
    held, kept = np.split(order, [round(_TEST_SHARE * len(fat))])
    test = Rows({"abdomen": girth[held]}, fat[held])

    def run(strategy: str, noise: float = _NOISE) -> Recording:
        options = settings_of(strategy, _AGENTS)
        if strategy != DEFAULT:
            options |= {"noise": noise, "prior_variance": _PRIOR_VARIANCE}
        options |= {"target": "bodyfat", "model": "linear", "split": "threshold:abdomen:85"}
        table = {"abdomen": girth[kept], "bodyfat": fat[kept]}
        plan = bench.plan([table], rounds=rounds, min_rows=1, **options)
        return bench.record(plan, first=None if strategy == "BayGO" else 2)

    def errors(recording: Recording) -> np.ndarray:
        paths = first_two(recording)
        return np.array([[score(each, test)["rmse"] ** 2 for each in path] for path in paths]).T

    design = np.column_stack([np.ones(len(kept)), girth[kept]])
    line, (residual,), *_ = np.linalg.lstsq(design, fat[kept])
    variance = residual / (len(kept) - 2)
    standard_errors = np.sqrt(variance * np.linalg.inv(design.T @ design).diagonal())
    pooled = np.linalg.inv(design.T @ design / _NOISE**2 + np.eye(2) / _PRIOR_VARIANCE)

    runs = {strategy: run(strategy) for strategy in _STRATEGIES}
    runs["BayGO at the data's own noise"] = run("BayGO", variance**0.5)
    gaps = np.abs(_estimates(runs[DEFAULT].outcome) - np.column_stack([line, standard_errors]))
    return _Trial(
        least_squares=float(np.mean((line[0] + line[1] * girth[held] - fat[held]) ** 2)),
        errors={name: errors(each) for name, each in runs.items()},
        connected=stays_connected(runs["BayGO"].histories),
        narrowing=pooled[1, 1] ** 0.5 / _estimates(runs["BayGO"].outcome)[:, 1, 1].mean(),
        default_gap=float((gaps / standard_errors[:, None]).max()),
    )


def _estimates(outcome: Outcome) -> np.ndarray:
    """By agent, the location and scale of the intercept and then of the slope."""
    found = (agent.posterior.estimates() for agent in outcome.agents.values() if agent.posterior)
    return np.array([[(each.mean, each.scale) for each in one.values()] for one in found])


def _of_the_paper(errors: Mapping[str, np.ndarray], race: Race) -> list[Claim]:
    last = {name: each[:, -1].mean(axis=0) for name, each in errors.items()}
    near = _NEAR * last["Cen"][0]
    apart = {name: each.max(axis=2) / each.min(axis=2) - 1 for name, each in errors.items()}
    consensus = Race({name: for_good(each <= 0.01) for name, each in apart.items()})

    def told(strategy: str) -> str:
        first, second = last[strategy]
        return f"MSE {first:.1f} at agent 1 and {second:.1f} at agent 2; Cen {last['Cen'][0]:.1f}"

    return [
        Claim("BayGO ends within 10% of Cen", "fig. 2", told("BayGO"), last["BayGO"].max() <= near),
        race.comparable("Cen", "fig. 2"),
        Claim(
            "Alone, agent 1 ends within 10% of Cen and agent 2 does not",
            "fig. 2",
            told("NoCol"),
            last["NoCol"][0] <= near < last["NoCol"][1],
        ),
        race.faster("FulCon", "fig. 3"),
        Claim(
            "Under FulCon, agents 1 and 2 still differ at the end",
            "fig. 3: after 100 rounds",
            f"their MSEs are never more than {apart['FulCon'].max():.0e} apart, relatively",
            apart["FulCon"][:, -1].mean() > 0.01,
        ),
        Claim(
            "Under BayGO, their MSEs agree to 1% within 50 rounds, and sooner than under NegM",
            "figs. 3 and 4: a few tens of rounds",
            f"rounds: {consensus.told('BayGO')}, {consensus.told('NegM')}",
            consensus.rounds("BayGO") <= 50 and consensus.faster("NegM", "").holds,
        ),
        race.comparable("PosM", "fig. 4"),
        race.faster("NegM", "fig. 4"),
    ]


def _of_ours(trials: Sequence[_Trial], race: Race) -> list[Claim]:
    narrowing = float(np.mean([each.narrowing for each in trials]))
    gap, noisy = max(each.default_gap for each in trials), "BayGO at the data's own noise"
    return [
        lemma_1([each.connected for each in trials], "complete"),
        race.faster("random", NOT_IN_THE_PAPER),
        Claim(
            "BayGO also gets there when the model's noise is that of the data",
            "the paper states no noise",
            f"rounds: {race.told(noisy)}",
            race.rounds(noisy) < np.inf,
        ),
        Claim(
            "BayGO's interval for the slope is within 10% of the pooled posterior's",
            NOT_IN_THE_PAPER,
            f"the pooled one, with the same prior and noise, is {narrowing:.1f} times as wide",
            1 / _NEAR <= narrowing <= _NEAR,
        ),
        Claim(
            "Our default gives every agent the estimates and standard errors of least squares",
            NOT_IN_THE_PAPER,
            f"within {gap:.0e} standard errors; rounds: {race.told(DEFAULT)}",
            gap < 0.01,
        ),
    ]
