"""Stores what users store, with whichever release is on the path: python samples.py FOLDER.

It uses the documented commands and API alone, so that any release can run it. All rows are
generated, and the keys guard nothing.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
import pandas as pd

import peer
from peer.runtime.ports import free_addresses

SITES = ("east", "north", "south")
FILES = [f"{site}.csv" for site in SITES]
# Lasting agents. North is sent a batch, and south withdraws.
NETWORKS = {
    "linear": [*FILES, "--target", "level", "--features", "dose,ward"],
    "logistic": ["--agents", ",".join(SITES), "--target", "ill", "--features", "dose,ward"],
    "poisson": [*FILES, "--target", "visits", "--features", "dose,ward"],
}
FOLLOWER = [*FILES, "--target", "level", "--features", "dose,ward", "--follow"]
_NUMBER, _CLASS = (["--target", name, "--features", "dose,ward"] for name in ("level", "ill"))
_MLP = ["--model", "mlp", "--hidden", "4", "--rounds", "3"]
# The options of `baygo run FILES --out NAME`.
RUNS = {
    "linear": _NUMBER,
    "multinomial": ["--target", "ward", "--features", "dose"],
    "discrete": ["--target", "level", "--features", "dose", "--hypotheses=lines.csv", "--noise=9"],
    "neural": [*_CLASS, *_MLP],
    "paper": [*_NUMBER, "--algorithm", "baygo-paper", "--rounds", "8"],
    "paper-neural": [*_CLASS, *_MLP, "--algorithm", "uniform"],
    "multitask": [*_CLASS, "--algorithm", "multitask", "--rounds", "20"],
    "dif-maml": [*_NUMBER, *_MLP, "--algorithm", "dif-maml"],
    "social": [*_CLASS, "--algorithm", "social", "--stream", "later.csv"],
}


def baygo(*arguments):
    command = [sys.executable, "-m", "peer", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def visits(count, seed):
    random = np.random.default_rng(seed)
    dose, ward = random.normal(5, 2, count).round(2), random.permutation(np.arange(count) % 3)
    effect = 0.4 * (dose - 5) + 0.5 * ward
    return pd.DataFrame(
        {
            "dose": dose,
            "ward": np.array(["heart", "lung", "skin"])[ward],
            "level": (10 + effect + random.normal(size=count)).round(2),
            "ill": (random.logistic(size=count) < effect - 0.5).astype(int),
            "visits": random.poisson(np.exp(effect / 2)),
        }
    )


def on_free_ports(network):
    free, path = free_addresses(), Path(network, "network.toml")
    path.write_text(re.sub(r"127\.0\.0\.1:\d+", lambda _: next(free), path.read_text()))


def answers(result):
    """What a user would read from a result."""
    predicted = result.predict(pd.read_csv("later.csv")[:4]).columns()
    predicted = {n: each for n, each in predicted.items() if n not in ("novelty", "unfamiliar")}
    return {
        "estimates": {name: [each.mean, each.sd] for name, each in result.estimates.items()},
        "predictions": {name: each.tolist() for name, each in predicted.items()},
    }


async def start(stack, network, sites=SITES):
    """Members whose file the network does not name are given it."""
    named = "data" in Path(network, "network.toml").read_text()
    return {
        site: await stack.enter_async_context(
            peer.serve(network, site, None if named else f"{site}.csv")
        )
        for site in sites
    }


async def agreed(agents, rows):
    """The common result, once the sites have that many rows in use."""
    async with asyncio.timeout(120):
        while True:
            reports = [agent.report() for agent in agents.values()]
            at_rest = not any(each.missing or each.pending for each in reports)
            alike = len({each.agreement for each in reports}) == 1
            if at_rest and alike and sum(each.rows for each in reports) == rows:
                return await next(iter(agents.values())).result()
            await asyncio.sleep(0.02)


def init(network, options):
    Path(network).mkdir(parents=True)
    for name in FILES:
        Path(network, name).write_bytes(Path(name).read_bytes())
    baygo("init", network, *(f"{network}/{each}" if each in FILES else each for each in options))
    for site in SITES:
        baygo("member", "add", network, site, "--days", 7000)
    baygo("member", "client", network, "operator", "--days", 7000)
    on_free_ports(network)


async def lasting(network):
    async with AsyncExitStack() as stack:
        agents = await start(stack, network)
        await asyncio.to_thread(baygo, "add-rows", network, "later.csv", "--id", "north")
        await agents["south"].withdraw()
        return answers(await agreed(agents, 100))


async def following(network):
    async with AsyncExitStack() as stack:
        agents = await start(stack, network)
        pd.read_csv("later.csv").to_csv(f"{network}/north.csv", mode="a", header=False, index=False)
        return answers(await agreed(agents, 140))


def enter_with_tables(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    for seed, name in enumerate(FILES):
        visits(40, seed).to_csv(name, index=False)
    visits(20, 9).to_csv("later.csv", index=False)


def main(folder):
    enter_with_tables(folder)
    Path("lines.csv").write_text("name,intercept,dose\nflat,10,0\nrising,8,0.4\n")
    expected = {}
    for name, options in NETWORKS.items():
        init(network := f"networks/{name}", options)
        expected[network] = asyncio.run(lasting(network))
    init(network := "networks/follower", FOLLOWER)
    expected[network] = asyncio.run(following(network))
    for name, options in RUNS.items():
        baygo("run", *FILES, *options, "--out", out := f"runs/{name}")
        Path(out, "report.html").unlink()
        expected[out] = answers(peer.load(out, "north"))
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
