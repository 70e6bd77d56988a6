"""Each command, the Python API and the RPCs on a small and a large table.

`python -m benchmarks.interfaces`
"""

import asyncio
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import pandas as pd

import peer
from benchmarks.commands import BAYGO, measure, print_header, print_row, write_regression
from peer.assembly.loading import columns_of
from peer.config.files import read_network
from peer.data.sources import read_rows
from peer.runtime.client import Client
from peer.runtime.ports import free_addresses

SIZES = (300, 3), (300_000, 10)
AGENTS = "a1", "a2", "a3", "a4"


def timed(work, repeats=3):
    def once():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return median(once() for _ in range(repeats))


def offline(folder, table):
    learning = table, "--target", "y", "--agents", len(AGENTS)
    yield "`baygo --help`", timed(lambda: measure("--help"))
    yield "`baygo simulate`", timed(lambda: measure("simulate", *learning))
    yield "`baygo run`", timed(lambda: measure("run", *learning))
    yield "`baygo run --out`", measure("run", *learning, "--out", folder / "out").seconds
    yield "`baygo predict`, saved", timed(lambda: measure("predict", folder / "out", table))
    addresses = free_addresses()
    places = [f"--address={name}={next(addresses)}" for name in AGENTS]
    yield "`baygo init`", measure("init", folder / "net", *learning, *places).seconds
    for kind in ("compose", "systemd", "kubernetes"):
        files = measure("deploy", kind, folder / "net", "--out", folder / kind)
        yield f"`baygo deploy {kind}`", files.seconds
    frame = pd.read_csv(table)
    yield "`peer.fit`", timed(lambda: peer.fit(frame, "y", agents=len(AGENTS)))
    result = peer.fit(frame, "y", agents=len(AGENTS))
    yield "`Result.predict`", timed(lambda: result.predict(frame))


def live(folder, table):
    path, started = folder / "net", time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    agents = [subprocess.Popen([*BAYGO, "agent", path, "--id", each], **quiet) for each in AGENTS]
    try:
        while subprocess.call([*BAYGO, "status", path], **quiet):
            assert time.perf_counter() - started < 120
        yield "Four `baygo agent`s until `status` is complete", time.perf_counter() - started
        yield "`baygo status`", timed(lambda: measure("status", path))
        yield "`baygo predict`, live", timed(lambda: measure("predict", path, table, "--id", "a1"))
        yield "`baygo add-rows`", measure("add-rows", path, table, "--id", "a1").seconds
        network = read_network(path)
        client, (rows, _) = Client(network, "a2"), read_rows(str(table), columns_of(network))
        yield "RPC `Status`", timed(lambda: asyncio.run(client.status()))
        yield "RPC `Predict`", timed(lambda: asyncio.run(client.predict(rows)))
        yield "RPC `AddRows`", timed(lambda: asyncio.run(client.add_rows(rows, "again")), 1)
        yield "`baygo withdraw`", measure("withdraw", path, "--id", "a4", "--yes").seconds
        yield "`baygo member add`", measure("member", "add", path, "a5", "--neighbours=a1").seconds
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()


def main():
    columns = []
    for rows, features in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            write_regression(table := Path(scratch, "table.csv"), rows, features)
            columns.append(dict(offline(Path(scratch), table)) | dict(live(Path(scratch), table)))
    print_header("Seconds", *(f"{rows:,} rows x {features}" for rows, features in SIZES))
    for name in columns[0]:
        print_row(name, *(f"{column[name]:.2f}" for column in columns))


if __name__ == "__main__":
    main()
