"""What masks cost on a logistic study: python -m benchmarks.masks [PART...].

Times are from launch to exit. The error is the largest in a coefficient, in standard errors of the
pooled fit. The competitors are installed on first use, each in its own environment.
"""

import os
import subprocess
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import statsmodels.api as sm
from scipy.special import expit

from benchmarks.commands import chosen_parts, measure, print_header, print_row
from benchmarks.competitors.environments import python_of

COMPETITORS = Path(__file__).resolve().parent / "competitors"
FEATURES, ROWS_A_SITE, NEWTON_ROUNDS = 8, 500, 6
TERMS = ["intercept", *(f"x{at}" for at in range(FEATURES))]


def write_sites(folder, sites):
    """Returns their files, and the pooled fit."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(sites * ROWS_A_SITE, FEATURES)).round(4)
    target = random.random(len(inputs)) < expit(inputs @ random.normal(0, 0.5, FEATURES) - 1)
    files, header = [folder / f"s{at}.csv" for at in range(sites)], ",".join([*TERMS[1:], "y"])
    for file, rows in zip(files, np.split(np.column_stack([inputs, target]), sites), strict=True):
        np.savetxt(file, rows, "%g", ",", header=header, comments="")
    return files, sm.Logit(target, sm.add_constant(inputs)).fit(disp=False, tol=1e-12)


def error_of(coefficients, pooled):
    return f"{(np.abs(coefficients - pooled.params) / pooled.bse).max():.1e}"


def compare(sites, kinds, repeats, command="run"):
    with TemporaryDirectory() as folder:
        files, pooled = write_sites(Path(folder), sites)
        for privacy in kinds:
            options = "--target", "y", "--privacy", privacy, "--min-rows", 3, "--json"
            runs = [measure(command, *files, *options) for _ in range(repeats)]
            result = runs[-1].result
            assert result["complete"] and result["privacy"] == privacy
            found = [result["agents"][0]["coefficients"][term]["mean"] for term in TERMS]
            print_row(
                *(f"BayGO, {privacy}", sites, f"{median(run.seconds for run in runs):.1f}"),
                *(error_of(found, pooled), f"{result['bytes'] / 1e6:.1f}"),
            )


def twelve():
    compare(12, ["open", "masked"], repeats=3)


def hundred():
    compare(100, ["masked"], repeats=1)


def simulated():
    for sites in (25, 100):
        compare(sites, ["masked"], repeats=1, command="simulate")


def others():
    programs = {
        "NVFlare, Newton recipe (open)": ("nvflare", "nvflare_newton.py"),
        "Flower, SecAgg+ (one process)": ("flower", "flower_secagg.py"),
    }
    paths = os.pathsep.join(map(str, [COMPETITORS, COMPETITORS / "loopback"]))
    environment = os.environ | {"PYTHONPATH": paths, "FLWR_TELEMETRY_ENABLED": "0"}
    for label, (name, script) in programs.items():
        with TemporaryDirectory() as folder:
            _, pooled = write_sites(Path(folder), 12)
            command = [python_of(name), COMPETITORS / script, folder, 12, FEATURES, NEWTON_ROUNDS]
            started = time.perf_counter()
            done = subprocess.run(
                [*map(str, command)], env=environment, cwd=folder, capture_output=True, text=True
            )
            seconds = time.perf_counter() - started
            if done.returncode:
                raise SystemExit(f"{label} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
            found = np.loadtxt(Path(folder, "coefficients.txt"))
            print_row(label, 12, f"{seconds:.1f}", error_of(found, pooled), "")


if __name__ == "__main__":
    print_header("Program", "Sites", "Seconds", "Error", "MB sent")
    for part in chosen_parts(twelve, hundred, simulated, others):
        part()
