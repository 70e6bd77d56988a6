"""Generated problems for neural models, and modules with every awkward kind of parameter."""

import numpy as np
import torch
from torch import nn

from peer.study.plan import plan_network
from peer.study.settings import parse

CLASSES = 4
_CENTRES = 3 * np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])


def blobs(rows, classes=range(CLASSES), seed=0):
    """Classes that a perfect classifier gets right 99.7% of the time; `dead` is always zero."""
    random = np.random.default_rng(seed)
    labels = random.choice(list(classes), rows)
    u, v = (_CENTRES[labels] + random.normal(size=(rows, 2))).T
    names = np.array([f"c{number}" for number in range(CLASSES)])
    return {"dead": np.zeros(rows), "u": 1e9 + 100 * u, "v": v, "y": names[labels]}


def disjoint_sites(sizes):
    """The sites with rows hold the classes between them, and no two hold the same."""
    holders = [number for number, size in enumerate(sizes) if size]
    shares = dict(zip(holders, np.array_split(range(CLASSES), len(holders)), strict=True))
    return {f"s{at}": blobs(size, shares.get(at, [0]), at) for at, size in enumerate(sizes)}


def neural_plan(sites, test=None, factory=None, **options):
    small = {"target": "y", "model": "mlp", "hidden": 16, "local_steps": 5, "learning_rate": 0.02}
    return plan_network(parse(small | options), sites, test, factory)


def linear(shape, outputs):
    return nn.Linear(shape[0], outputs)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(3, 12).requires_grad_(False)
        self.norm = nn.BatchNorm1d(12)
        self.first, self.second = nn.Linear(12, 12), nn.Linear(12, 12)
        self.second.weight = self.first.weight
        self.dropout = nn.Dropout(0.1)
        self.head, self.unused = nn.LazyLinear(CLASSES), nn.Linear(12, 2)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("open", torch.ones(12, dtype=torch.bool))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, inputs):
        hidden = self.first(self.norm(self.frozen(inputs))).relu()
        return self.gain * self.head(self.dropout(self.second(hidden).relu()) * self.open)


def curve(low, high, rows, seed=0):
    """A smooth function of `temp` in that range and of `load`, with a noise sd of 0.5."""
    random = np.random.default_rng([seed, low, rows])
    temp, load = random.uniform(low, high, rows), random.uniform(0, 1, rows)
    power = 10 * np.sin(temp / 8) + 0.004 * (temp - 30) ** 2 + 5 * load**2
    return {"temp": temp, "load": load, "y": power + random.normal(0, 0.5, rows)}


def same_model(posteriors):
    first, *others = (each.pack().arrays for each in posteriors)
    return all(np.array_equal(first[name], other[name]) for other in others for name in first)
