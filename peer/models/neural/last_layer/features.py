"""A module's last linear layer, and the features that the body before it gives a site's rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import finalize

import numpy as np
import torch
from torch import nn

from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.models.neural.encoding import Inputs, Scaler
from peer.models.neural.flat import FlatModule
from peer.models.neural.job import blaming
from peer.models.neural.last_layer.novelty import range_counts
from peer.models.neural.last_layer.subspace import Subspace

BATCH = 256
# A site's features go to a temporary file beyond this size.
_MEMORY_BYTES = 16 << 20


@dataclass(frozen=True)
class LinearLayer:
    model: FlatModule
    name: str
    module: nn.Linear

    @classmethod
    def all_of(cls, model: FlatModule, outputs: int) -> list[LinearLayer]:
        """Those that might be the last: plain, trainable, and as wide as the output."""
        return [
            cls(model, name, each)
            for name, each in model.module.named_modules()
            if isinstance(each, nn.Linear)
            and type(each).forward is nn.Linear.forward
            and each.out_features == outputs
            and all(isinstance(part, nn.Parameter) and part.requires_grad for part in _parts(each))
        ]

    def is_last(self, inputs: Inputs, has_classes: bool) -> bool:
        """Whether the module's output is this layer's, and nothing else uses its parameters.

        A log-softmax may follow logits, since it changes no probability.
        """
        calls: list[tuple[torch.Tensor, torch.Tensor]] = []

        def stand_in(module: nn.Module, given: tuple[Any, ...], output: torch.Tensor) -> Any:
            marker = torch.arange(output.numel()).to(output).cos().view(output.shape)
            calls.append((given[0] if given else output, marker))
            return marker.clone()

        with self.module.register_forward_hook(stand_in), blaming("the model"):
            outputs = self.model.outputs(inputs)
        if len(calls) != 1:
            return False
        (features, marker), parts = calls[0], _parts(self.module)
        allowed = [marker, marker.log_softmax(-1)] if has_classes else [marker]
        if not any(torch.equal(outputs.ravel(), each.ravel()) for each in allowed):
            return False
        return not features.requires_grad or all(
            each is None for each in torch.autograd.grad(features.sum(), parts, allow_unused=True)
        )

    @cached_property
    def is_all_that_is_trained(self) -> bool:
        return len(self.model.parameters) == len(_parts(self.module))

    def spans(self) -> list[slice]:
        """Of the matrix, and of the bias if it has one, among the model's flat weights."""
        starts = np.cumsum([0, *(each.numel() for each in self.model.parameters)]).tolist()
        places = {id(each): at for at, each in enumerate(self.model.parameters)}
        return [slice(*starts[places[id(each)] :][:2]) for each in _parts(self.module)]

    def weights(self) -> np.ndarray:
        """A row for each output, with the bias last."""
        layer = self.module
        bias = np.zeros(layer.out_features) if layer.bias is None else layer.bias.numpy(force=True)
        return np.column_stack([layer.weight.numpy(force=True), bias]).astype(np.float32)

    @torch.no_grad()
    def run(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """The layer's inputs and the module's outputs, a row for each row."""
        seen: list[torch.Tensor] = []
        watching = self.module.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
        with watching, blaming("the model"):
            outputs = self.model.outputs(inputs)
        features = seen[0].reshape(len(outputs), -1)
        return features.numpy(force=True), outputs.numpy(force=True)


def _parts(layer: nn.Linear) -> list[torch.Tensor]:
    return [each for each in (layer.weight, layer.bias) if each is not None]


def _squares(features: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", features, features).sum(dtype=float))


def numbers_in(scaler: Scaler, inputs: Inputs, rows: int) -> np.ndarray:
    """The numeric columns of a table, from a batch of its inputs."""
    numeric = np.flatnonzero(scaler.encoding.layout.numeric)
    return np.asarray(inputs[:, numeric]) if len(numeric) else np.empty((rows, 0))


class Features:
    """Of a site's rows, in their order. They are computed once and read at every stage."""

    def __init__(self, width: int) -> None:
        self.rows, self._squares = 0, 0.0
        self.ranges: np.ndarray | int = 0  # as `range_counts` gives them
        self._width = width
        closing = ExitStack()
        self._file = closing.enter_context(SpooledTemporaryFile(_MEMORY_BYTES))  # noqa: SIM115
        finalize(self, closing.close)

    def extend(self, layer: LinearLayer, scaler: Scaler, rows: Rows) -> None:
        """To all of `rows`, which begin with those that it has."""
        self._file.seek(4 * self.rows * self._width)
        while self.rows < len(rows):
            inputs = scaler.inputs(rows[self.rows : self.rows + BATCH])
            features, _ = layer.run(inputs)
            if not np.isfinite(squares := _squares(features)):
                raise BaygoError("the model gives features that are not finite")
            try:
                self._file.write(np.ascontiguousarray(features, np.float32).data)
            except OSError as error:
                raise BaygoError(f"no room for the rows' features: {error.strerror}") from None
            self.ranges += range_counts(numbers_in(scaler, inputs, len(features)))
            self.rows, self._squares = self.rows + len(features), self._squares + squares

    def squares_in(self, subspace: Subspace) -> float:
        """The sum of the rows' squared lengths there."""
        if subspace.is_whole:
            return self._squares
        return sum(_squares(subspace.coordinates(each)) for _, each in self.blocks())

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows' positions and features. A block fits the processor's cache."""
        size = max(BATCH, (1 << 19) // self._width)
        self._file.seek(0)
        for at in range(0, self.rows, size):
            block = np.frombuffer(self._file.read(4 * size * self._width), np.float32)
            yield np.arange(at, min(at + size, self.rows)), block.reshape(-1, self._width)
