"""One site's work in a plain PyTorch loop. `local_work.py FOLDER NUMBER` trains that site alone.

Sites exchange displacements from the seeded initial weights, which therefore never travel.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from torch.optim.adam import adam

# Pixels are divided by their root mean square, as BayGO does.
SCALE = 85.3


class Site:
    """`folder` holds the site's images and labels, already split and unpacked."""

    def __init__(self, folder, number, job):
        torch.set_num_threads(1)
        torch.manual_seed(job["seed"])
        layers = torch.nn.Linear(784, job["hidden"]), torch.nn.Linear(job["hidden"], 10)
        drawn = [each.detach() for layer in layers for each in layer.parameters()]
        self._initial = torch.cat([each.flatten() for each in drawn])
        self._weights, self._shapes = self._initial.clone(), [each.shape for each in drawn]
        self._parameters = [each.requires_grad_() for each in self._views(self._weights)]
        torch.manual_seed(1000 * job["seed"] + number)
        self._images = torch.from_numpy(np.load(f"{folder}/images-{number}.npy")).flatten(1)
        self._labels = torch.from_numpy(np.load(f"{folder}/labels-{number}.npy"))
        self.rows, self._job, self._rounds = len(self._labels), job, 0
        self._queue = torch.zeros(0, dtype=torch.long)
        # Adam's moments and counts of steps, which are kept from round to round.
        self._moments = [self._views(torch.zeros_like(self._initial)) for _ in range(2)]
        self._steps = [torch.zeros(()) for _ in drawn]

    def _views(self, flat):
        parts = flat.split([shape.numel() for shape in self._shapes])
        return [part.view(shape).detach() for part, shape in zip(parts, self._shapes, strict=True)]

    def weights(self, displacement):
        return self._initial + torch.from_numpy(displacement)

    def outputs(self, images):
        hidden = functional.linear(images / SCALE, *self._parameters[:2]).relu_()
        return functional.linear(hidden, *self._parameters[2:])

    def hold(self, displacement):
        self._weights.copy_(self.weights(displacement))

    def train_from(self, displacement):
        """The step size falls as 1 / (1 + passes so far / `decay`). `proximal` is FedProx's mu."""
        job = self._job
        self.hold(displacement)
        start = self._views(self._weights.clone()) if job["proximal"] else None
        rate = job["rate"] / (1 + self._rounds * job["passes"] / job["decay"])
        for batch in self._batches():
            loss = functional.cross_entropy(self.outputs(self._images[batch]), self._labels[batch])
            gradients = list(torch.autograd.grad(loss, self._parameters))
            with torch.no_grad():
                if start:
                    pulls = torch._foreach_sub(self._parameters, start)
                    torch._foreach_add_(gradients, pulls, alpha=job["proximal"])
                self._step(gradients, rate)
        self._rounds += 1
        return (self._weights - self._initial).numpy()

    def _step(self, gradients, rate):
        if self._job["optimiser"] == "sgd":
            torch._foreach_add_(self._parameters, gradients, alpha=-rate)
            return
        # The fused kernel, as BayGO calls it: making a `torch.optim` class costs seconds.
        tensors = self._parameters, gradients, *self._moments, [], self._steps
        settings = {"lr": rate, "beta1": 0.6, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0}
        adam(*tensors, **settings, fused=True, amsgrad=False, maximize=False)

    def _batches(self):
        size = min(self._job["batch"], self.rows)
        for _ in range(int(np.ceil(self._job["passes"] * self.rows / size))):
            if len(self._queue) < size:
                self._queue = torch.randperm(self.rows)
            batch, self._queue = self._queue[:size], self._queue[size:]
            yield batch


class History:
    """The models that a site has held, to be scored. Without `whole`, only when it held them."""

    def __init__(self, folder, number, site, whole):
        self._folder, self._site, self._whole = Path(folder, f"history/a{number + 1}"), site, whole
        self._folder.mkdir(parents=True)
        self._rounds = 0

    def keep(self, displacement):
        draft = self._folder / ".draft.npy"
        np.save(draft, self._site.weights(displacement).numpy() if self._whole else ())
        draft.rename(self._folder / f"{self._rounds:06}.npy")
        self._rounds += 1


if __name__ == "__main__":
    folder, number = sys.argv[1:]
    job = json.loads(Path(folder, "job.json").read_text())
    site = Site(folder, int(number), job)
    history, held = History(folder, 0, site, whole=True), np.zeros(job["size"], np.float32)
    history.keep(held)
    for _ in range(job["rounds"]):
        history.keep(held := site.train_from(held))
