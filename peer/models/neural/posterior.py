"""A network's posterior as users meet it: predictions, and a file that runs no code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from peer.beliefs.meanfield import MeanField
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.models.neural.architecture import Perceptron
from peer.models.neural.fitted import Fitted, check_finite
from peer.models.posterior import Classes, Numbers, Prediction

if TYPE_CHECKING:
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
    """

    expand: Callable[[], MeanField]
    noise: float

    @property
    def belief(self) -> MeanField:
        """Over the trainable parameters, flattened in the order of `named_parameters`."""
        return self.expand()

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        encoding = self.scaler.encoding
        size = _BATCH * (1 + _PART_NUMBERS // (_BATCH * (prod(encoding.shape) + encoding.outputs)))
        parts = [np.empty((0, len(encoding.classes) or 2))]
        parts += [self._summarise(rows[at : at + size]) for at in range(0, len(rows), size)]
        found = np.concatenate(parts)
        check_finite(found)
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
        return WeightDraws(self._build(), belief)

    def pack(self) -> Parcel:
        facts = {"kind": "neural", "noise": float(self.noise)}
        return Parcel(facts) | self.belief.pack() | super().pack()

    @classmethod
    def unpack(cls, parcel: Parcel) -> NeuralPosterior:
        belief = MeanField.unpack(parcel)
        if (noise := parcel.fact("noise", float)) < 0:
            raise InvalidParcel("noise is negative")
        return cls._unpack(parcel, len(belief.mean), expand=lambda: belief, noise=noise)


unpack_posterior = NeuralPosterior.unpack
