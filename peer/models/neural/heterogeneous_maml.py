"""Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017) on any torch module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.func import functional_call

from peer.models.neural.architecture import BuiltNetwork, mean_loss

Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets


@dataclass(frozen=True)
class Adaptation:
    """Plain gradient steps on all of a task's examples."""

    step: float
    steps: int

    def apply(
        self, network: BuiltNetwork, examples: Batch, second_order: bool = False, ways: int = 0
    ) -> list[torch.Tensor]:
        """The adapted parameters, as functions of the network's own. `ways` limits the outputs."""
        parameters: list[torch.Tensor] = list(network.parameters)
        for _ in range(self.steps):
            loss = _loss(network, parameters, examples, ways)
            slopes = torch.autograd.grad(
                loss, parameters, create_graph=second_order, materialize_grads=True
            )
            pairs = zip(parameters, slopes, strict=True)
            parameters = [torch.add(each, slope, alpha=-self.step) for each, slope in pairs]
        return parameters

    def loss_after(
        self, network: BuiltNetwork, examples: Batch, queries: Batch, second_order: bool
    ) -> torch.Tensor:
        """Without `second_order` its gradient treats the adaptation's own gradients as fixed."""
        return _loss(network, self.apply(network, examples, second_order), queries, 0)


def _loss(
    network: BuiltNetwork, parameters: Sequence[torch.Tensor], batch: Batch, ways: int
) -> torch.Tensor:
    inputs, targets = batch
    named = dict(zip(network.names, parameters, strict=True))
    shaped = network.tensor(inputs).view(len(inputs), *network._shape)
    outputs = functional_call(network.module, named, (shaped,))
    return mean_loss(outputs.reshape(len(inputs), -1)[:, : ways or None], targets, 1.0)
