"""The linear model against agents, degree and model size: `python -m benchmarks.scale`.

Give `processes`, `simulated`, `released` or `hard` to run only those parts. Every linear run is
checked against least squares.
"""

import subprocess
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.commands import chosen_parts, measure, print_header, print_row, write_regression

ROWS_AN_AGENT = 30
RELEASED = "57b81a4"
# Command, agents, repeats.
BESIDE_RELEASED = [("run", 100, 3), ("simulate", 1000, 1)]
# Agents, degree, features.
SIMULATED = [
    *[(10, 4, 3), (100, 4, 3), (1000, 4, 3)],
    *[(100, 2, 3), (100, 8, 3), (100, 16, 3)],
    *[(100, 4, 10), (100, 4, 30), (100, 4, 100)],
]


def learn(command, folder, agents, degree, features, **how):
    graph = degree if isinstance(degree, str) else f"regular:{degree}"
    table = folder / f"{agents}-{features}.csv"
    slope = write_regression(table, agents * ROWS_AN_AGENT, features)
    options = "--target", "y", "--agents", agents, "--graph", graph, "--json"
    run = measure(command, table, *options, **how)
    errors = [abs(each["coefficients"]["x0"]["mean"] / slope - 1) for each in run.result["agents"]]
    assert len(errors) == agents and max(errors) < 1e-8, max(errors)
    return run


def costs(run):
    result = run.result
    rounds = max(each["rounds"] for each in result["agents"])
    return rounds, f"{result['bytes'] / len(result['agents']) / 1000:,.1f}"


def simulated(folder):
    print_header("Agents", "Degree", "Features", "Seconds", "Rounds", "kB an agent", "Peak MiB")
    for case in SIMULATED:
        run = learn("simulate", folder, *case)
        print_row(*case, f"{run.seconds:.1f}", *costs(run), f"{run.peak_mib:.0f}")


def processes(folder):
    print_header(
        "Processes", "Seconds", "Rounds", "kB an agent", "Largest agent, MiB", "Summed PSS, MiB"
    )
    for agents, repeats in ((12, 5), (100, 3)):
        runs = [learn("run", folder, agents, 4, 3) for _ in range(repeats)]
        seconds = median(run.seconds for run in runs)
        watched = learn("run", folder, agents, 4, 3, watch_agents=True)
        memory = f"{watched.agent_mib:.0f}", f"{watched.summed_pss_mib:,.0f}"
        print_row(agents, f"{seconds:.1f}", *costs(runs[0]), *memory)


def released(folder):
    """Runs of the two versions alternate, so that both meet the same machine."""
    (checkout := folder / "released").mkdir()
    archive = ["git", "-C", Path(__file__).parents[1], "archive", RELEASED, "peer"]
    subprocess.run(["tar", "-xC", checkout], input=subprocess.check_output(archive), check=True)
    learn("run", folder, 12, 4, 3, checkout=checkout)  # compiles its modules
    print_header("Seconds", RELEASED, "Now", "Times as fast")
    for command, agents, repeats in BESIDE_RELEASED:
        runs = [
            [
                learn(command, folder, agents, 4, 3, checkout=each).seconds
                for each in (checkout, None)
            ]
            for _ in range(repeats)
        ]
        then, now = map(median, zip(*runs, strict=True))
        print_row(
            f"`{command}`, {agents:,} agents", f"{then:.1f}", f"{now:.1f}", f"{then / now:.2f}"
        )


def hard(folder):
    print_header("Simulated", "Seconds", "Rounds", "kB an agent")
    run = learn("simulate", folder, 300, "star", 3)
    print_row("A star of 300", f"{run.seconds:.1f}", *costs(run))
    random, classes = np.random.default_rng(0), np.arange(3000) % 30
    for features in (4, 8):
        inputs = random.normal(size=(30, features))[classes] + random.normal(size=(3000, features))
        header = ",".join([*(f"x{at}" for at in range(features)), "site", "y"])
        cells, formats = np.column_stack([inputs, classes // 5, classes]), "%.4f," * features
        np.savetxt(
            table := folder / "classes.csv", cells, formats + "s%d,c%d", header=header, comments=""
        )
        run = measure("simulate", table, "--target", "y", "--site", "site", "--json")
        assert run.result["complete"]
        print_row(f"30 classes, 5 a site, {features} features", f"{run.seconds:.1f}", *costs(run))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in chosen_parts(processes, simulated, released, hard):
            part(Path(scratch))
