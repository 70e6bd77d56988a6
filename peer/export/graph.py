"""An ONNX graph, written as arithmetic on its values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The first with regular expressions. ONNX Runtime has it since 1.17.
OPSET, _IR_VERSION = 20, 9
ROWS = "rows"


@dataclass(frozen=True)
class Value:
    graph: Graph
    name: str
    __array_ufunc__ = None  # so that `array * value` comes here

    def op(self, kind: str, *others: Any, **attributes: Any) -> Value:
        return self.graph.op(kind, self, *others, **attributes)

    def cast(self, dtype: Any) -> Value:
        return self.op("Cast", to=_element(dtype))

    def where(self, then: Any, otherwise: Any) -> Value:
        return self.op("Where", then, otherwise)

    def clip(self, low: float, high: float) -> Value:
        """NaN stays NaN, which ONNX does not promise of Clip."""
        return (self < low).where(low, (self > high).where(high, self))

    def reshape(self, *shape: int) -> Value:
        return self.op("Reshape", np.array(shape, np.int64))

    def take(self, positions: Any, axis: int) -> Value:
        return self.op("Gather", np.asarray(positions, np.int64), axis=axis)

    def sum(self, axis: int) -> Value:
        return self.op("ReduceSum", np.array([axis]), keepdims=0)

    def mean(self, axis: int) -> Value:
        return self.op("ReduceMean", np.array([axis]), keepdims=0)

    def blanks(self) -> Value:
        """0, or NaN where this is not finite: a term that makes any sum missing there."""
        return self - self

    def __add__(self, other: Any) -> Value:
        return self.op("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self.op("Sub", other)

    def __rsub__(self, other: Any) -> Value:
        return self.graph.op("Sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self.op("Div", other)

    def __matmul__(self, other: Any) -> Value:
        return self.op("MatMul", other)

    def __lt__(self, other: Any) -> Value:
        return self.op("Less", other)

    def __gt__(self, other: Any) -> Value:
        return self.op("Greater", other)


class Graph:
    """Inputs and outputs have the rows on their first axis. A Python number is a float64."""

    def __init__(self) -> None:
        self.inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, name: str, dtype: Any, shape: Sequence[int | str] = ()) -> Value:
        declared = helper.make_tensor_value_info(name, _element(dtype), [ROWS, *shape])
        self.inputs += [declared] * (declared not in self.inputs)
        return Value(self, name)

    def input_like(self, name: str, other: onnx.ValueInfoProto) -> Value:
        tensor = other.type.tensor_type
        shape = [each.dim_value or f"{name} {at}" for at, each in enumerate(tensor.shape.dim)]
        return self.input(name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape[1:])

    def output(self, name: str, value: Value, dtype: Any, shape: Sequence[int] = ()) -> None:
        while name in (each.name for each in self.inputs):
            name = f"predicted {name}"
        self._nodes.append(helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, _element(dtype), [ROWS, *shape]))

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        names, name = [self.value(each).name for each in inputs], f"baygo/{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [name], **attributes))
        return Value(self, name)

    def value(self, given: Any) -> Value:
        if isinstance(given, Value):
            return given
        array = np.asarray(given, float if isinstance(given, int) else None)
        name = f"baygo/constant {len(self._constants)}"
        array = array.astype(object) if array.dtype.kind == "U" else array
        self._constants.append(numpy_helper.from_array(array, name))
        return Value(self, name)

    def inline(
        self, model: onnx.ModelProto, inputs: Sequence[Value], draws: np.ndarray | None = None
    ) -> Value:
        """The output of another model, which has the same operator set.

        With `draws` it runs once for each, as its last input, and the outputs are joined.
        """
        graph = onnx.compose.add_prefix_graph(model.graph, "module/", inplace=True)
        pairs = zip(graph.input, inputs, strict=False)
        self._nodes += [helper.make_node("Identity", [v.name], [own.name]) for own, v in pairs]
        self._constants += graph.initializer
        if draws is None:
            self._nodes += graph.node
            return Value(self, graph.output[0].name)
        body = helper.make_graph(graph.node, "draw", graph.input[-1:], graph.output)
        return self.op("Scan", draws, body=body, num_scan_inputs=1).op("Squeeze", np.array([1]))

    def model(self, metadata: Mapping[str, str]) -> onnx.ModelProto:
        graph = helper.make_graph(self._nodes, "baygo", self.inputs, self._outputs, self._constants)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", 3)]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="baygo"
        )
        helper.set_model_props(model, dict(metadata))
        return model


def put_classes(probabilities: Value, classes: Sequence[str]) -> None:
    """The likeliest class, which is empty in a row without a prediction, and the probabilities."""
    graph, likeliest = probabilities.graph, probabilities.op("ArgMax", axis=1, keepdims=0)
    chosen = probabilities.sum(1).op("IsNaN").where(np.int64(len(classes)), likeliest)
    graph.output("class", graph.op("Gather", [*classes, ""], chosen), object)
    graph.output("probabilities", probabilities, float, [len(classes)])


def put_numbers(mean: Value, sd: Value | None, shape: Sequence[int] = ()) -> None:
    mean.graph.output("mean", mean, float, shape)
    if sd:
        mean.graph.output("sd", sd, float, shape)


def _element(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
