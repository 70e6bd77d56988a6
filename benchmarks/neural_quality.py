"""How good the default's posterior is, in the simulator: python -m benchmarks.neural_quality PART.

`mnist` runs to the end on four splits and under masks. `cnn`, `omniglot` and `weather` compare the
network with central Adam; the last two need BAYGO_DATA_DIR.
"""

import argparse
import os
import time
from dataclasses import dataclass
from itertools import product
from operator import itemgetter
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import torch
from torch import nn

from benchmarks.commands import print_header, print_row
from peer.data.rows import concatenate
from peer.models.neural.objective import Objective
from peer.models.posterior import Classes
from peer.models.scoring import reaches, score
from peer.sim.simulator import Simulation
from peer.study.plan import plan_network
from peer.study.settings import parse

MNIST = {"data": "mnist", "model": "mlp", "agents": 6, "graph": "complete", "timeout": 3600}
MNIST_RUNS = {
    "dirichlet:0.3": {"split": "dirichlet:0.3"},
    "dirichlet:0.1": {"split": "dirichlet:0.1"},
    "dirichlet:0.01": {"split": "dirichlet:0.01"},
    "masked": {"split": "dirichlet:0.3", "privacy": "masked"},
    "ring": {"split": "dirichlet:0.3", "agents": 12, "graph": "ring"},
}
WEATHER_FEATURES = (
    "MinTemp,MaxTemp,Rainfall,WindSpeed9am,WindSpeed3pm,Humidity9am,Humidity3pm,Temp9am,Temp3pm,"
    "WindDir3pm,RainToday"
)
CHARACTERS = 100


def worst(tests):
    accuracy = f"{100 * min(test['accuracy'] for test in tests):.2f}"
    return accuracy, *(f"{max(test[name] for test in tests):.3f}" for name in ("nll", "ece"))


class Race:
    """Notes what a run has cost when every agent has been at 97%. Scoring is not counted."""

    def __init__(self, simulation):
        self.cost, self.scoring = "never", 0.0
        self._simulation, self._started = simulation, time.process_time()
        self._waiting = dict.fromkeys(simulation.agents)  # the posterior last scored
        simulation.on_step = self._note

    def _note(self, agent):
        if agent.id not in self._waiting:
            return
        begun, posterior = time.process_time(), agent.learner.rule.posterior()
        if posterior is not self._waiting[agent.id]:
            self._waiting[agent.id] = posterior
            if posterior and reaches(posterior, self._simulation.plan.test, 0.97):
                del self._waiting[agent.id]
        self.scoring += time.process_time() - begun
        if not self._waiting:
            seconds = time.process_time() - self._started - self.scoring
            self.cost = f"{self._simulation.sent.total() / 1e6:.1f} MB, {seconds:.0f} s"


def run(plan, is_race=False):
    """The worst agent's scores, and what the run cost."""
    started, simulation = time.process_time(), Simulation(plan)
    race = Race(simulation) if is_race else None
    outcome = simulation.run()
    assert outcome.complete, outcome.shortfall()
    return [
        *worst([agent.test for agent in outcome.agents.values()]),
        str(max(agent.report.rounds for agent in outcome.agents.values())),
        f"{outcome.bytes / 1e6:.0f}",
        f"{time.process_time() - started - (race.scoring if race else 0):.0f}",
        *([race.cost] if race else []),
    ]


def heading(*first, last=()):
    print_header(*first, "Accuracy, %", "NLL", "ECE", "Rounds", "MB", "CPU s", *last)


def mnist_plan(split, seed, **options):
    return plan_network(parse(MNIST | MNIST_RUNS[split] | {"seed": seed} | options))


def mnist(asked):
    heading("Split", "Seed", last=["To 97%"])
    for seed, split in product(asked.seeds, asked.splits or MNIST_RUNS):
        print_row(split, seed, *run(mnist_plan(split, seed), is_race=True))


def small_cnn(shape, outputs):
    def block(before, after):
        convolution = nn.Conv2d(before, after, 3, stride=2, padding=1)
        return convolution, nn.BatchNorm2d(after), nn.ReLU()

    layers = *block(1, 16), *block(16, 32), *block(32, 32)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, outputs))


@dataclass(frozen=True)
class Fixed:
    """Lets the product's scores judge a prediction that was made elsewhere."""

    prediction: Classes

    def predict(self, rows, level=0.95):
        return self.prediction


def central_adam(plan, steps, rate, decay):
    """torch's Adam on the pooled rows, with a cosine schedule; the test scores at its best."""
    rows = concatenate([site.rows for site in plan.sites.values()])
    architecture = plan.study.model.architecture(plan.study.schema, plan.study.seed)
    network, encoding = architecture.build(), architecture.encoding
    scaler, random = encoding.scaled(*encoding.moments(rows)), np.random.default_rng(0)
    adam = torch.optim.Adam(network.parameters, rate, weight_decay=decay)
    schedule, scores = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps), []
    for step in range(1, steps + 1):
        batch = rows[random.choice(len(rows), 128, replace=False)]
        network.module.train()
        adam.zero_grad()
        Objective(network).loss(scaler.batch(batch)).backward()
        adam.step()
        schedule.step()
        if step % (steps // 4) == 0:
            network.module.eval()
            with torch.no_grad():
                chances = network.outputs(scaler.inputs(plan.test)).double().softmax(1).numpy()
            scores.append(score(Fixed(Classes(encoding.classes, chances)), plan.test))
    return max(scores, key=itemgetter("accuracy"))


def against_central(plan, steps, rates_and_decays):
    heading("Learner")
    print_row(f"{len(plan.sites)} sites, the worst agent", *run(plan))
    for rate, decay in rates_and_decays:
        scores = central_adam(plan, steps, rate, decay)
        print_row(f"Central Adam, rate {rate}, decay {decay}", *worst([scores]), "", "", "")


def cnn(asked):
    options = {"model": "benchmarks.neural_quality:small_cnn", "split": "dirichlet:0.05"}
    for seed in asked.seeds:
        against_central(plan_network(parse(MNIST | options | {"seed": seed})), 2400, [(0.01, 1e-4)])


def omniglot(asked):
    with np.load(Path(os.environ["BAYGO_DATA_DIR"]) / "omniglot/omniglot28.npz") as held:
        images, characters, drawers = held["images"], held["character"], held["drawer"]
    for seed in asked.seeds:
        chosen = np.isin(characters, np.random.default_rng(seed).choice(1623, CHARACTERS, False))
        train, test = (
            {"image": images[chosen & part], "label": characters[chosen & part]}
            for part in (drawers <= 15, drawers > 15)
        )
        options = {"model": "benchmarks.neural_quality:small_cnn", "target": "label", "seed": seed}
        options = {**MNIST, **options, "data": (), "categorical": "label", "split": "dirichlet:0.3"}
        plan = plan_network(parse(options), [train], test)
        against_central(plan, 600, [(0.01, 0.01), (0.01, 0.03)])


def weather(asked):
    import pandas as pd

    table = pd.read_csv(Path(os.environ["BAYGO_DATA_DIR"]) / "weather/weatherAUS.csv.gz")
    table = table[table.Location.isin(sorted(set(table.Location))[:: asked.every])]
    train, test = table[table.Date < "2017"], table[table.Date >= "2017"].iloc[::2]
    options = {"model": "mlp", "site": "Location", "target": "RainTomorrow", "timeout": 3600}
    for seed in asked.seeds:
        network = parse(options | {"features": WEATHER_FEATURES, "seed": seed})
        against_central(
            plan_network(network, [train], test), 2000, product((0.001, 0.003), (0, 1e-4))
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (mnist, cnn, omniglot, weather)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 105))
    parser.add_argument("--splits", nargs="+", choices=MNIST_RUNS)
    parser.add_argument("--every", type=int, default=4, help="weather takes every Nth station")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    parts[arguments.part](arguments)
