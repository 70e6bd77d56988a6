"""What an exchange of weights costs against a gradient step. It counts, and reads no clock."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from peer.models.neural.flat import FlatModule

# In multiply-adds of a matrix product that take as long on a CPU: a fixed part, and one a weight.
_EXCHANGE, _STEP = (280e6, 1200), (25e6, 125)
_PRODUCTS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


def exchange_in_steps(model: FlatModule, tokens: bool, batch: int) -> float:
    """A step makes three products for each one of the forward pass."""
    weights = len(model.weights)
    products = 3 * batch * max(weights, _multiply_adds(model, tokens))
    return (_EXCHANGE[0] + _EXCHANGE[1] * weights) / (_STEP[0] + _STEP[1] * weights + products)


@torch.no_grad()
def _multiply_adds(model: FlatModule, tokens: bool) -> float:
    """Of one row's forward pass. 0 if rows have no fixed shape, as all agents must agree."""
    counts, rows = [], 3

    def count(layer: Any, given: object, output: torch.Tensor) -> None:
        counts.append(output.numel() * layer.weight.shape[1:].numel())

    with ExitStack() as hooks:
        for layer in model.module.modules():
            if isinstance(layer, _PRODUCTS):
                hooks.enter_context(layer.register_forward_hook(count))
        if model.shape:
            model.outputs(np.zeros((rows, *model.shape), np.int64 if tokens else np.float32))
    return float(sum(counts) / rows)
