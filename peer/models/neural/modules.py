"""Building the same torch module, with the same initial weights, on every agent."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import torch
from torch import nn

from peer.errors import BaygoError
from peer.models.neural.architecture import Factory
from peer.models.neural.calling import logits_of
from peer.models.neural.job import blaming, cause_of, required_arguments, without_exit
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

    With `tokens` the rows are integers, as an embedding needs. Without a `shape` it is not tried.
    """
    with seeded(int(generator(seed, "initial weights").integers(2**63))):
        with blaming("the model's factory"):
            module = factory(shape, outputs) if required_arguments(factory) else factory()
        if not isinstance(module, nn.Module):
            raise BaygoError(
                f"the model's factory gave {type(module).__name__}, not a torch module"
            )
        # Lazy layers draw their weights on the first call, so that too is seeded.
        module.float().eval()
        return module, shape and _accepted_shape(module, shape, outputs, tokens)


def _accepted_shape(
    module: nn.Module, shape: tuple[int, ...], outputs: int, tokens: bool
) -> tuple[int, ...]:
    """Data sets store a grey image without the channel axis that a convolution wants."""
    shapes, causes = [], []
    for candidate in dict.fromkeys((shape, (1, *shape), (prod(shape),))):
        try:
            with torch.no_grad(), without_exit():
                zeros = torch.zeros(3, *candidate, dtype=torch.int64 if tokens else None)
                found = logits_of(module(zeros))
            if found.shape == (3, outputs) or (outputs == 1 and found.shape == (3,)):
                return candidate
            shapes.append(f"for 3 rows it gives shape {tuple(found.shape)}")
        except Exception as error:
            causes.append(cause_of(error))
    cause = (shapes or causes)[0]
    raise BaygoError(
        f"the model must turn rows of shape {shape} into {outputs} outputs each, but {cause}"
    )
