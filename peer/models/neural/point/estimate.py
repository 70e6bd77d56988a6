"""A torch module at one set of weights: its predictions, and its adaptation to a new task."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Labels, Rows
from peer.errors import BaygoError
from peer.models.design import used_levels
from peer.models.neural.encoding import Minibatch
from peer.models.neural.fitted import Fitted, check_finite
from peer.models.neural.flat import FlatModule
from peer.models.neural.point.maml import Adaptation
from peer.models.posterior import Classes, Numbers, Prediction

_BATCH = 512
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def values_of(model: FlatModule) -> np.ndarray:
    """The weights, then running statistics such as BatchNorm's, which are averaged with them."""
    parts = [model.weights.numpy(force=True), model.statistics()]
    return np.concatenate(parts, dtype=np.float32)


def set_values(model: FlatModule, values: np.ndarray) -> None:
    count = len(model.weights)
    model.weights.copy_(model.tensor(values[:count]))
    model.set_statistics(values[count:])


@dataclass(frozen=True)
class NeuralPoint(Fitted):
    """A launch model has an `adaptation`. With `ways`, a new task brings its own classes."""

    values: np.ndarray
    classes: tuple[str, ...]
    adaptation: Adaptation | None = None
    ways: bool = False

    @property
    def features(self) -> tuple[str, ...]:
        encoding = self.scaler.encoding
        return (*(each.name for each in encoding.layout.features), *encoding.arrays)

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        found = torch.empty(
            (len(rows), len(self.classes) or self.scaler.encoding.outputs), dtype=torch.float64
        )
        with self._lock, torch.no_grad():
            for at in range(0, len(rows), _BATCH):
                outputs = self._model.outputs(self.scaler.inputs(rows[at : at + _BATCH]))
                found[at : at + _BATCH] = outputs[:, : found.shape[1]]
        check_finite(found.numpy())
        if self.classes:
            return Classes(self.classes, found.softmax(1).numpy())
        mean = found.numpy() * self.scaler.target_scale + self.scaler.target_centre
        names = self.scaler.encoding.targets
        return Numbers.bare(mean if names else mean[:, 0], names)

    def adapted(self, examples: Rows, steps: int | None = None) -> NeuralPoint:
        """The model for the task of these examples. Raises BaygoError."""
        if self.adaptation is None:
            raise BaygoError("only a launch model, from --algorithm dif-maml, can be adapted")
        if not len(examples):
            raise BaygoError("there are no complete examples to adapt to")
        classes, targets = self._targets(examples)
        adaptation = replace(self.adaptation, steps=steps or self.adaptation.steps)
        model, inputs = self._build(), self.scaler.inputs(examples)
        model.set_training(len(inputs) > 1)  # a single row has no batch statistics
        adaptation.apply(model, Minibatch(inputs, targets), len(classes))
        if len(inputs) > 1:
            _fix_statistics(model, inputs)
        if not np.isfinite(values := values_of(model)).all():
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
    def _model(self) -> FlatModule:
        return self._build()

    def _build(self) -> FlatModule:
        model = super()._build()
        if len(values_of(model)) != len(self.values):
            raise BaygoError("the model's parameters are not those of this result")
        set_values(model, self.values)
        return model

    def pack(self) -> Parcel:
        facts = {
            "kind": "point",
            "form": "neural",
            "classes": list(self.classes),
            "ways": self.ways,
        }
        if self.adaptation:
            facts |= {"step": float(self.adaptation.step), "steps": self.adaptation.steps}
        return Parcel(facts, {"values": self.values}) | super().pack()

    @classmethod
    def unpack(cls, parcel: Parcel) -> NeuralPoint:
        values, classes = parcel.array("values", (None,), np.float32), parcel.names("classes")
        ways, adaptation = parcel.fact("ways", bool), None
        if "step" in parcel.facts:
            adaptation = Adaptation(parcel.fact("step", float), parcel.fact("steps", int))
        point = cls._unpack(
            parcel, len(values), values=values, classes=classes, adaptation=adaptation, ways=ways
        )
        if len(classes) > len(point.scaler.encoding.classes):
            raise InvalidParcel("it has more classes than outputs")
        return point


def _fix_statistics(model: FlatModule, inputs: np.ndarray) -> None:
    """BatchNorm takes the examples' moments, so that no prediction depends on another row."""
    model.set_training(False)
    for layer in model.module.modules():
        if isinstance(layer, _BATCH_NORMS):
            layer.train().momentum = 1.0
    with torch.no_grad():
        model.outputs(inputs)
