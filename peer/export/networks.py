"""A neural model as a `state_dict`, or as ONNX with the scaling of its inputs inside."""

from __future__ import annotations

import json
from collections.abc import Mapping
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from peer.errors import BaygoError
from peer.models.neural.encoding import Inputs as Batch
from peer.models.neural.encoding import Scaler
from peer.models.neural.exporting import state_dict_bytes, traced_outputs
from peer.models.neural.fitted import Fitted

if TYPE_CHECKING:
    from peer.export.graph import Value
    from peer.export.inputs import Inputs


def classes_of(fitted: Fitted) -> tuple[str, ...]:
    """An adapted launch model has its task's."""
    return tuple(getattr(fitted, "classes", fitted.scaler.encoding.classes))


def state_dict(fitted: Fitted, metadata: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The file's content, and how to scale what goes in and comes out."""
    model, scaler, encoding = fitted.trained(), fitted.scaler, fitted.scaler.encoding
    centre, scale = _input_scales(scaler)
    facts: dict[str, Any] = {"input_shape": model.shape}
    facts |= {"inputs": [*encoding.layout.terms, *encoding.arrays] * (not encoding.lazy)}
    facts |= {"input_centre": centre.tolist(), "input_scale": scale.tolist()}
    is_scaled = centre.any() or (scale != 1).any()
    how = "as (x - input_centre) / input_scale" if is_scaled else "as they are"
    notes = [f"Give the module its inputs {how}; the file's metadata has these and their order."]
    if not encoding.classes:
        facts["target_centre"] = scaler.target_centre.tolist()
        facts["target_scale"] = scaler.target_scale.tolist()
        notes.append("A prediction is the output x target_scale + target_centre.")
    written = {name: json.dumps(value) for name, value in facts.items() if value}
    return state_dict_bytes(model.module, {**metadata, **written}), notes


def put_network(fitted: Fitted, inputs: Inputs, example: Batch | None) -> None:
    """`example` is a batch, which a model needs if its rows have no fixed shape."""
    from peer.export.graph import OPSET, put_classes, put_numbers

    graph, scaler, encoding = inputs.graph, fitted.scaler, fitted.scaler.encoding
    if encoding.shape:
        example = np.zeros((3, *encoding.shape), np.int64 if encoding.tokens else np.float32)
    trace = traced_outputs(fitted, example, OPSET)
    blanks: Value | float = 0.0
    if inputs.columns.image_shape and encoding.shape:  # a job's `collate` leaves it no shape
        channels, height, width = encoding.shape
        image = graph.input("image", np.uint8, (height, width, channels))
        given = [image.op("Transpose", perm=[0, 3, 1, 2]).cast(np.float32) / np.float32(255)]
    elif encoding.lazy:
        given = [
            graph.input_like(*pair)
            for pair in zip(trace.names, trace.model.graph.input, strict=False)
        ]
    elif encoding.tokens:
        given = [graph.input(next(iter(encoding.arrays)), np.int64, encoding.shape)]
    else:
        centre, scale = _input_scales(scaler)
        raw = _raw(fitted, inputs)
        given = [((raw - centre) / scale).cast(np.float32).reshape(-1, *encoding.shape)]
        blanks = raw.blanks().sum(1).reshape(-1, 1)  # a ReLU may turn NaN into 0
    outputs = graph.inline(trace.model, given, trace.draws).cast(float)
    classes = classes_of(fitted)
    if classes:
        each = outputs.take(range(len(classes)), 2).op("Softmax", axis=2)
        put_classes(each.mean(0) + blanks, classes)
        return
    mean = (outputs.mean(0) + blanks) * scaler.target_scale + scaler.target_centre
    if encoding.targets:
        put_numbers(mean, None, [encoding.outputs])
    else:
        put_numbers(mean.reshape(-1), None)


def _input_scales(scaler: Scaler) -> tuple[np.ndarray, np.ndarray]:
    last = -scaler.encoding.target_scales
    return scaler.centre[:last], scaler.scale[:last]


def _raw(fitted: Fitted, inputs: Inputs) -> Value:
    """As `RowEncoding.raw`, with each row flat."""
    encoding = fitted.scaler.encoding
    parts = [inputs.matrix(encoding.layout)] if encoding.layout.features else []
    for name, shape in encoding.arrays.items():
        parts.append(
            inputs.graph.input(name, np.float32, shape).cast(float).reshape(-1, prod(shape))
        )
    return inputs.graph.op("Concat", *parts, axis=1)


def example_batch(fitted: Fitted, source: Any, target: str | None) -> Batch | None:
    if fitted.scaler.encoding.shape:
        return None
    if source is None:
        raise BaygoError(
            "this model's inputs have no fixed shape, so ONNX needs to see some: give --example, "
            "a source such as `predict` takes"
        )
    store = fitted.open(source, target)
    if not len(store.dataset):
        raise BaygoError("the example has no rows")
    # torch would take an axis of length 1 for fixed.
    return store.read(np.arange(3) % len(store.dataset))[0]
