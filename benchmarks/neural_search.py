"""Searches for Flower's best settings on a tuning seed: `python -m benchmarks.neural_search`.

In `narrow` a small network stands in for the race's. Every trial has the same time, counted in
passes over the rows, and one setting is varied at a time, from each of Flower's strategies.
`finals` tries the best of them at the race's size.
"""

import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from statistics import mean

from benchmarks.commands import chosen_parts
from benchmarks.competitors.environments import python_of
from benchmarks.neural_systems import (
    ACCURACY,
    BEST_FLOWER,
    NODES,
    OFFLINE,
    Flower,
    Work,
    adaptive,
    scratch,
)

PASSES = 5
# What a round's messages and aggregation cost on loopback, in passes of the race's network.
ROUND_COST = 0.07

STARTS = [
    Flower(passes=0.25),
    Flower(passes=0.25, optimiser="sgd", rate=0.2),
    Flower("FedProx", {"proximal_mu": 0.01}, passes=0.25, proximal=0.01),
    Flower("FedAvgM", {"server_momentum": 0.7}, passes=0.25),
    Flower("FedAvgM", {"server_momentum": 0.7}, "sgd", 0.2, passes=0.25),
    adaptive("FedAdam", 0.01, passes=0.25),
    adaptive("FedYogi", 0.01, passes=0.25),
]
# By tuning seed: the best of the narrow search, then the winner's decay and its compression.
FINALISTS = [
    [
        BEST_FLOWER,
        adaptive("FedAdam", 0.01, passes=0.125),
        adaptive("FedYogi", 0.01, 0.2, passes=0.125),
        Flower("FedAvgM", {"server_momentum": 0.7}, passes=0.125),
    ],
    [
        BEST_FLOWER,
        replace(BEST_FLOWER, decay=2),
        *(replace(BEST_FLOWER, bits=bits) for bits in (4, 6)),
        replace(BEST_FLOWER, bits=8, passes=0.25),
    ],
]


@contextmanager
def trials(work):
    """Gives a function from settings to a list of rounds and their accuracies."""
    with scratch() as folder:
        work.write_rows(folder)
        command = [python_of("flower"), NODES / "flower_trial.py", folder]
        environment = os.environ | OFFLINE | {"FLWR_LOG_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as process:

            def run(flower, **limits):
                print(flower.job(work, **limits), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield run


def varied(flower, key):
    if key in flower.server:
        value = flower.server[key]
        is_momentum = key in ("server_momentum", "beta_1")
        values = (value - 0.2, value + 0.15) if is_momentum else (value / 2, value * 2)
        return [replace(flower, server=flower.server | {key: round(v, 6)}) for v in values]
    value = getattr(flower, key, None)
    factor = 4 if key == "decay" else 2
    others = (value / factor, value * factor) if value else ()
    return [replace(flower, **{key: round(v) if key == "batch" else v}) for v in others]


def narrow():
    scores = {}
    with trials(Work("dirichlet:0.1", 0, hidden=128)) as run:

        def score(flower):
            if repr(flower) not in scores:
                rounds = round(PASSES / (flower.passes + ROUND_COST))
                found = run(flower, rounds=rounds, every=max(rounds // 8, 1), accuracy=1)
                scores[repr(flower)] = mean(accuracy for _, accuracy in found[-2:])
                print(f"{scores[repr(flower)]:.4f} {flower}", flush=True)
            return scores[repr(flower)]

        def improved(flower, keys):
            for key in keys:
                flower = max([flower, *varied(flower, key)], key=score)
            return flower

        firsts = sorted((improved(each, ["rate"]) for each in STARTS), key=score)
        keys = "eta", "server_momentum", "beta_1", "passes", "batch", "decay", "rate"
        print("Best:", max((improved(each, keys) for each in firsts[-3:]), key=score))


def finals():
    for seed, finalists in enumerate(FINALISTS):
        with trials(Work("dirichlet:0.1", seed)) as run:
            for flower in finalists:
                rounds, every = (
                    int(1.5 * PASSES / (flower.passes + ROUND_COST)),
                    round(0.5 / flower.passes),
                )
                number, accuracy = run(flower, rounds=rounds, every=every, accuracy=ACCURACY)[-1]
                print(f"seed {seed}: {accuracy:.4f} after {number} rounds, {flower}", flush=True)


if __name__ == "__main__":
    for part in chosen_parts(narrow, finals):
        part()
