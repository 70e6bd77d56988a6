"""What the exact last layer gives: python -m benchmarks.last_layer PART --seeds 100 101 ...

`frozen` compares split and central fits on a frozen backbone, `curve` runs four gRPC agents that
each see a quarter of a curve, `small` gives them too few rows for the guard to pass a whole layer,
and `unfamiliar` shows a model of digits noise and other characters. `frozen` and `unfamiliar` need
BAYGO_DATA_DIR.
"""

import argparse
import asyncio
import os
import tempfile
import time
from contextlib import AsyncExitStack, redirect_stdout
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pandas as pd
import torch
from scipy import optimize, special, stats
from torch import nn

import peer
from benchmarks.commands import print_header, print_row
from benchmarks.neural_quality import MNIST
from peer.cli.main import baygo
from peer.data.rows import Rows, concatenate
from peer.models.predictions import answer
from peer.runtime.ports import free_addresses
from peer.sim.simulator import Simulation
from peer.study.plan import plan_network
from peer.study.settings import parse

SITES = ("cold", "mild", "warm", "hot")
FROZEN_ROWS, FROZEN_WIDTH = 10_000, 256


def backbone(shape, outputs):
    body = nn.Linear(784, FROZEN_WIDTH).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), body, nn.ReLU(), nn.Linear(FROZEN_WIDTH, outputs))


def by_scipy(posterior, train, test):
    """The test accuracy of multinomial regression on the pooled features, with the same prior."""
    body, layer = posterior.trained().module[:-1], posterior.last_layer
    matrix, new = (
        np.column_stack([body(torch.from_numpy(posterior.scaler.inputs(rows))), np.ones(len(rows))])
        for rows in (train, test)
    )
    truth = np.eye(10)[posterior.scaler.targets(train)]
    prior = np.append(layer.precision[0] / layer.scales[:-1] ** 2, 0.01)
    whitening = np.linalg.inv(np.linalg.cholesky(matrix.T @ matrix / 50 + np.diag(prior)))

    def objective(flat):
        weights = flat.reshape(10, -1) @ whitening
        logs = special.log_softmax(matrix @ weights.T, axis=1)
        gradient = ((np.exp(logs) - truth).T @ matrix + prior * weights) @ whitening.T
        return (prior * weights**2).sum() / 2 - (logs * truth).sum(), gradient.ravel()

    best = optimize.minimize(objective, np.zeros(10 * len(prior)), jac=True, method="L-BFGS-B")
    logits = new @ (best.x.reshape(10, -1) @ whitening).T
    return np.mean(logits.argmax(1) == posterior.scaler.targets(test))


def frozen(asked):
    """Accuracy in per cent, on a sixth of MNIST."""
    whole = plan_network(parse(MNIST | {"agents": 1}))
    rows, test = concatenate([site.rows for site in whole.sites.values()])[:FROZEN_ROWS], whole.test
    train, held = (
        {"image": each.features["image"], "y": each.target.codes} for each in (rows, test)
    )
    splits = {"iid": 1, "dirichlet:0.3": 6, "dirichlet:0.01": 6}
    print_header("Seed", "One site", *list(splits)[1:], "scipy", "ECE", "MB")
    for seed in asked.seeds:
        found = []
        for split, agents in splits.items():
            options = {"model": "benchmarks.last_layer:backbone", "target": "y", "categorical": "y"}
            options |= {"data": (), "split": split, "agents": agents, "seed": seed}
            plan = plan_network(parse(MNIST | options), [train], held)
            found.append(outcome := Simulation(plan).run())
            assert outcome.complete, outcome.shortfall()
        worst = [min(each.test["accuracy"] for each in run.agents.values()) for run in found]
        agent, pooled = outcome.best_informed, concatenate([s.rows for s in plan.sites.values()])
        scores = (
            f"{100 * each:.2f}" for each in (*worst, by_scipy(agent.posterior, pooled, plan.test))
        )
        print_row(seed, *scores, f"{agent.test['ece']:.3f}", f"{outcome.bytes / 1e6:.0f}")


def power(random, low, high, rows):
    temp, load = random.uniform(low, high, rows), random.uniform(0, 1, rows)
    mean = 10 * np.sin(temp / 8) + 0.004 * (temp - 30) ** 2 + 5 * load**2
    return pd.DataFrame({"temp": temp, "load": load, "power": mean + random.normal(0, 0.5, rows)})


async def finished(agents, rows):
    while True:
        reports = [each.report() for each in agents]
        is_done = not any(each.pending for each in reports)
        agree = len({each.agreement for each in reports}) == 1
        if is_done and agree and sum(each.rows for each in reports) == rows:
            return [await each.result() for each in agents]
        await asyncio.sleep(0.2)


async def four_sites(folder, seed, case):
    """The last site starts with the others, after their end, or with a fifth of its rows."""
    random, addresses = np.random.default_rng(seed), free_addresses()
    tables = [power(random, 15 * at, 15 * at + 15, 500) for at in range(4)]
    first = 100 if case == "streamed" else 500
    for name, table in zip(SITES, [*tables[:3], tables[3][:first]], strict=True):
        table.to_csv(folder / f"{name}.csv", index=False)
    options = ["--target=power", "--model=mlp", f"--seed={seed}"]
    # Masks would wait for the last site, and for its rows.
    options += [] if case == "together" else ["--privacy=open"]
    options += [f"--address={name}={next(addresses)}" for name in SITES]
    files = [str(folder / f"{name}.csv") for name in SITES]
    with redirect_stdout(None):
        baygo(["init", str(folder / "network"), *files, *options], standalone_mode=False)
    async with AsyncExitStack() as stack:
        agents = []
        for name in SITES:
            if name == SITES[-1] and case == "late":
                await finished(agents, 1500)
            agents.append(await stack.enter_async_context(peer.serve(folder / "network", name)))
        await finished(agents, 1500 + first)
        for start in range(first, 500, 50):
            await agents[-1].add_rows(tables[3][start : start + 50])
            await asyncio.sleep(0.2)
        results = await finished(agents, 2000)
    test, far = power(random, 0, 60, 5000), power(random, 100, 120, 1000)
    near, *others = (each.predict(test).columns() for each in results)
    assert all(np.array_equal(near["mean"], each["mean"]) for each in others)
    covered = (near["lower"] <= test.power) & (test.power <= near["upper"])
    shares = covered, near["unfamiliar"], results[0].predict(far).columns()["unfamiliar"]
    rmse = np.sqrt(np.mean((near["mean"] - test.power) ** 2))
    return f"{rmse:.3f}", *(f"{100 * each.mean():.1f}" for each in shares)


def curve(asked):
    print_header("Seed", "Fourth site", "RMSE", "Coverage, %", "Marked, %", "Far", "CPU s")
    for seed in asked.seeds:
        for case in asked.cases:
            with tempfile.TemporaryDirectory() as folder:
                started = time.process_time()
                scores = asyncio.run(four_sites(Path(folder), seed, case))
            print_row(seed, case, *scores, f"{time.process_time() - started:.0f}")


def small(asked):
    """RMSE, coverage in per cent, and ordinary rows marked, for four sites of 100 rows."""
    guards = {"Open": ("open", 3), "Masked": ("masked", 3), "Guard off": ("open", 1)}
    print_header("Seed", *guards)
    for seed in asked.seeds:
        random, cells = np.random.default_rng(seed), []
        tables = {name: power(random, 15 * at, 15 * at + 15, 100) for at, name in enumerate(SITES)}
        test = power(random, 0, 60, 5000)
        for privacy, min_rows in guards.values():
            options = {"target": "power", "model": "mlp", "seed": seed}
            options |= {"privacy": privacy, "min_rows": min_rows}
            plan = plan_network(parse(options), tables, test)
            agent = Simulation(plan).run().best_informed
            marked = np.mean(agent.posterior.predict(plan.test).novelty > 1)
            cells.append(f"{agent.test['rmse']:.2f}, {agent.test['coverage']:.1%}, {marked:.1%}")
        print_row(seed, *cells)


def unfamiliarity(posterior, test, seed):
    """Of a model of MNIST: % of test rows and of noise marked, its certainty of noise, AUROC."""
    with np.load(Path(os.environ["BAYGO_DATA_DIR"]) / "omniglot/omniglot28.npz") as held:
        characters = held["images"][::4]
    noise = np.random.default_rng(seed).integers(256, size=(2000, 28, 28), dtype=np.uint8)
    digits, noise, characters = (
        answer(posterior, rows, 0.95, ()).prediction
        for rows in (test, Rows({"image": noise}), Rows({"image": characters}))
    )
    wins = stats.mannwhitneyu(characters.novelty, digits.novelty).statistic
    shares = digits.novelty > 1, noise.novelty > 1, noise.probabilities.max(1)
    auroc = wins / len(characters.novelty) / len(digits.novelty)
    return *(f"{100 * each.mean():.1f}" for each in shares), f"{auroc:.3f}"


def unfamiliar(asked):
    print_header("Seed", "Digits marked, %", "Noise", "Sure of noise, %", "AUROC", "Accuracy", "MB")
    for seed in asked.seeds:
        plan = plan_network(parse(MNIST | {"split": "dirichlet:0.3", "seed": seed}))
        agent = (outcome := Simulation(plan).run()).best_informed
        cost = f"{100 * agent.test['accuracy']:.2f}", f"{outcome.bytes / 1e6:.0f}"
        print_row(seed, *unfamiliarity(agent.posterior, plan.test, seed), *cost)


if __name__ == "__main__":
    parts, cases = (
        {each.__name__: each for each in (frozen, curve, small, unfamiliar)},
        ["together", "late", "streamed"],
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 105))
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, help="of curve")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    parts[arguments.part](arguments)
