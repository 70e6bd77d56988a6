"""Each command, the Python API and the RPCs, on a small and a large table; then each model.

python -m benchmarks.interfaces [REPEATS]
"""

import asyncio
import compileall
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import pandas as pd

import peer
from benchmarks import model_timings
from benchmarks.commands import measure, print_header, print_row, write_regression
from peer.runtime.ports import free_addresses
from tests.faults.cluster import rows_of
from tests.faults.fleet import Fleet

SIZES = (300, 3), (300_000, 10)
AGENTS = "a1", "a2", "a3", "a4"
LEARNING = "--target", "y", "--agents", len(AGENTS)
REPEATS = int(sys.argv[1]) if sys.argv[1:] else 3
# Stands in an argument for a number that is new at each repeat.
NEW, _numbers = "<new>", count()


def command(*arguments):
    runs = (
        [str(each).replace(NEW, str(next(_numbers))) for each in arguments] for _ in range(REPEATS)
    )
    return median(measure(*run).seconds for run in runs)


async def call(work, repeats=REPEATS):
    """`work` may return a coroutine."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        if asyncio.iscoroutine(done := work()):
            await done
        times.append(time.perf_counter() - started)
    return median(times)


def without_data():
    yield "`baygo --help`", command("--help")
    yield "`baygo run --help`", command("run", "--help")
    yield "`baygo demo`", command("demo")


async def commands(folder, table):
    yield "`baygo simulate`", command("simulate", table, *LEARNING)
    yield "`baygo run`", command("run", table, *LEARNING)
    yield "`baygo run --out`", command("run", table, *LEARNING, "--out", folder / f"run{NEW}")
    result = next(folder.glob("run*"))
    yield "`baygo predict`, from a result", command("predict", result, table)
    yield "`baygo predict --json`", command("predict", result, table, "--json")
    yield "`baygo describe`", command("describe", table)
    yield "`baygo export`", command("export", result, folder / f"{NEW}.onnx")
    measure("simulate", table, *LEARNING, "--features=x0", "--out", folder / "smaller")
    yield "`baygo compare`", command("compare", folder / "smaller", result)
    launch = "--algorithm=dif-maml", "--model=mlp", "--hidden=40,40", "--rounds=5"
    measure("simulate", table, *LEARNING, *launch, "--out", folder / "launch")
    adapted = folder / f"{NEW}.safetensors"
    yield "`baygo adapt`", command("adapt", folder / "launch", table, "--out", adapted)
    yield "`baygo init`", command("init", folder / f"net{NEW}", table, *LEARNING)
    network = next(folder.glob("net*"))
    for kind in ("compose", "systemd", "kubernetes"):
        yield f"`baygo deploy {kind}`", command("deploy", kind, network, "--out", folder / NEW)
    yield "`baygo member add`", command("member", "add", network, f"b{NEW}", "--neighbours=a1")
    yield "`baygo member remove`", measure("member", "remove", network, "a4").seconds


async def python(folder, table):
    frame, path = pd.read_csv(table), folder / "posterior.safetensors"
    fit = partial(peer.fit, frame, "y", agents=len(AGENTS))
    result = fit()
    result.predict(frame[:1])
    yield "`peer.fit`", await call(fit)
    yield "`Result.predict`", await call(lambda: result.predict(frame))
    yield "`Result.save`, with the report", await call(lambda: result.save(folder / "saved"))
    result.save(path)
    yield "`peer.load`", await call(lambda: peer.load(path))

    async def serve():
        state = tempfile.mkdtemp(dir=folder)
        async with peer.serve(folder / "one", "a1", frame, state=state) as agent:
            await agent.settled()

    measure("init", folder / "one", table, "--target=y", f"--address=a1={next(free_addresses())}")
    yield "`peer.serve`, one agent until settled", await call(serve)


async def live(folder, table):
    addresses, network = dict(zip(AGENTS, free_addresses(), strict=False)), folder / "live"
    with Fleet(network, addresses, table, *LEARNING, "--privacy=open") as fleet:
        fleet.start()
        yield "`baygo agent`, four until complete", await call(fleet.complete, 1)
        yield "`baygo status`", command("status", network)
        yield "`baygo result`", command("result", network)
        yield "`baygo study list`", command("study", "list", network)
        yield "`baygo audit`", command("audit", network, "--id=a1")
        yield "`baygo predict`, from an agent", command("predict", network, table, "--id=a1")
        yield "`baygo add-rows`", command("add-rows", network, table, "--id=a1", f"--batch={NEW}")
        replacing = "replace-rows", network, table, "--id=a3", "--yes"
        yield "`baygo replace-rows`", measure(*replacing).seconds
        yield "`baygo withdraw`", measure("withdraw", network, "--id=a4", "--yes").seconds
        client, rows = fleet.client("a2"), rows_of(pd.read_csv(table))
        yield "RPC `Status`", await call(client.status)
        yield "RPC `Describe`", await call(client.columns)
        yield "RPC `Predict`", await call(lambda: client.predict(rows))
        yield "RPC `AddRows`", await call(lambda: client.add_rows(rows, str(next(_numbers))))
        yield "RPC `ReplaceRows`", await call(lambda: client.replace_rows(rows), 1)
        yield "RPC `Withdraw`", await call(client.withdraw, 1)


async def main(scratch):
    print_header("Without a table", "Seconds")
    for name, seconds in without_data():
        print_row(name, f"{seconds:.2f}")
    columns = []
    for rows, features in SIZES:
        (folder := scratch / str(rows)).mkdir()
        write_regression(table := folder / "table.csv", rows, features)
        parts = commands, python, live
        columns.append({name: took for part in parts async for name, took in part(folder, table)})
    print_header("Seconds", *(f"{rows:,} rows, {features} features" for rows, features in SIZES))
    for name in columns[0]:
        print_row(name, *(f"{each[name]:.{2 if each[name] > 0.1 else 3}f}" for each in columns))


if __name__ == "__main__":
    compileall.compile_dir(Path(peer.__file__).parent, quiet=1)  # as an installation does
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
    model_timings.main()
