"""Will it rain tomorrow? Stations with a month of days each, joined to their four nearest."""

from __future__ import annotations

import csv
import gzip
from typing import Any

import numpy as np

from peer.data.rows import Labels, Rows
from peer.experiments.bench import Bench, data_file
from peer.experiments.findings import Chart, Claim, Findings, Series, level
from peer.models.scoring import score
from peer.seeds import generator
from peer.study.outcome import Outcome

_ORIGIN = "from the Australian Bureau of Meteorology, through the R package rattle"
_FEATURES = ("MinTemp", "MaxTemp", "Rainfall", "Humidity9am", "Humidity3pm", "WindSpeed3pm")
_TARGET, _DAYS, _FIRST_TEST_DAY = "RainTomorrow", 30, "2017"


def reproduce(bench: Bench) -> Findings:
    stations = data_file("weather/stations.csv", f"the table locationsAUS, {_ORIGIN}")
    tables, tests = _split(bench)
    rounds = bench.pick(80, 200, 600)
    etas = bench.pick((0, 0.1), (0, 0.01, 0.1, 1), (0, 0.003, 0.01, 0.03, 0.1, 0.3, 1))
    settings: dict[str, Any] = {"target": _TARGET, "model": "logistic"}

    def error(outcome: Outcome) -> float:
        """The mean over stations, each on its own later days."""
        found = {name: agent.posterior for name, agent in outcome.agents.items()}
        scores = [score(each, tests[name]) for name, each in found.items() if each]
        return 1 - float(np.mean([each["accuracy"] for each in scores]))

    def run(eta: float | None) -> Outcome:
        bench.say("eta by validation" if eta is None else f"eta = {eta}")
        options = {"coordinates": stations, "eta": eta, "rounds": rounds}
        return bench.run(bench.plan(tables, algorithm="multitask", **settings, **options))

    errors, validated = [error(run(eta)) for eta in etas], run(None)
    ours, eta = error(validated), next(iter(validated.agents.values())).report.quality["eta"]
    careful = np.mean([_ridge_error(tables[name], tests[name]) for name in tables])
    # Without a penalty a month of days overfits, which any prior would mend, with no network.
    gain, best = 1 - ours / min(errors[0], float(careful)), int(np.argmin(errors))
    claims = [
        Claim(
            f"With {_DAYS} days a station, the error is 15% below the best of going alone",
            "Vlaski, on other stations: 0.309 alone, 0.225 at best",
            f"{ours:.3f} at the validated eta of {eta:g}; alone {errors[0]:.3f}, or {careful:.3f} "
            f"with a ridge: {gain:.1%} below",
            gain >= 0.15,
        ),
        Claim(
            "The error falls steeply from eta = 0, then is nearly flat",
            "Vlaski: 0.309, 0.232, 0.225, 0.226, 0.228, 0.232",
            ", ".join(f"{each:.3f} at {at:g}" for at, each in zip(etas, errors, strict=True)),
            errors[-1] - errors[best] < (errors[0] - errors[best]) / 4,
        ),
        Claim(
            "It beats stations that go alone with a prior against overfitting",
            "Ridge logistic regression, one station at a time",
            f"{ours:.3f} against {careful:.3f}: {1 - ours / careful:.1%} below",
            bool(ours < careful),
        ),
    ]
    series = [
        Series("multitask", etas[1:], errors[1:]),
        Series("chosen by validation", [eta or etas[1]], [ours], "points"),
        level("alone", errors[0], etas[1:]),
        level("alone, with a ridge", float(careful), etas[1:]),
    ]
    chart = Chart("weather", "Predicting tomorrow's rain", "eta", "test error", series, "log")
    method = (
        f"{len(tables)} stations, each with {_DAYS} random days before {_FIRST_TEST_DAY} and "
        f"tested on all its later ones; logistic regression on {', '.join(_FEATURES)}; the 4 "
        f"nearest neighbours, the default step, {rounds} rounds."
    )
    return Findings(claims, [chart], method)


def _split(bench: Bench) -> tuple[dict[str, dict[str, np.ndarray]], dict[str, Rows]]:
    path = data_file("weather/weatherAUS.csv.gz", f"the table weatherAUS, {_ORIGIN}")
    days: dict[str, list[list[str]]] = {}
    with gzip.open(path, "rt", newline="") as file:
        for row in csv.DictReader(file):
            if all(values := [row[name] for name in ("Date", *_FEATURES, _TARGET)]):
                days.setdefault(row["Location"], []).append(values)
    tables, tests = {}, {}
    for station, rows in sorted(days.items()):
        dates, *numbers, rain = np.array(rows).T
        table = {name: each.astype(float) for name, each in zip(_FEATURES, numbers, strict=True)}
        late = dates >= _FIRST_TEST_DAY
        if (~late).sum() >= _DAYS and late.any():
            early = generator(bench.seed, station).choice(np.flatnonzero(~late), _DAYS, False)
            tables[station] = {name: each[early] for name, each in {**table, _TARGET: rain}.items()}
            tests[station] = Rows(table, Labels((rain == "Yes").astype(int), ("No", "Yes")))[late]
    return tables, tests


def _ridge_error(table: dict[str, np.ndarray], test: Rows) -> float:
    """Of one station's own fit, with a unit normal prior on each standardised slope."""
    from scipy.optimize import minimize

    known, new = (
        np.column_stack([np.asarray(each[n]) for n in _FEATURES]) for each in (table, test.features)
    )
    centre, scale = known.mean(axis=0), known.std(axis=0) + 1e-9
    signs = np.where(table[_TARGET] == "Yes", 1, -1)

    def odds(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return weights[0] + (rows - centre) / scale @ weights[1:]

    def cost(weights: np.ndarray) -> float:
        return float(
            np.logaddexp(0, -signs * odds(weights, known)).sum() + weights[1:] @ weights[1:] / 2
        )

    assert isinstance(test.target, Labels)
    fit = minimize(cost, np.zeros(1 + len(_FEATURES))).x
    return float(np.mean((odds(fit, new) > 0) != test.target.codes))
