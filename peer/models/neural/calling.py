"""Calling a module on a batch of inputs, whatever form they and its outputs have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from peer.errors import BaygoError
from peer.models.neural.encoding import Inputs


def arguments_of(inputs: Inputs, device: torch.device) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments: a mapping is passed by name, and a tuple in its order."""
    moved = _on(device, inputs)
    if isinstance(moved, dict):
        return (), moved
    return moved if type(moved) is tuple else (moved,), {}


def _on(device: torch.device, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value)
    if isinstance(value, torch.Tensor):
        return value.to(device, torch.float32 if value.is_floating_point() else None)
    if isinstance(value, Mapping):
        return {name: _on(device, each) for name, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_on(device, each) for each in value)
    return value.to(device) if hasattr(value, "to") else value


def logits_of(found: Any) -> torch.Tensor:
    """What a module gave: a tensor, or something with `logits`, as transformers' models give."""
    if isinstance(found, Mapping):
        found = found.get("logits", found)
    logits = getattr(found, "logits", found)
    if not isinstance(logits, torch.Tensor):
        raise BaygoError(
            f"the module must give a tensor, or something with `logits`, not {type(found).__name__}"
        )
    return logits
