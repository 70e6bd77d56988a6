"""Seconds from `study submit` to the result, and an idle agent's memory after many studies.

python -m benchmarks.studies [STUDIES]
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

import peer
from benchmarks.commands import measure, network_on

SITES, ROWS, FEATURES = "abcd", 5000, 8


def write_table(path, seed):
    draw = np.random.default_rng(seed)
    x = draw.normal(size=(ROWS, FEATURES)).round(4)
    table = pd.DataFrame(x, columns=[f"x{at}" for at in range(FEATURES)])
    risk = 1 / (1 + np.exp(-x @ np.linspace(-0.5, 0.5, FEATURES)))
    table.assign(y=(draw.random(ROWS) < risk).astype(int)).to_csv(path, index=False)


def main(studies=50):
    with tempfile.TemporaryDirectory() as name, ExitStack() as exits:
        files = {site: Path(name, f"{site}.csv") for site in SITES}
        for number, path in enumerate(files.values()):
            write_table(path, number)
        folder, agents = exits.enter_context(network_on(Path(name), files))

        def cpu():
            return sum(sum(each.cpu_times()[:2]) for each in agents)

        def memory():
            return max(each.memory_info().rss for each in agents) / 2**20

        print(f"idle with no study: {memory():.0f} MiB")
        for number in range(5):
            before = cpu()
            options = "--target", "y", "--model", "logistic", "--wait", "--json"
            done = measure("study", "submit", folder, "--name", f"first-{number}", *options)
            assert done.result["complete"] and done.result["rows_used"] == ROWS * len(SITES)
            print(
                f"study {number + 1}, {done.result['privacy']}: {done.seconds:.2f} s from the "
                f"command's launch to its exit; CPU {done.cpu_seconds:.2f} s in the command and "
                f"{cpu() - before:.2f} s in the agents"
            )
        network, seconds = peer.connect(folder), []
        for number in range(5, studies):
            started = time.perf_counter()
            assert network.result(
                network.submit(f"s{number}", target="y", model="logistic")
            ).complete
            seconds.append(time.perf_counter() - started)
        if seconds:
            print(f"from Python, median of {len(seconds)}: {median(seconds):.2f} s")
        time.sleep(5)
        before = cpu()
        time.sleep(5)
        share = (cpu() - before) / 5 / len(agents)
        print(f"idle after {studies} studies: {memory():.0f} MiB, {share:.1%} of a core")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
