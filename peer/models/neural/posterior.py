"""A network's posterior as users meet it: predictions, and a file that runs no code."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from peer.beliefs.meanfield import MeanField
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.models.neural.architecture import Architecture, Factory, Perceptron
from peer.models.neural.encoding import Scaler
from peer.models.posterior import Classes, Estimate, Numbers, Prediction

if TYPE_CHECKING:
    from peer.models.neural.predictive import OutputDraws, WeightDraws

_BATCH = 256
# Inputs are encoded, and draws held, for about this many numbers at a time.
_PART_NUMBERS = 1 << 21
# The outputs of a narrower layer are too far from Gaussian to be drawn as such.
_WIDE = 128


@dataclass(frozen=True)
class NeuralPosterior:
    """`expand` gives the belief; most posteriors are never asked anything, so it is put off.

    `noise` is the variance of a numeric target about the network, on the standardised scale.
    `layout` and `constants` are those of the `FlatModule` that was trained.
    """

    architecture: Architecture
    scaler: Scaler
    expand: Callable[[], MeanField]
    noise: float
    layout: str
    constants: Mapping[str, np.ndarray]
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, compare=False)

    @property
    def belief(self) -> MeanField:
        """Over the trainable parameters, flattened in the order of `named_parameters`."""
        return self.expand()

    @property
    def needs_factory(self) -> bool:
        return self.architecture.factory is None

    def with_factory(self, factory: Factory | str) -> NeuralPosterior:
        """With the code of a user's module, or its `module:factory` name. Raises BaygoError."""
        return replace(self, architecture=self.architecture.with_factory(factory))

    def estimates(self) -> Mapping[str, Estimate]:
        return {}

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        encoding = self.scaler.encoding
        size = _BATCH * (1 + _PART_NUMBERS // (_BATCH * (prod(encoding.shape) + encoding.outputs)))
        parts = [np.empty((0, len(encoding.classes) or 2))]
        parts += [self._summarise(rows[at : at + size]) for at in range(0, len(rows), size)]
        found = np.concatenate(parts)
        if not np.isfinite(found).all():
            raise BaygoError("a row is so far from the training rows that the network overflows")
        if encoding.classes:
            return Classes(encoding.classes, found)
        mean = found[:, 0] * self.scaler.scale[-1] + self.scaler.centre[-1]
        sd = np.sqrt(found[:, 1] + self.noise) * self.scaler.scale[-1]
        half_width = NormalDist().inv_cdf(0.5 + level / 2) * sd
        return Numbers(mean, sd, mean - half_width, mean + half_width)

    def _summarise(self, rows: Rows) -> np.ndarray:
        """For each row, the mean probabilities over the draws, or the draws' mean and variance."""
        batches = [self.scaler.inputs(rows[at : at + _BATCH]) for at in range(0, len(rows), _BATCH)]
        with self._lock:
            draws = self._draws.outputs(batches).double()
        if self.scaler.encoding.classes:
            # A softmax along a short last axis is several times slower.
            return draws.transpose(1, 2).softmax(1).mean(0).T.numpy()
        return np.hstack([draws.mean(0).numpy(), draws.var(0, correction=0).numpy()])

    @cached_property
    def _draws(self) -> OutputDraws | WeightDraws:
        from peer.models.neural.predictive import OutputDraws, WeightDraws

        factory, encoding, belief = self.architecture.factory, self.scaler.encoding, self.belief
        if (
            isinstance(factory, Perceptron)
            and len(factory.hidden) == 1
            and factory.hidden[0] >= _WIDE
        ):
            return OutputDraws(belief, prod(encoding.shape), factory.hidden[0], encoding.outputs)
        network = self.architecture.build()
        if network.layout() != self.layout:
            raise BaygoError(
                "the model's parameters are not those that this result was learned for"
            )
        try:
            network.set_constants(self.constants)
            return WeightDraws(network, belief)
        except (RuntimeError, AttributeError) as error:
            raise BaygoError(f"the result does not fit its model: {error}") from error

    def pack(self) -> Parcel:
        architecture = self.architecture
        facts = {"kind": "neural", "model": architecture.name, "seed": architecture.seed}
        facts |= {"noise": float(self.noise), "layout": self.layout}
        if isinstance(architecture.factory, Perceptron):
            facts["hidden"] = list(architecture.factory.hidden)
        constants = Parcel(arrays=self.constants).under("constant")
        return Parcel(facts) | self.belief.pack() | self.scaler.pack().under("inputs") | constants


def unpack_posterior(parcel: Parcel) -> NeuralPosterior:
    scaler, belief = Scaler.unpack(parcel.part("inputs")), MeanField.unpack(parcel)
    factory, encoding = None, scaler.encoding
    if "hidden" in parcel.facts:
        factory = Perceptron(tuple(parcel.fact("hidden", list)))
        sound = all(type(width) is int and width > 0 for width in factory.hidden)
        if not sound or factory.size(encoding) != len(belief.mean):
            raise InvalidParcel("its layers do not match its weights")
    if (noise := parcel.fact("noise", float)) < 0:
        raise InvalidParcel("noise is negative")
    return NeuralPosterior(
        Architecture(parcel.fact("model", str), factory, encoding, parcel.fact("seed", int)),
        scaler,
        lambda: belief,
        noise,
        parcel.fact("layout", str),
        parcel.part("constant").arrays,
    )
