"""A torch module whose trainable parameters are one flat vector."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from hashlib import blake2b
from math import prod

import numpy as np
import torch
from torch import nn
from torch.func import functional_call

from peer.errors import BaygoError
from peer.models.neural.calling import arguments_of, logits_of
from peer.models.neural.encoding import Inputs
from peer.models.neural.frozen import FeatureCache, frozen_parts
from peer.models.neural.job import Job, blaming

_CUDNN_SWITCH = threading.RLock()


class FlatModule:
    """Takes `module` over: its trainable parameters become views of `weights`.

    A tied parameter appears once. Floating-point buffers, such as BatchNorm's running moments, are
    the `statistics`. Frozen parameters, the buffers of frozen parts, and integer or boolean buffers
    are the `constants`, as far as neighbours are concerned: they are never sent. Without
    `holds_frozen`, frozen parts change mode and move their moments like any other.

    Run the module only through these methods, which keep the parameters views of `weights`.
    """

    def __init__(
        self,
        module: nn.Module,
        shape: tuple[int, ...],
        device: torch.device | None = None,
        job: Job | None = None,
        width: int | None = None,
        holds_frozen: bool = True,
    ) -> None:
        self.module, self.shape = module.to(device), shape  # the shape of one row, if it has one
        self.job = job or Job(type(module))
        self._width = width  # the outputs that each row must have
        trainable = {name: each for name, each in module.named_parameters() if each.requires_grad}
        if not trainable or any(each.dtype != torch.float32 for each in trainable.values()):
            raise BaygoError("the model must have trainable parameters, all of them real numbers")
        self._names = tuple(trainable)
        self.parameters = list(trainable.values())
        self.weights = torch.cat([each.detach().reshape(-1) for each in self.parameters])
        self._views = self.views(self.weights)
        self._reattach()
        self._is_recurrent = any(isinstance(each, nn.RNNBase) for each in module.modules())
        self.signature = self._hash_tensors()
        saved = module.state_dict().keys()
        # A mask of infinities is part of the architecture, like a buffer that is not saved.
        buffers = {
            name: each
            for name, each in module.named_buffers()
            if name in saved and bool(each.isfinite().all())
        }
        parts = list(frozen_parts(module)) if holds_frozen else []
        self.frozen_parts = [each.module for each in parts]
        still = {id(each) for part in self.frozen_parts for each in part.buffers()}
        self._moments = [name for name, each in buffers.items() if each.is_floating_point()]
        self._statistics = [name for name in self._moments if id(buffers[name]) not in still]
        self._counters = [name for name in buffers if name not in self._moments]
        self.features = FeatureCache(parts)
        self._frozen = [name for name, _ in module.named_parameters() if name not in trainable]

    def _reattach(self) -> None:
        """Makes each parameter a view of `weights` again, keeping the values that it has now.

        A module may move its parameters, as `flatten_parameters` or a max-norm constraint does.
        Steps on `weights` would then no longer reach them.
        """
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.detach())

    def set_training(self, training: bool) -> None:
        """Frozen parts stay in evaluation mode: no dropout, and BatchNorm keeps its moments."""
        self.module.train(training)
        for part in self.frozen_parts:
            part.eval()
        self._reattach()

    def outputs(self, inputs: Inputs, parameters: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        """Shape (rows, outputs). `parameters`, if given, stand in for the module's own."""
        with (
            blaming("the module"),
            _without_cudnn() if self._is_recurrent else nullcontext(),
            self.features.in_use(self.module.training),
        ):
            found = self.call(inputs, parameters)
        self._reattach()
        return found

    def call(self, inputs: Inputs, parameters: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        """The bare computation of `outputs`, which torch can trace."""
        batch = inputs.reshape(inputs.shape[0], *self.shape) if self.shape else inputs
        given, keywords = arguments_of(batch, self.weights.device)
        named = dict(zip(self._names, parameters, strict=False))
        found = logits_of(
            functional_call(self.module, named, given, keywords)
            if named
            else self.module(*given, **keywords)
        )
        if not found.ndim or self._width not in (None, prod(found.shape[1:])):
            raise BaygoError(
                f"the module must give {self._width} outputs for each row, but for a batch it "
                f"gives shape {tuple(found.shape)}"
            )
        return found.reshape(found.shape[0], -1)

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
        self._reattach()
        gradients, storages = [], set()
        for gradient in found:
            gradient = gradient.to_dense().contiguous()
            # Autograd may give several parameters the same tensor, as for the terms of a sum.
            if (storage := gradient.untyped_storage().data_ptr()) in storages:
                gradient = gradient.clone()
            storages.add(storage)
            gradients.append(gradient)
        return gradients

    def flat_gradient(self, loss: torch.Tensor) -> torch.Tensor:
        return torch.cat([each.view(-1) for each in self.gradients(loss)])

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
        still = (*self._frozen, *(name for name in self._moments if name not in self._statistics))
        return {name: self._held(name).numpy(force=True) for name in still} | self.counters()

    def take_as_statistics_all_but(self, names: Collection[str]) -> None:
        """Format 1 let the moments of frozen parts move, and stored them with the others."""
        self._statistics = [name for name in self._moments if name not in names]

    def set_constants(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self._held(name).copy_(self.tensor(array))

    def _held(self, name: str) -> torch.Tensor:
        find = self.module.get_parameter if name in self._frozen else self.module.get_buffer
        return find(name).detach()

    def _hash_tensors(self) -> str:
        """A hash of every tensor's name, role, shape and type. Equal sizes are not enough."""
        entries = [
            (name, name in self._names, tuple(each.shape), str(each.dtype))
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


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's RNNs want their weights in a buffer of their own, and have no backward pass in
    evaluation mode and no double backward. torch's own kernels have none of these limits.
    """
    with _CUDNN_SWITCH:
        enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = enabled
