"""A built network, and the likelihood of its outputs."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

from peer.models.neural.flat import FlatModule


class BuiltNetwork(FlatModule):
    def __init__(
        self, module: torch.nn.Module, shape: tuple[int, ...], device: torch.device | None
    ) -> None:
        super().__init__(module, device)
        self.shape = shape

    def outputs(self, inputs: np.ndarray) -> torch.Tensor:
        """Shape (rows, outputs)."""
        batch = torch.from_numpy(inputs).to(self.weights.device).view(len(inputs), *self.shape)
        outputs: torch.Tensor = self.module(batch)
        return outputs.reshape(len(inputs), -1)


def mean_loss(outputs: torch.Tensor, targets: np.ndarray, noise: float) -> torch.Tensor:
    """The negative log likelihood of a row, less constants. `noise` is a number's variance."""
    truth = torch.from_numpy(targets).to(outputs.device)
    if truth.is_floating_point():
        return functional.mse_loss(outputs[:, 0], truth) / (2 * noise)
    return functional.cross_entropy(outputs, truth)
