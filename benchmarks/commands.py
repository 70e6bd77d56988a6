"""Runs a `baygo` command as a user would, and measures it and the processes that it starts."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil

BAYGO = [sys.executable, "-m", "peer"]


@dataclass(frozen=True)
class Measured:
    seconds: float  # from launch to exit
    cpu_seconds: float  # of the command itself, without its agents
    peak_mib: float  # the same; a child starts from its parent's peak, so keep the parent small
    output: str
    agent_mib: float  # the peak resident memory of its largest agent
    summed_pss_mib: float  # of all its processes, when their resident memory was at its peak

    @property
    def result(self):
        return json.loads(self.output)


def measure(*arguments, watch_agents=False, checkout=None):
    """Watching the agents' memory takes CPU from them, so time a run without it.

    `checkout` is a folder with another version of the code.
    """
    place = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": str(checkout)}} if checkout else {}
    agent = resident = pss = 0.0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        command = subprocess.Popen(
            [*BAYGO, *map(str, arguments)], stdout=output, stderr=errors, **place
        )
        process = psutil.Process(command.pid)
        while watch_agents and process.status() != psutil.STATUS_ZOMBIE:
            with suppress(psutil.Error):
                family = process.children(recursive=True)
                sizes = [each.memory_info().rss for each in family]
                agent = max([agent, *sizes])
                if sum(sizes) > 1.02 * resident:
                    pss = sum(each.memory_full_info().pss for each in (process, *family))
                    resident = sum(sizes)
            time.sleep(0.02)
        _, command.returncode, usage = os.wait4(command.pid, 0)
        seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
        output.seek(0), errors.seek(0)
        if command.returncode:
            raise SystemExit(f"baygo {' '.join(map(str, arguments))} failed:\n{errors.read()}")
        peak = usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
        return Measured(seconds, cpu, peak, output.read(), agent / 2**20, pss / 2**20)


@contextmanager
def network_on(folder, files):
    """The folder and the agents of a running network, with a file a site and default guards."""
    from tests.ports import on_free_ports

    measure("init", network := folder / "net", "--agents", ",".join(files))
    on_free_ports(network / "network.toml")
    with ExitStack() as exits:
        agents = []
        for site, path in files.items():
            arguments = ["agent", network, "--id", site, "--data", path, "--approve=all"]
            agents.append(subprocess.Popen([*BAYGO, *arguments], stderr=subprocess.DEVNULL))
            exits.callback(exits.enter_context(agents[-1]).terminate)
        while subprocess.run([*BAYGO, "status", network], capture_output=True).returncode:
            if any(agent.poll() is not None for agent in agents):
                raise SystemExit("An agent has stopped.")
            time.sleep(0.5)
        yield network, [psutil.Process(agent.pid) for agent in agents]


def write_regression(path, rows, features):
    """Returns the least-squares slope of the first feature, `x0`."""
    import numpy as np

    random = np.random.default_rng(0)
    inputs = random.normal(size=(rows, features)).round(4)
    target = (inputs @ random.normal(size=features) + random.normal(size=rows)).round(4)
    header = ",".join([*(f"x{at}" for at in range(features)), "y"])
    np.savetxt(path, np.column_stack([inputs, target]), "%.4f", ",", header=header, comments="")
    return np.linalg.lstsq(np.column_stack([inputs, np.ones(rows)]), target)[0][0]


def chosen_parts(*parts):
    """The functions that the command line names, or else all."""
    names = [part.__name__ for part in parts]
    if not set(sys.argv[1:]) <= set(names):
        raise SystemExit(f"The parts are {', '.join(names)}.")
    return [part for part in parts if part.__name__ in (sys.argv[1:] or names)]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
