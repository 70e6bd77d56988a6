"""A torch module whose trainable parameters are one flat vector."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import blake2b

import numpy as np
import torch
from torch import nn

from peer.errors import BaygoError


class FlatModule:
    """Takes `module` over: its trainable parameters become views of `weights`.

    A tied parameter appears once. Floating-point buffers, such as BatchNorm's running moments, are
    the `statistics`. Frozen parameters and integer or boolean buffers are the `constants`, as far
    as neighbours are concerned: they are never sent.
    """

    def __init__(self, module: nn.Module, device: torch.device | None = None) -> None:
        self.module = module.to(device)
        trainable = {name: each for name, each in module.named_parameters() if each.requires_grad}
        if not trainable or any(each.dtype != torch.float32 for each in trainable.values()):
            raise BaygoError("the model must have trainable parameters, all of them real numbers")
        self.names = tuple(trainable)
        self.parameters = list(trainable.values())
        self.weights = torch.cat([each.detach().reshape(-1) for each in self.parameters])
        for parameter, view in zip(self.parameters, self.views(self.weights), strict=True):
            parameter.data = view
        saved = module.state_dict().keys()
        # A mask of infinities is part of the architecture, like a buffer that is not saved.
        buffers = {
            name: each
            for name, each in module.named_buffers()
            if name in saved and bool(each.isfinite().all())
        }
        self._statistics = [name for name, each in buffers.items() if each.is_floating_point()]
        self._counters = [name for name in buffers if name not in self._statistics]
        self._frozen = [name for name, _ in module.named_parameters() if name not in trainable]

    def views(self, vector: torch.Tensor) -> list[torch.Tensor]:
        """A vector like `weights`, cut into the parameters' shapes."""
        parts = vector.split([each.numel() for each in self.parameters])
        return [part.view(each.shape) for part, each in zip(parts, self.parameters, strict=True)]

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """A copy on the module's device: arrays may be read-only, or shared between agents."""
        return torch.tensor(array, device=self.weights.device)

    def gradients(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """One dense tensor a parameter, free to be changed, and zero for one that is unused."""
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        gradients, storages = [], set()
        for gradient in found:
            gradient = gradient.to_dense().contiguous()
            # The gradients of the terms of a sum are one tensor.
            if (storage := gradient.untyped_storage().data_ptr()) in storages:
                gradient = gradient.clone()
            storages.add(storage)
            gradients.append(gradient)
        return gradients

    def statistics(self) -> np.ndarray:
        parts = [
            self.module.get_buffer(name).numpy(force=True).ravel() for name in self._statistics
        ]
        return np.concatenate([np.empty(0), *parts])

    def set_statistics(self, values: np.ndarray) -> None:
        """Values beyond the module's own are ignored."""
        for name in self._statistics:
            buffer = self.module.get_buffer(name)
            buffer.detach().copy_(self.tensor(values[: buffer.numel()]).view(buffer.shape))
            values = values[buffer.numel() :]

    def counters(self) -> dict[str, np.ndarray]:
        """The integer and boolean buffers."""
        return {name: self._held(name).numpy(force=True).copy() for name in self._counters}

    def constants(self) -> dict[str, np.ndarray]:
        return {name: self._held(name).numpy(force=True) for name in self._frozen} | self.counters()

    def set_constants(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self._held(name).copy_(self.tensor(array))

    def _held(self, name: str) -> torch.Tensor:
        find = self.module.get_parameter if name in self._frozen else self.module.get_buffer
        return find(name).detach()

    def layout(self) -> str:
        """A hash of every tensor's name, role, shape and type. Equal sizes are not enough."""
        entries = [
            (name, name in self.names, tuple(each.shape), str(each.dtype))
            for name, each in (*self.module.named_parameters(), *self.module.named_buffers())
        ]
        return blake2b(repr(entries).encode(), digest_size=8).hexdigest()

    def checksum(self) -> str:
        """Of all parameters' values; coarse, as processors differ in the last bit of a draw."""
        total = 0.0
        for parameter in self.module.parameters():
            sample = parameter.detach().reshape(-1)[:256].numpy(force=True).astype(float)
            total += float(sample @ np.cos(np.arange(len(sample))))
        return f"{total:.2e}"
