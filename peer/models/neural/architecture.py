"""How to build a torch module. Free of torch until one is built, so that results load quickly."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, Any

from peer.errors import BaygoError
from peer.models.neural.encoding import RowEncoding
from peer.models.neural.job import Job, cause_of, without_exit

if TYPE_CHECKING:
    import torch

    from peer.models.neural.flat import FlatModule

# A job, or the function that would be its `module`: see `Job.of`.
Factory = Any


@dataclass(frozen=True)
class Perceptron:
    """The factory of `mlp`: fully connected, with ReLU after each hidden layer."""

    hidden: tuple[int, ...]

    def __call__(self, shape: tuple[int, ...], outputs: int) -> torch.nn.Module:
        from torch import nn

        layers: list[nn.Module] = [nn.Flatten()]
        for before, after in pairwise((prod(shape), *self.hidden, outputs)):
            layers += [nn.Linear(before, after), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers[:-1])

    def size(self, encoding: RowEncoding) -> int:
        """How many weights it has."""
        widths = (prod(encoding.shape), *self.hidden, encoding.outputs)
        return sum((before + 1) * after for before, after in pairwise(widths))


def import_factory(name: str) -> Factory:
    """`package.module:factory`, from the installed packages or the working folder."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with without_exit():
            factory: Factory = getattr(import_module(module), attribute)
    except Exception as error:
        raise BaygoError(f"the model {name} cannot be imported: {cause_of(error)}") from error
    return factory


@dataclass(frozen=True)
class Architecture:
    """`name` is the setting `model`. A saved result has no `factory` until the user names it."""

    name: str
    factory: Factory | None
    encoding: RowEncoding
    seed: int
    device: torch.device | None = None
    pretrained: Mapping[str, float] = field(default_factory=dict)  # as `Pretrained.scales`
    holds_frozen: bool = True  # as in `FlatModule`

    def with_factory(self, factory: Factory | str) -> Architecture:
        if factory == "mlp" and self.factory is not None:
            return self
        code = import_factory(factory) if isinstance(factory, str) else factory
        return replace(self, factory=code)

    @cached_property
    def job(self) -> Job:
        if self.factory is None:
            raise BaygoError(
                f"this result needs the code of its model, {self.name!r}, which a file is not "
                "trusted to name: give it with --model"
            )
        return Job.of(self.factory)

    def build(self) -> FlatModule:
        from peer.models.neural.flat import FlatModule
        from peer.models.neural.modules import build_module

        encoding = self.encoding
        module, shape = build_module(
            self.job.module, encoding.shape, encoding.outputs, self.seed, encoding.tokens
        )
        return FlatModule(module, shape, self.device, self.job, encoding.outputs, self.holds_frozen)
