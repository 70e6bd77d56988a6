"""Which of a module's parameters were learned before: those that no random draw has decided."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from peer.models.neural.flat import FlatModule
from peer.models.neural.modules import seeded

_SAMPLE = 4096
_LEAST_SCALE = 1e-3


class Pretrained(NamedTuple):
    # The root mean square of each such parameter, to which its step and prior sd are relative.
    scales: Mapping[str, float] = MappingProxyType({})
    reads_inputs: bool = False  # the first layer to run is among them

    @classmethod
    def of(cls, build: Callable[[], FlatModule], tokens: bool) -> Pretrained:
        """Builds the module twice, with other random draws.

        Initialisers also give zeros, ones and identities, which have few distinct values, and
        ramps, which are vectors. So a vector counts only beside a matrix that does.
        """
        with seeded(0), _OtherDraws():  # its draws must not reach another agent's thread
            other = {name: _sample(each) for name, each in build().module.named_parameters()}
        model = build()
        same = {
            name: each
            for name, each in model.module.named_parameters()
            if name in other and torch.equal(sample := _sample(each), other[name])
            if len(sample.unique()) > 3
        }
        if not any(each.ndim > 1 for each in same.values()):
            return cls()
        scales = {
            n: max(float(_sample(each).square().mean().sqrt()), _LEAST_SCALE)
            for n, each in same.items()
        }
        first = _first_weights(model, tokens)
        return cls(scales, first is None or any(first is each for each in same.values()))


class _OtherDraws(TorchFunctionMode):
    """Discards a draw before every call of torch: a factory may well set a seed of its own."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        generator = (kwargs or {}).get("generator")
        torch.rand(1, generator=generator, device=generator.device if generator else "cpu")
        return function(*args, **(kwargs or {}))


def _sample(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.detach().reshape(-1)[:: 1 + parameter.numel() // _SAMPLE].clone()


def _first_weights(model: FlatModule, tokens: bool) -> torch.Tensor | None:
    """The matrix of the first layer that a batch meets, if rows have a shape to try."""
    met: list[torch.Tensor] = []

    def note(layer: nn.Module, inputs: Any) -> None:
        met.extend(each for each in layer.parameters(recurse=False) if each.ndim > 1)

    with ExitStack() as hooks, torch.no_grad():
        for layer in model.module.modules() if model.shape else ():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_pre_hook(note))
        if model.shape:
            model.outputs(torch.zeros(3, *model.shape, dtype=torch.int64 if tokens else None))
    return next(iter(met), None)
