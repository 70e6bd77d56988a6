"""What each of the default's mechanisms buys: python -m benchmarks.neural_ablation [MECHANISM ...].

Each is patched out in turn, on small problems with skewed sites. A cell is the change in the worst
site's test loss (the NLL of classes, the squared error of numbers), in per cent and with its
standard error over the seeds: a third of the way through training, and at the end. It needs
BAYGO_DATA_DIR.
"""

import argparse
import os
from dataclasses import replace
from functools import cache, reduce
from operator import add
from pathlib import Path
from unittest.mock import patch

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import torch
from torch import nn

from benchmarks.commands import print_header, print_row
from peer.algorithms import selection
from peer.algorithms.neural import rule, scheduler
from peer.algorithms.neural.models import Models
from peer.beliefs.parcel import Parcel
from peer.beliefs.tempered import Tempered
from peer.models.neural import predictive, training
from peer.models.neural.adam import Adam
from peer.models.scoring import score
from peer.sim.simulator import Simulation
from peer.study.plan import plan_network
from peer.study.settings import parse

SMALL = {"model": "mlp", "hidden": 64, "target": "y", "batch": 64, "timeout": 3600}
SMALL |= {"local_steps": 8, "rounds": 24}
NARROW = {"learning_rate": 0.02}  # the default step is for a wide mlp


def _mixture(seed):
    """Draws rows of eight classes, of three clusters each, seen through 96 correlated inputs."""
    random = np.random.default_rng(seed)
    centres, mixing = random.normal(size=(24, 16)), random.normal(size=(16, 96))

    def rows(count, classes=range(8)):
        label = random.choice(classes, count)
        latent = centres[label + 8 * random.integers(3, size=count)]
        latent += 0.7 * random.normal(size=(count, 16))
        inputs = np.maximum(latent @ mixing + random.normal(size=(count, 96)), 0)
        return {"image": np.float32(inputs), "y": label}

    return rows


def clusters(seed):
    rows = _mixture(seed)
    options = {"categorical": "y", "agents": 4, "split": "dirichlet:0.1", "graph": "complete"}
    return NARROW | options, [rows(5000)], rows(2000)


def islands(seed):
    """A large and a small site that share no class, with an agent without rows between them."""
    rows = _mixture(seed)
    sites = {"s0": rows(2500, range(4)), "s1": rows(0), "s2": rows(500, range(4, 8))}
    return NARROW | {"categorical": "y", "graph": "line"}, sites, rows(2000)


def tiny_cnn(shape, outputs):
    def block(before, after):
        convolution = nn.Conv2d(before, after, 3, stride=2, padding=1)
        return convolution, nn.BatchNorm2d(after), nn.ReLU()

    return nn.Sequential(*block(1, 8), *block(8, 16), nn.Flatten(), nn.Linear(256, outputs))


@cache
def _omniglot():
    with np.load(Path(os.environ["BAYGO_DATA_DIR"]) / "omniglot/omniglot28.npz") as held:
        halved = held["images"].reshape(-1, 14, 2, 14, 2).mean((2, 4), np.float32)
        return halved, held["character"], held["drawer"]


def letters(seed):
    """Forty of Omniglot's characters at half size, with a BatchNorm CNN at four sites."""
    images, characters, drawers = _omniglot()
    chosen = np.isin(characters, np.random.default_rng(seed).choice(1623, 40, False))
    train, test = (
        {"image": images[chosen & part], "y": characters[chosen & part]}
        for part in (drawers <= 13, drawers > 13)
    )
    options = {"categorical": "y", "agents": 4, "split": "dirichlet:0.3", "graph": "complete"}
    return options | {"model": "benchmarks.neural_ablation:tiny_cnn"}, [train], test


def surface(seed):
    """A smooth function of four inputs. Four unequal sites each see a part of one's range."""
    random = np.random.default_rng(seed)

    def rows(count, low, high):
        u, (v, w, z) = random.uniform(low, high, count), random.uniform(-1, 1, (3, count))
        y = np.sin(2 * u + v) + u * w / 2 + z**2 + 0.05 * random.normal(size=count)
        return {"u": u, "v": v, "w": w, "z": z, "y": y}

    sizes = random.permutation([100, 200, 400, 800])
    sites = {f"s{at}": rows(size, at - 2, at - 1) for at, size in enumerate(sizes)}
    return NARROW | {"graph": "complete"}, sites, rows(2000, -2, 2)


PROBLEMS = {each.__name__: each for each in (clusters, letters, surface, islands)}


class _Adopted(Exception):
    """Training has ended."""


def _stop(models, adoption):
    raise _Adopted(models, adoption)


def _finished(run):
    """The model that the run would end with. Its last layer's totals are added up here, since
    passing them between the agents takes twice as long as the training.
    """
    try:
        with patch.object(Models, "adopt", _stop):
            raise RuntimeError(run.run().shortfall())
    except _Adopted as adopted:
        models, adoption = adopted.args
    held = (run.agents[name].learner.rule._models for name in adoption.sites)
    fits, state = [each._computation(adoption) for each in held], Parcel()
    while not state.facts.get("final"):
        state = fits[0].advance(state, reduce(add, (each.addend(state) for each in fits)))
    return models._finish(adoption, state).posterior()


def losses(problem, seed):
    """The worst site's test loss after a third of the schedule, and the final model's."""
    options, sites, test = PROBLEMS[problem](seed)
    plan = plan_network(parse(SMALL | options | {"seed": seed}), sites, test)
    run, early = Simulation(plan), {}

    def loss(posterior):
        scores = score(posterior, plan.test)
        return scores["rmse"] ** 2 if "rmse" in scores else scores["nll"]

    def note(agent):
        if agent.id not in early and agent.learner.status.quality["progress"] >= 1 / 3:
            early[agent.id] = loss(agent.learner.rule.posterior())

    run.on_step = note
    # Two draws of the weights are enough to compare by, and far quicker.
    with patch.object(predictive, "DRAWS", 2):
        final = loss(_finished(run))
    return max(early.values()), final


def _with_inputs(**changed):
    train = training.TemperedTrainer.train

    def patched(self, belief, given):
        return train(self, belief, replace(given, **changed))

    return patch.object(training.TemperedTrainer, "train", patched)


def _plain_pool(self, other, weight):
    return self.averaged(other, weight)


def _equal_share(self, name, pooled=()):
    return 0.5 * bool(self._weights.get(name))


_WITHOUT_KL = patch.object(selection, "_worth", lambda each: 0 if each.kl is None else each.weight)
Scheduler, Trainer = scheduler.RoundScheduler, training.TemperedTrainer
# For each, the initials of the problems that it is tried on, and the patch that takes it out.
MECHANISMS = {
    "logit adjustment": ("cli", _with_inputs(logit_adjustment=np.zeros(1))),
    "second-moment floor": ("clsi", patch.object(Adam, "bound_second_moments", lambda *_: None)),
    "served average": ("cls", patch.object(rule, "_LEAST_RENEWAL", 1)),
    "deflation": ("c", patch.object(training, "deflations_of", lambda model: {})),
    "precision weighting": ("cs", patch.object(Tempered, "pooled", _plain_pool)),
    "low momentum": ("cs", patch.object(training, "_BETAS", (0.9, 0.99))),
    "Fisher moving average": ("cs", patch.object(training, "_FISHER_RENEWAL", 1)),
    "row weighting": ("cs", patch.object(Scheduler, "share", _equal_share)),
    "proportional steps": (
        "cs",
        patch.object(rule.Budget, "steps_of", lambda s, rows, _: 5 * bool(rows)),
    ),
    "step decay": ("cls", _with_inputs(progress=0.0)),
    "KL in the score": ("cls", _WITHOUT_KL),
    "age in the score": ("cls", patch.object(Scheduler, "age", lambda *_: 1)),
    "normalised step size": ("l", patch.object(training, "_NORMALISED_RATE", training._RATE)),
    "normalised weight decay": (
        "l",
        patch.object(training, "_NORMALISED_VARIANCE", training._VARIANCE_ABOUT_ZERO),
    ),
    "weight decay": ("l", patch.object(Trainer, "_add_prior", lambda *_: None)),
    "relay weights": ("i", patch.object(scheduler, "_RELAYED", 0.001)),
    "quorum": ("c", patch.object(scheduler, "_QUORUM", 0)),
}


def cell(changes):
    """`changes` has the log ratios, by seed and by moment."""
    means, errors = changes.mean(0), changes.std(0, ddof=1) / np.sqrt(len(changes))
    return " / ".join(
        f"{100 * np.expm1(mean):+.0f} ± {100 * error:.0f}"
        for mean, error in zip(means, errors, strict=True)
    )


def main(names, seeds):
    def logs(problem):
        return np.log([losses(problem, seed) for seed in seeds])

    default = {problem: logs(problem) for problem in PROBLEMS}
    print_header("Without", *PROBLEMS)
    means = (np.exp(each.mean(0)) for each in default.values())
    print_row("(The default's loss)", *("{:.3g} / {:.3g}".format(*each) for each in means))
    for name in names:
        initials, patched = MECHANISMS[name]
        with patched:
            tried = (problem for problem in PROBLEMS if problem[0] in initials)
            found = {problem: cell(logs(problem) - default[problem]) for problem in tried}
        print_row(name, *(found.get(problem, "") for problem in PROBLEMS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mechanisms", nargs="*", help=", ".join(MECHANISMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 108))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    main(arguments.mechanisms or MECHANISMS, arguments.seeds)
