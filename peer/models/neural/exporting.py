"""What an export needs of torch: a module's `state_dict`, and its trace as an ONNX model."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from io import StringIO
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save
from torch import nn
from torch.export import Dim

from peer.errors import BaygoError
from peer.models.neural.calling import arguments_of
from peer.models.neural.encoding import Inputs
from peer.models.neural.fitted import Fitted
from peer.models.neural.job import blaming
from peer.models.neural.posterior import NeuralPosterior
from peer.models.neural.predictive import OutputDraws, WeightDraws


def state_dict_bytes(module: nn.Module, metadata: Mapping[str, str]) -> bytes:
    """A tied parameter is stored under each of its names, so that loading may be strict."""
    with blaming("saving the module's state_dict"):
        state = module.state_dict().items()
        tensors = {name: each.cpu().contiguous().clone() for name, each in state}
    return save(tensors, {"format": "pt", **metadata})


class _Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor], module: nn.Module) -> None:
        super().__init__()
        self.function, self.module = function, module

    def forward(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        return self.function(*inputs)


class Trace(NamedTuple):
    """`model` gives outputs of shape (draws, rows, outputs), from inputs with these `names`.

    If there are `draws` of the weights, it takes one of them last, and gives that one's outputs.
    """

    model: Any
    names: list[str]
    draws: np.ndarray | None


def traced_outputs(fitted: Fitted, example: Inputs, opset: int) -> Trace:
    """What `predict` averages. Without a fixed shape, any axis of the inputs may vary."""
    model, sampler = fitted.trained(), None
    if isinstance(fitted, NeuralPosterior) and not fitted.last_layer:
        sampler = fitted.draws
    is_named = isinstance(example, Mapping)
    parts = dict(example) if is_named else example if type(example) is tuple else (example,)
    names = list(parts) if is_named else [f"input{at + 1}" for at in range(len(parts))]
    examples = list(parts.values() if isinstance(parts, dict) else parts)
    if not all(isinstance(each, torch.Tensor | np.ndarray) for each in examples):
        raise BaygoError("ONNX takes only tensors as inputs, and this job's batches hold more")
    tensors = list(arguments_of(tuple(examples), torch.device("cpu"))[0])
    free = [1 if model.shape else each.ndim for each in tensors]
    draws = sampler.weights() if isinstance(sampler, WeightDraws) else None

    def outputs(*given: torch.Tensor) -> torch.Tensor:
        if isinstance(sampler, OutputDraws):
            return sampler.outputs(given)
        own = given[: len(names)]
        batch = dict(zip(names, own, strict=True)) if is_named else own if own[1:] else own[0]
        return model.call(batch, model.views(given[-1]) if given[len(names) :] else ())[None]

    if draws is not None:
        tensors, free = [*tensors, torch.from_numpy(draws[0])], [*free, 0]
    shapes = [dict.fromkeys(range(count), Dim.AUTO) for count in free]
    found = _onnx(_Function(outputs, model.module), tensors, shapes, opset)
    if found.graph.input[0].type.tensor_type.shape.dim[0].dim_value:
        raise BaygoError(
            "the module's code fixes the number of rows for ONNX: let it use x.shape[0], not len(x)"
        )
    return Trace(found, names, draws)


def _onnx(function: nn.Module, examples: list[torch.Tensor], shapes: list[Any], opset: int) -> Any:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # the exporter logs, warns and prints what its errors say
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()), torch.no_grad():
            program = torch.onnx.export(
                function.eval(),
                ([each.clone() for each in examples],),
                dynamic_shapes=(shapes,),
                opset_version=opset,
                verbose=False,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise BaygoError(
            f"torch cannot turn this module into ONNX ({type(cause).__name__}: "
            f"{str(cause).strip().partition(chr(10))[0]:.300}). A *.safetensors file needs no trace"
        ) from error
    finally:
        logging.disable(before)
    assert program is not None
    return program.model_proto
