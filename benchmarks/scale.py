"""The linear model against agents, degree and model size: `python -m benchmarks.scale`.

Give `simulated` or `processes` to run only that part. Every run is checked against least squares.
"""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.commands import chosen_parts, measure, print_header, print_row, write_regression

ROWS_AN_AGENT = 30
# Agents, degree, features.
SIMULATED = [
    *[(10, 4, 3), (100, 4, 3), (1000, 4, 3)],
    *[(100, 2, 3), (100, 8, 3), (100, 16, 3)],
    *[(100, 4, 10), (100, 4, 30), (100, 4, 100)],
]


def learn(command, folder, agents, degree, features, watch_agents=False):
    table = folder / f"{agents}-{features}.csv"
    slope = write_regression(table, agents * ROWS_AN_AGENT, features)
    options = "--target", "y", "--agents", agents, "--graph", f"regular:{degree}", "--json"
    run = measure(command, table, *options, watch_agents=watch_agents)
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in chosen_parts(processes, simulated):
            part(Path(scratch))
