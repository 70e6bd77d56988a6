"""How good the default's posterior is, in the simulator: python -m benchmarks.neural_quality PART.

`mnist` runs to the end on four splits, `selection` compares ways to choose a neighbour, and
`omniglot` and `weather` compare the network with going alone and with central Adam. All but `mnist`
and `selection` need BAYGO_DATA_DIR.
"""

import argparse
import os
import time
from dataclasses import dataclass, replace
from itertools import count, product
from operator import itemgetter
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import torch
from torch import nn

from benchmarks.commands import print_header, print_row
from peer.algorithms.rule import Round
from peer.data.rows import concatenate
from peer.models.neural.objective import Objective
from peer.models.posterior import Classes
from peer.models.scoring import reaches, score
from peer.sim.simulator import Simulation
from peer.study.plan import plan_network
from peer.study.settings import parse
from peer.wire.parcels import encode_parcel

MNIST = {"data": "mnist", "model": "mlp", "agents": 6, "graph": "complete", "timeout": 3600}
MNIST_RUNS = {
    "paper": {"split": "paper"},
    "dirichlet:0.3": {"split": "dirichlet:0.3"},
    "dirichlet:0.1": {"split": "dirichlet:0.1"},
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


def run(plan):
    """The worst agent's scores, and what the run cost."""
    started, outcome = time.process_time(), Simulation(plan).run()
    assert outcome.complete, outcome.shortfall()
    return [
        *worst([agent.test for agent in outcome.agents.values()]),
        str(max(agent.report.rounds for agent in outcome.agents.values())),
        f"{outcome.bytes / 1e6:.0f}",
        f"{time.process_time() - started:.0f}",
    ]


def heading(*first):
    print_header(*first, "Accuracy, %", "NLL", "ECE", "Rounds", "MB", "CPU s")


def mnist(asked):
    heading("Split", "Seed")
    for name in asked.splits or MNIST_RUNS:
        for seed in asked.seeds:
            plan = plan_network(parse(MNIST | MNIST_RUNS[name] | {"seed": seed}))
            print_row(name, seed, *run(plan))


def rounds_to_97(plan, choice):
    """Drives the rules in lockstep, so that an agent can also pool with all its neighbours."""
    study, random = plan.study, np.random.default_rng(plan.study.seed)
    places = plan.network.rosters()
    rules = {name: study.algorithm.rule(study, plan.sites[name], places[name]) for name in places}
    published, waiting, sent = {}, list(rules), 0
    for number in count(1):
        rounds = {name: Round(number, places[name].neighbours) for name in rules}
        for name, rule in rules.items():
            rule.adapt(rounds[name])
            published[name] = rule.publish() or published[name]
        for name, rule in rules.items():
            summaries = {other: published[other].summary for other in places[name].neighbours}
            rule.observe(rounds[name], summaries)
            offers = {other: rule.appraise(other, each) for other, each in summaries.items()}
            worth = {other: each.kl * each.weight for other, each in offers.items() if each}
            chosen = {
                "highest score": sorted(worth, key=worth.get)[-1:],
                "random": random.permutation(list(worth)).tolist()[:1],
                "all": list(worth),
            }[choice]
            payloads = {
                other: published[other].payload(name, rule.request(other, summaries[other]))
                for other in chosen
            }
            sent += sum(
                len(encode_parcel(each)) for each in (*payloads.values(), *summaries.values())
            )
            rule.combine(
                rounds[name], {other: rule.read(other, payloads[other]) for other in chosen}
            )
        waiting = [
            name
            for name in waiting
            if not (posterior := rules[name].posterior()) or not reaches(posterior, plan.test, 0.97)
        ]
        if not waiting or not any(rule.status().pending for rule in rules.values()):
            return "never" if waiting else f"{number} ({sent / 1e6:.0f} MB)"
    return None


def selection(asked):
    choices = ("highest score", "random", "all")
    print_header("Split", "Seed", *choices)
    for name in asked.splits or ("paper", "dirichlet:0.3"):
        for seed in asked.seeds:
            plan = plan_network(parse(MNIST | MNIST_RUNS[name] | {"seed": seed}))
            print_row(name, seed, *(rounds_to_97(plan, choice) for choice in choices))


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


def against_baselines(plan, steps, rates_and_decays):
    heading("Learner")
    print_row(f"{len(plan.sites)} sites, the worst agent", *run(plan))
    largest = max(plan.sites.values(), key=lambda site: len(site.rows))
    network = plan.network.with_members({}).linked(0, [largest.id])
    alone = replace(plan, network=network, sites={largest.id: largest})
    print_row("The largest site alone", *run(alone))
    for rate, decay in rates_and_decays:
        scores = central_adam(plan, steps, rate, decay)
        print_row(f"Central Adam, rate {rate}, decay {decay}", *worst([scores]), "", "", "")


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
        against_baselines(plan, 600, [(0.01, 0), (0.01, 0.01), (0.01, 0.03), (0.003, 0.03)])


def weather(asked):
    import pandas as pd

    table = pd.read_csv(Path(os.environ["BAYGO_DATA_DIR"]) / "weather/weatherAUS.csv.gz")
    table = table[table.Location.isin(sorted(set(table.Location))[:: asked.every])]
    train, test = table[table.Date < "2017"], table[table.Date >= "2017"].iloc[::2]
    options = {"model": "mlp", "site": "Location", "target": "RainTomorrow", "timeout": 3600}
    for seed in asked.seeds:
        network = parse(options | {"features": WEATHER_FEATURES, "seed": seed})
        against_baselines(
            plan_network(network, [train], test), 2000, product((0.001, 0.003), (0, 1e-4))
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (mnist, selection, omniglot, weather)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--splits", nargs="+", choices=MNIST_RUNS)
    parser.add_argument("--every", type=int, default=4, help="weather takes every Nth station")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    parts[arguments.part](arguments)
