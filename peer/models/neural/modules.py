"""Building the same torch module, with the same initial weights, on every agent."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import torch
from torch import nn

from peer.errors import BaygoError
from peer.models.neural.architecture import Factory, cause_of
from peer.seeds import generator

_GLOBAL_GENERATOR = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Initialisers and dropout draw from torch's global generators, seeded here under a lock."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _GLOBAL_GENERATOR, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


def build_module(
    factory: Factory, shape: tuple[int, ...], outputs: int, seed: int, tokens: bool = False
) -> tuple[nn.Module, tuple[int, ...]]:
    """A float32 module in evaluation mode, and the shape in which it takes a row of `shape`.

    With `tokens` the rows are integers, as an embedding needs.
    """
    with seeded(int(generator(seed, "initial weights").integers(2**63))):
        try:
            parameters = inspect.signature(factory).parameters.values()
            named = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
            needs_sizes = any(each.default is each.empty for each in named)
            module = factory(shape, outputs) if needs_sizes else factory()
        except Exception as error:
            raise BaygoError(f"the model's factory failed: {cause_of(error)}") from error
        if not isinstance(module, nn.Module):
            raise BaygoError(
                f"the model's factory gave {type(module).__name__}, not a torch module"
            )
        # Lazy layers draw their weights on the first call, so that too is seeded.
        return module, _accepted_shape(module.float().eval(), shape, outputs, tokens)


def _accepted_shape(
    module: nn.Module, shape: tuple[int, ...], outputs: int, tokens: bool
) -> tuple[int, ...]:
    """Data sets store a grey image without the channel axis that a convolution wants."""
    shapes, causes = [], []
    for candidate in dict.fromkeys((shape, (1, *shape), (prod(shape),))):
        try:
            with torch.no_grad():
                found = module(torch.zeros(3, *candidate, dtype=torch.int64 if tokens else None))
            if found.shape == (3, outputs) or (outputs == 1 and found.shape == (3,)):
                return candidate
            shapes.append(f"for 3 rows it gives shape {tuple(found.shape)}")
        except Exception as error:
            causes.append(cause_of(error))
    cause = (shapes or causes)[0]
    raise BaygoError(
        f"the model must turn rows of shape {shape} into {outputs} outputs each, but {cause}"
    )
