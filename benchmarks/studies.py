"""Seconds from `study submit` to the result, and an idle agent's memory after many studies.

python -m benchmarks.studies [STUDIES]
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import psutil

import peer
from benchmarks.commands import BAYGO, measure
from peer.runtime.ports import free_addresses

SITES, ROWS, FEATURES = "abcd", 5000, 8


def write_table(path, seed):
    draw = np.random.default_rng(seed)
    x = draw.normal(size=(ROWS, FEATURES)).round(4)
    table = pd.DataFrame(x, columns=[f"x{at}" for at in range(FEATURES)])
    risk = 1 / (1 + np.exp(-x @ np.linspace(-0.5, 0.5, FEATURES)))
    table.assign(y=(draw.random(ROWS) < risk).astype(int)).to_csv(path, index=False)


def main(studies=50):
    with tempfile.TemporaryDirectory() as name, ExitStack() as exits:
        folder, free, agents = Path(name), free_addresses(), []
        measure("init", folder, "--agents", ",".join(SITES))
        path = folder / "network.toml"
        path.write_text(re.sub(r"127\.0\.0\.1:\d+", lambda _: next(free), path.read_text()))
        for number, site in enumerate(SITES):
            write_table(table := folder / f"{site}.csv", number)
            command = [*BAYGO, "agent", folder, "--id", site, "--data", table, "--approve", "all"]
            agent = exits.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            exits.callback(agent.terminate)
            agents.append(psutil.Process(agent.pid))
        while subprocess.run([*BAYGO, "status", folder], capture_output=True).returncode:
            time.sleep(0.5)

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
