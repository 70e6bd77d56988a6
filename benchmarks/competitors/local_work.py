"""One site's work in a competing system: a plain PyTorch loop."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim.adam import adam


class BareAdam:
    """torch's functional Adam, as BayGO calls it: making a `torch.optim` class costs seconds."""

    def __init__(self, parameters, rate):
        self._parameters, self._rate = parameters, rate
        self._steps = [torch.zeros(()) for _ in parameters]
        self._moments = [[torch.zeros_like(each) for each in parameters] for _ in range(2)]

    @torch.no_grad()
    def step(self):
        gradients = [each.grad for each in self._parameters]
        tensors = self._parameters, gradients, *self._moments, [], self._steps
        settings = {"lr": self._rate, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0}
        adam(*tensors, **settings, fused=True, amsgrad=False, maximize=False)


class Site:
    """`folder` holds job.json, and the site's images and labels, already split and unpacked."""

    def __init__(self, folder, number):
        self.job = job = json.loads((Path(folder) / "job.json").read_text())
        torch.set_num_threads(1)
        torch.manual_seed(job["seed"])
        hidden = job["hidden"]
        self.module = nn.Sequential(nn.Linear(784, hidden), nn.ReLU(True), nn.Linear(hidden, 10))
        torch.manual_seed(1000 * job["seed"] + number)
        self._images = torch.from_numpy(np.load(f"{folder}/images-{number}.npy")).flatten(1)
        self._labels = torch.from_numpy(np.load(f"{folder}/labels-{number}.npy"))
        self.rows = len(self._labels)
        # Kept from round to round, with its moments.
        optimiser = BareAdam if job["bare"] else partial(torch.optim.Adam, fused=True)
        self._adam = optimiser(list(self.module.parameters()), job["rate"])
        self._history = Path(folder) / "history" / f"a{number + 1}"
        self._history.mkdir(parents=True)
        self._rounds = 0

    def weights(self):
        return [each.detach().numpy() for each in self.module.parameters()]

    def train_from(self, weights):
        """Keeps the weights that it was given, to be scored after the run, and trains on."""
        self._keep(weights)
        for own, given in zip(self.weights(), weights, strict=True):
            own[...] = given
        for batch in self._batches():
            outputs = self.module(self._images[batch] / self.job["scale"])
            self.module.zero_grad()
            nn.functional.cross_entropy(outputs, self._labels[batch]).backward()
            self._adam.step()
        return self.weights()

    def _batches(self):
        left = round(self.job["passes"] * self.rows)
        for rows in range(left, 0, -self.rows):
            yield from torch.randperm(self.rows)[:rows].split(self.job["batch"])

    def _keep(self, weights):
        draft = self._history / ".draft.npz"
        np.savez(draft, *(weights if self.job["passes"] else ()))
        draft.rename(self._history / f"{self._rounds:06}.npz")
        self._rounds += 1
