"""Model-agnostic meta-learning (MAML) on any torch module."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from peer.models.neural.architecture import Architecture
from peer.models.neural.encoding import Minibatch
from peer.models.neural.flat import FlatModule
from peer.models.neural.modules import seeded
from peer.models.neural.objective import Objective
from peer.seeds import generator

_PROBES, _HALVINGS = 16, 30


@dataclass(frozen=True)
class Adaptation:
    """Plain gradient steps on all of a task's examples."""

    step: float
    steps: int

    def loss_after(
        self, model: FlatModule, examples: Minibatch, queries: Minibatch, second_order: bool
    ) -> torch.Tensor:
        """Without `second_order` its gradient treats the adaptation's own gradients as fixed."""
        objective = Objective(model)
        parameters: list[torch.Tensor] = list(model.parameters)
        for _ in range(self.steps):
            loss = objective.loss(examples, parameters)
            slopes = torch.autograd.grad(
                loss, parameters, create_graph=second_order, materialize_grads=True
            )
            pairs = zip(parameters, slopes, strict=True)
            parameters = [torch.add(each, slope, alpha=-self.step) for each, slope in pairs]
        return objective.loss(queries, parameters)

    def apply(self, model: FlatModule, examples: Minibatch, classes: int) -> None:
        """Moves the model's own weights. Only its first `classes` outputs count, if any.

        Meta-learning sharpens the loss until the step only just suits it, so further steps can
        overshoot. So a backtracking line search halves the step until the loss does not rise.
        """

        def loss() -> torch.Tensor:
            with seeded(0, model.weights.device):  # the same dropout in each comparison
                return Objective(model, classes=classes or None).loss(examples)

        step, before = self.step, loss()
        for _ in range(self.steps):
            slope, start = model.flat_gradient(before), model.weights.clone()
            for _ in range(_HALVINGS):
                model.weights.copy_(start - step * slope)
                if (after := loss()) <= before:
                    break
                step /= 2
            before = after


def natural_step(architecture: Architecture) -> float:
    """The step that would halve the initial network's error on one typical example.

    That is normalised LMS: 0.5 over an output's squared gradient norm. It is found on made-up
    standardised inputs, so every site finds the same.
    """
    model, encoding = architecture.build(), architecture.encoding
    inputs = generator(0, "probes").normal(size=(_PROBES, 1, *encoding.shape)).astype(np.float32)
    probes = np.zeros_like(inputs, np.int64) if encoding.tokens else inputs
    slopes = (each for row in probes for each in model.gradients(model.outputs(row)[0, 0]))
    sensitivity = sum(float(each.square().sum()) for each in slopes) / _PROBES
    return float(f"{0.5 / max(sensitivity, 1):.2g}")
