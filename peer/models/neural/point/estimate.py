"""A torch module at one set of weights: its predictions, and its adaptation to a new task."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Labels, Rows
from peer.errors import BaygoError
from peer.models.design import used_levels
from peer.models.neural.architecture import Architecture, Factory, Perceptron
from peer.models.neural.encoding import Scaler
from peer.models.neural.objective import BuiltNetwork
from peer.models.neural.point.maml import Adaptation
from peer.models.point.linear import bare_numbers
from peer.models.posterior import Classes, Estimate, Prediction

_BATCH = 512


def values_of(network: BuiltNetwork) -> np.ndarray:
    """The weights, then running statistics such as BatchNorm's, which are averaged with them."""
    parts = [network.weights.numpy(force=True), network.statistics()]
    return np.concatenate(parts, dtype=np.float32)


def set_values(network: BuiltNetwork, values: np.ndarray) -> None:
    count = len(network.weights)
    network.weights.copy_(network.tensor(values[:count]))
    network.set_statistics(values[count:])


@dataclass(frozen=True)
class NeuralPoint:
    """A launch model has an `adaptation`. With `ways`, a new task brings its own classes."""

    architecture: Architecture
    scaler: Scaler
    values: np.ndarray
    layout: str
    constants: Mapping[str, np.ndarray]  # frozen parameters and integer buffers
    classes: tuple[str, ...]
    adaptation: Adaptation | None = None
    ways: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, compare=False)

    @property
    def features(self) -> tuple[str, ...]:
        encoding = self.scaler.encoding
        return (*(each.name for each in encoding.layout.features), *encoding.arrays)

    @property
    def needs_factory(self) -> bool:
        return self.architecture.factory is None

    def with_factory(self, factory: Factory | str) -> NeuralPoint:
        return replace(self, architecture=self.architecture.with_factory(factory))

    def estimates(self) -> Mapping[str, Estimate]:
        return {}

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        found = torch.empty((len(rows), len(self.classes) or 1), dtype=torch.float64)
        with self._lock, torch.no_grad():
            for at in range(0, len(rows), _BATCH):
                outputs = self._network.outputs(self.scaler.inputs(rows[at : at + _BATCH]))
                found[at : at + _BATCH] = outputs[:, : found.shape[1]]
        if not found.isfinite().all():
            raise BaygoError("a row is so far from the training rows that the network overflows")
        if self.classes:
            return Classes(self.classes, found.softmax(1).numpy())
        return bare_numbers(found[:, 0].numpy() * self.scaler.scale[-1] + self.scaler.centre[-1])

    def adapted(self, examples: Rows, steps: int | None = None) -> NeuralPoint:
        """The model for the task of these examples. Raises BaygoError."""
        if self.adaptation is None:
            raise BaygoError("only a launch model, from --algorithm dif-maml, can be adapted")
        if not len(examples):
            raise BaygoError("there are no complete examples to adapt to")
        classes, targets = self._targets(examples)
        adaptation = replace(self.adaptation, steps=steps or self.adaptation.steps)
        network, inputs = self._built(), self.scaler.inputs(examples)
        network.module.train(len(inputs) > 1)  # a single row has no batch statistics
        adaptation.apply(network, (inputs, targets), len(classes))
        if len(inputs) > 1:
            _fix_statistics(network, inputs)
        if not np.isfinite(values := values_of(network)).all():
            raise BaygoError("the adaptation diverged: take fewer steps, or check the examples")
        return replace(self, values=values, classes=classes, adaptation=None, ways=False)

    def _targets(self, examples: Rows) -> tuple[tuple[str, ...], np.ndarray]:
        target, classes = examples.target, self.classes
        if not isinstance(target, Labels):
            return (), self.scaler.targets(examples)
        if self.ways and not 2 <= len(classes := used_levels(target)) <= len(self.classes):
            raise BaygoError(
                f"this launch model takes tasks of 2 to {len(self.classes)} classes, but the "
                f"examples have {len(classes)}"
            )
        if len(strange := target.codes[target.positions(classes) < 0]):
            raise BaygoError(f"{target.levels[strange[0]]!r} is not a class of this launch model")
        return classes, target.positions(classes).astype(np.int64)

    @cached_property
    def _network(self) -> BuiltNetwork:
        return self._built()

    def _built(self) -> BuiltNetwork:
        network = self.architecture.build()
        if network.layout() != self.layout or len(values_of(network)) != len(self.values):
            raise BaygoError("the model's parameters are not those of this result")
        try:
            network.set_constants(self.constants)
        except (RuntimeError, AttributeError) as error:
            raise BaygoError(f"the result does not fit its model: {error}") from error
        set_values(network, self.values)
        return network

    def pack(self) -> Parcel:
        architecture = self.architecture
        facts: dict[str, Any] = {"kind": "point", "form": "neural", "layout": self.layout}
        facts |= {"model": architecture.name, "seed": architecture.seed}
        facts |= {"classes": list(self.classes), "ways": self.ways}
        if isinstance(architecture.factory, Perceptron):
            facts["hidden"] = list(architecture.factory.hidden)
        if self.adaptation:
            facts |= {"step": float(self.adaptation.step), "steps": self.adaptation.steps}
        constants = Parcel(arrays=self.constants).under("constant")
        return (
            Parcel(facts, {"values": self.values}) | constants | self.scaler.pack().under("inputs")
        )

    @classmethod
    def unpack(cls, parcel: Parcel) -> NeuralPoint:
        scaler, classes = Scaler.unpack(parcel.part("inputs")), parcel.names("classes")
        values, encoding = parcel.array("values", (None,), np.float32), scaler.encoding
        factory = adaptation = None
        if "hidden" in parcel.facts:
            factory = Perceptron(tuple(parcel.fact("hidden", list)))
            sound = all(type(width) is int and width > 0 for width in factory.hidden)
            if not sound or factory.size(encoding) != len(values):
                raise InvalidParcel("its layers do not match its weights")
        if "step" in parcel.facts:
            adaptation = Adaptation(parcel.fact("step", float), parcel.fact("steps", int))
        if len(classes) > len(encoding.classes):
            raise InvalidParcel("it has more classes than outputs")
        name, seed = parcel.fact("model", str), parcel.fact("seed", int)
        architecture = Architecture(name, factory, encoding, seed)
        layout, ways = parcel.fact("layout", str), parcel.fact("ways", bool)
        constants = parcel.part("constant").arrays
        return cls(architecture, scaler, values, layout, constants, classes, adaptation, ways)


def _fix_statistics(network: BuiltNetwork, inputs: np.ndarray) -> None:
    """BatchNorm takes the examples' moments, so that no prediction depends on another row."""
    network.module.eval()
    for layer in network.module.modules():
        if isinstance(layer, _BatchNorm):
            layer.train().momentum = 1.0
    with torch.no_grad():
        network.outputs(inputs)
