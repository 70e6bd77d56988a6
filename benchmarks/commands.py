"""Runs a `baygo` command as a user would, and measures it and the processes that it starts."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import psutil

BAYGO = [sys.executable, "-m", "peer"]


@dataclass(frozen=True)
class Measured:
    seconds: float  # from launch to exit
    output: str
    own_mib: float  # peak resident memory of the command itself
    agent_mib: float  # of its largest agent
    summed_pss_mib: float  # of all its processes, when their resident memory was at its peak

    @property
    def result(self):
        return json.loads(self.output)


def measure(*arguments, memory=False):
    """Watching memory takes CPU from the command, so time a run without it."""
    own = agent = resident = pss = 0.0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        command = subprocess.Popen([*BAYGO, *map(str, arguments)], stdout=output, stderr=errors)
        process = psutil.Process(command.pid)
        while memory and command.poll() is None:
            with suppress(psutil.Error):
                own = max(own, process.memory_info().rss)
                family = process.children(recursive=True)
                sizes = [each.memory_info().rss for each in family]
                agent = max([agent, *sizes])
                if sum(sizes) > 1.02 * resident:
                    pss = sum(each.memory_full_info().pss for each in (process, *family))
                    resident = sum(sizes)
            time.sleep(0.02)
        status, seconds = command.wait(), time.perf_counter() - started
        output.seek(0), errors.seek(0)
        if status:
            raise SystemExit(f"baygo {arguments} failed:\n{errors.read()}")
        return Measured(seconds, output.read(), own / 2**20, agent / 2**20, pss / 2**20)


def write_regression(path, rows, features, seed=0):
    """Returns the least-squares slope of the first feature."""
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(rows, features)).round(4)
    target = (inputs @ random.normal(size=features) + random.normal(size=rows)).round(4)
    frame = pd.DataFrame(inputs, columns=[f"x{at}" for at in range(features)])
    frame.assign(y=target).to_csv(path, index=False)
    return np.linalg.lstsq(np.column_stack([inputs, np.ones(rows)]), target)[0][0]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
