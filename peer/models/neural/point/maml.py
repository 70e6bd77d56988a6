"""Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017) on any torch module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.func import functional_call

from peer.models.neural.architecture import Architecture
from peer.models.neural.modules import seeded
from peer.models.neural.objective import BuiltNetwork, mean_loss
from peer.seeds import generator

Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets

_PROBES, _HALVINGS = 16, 30


@dataclass(frozen=True)
class Adaptation:
    """Plain gradient steps on all of a task's examples."""

    step: float
    steps: int

    def loss_after(
        self, network: BuiltNetwork, examples: Batch, queries: Batch, second_order: bool
    ) -> torch.Tensor:
        """Without `second_order` its gradient treats the adaptation's own gradients as fixed."""
        parameters: list[torch.Tensor] = list(network.parameters)
        for _ in range(self.steps):
            loss = _loss(network, parameters, examples, 0)
            slopes = torch.autograd.grad(
                loss, parameters, create_graph=second_order, materialize_grads=True
            )
            pairs = zip(parameters, slopes, strict=True)
            parameters = [torch.add(each, slope, alpha=-self.step) for each, slope in pairs]
        return _loss(network, parameters, queries, 0)

    def apply(self, network: BuiltNetwork, examples: Batch, classes: int) -> None:
        """Moves the network's own weights. Only its first `classes` outputs count, if any.

        Meta-learning sharpens the loss until the step only just suits it, so further steps can
        overshoot. One that would raise the loss is halved until it does not.
        """

        def loss() -> torch.Tensor:
            with seeded(0, network.weights.device):  # the same dropout in each comparison
                return _loss(network, network.parameters, examples, classes)

        step, before = self.step, loss()
        for _ in range(self.steps):
            slope, start = flat_gradient(network, before), network.weights.clone()
            for _ in range(_HALVINGS):
                network.weights.copy_(start - step * slope)
                if (after := loss()) <= before:
                    break
                step /= 2
            before = after


def flat_gradient(network: BuiltNetwork, loss: torch.Tensor) -> torch.Tensor:
    return torch.cat([each.reshape(-1) for each in network.gradients(loss)])


def natural_step(architecture: Architecture) -> float:
    """The step that would halve the initial network's error on one typical example.

    It is found on made-up standardised inputs, so every site finds the same.
    """
    network, encoding = architecture.build(), architecture.encoding
    inputs = generator(0, "probes").normal(size=(_PROBES, 1, *encoding.shape)).astype(np.float32)
    probes = np.zeros_like(inputs, np.int64) if encoding.tokens else inputs
    slopes = (each for row in probes for each in network.gradients(network.outputs(row)[0, 0]))
    sensitivity = sum(float(each.square().sum()) for each in slopes) / _PROBES
    return float(f"{0.5 / max(sensitivity, 1):.2g}")


def _loss(
    network: BuiltNetwork, parameters: Sequence[torch.Tensor], batch: Batch, ways: int
) -> torch.Tensor:
    inputs, targets = batch
    named = dict(zip(network.names, parameters, strict=True))
    shaped = network.tensor(inputs).view(len(inputs), *network.shape)
    outputs = functional_call(network.module, named, (shaped,))
    return mean_loss(outputs.reshape(len(inputs), -1)[:, : ways or None], targets, 1.0)
