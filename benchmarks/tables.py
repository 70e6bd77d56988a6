"""Regression on tables: python -m benchmarks.tables [weather] [defaults] [coverage] [scaling].

`weather` and `defaults` need weather/weatherAUS.csv.gz under $BAYGO_DATA_DIR.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import chosen_parts, measure, print_header, print_row

os.environ.setdefault("OMP_NUM_THREADS", "1")

FEATURES = ["MinTemp", "MaxTemp", "Rainfall", "Humidity3pm", "WindSpeed3pm", "WindDir3pm"]
PROBLEMS = 2000
ROWS_A_COEFFICIENT = 50
# Rows, features and agents.
SIZES = [(500_000, 9, 1), (5_000_000, 9, 1), (200_000, 9, 8), (2_000_000, 9, 8), (50_000, 200, 4)]


def weather_file():
    if "BAYGO_DATA_DIR" not in os.environ:
        raise SystemExit("set BAYGO_DATA_DIR to the folder that holds weather/weatherAUS.csv.gz")
    return Path(os.environ["BAYGO_DATA_DIR"], "weather", "weatherAUS.csv.gz")


def weather():
    import pandas as pd

    from tests.regressions import reference

    frame = pd.read_csv(weather_file(), usecols=[*FEATURES, "RainTomorrow", "Location"]).dropna()
    frame = frame.drop(columns="Location")
    expected = reference(frame.rename(columns={"RainTomorrow": "y"}))
    options = "--site", "Location", "--target", "RainTomorrow", "--features", ",".join(FEATURES)
    print_header(
        "Command", "Agents", "Rows", "Worst mean, in errors", "Worst sd", "Seconds", "MB sent"
    )
    for command in ("simulate", "run"):
        run = measure(command, weather_file(), *options, "--site-effects", "none", "--json")
        agents, gaps = run.result["agents"], []
        assert sum(agent["rows"] for agent in agents) == len(frame)
        for agent in agents:
            assert agent["coefficients"].keys() == expected.keys()
            for name, (mean, error) in expected.items():
                found = agent["coefficients"][name]
                gaps.append((abs(found["mean"] - mean) / error, abs(found["sd"] / error - 1)))
        means, sds = map(max, zip(*gaps, strict=True))
        costs = f"{run.seconds:.1f}", f"{run.result['bytes'] / 1e6:.0f}"
        print_row(command, len(agents), f"{len(frame):,}", f"{means:.1g}", f"{sds:.3%}", *costs)


def defaults():
    options = "--site", "Location", "--target", "RainTomorrow"
    run = measure("simulate", weather_file(), *options, "--site-effects", "none", "--json")
    result = run.result
    print_header("Coefficients", "Rows", "Seconds", "CPU seconds", "MB sent")
    rows, sent = sum(agent["rows"] for agent in result["agents"]), result["bytes"] / 1e6
    count = len(result["agents"][0]["coefficients"])
    print_row(count, f"{rows:,}", f"{run.seconds:.0f}", f"{run.cpu_seconds:.0f}", f"{sent:.0f}")
    print("", *(f"- {note}" for note in result["notes"]), sep="\n")


def coverage():
    """Each problem is learned by two or three sites that see different ranges of one feature."""
    import numpy as np

    import peer

    print_header("Model", "Problems", "Intervals", "Share of 95% intervals that hold the truth")
    for model in ("linear", "logistic"):
        held = []
        for seed in range(PROBLEMS):
            random = np.random.default_rng(seed)
            width, sites = random.integers(1, 6), random.integers(2, 4)
            rows = ROWS_A_COEFFICIENT * (width + 1) * random.integers(1, 4)
            inputs = random.normal(size=(rows, width)) + random.normal(size=(rows, 1)) / 2
            truth = random.normal(0, 0.7, width + 1)
            signal = truth[0] + inputs @ truth[1:]
            if model == "linear":
                target = signal + random.normal(0, random.uniform(0.2, 5), rows)
            else:
                target = random.logistic(size=rows) < signal
            site = inputs[:, 0].argsort().argsort() * sites // rows
            estimates = peer.fit(inputs, target, site=site, model=model).estimates.values()
            for estimate, value in zip(estimates, truth, strict=True):
                low, high = estimate.interval()
                held.append(low <= value <= high)
        print_row(model, f"{PROBLEMS:,}", f"{len(held):,}", f"{np.mean(held):.2%}")


def scaling():
    print_header(
        "Model", "Rows", "Features", "Agents", "Seconds", "CPU seconds", "Peak MiB", "Bytes"
    )
    for rows, features, agents in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            path, names = Path(folder, "table.csv"), [f"x{at}" for at in range(1, features)]
            numbers = ", ".join(f"round(100 * random(), 4) AS {name}" for name in names)
            query = (
                "SELECT setseed(0); COPY (SELECT *, round((x1 - x2) / 50 + random(), 4) AS "
                "linear, random() < 1 / (1 + exp((x2 - x1) / 50)) AS logistic FROM (SELECT "
                f"{numbers}, 'level' || (range % 8) AS kind FROM range({rows}))) TO '{path}'"
            )
            # A child inherits its parent's peak memory, so the parent does none of the work.
            writing = f"import duckdb; duckdb.connect(config={{'threads': 1}}).execute({query!r})"
            subprocess.run([sys.executable, "-c", writing], check=True, stdout=subprocess.DEVNULL)
            for model in ("linear", "logistic"):
                run = measure(
                    *("simulate", path, "--target", model, "--agents", agents, "--json"),
                    *("--features", ",".join([*names, "kind"])),
                )
                assert sum(agent["rows"] for agent in run.result["agents"]) == rows
                costs = f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_mib:.0f}"
                print_row(model, f"{rows:,}", features, agents, *costs, f"{run.result['bytes']:,}")


if __name__ == "__main__":
    # Scaling comes first, while this process is still small.
    for part in chosen_parts(scaling, weather, defaults, coverage):
        part()
