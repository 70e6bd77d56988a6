"""A network's posterior as users meet it: predictions, and a file that runs no code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from peer.beliefs.meanfield import MeanField
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.models.neural.architecture import Perceptron
from peer.models.neural.fitted import Fitted, check_finite
from peer.models.neural.last_layer.fit import LastLayer, scaled
from peer.models.posterior import Classes, Numbers, Prediction

if TYPE_CHECKING:
    from peer.models.neural.flat import FlatModule
    from peer.models.neural.last_layer.features import LinearLayer
    from peer.models.neural.predictive import OutputDraws, WeightDraws

_BATCH = 256
# Inputs are encoded, and draws held, for about this many numbers at a time.
_PART_NUMBERS = 1 << 21
# The outputs of a narrower layer are too far from Gaussian to be drawn as such.
_WIDE = 128


@dataclass(frozen=True)
class NeuralPosterior(Fitted):
    """`expand` gives the belief; most posteriors are never asked anything, so it is put off.

    `noise` is the variance of a numeric target about the prediction, on the standardised scale.
    With a `last_layer`, that alone is uncertain, and the body stays at its mean.
    """

    expand: Callable[[], MeanField]
    noise: float
    last_layer: LastLayer | None = None

    @property
    def belief(self) -> MeanField:
        """Over the trainable parameters, flattened in the order of `named_parameters`."""
        return self.expand()

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        encoding, outputs = self.scaler.encoding, self.scaler.encoding.outputs
        size = _BATCH * (1 + _PART_NUMBERS // (_BATCH * (prod(encoding.shape) + outputs)))
        size = _BATCH if encoding.lazy or self.last_layer else size
        summarise = self._by_last_layer if self.last_layer else self._by_draws
        parts = [np.empty((0, outputs * (1 if encoding.classes else 2) + bool(self.last_layer)))]
        parts += [summarise(rows[at : at + size]) for at in range(0, len(rows), size)]
        found = np.concatenate(parts)
        check_finite(found)
        novelty = found[:, -1] if self.last_layer else None
        if encoding.classes:
            return Classes(encoding.classes, found[:, :outputs], novelty)
        mean = found[:, :outputs] * self.scaler.target_scale + self.scaler.target_centre
        sd = np.sqrt(found[:, outputs : 2 * outputs]) * self.scaler.target_scale
        mean, sd = (mean, sd) if encoding.targets else (mean[:, 0], sd[:, 0])
        half_width = NormalDist().inv_cdf(0.5 + level / 2) * sd
        lower, upper = mean - half_width, mean + half_width
        return Numbers(mean, sd, lower, upper, novelty, targets=encoding.targets)

    def _by_last_layer(self, rows: Rows) -> np.ndarray:
        """For each row, the probabilities or the means and variances, and then its novelty."""
        from peer.models.neural.last_layer.features import numbers_in

        layer, inputs = self.last_layer, self.scaler.inputs(rows)
        assert layer is not None
        numbers = numbers_in(self.scaler, inputs, len(rows))
        with self._lock:
            features, outputs = self._linear.run(inputs)
        features = scaled(layer.subspace.coordinates(features), layer.scales)
        outputs = outputs.astype(float)
        novelty = layer.novelty.of(features, numbers)
        if not self.scaler.encoding.classes:
            return np.column_stack([outputs, layer.variances(features), novelty])
        odds = np.exp(outputs - outputs.max(1, keepdims=True))
        return np.column_stack([odds / odds.sum(1, keepdims=True), novelty])

    def _by_draws(self, rows: Rows) -> np.ndarray:
        """For each row, the mean probabilities over the draws, or their means and variances."""
        batches = [self.scaler.inputs(rows[at : at + _BATCH]) for at in range(0, len(rows), _BATCH)]
        with self._lock:
            draws = self.draws.outputs(batches).double()
        if self.scaler.encoding.classes:
            # A softmax along a short last axis is several times slower.
            return draws.transpose(1, 2).softmax(1).mean(0).T.numpy()
        return np.hstack([draws.mean(0).numpy(), draws.var(0, correction=0).numpy() + self.noise])

    def trained(self) -> FlatModule:
        """A new module with the mean weights."""
        model, belief = self._build(), self.belief
        model.weights.copy_(model.tensor(belief.mean))
        model.set_statistics(belief.statistics)
        return model

    @cached_property
    def _linear(self) -> LinearLayer:
        from peer.models.neural.last_layer.features import LinearLayer

        assert self.last_layer is not None
        for each in LinearLayer.all_of(self.trained(), self.scaler.encoding.outputs):
            is_as_wide = each.module.in_features == self.last_layer.subspace.width
            if each.name == self.last_layer.name and is_as_wide:
                return each
        raise BaygoError("the result's last layer does not fit its model")

    @cached_property
    def draws(self) -> OutputDraws | WeightDraws:
        from peer.models.neural.predictive import OutputDraws, WeightDraws

        factory, encoding, belief = self.architecture.factory, self.scaler.encoding, self.belief
        if (
            isinstance(factory, Perceptron)
            and len(factory.hidden) == 1
            and factory.hidden[0] >= _WIDE
        ):
            return OutputDraws(belief, prod(encoding.shape), factory.hidden[0], encoding.outputs)
        return WeightDraws(self._build(), belief)

    def pack(self) -> Parcel:
        facts = {"kind": "neural", "noise": float(self.noise)}
        layer = self.last_layer.pack().under("last") if self.last_layer else Parcel()
        return Parcel(facts) | self.belief.pack() | super().pack() | layer

    @classmethod
    def unpack(cls, parcel: Parcel) -> NeuralPosterior:
        belief = MeanField.unpack(parcel)
        if (noise := parcel.fact("noise", float)) < 0:
            raise InvalidParcel("noise is negative")
        found = cls._unpack(parcel, len(belief.mean), expand=lambda: belief, noise=noise)
        if not (layer := parcel.part("last")).facts:
            return found
        return replace(found, last_layer=LastLayer.unpack(layer, found.scaler.encoding))


unpack_posterior = NeuralPosterior.unpack
