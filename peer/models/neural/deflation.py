"""A deflation preconditioner: K-FAC's input factor, in a linear layer's leading directions alone.

Those few directions (the mean input, above all) limit the step size, and they differ most between
sites that hold different classes. The map is positive definite, so it moves no optimum.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from peer.models.neural.flat import FlatModule

_DIRECTIONS = 4
_NARROWEST = (64, 32)  # inputs and outputs
_MEMORY = 0.9
_MOST_DAMPING = 0.01


class Deflation:
    """Tracks the leading eigenvectors of the inputs' second moment by subspace iteration."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        random, width = torch.Generator().manual_seed(0), layer.in_features
        self._basis = torch.randn(width, _DIRECTIONS, generator=random).to(layer.weight.device)
        self._strength = self._basis.new_zeros(_DIRECTIONS)
        self._damping = self._basis.new_zeros(_DIRECTIONS, width)
        self._seen = 0

    def observe(self, layer: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        if not arguments:
            return
        inputs = arguments[0].detach().reshape(-1, len(self._basis))
        memory = min(_MEMORY, self._seen / (self._seen + 1))
        for _ in range(1 if self._seen else 3):
            image = inputs.T @ (inputs @ self._basis) / len(inputs)
            image = torch.lerp(image, self._basis * self._strength, memory)
            if not bool(image.isfinite().all() and image.any()):
                return
            self._basis, self._strength, _ = torch.linalg.svd(image, full_matrices=False)
        # The floor keeps inputs of low rank from being damped to nothing.
        weakest = torch.maximum(self._strength[-1], self._strength[0] * _MOST_DAMPING)
        kept = (weakest / self._strength).clamp(max=1)
        self._damping = (self._basis * (1 - kept)).T.contiguous()
        self._seen += 1

    def apply(self, gradient: torch.Tensor) -> None:
        gradient.addmm_(gradient @ self._basis, self._damping, alpha=-1)


def deflations_of(model: FlatModule) -> dict[int, Deflation]:
    """For each wide linear layer, by its weight's position among the parameters."""
    positions = {id(parameter): position for position, parameter in enumerate(model.parameters)}
    return {
        positions[id(layer.weight)]: Deflation(layer)
        for layer in model.module.modules()
        if isinstance(layer, nn.Linear)
        and id(layer.weight) in positions
        and layer.in_features >= _NARROWEST[0]
        and layer.out_features >= _NARROWEST[1]
    }


@contextmanager
def observing(deflations: Iterable[Deflation]) -> Iterator[None]:
    """Shows each deflation its layer's inputs."""
    with ExitStack() as hooks:
        for deflation in deflations:
            hooks.enter_context(deflation.layer.register_forward_pre_hook(deflation.observe))
        yield
