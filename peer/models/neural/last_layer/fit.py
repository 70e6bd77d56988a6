"""The fitted last layer: what a prediction needs beside the module's weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer.beliefs.meanfield import bounded
from peer.beliefs.parcel import Parcel
from peer.models.neural.encoding import RowEncoding
from peer.models.neural.last_layer.low_rank import Inverse, LowRank
from peer.models.neural.last_layer.novelty import Novelty
from peer.models.neural.last_layer.search import prior_of
from peer.models.neural.last_layer.subspace import Subspace

_POSITIVE = 1e-30, 1e30, np.float64


def scales_of(norm: float, width: int, has_bias: bool) -> np.ndarray:
    """They give features a mean square length of 1, and the bias a feature of the usual size."""
    return np.append(np.full(width, 1 / norm), has_bias / width**0.5).astype(np.float32)


def scaled(features: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """With the bias's feature last."""
    result = np.empty((len(features), len(scales)), np.float32)
    np.multiply(features, scales[:-1], out=result[:, :-1])
    result[:, -1] = scales[-1]
    return result


@dataclass(frozen=True)
class LastLayer:
    """An output's weights have the precision `curvature` x `products` + its prior's.

    That is for the features' `scaled` coordinates in the `subspace`. `noise` is of standardised
    targets, and is 1 for classes.
    """

    name: str  # within the module
    subspace: Subspace
    scales: np.ndarray
    novelty: Novelty
    products: LowRank
    curvature: np.ndarray  # by output, like `precision` and `noise`
    precision: np.ndarray
    noise: np.ndarray

    @cached_property
    def covariances(self) -> list[Inverse]:
        return [
            self.products.inverse(times, prior_of(precision, len(self.scales)))
            for times, precision in zip(self.curvature, self.precision, strict=True)
        ]

    def variances(self, features: np.ndarray) -> np.ndarray:
        """Of numeric targets, given `scaled` features. Shape (rows, outputs)."""
        return np.column_stack([each.leverage(features) for each in self.covariances]) + self.noise

    def mean_field(self) -> np.ndarray:
        """The diagonal of the precision of the module's own weights, with the bias last."""
        diagonal = np.square(self.products.factor).sum(1) + self.products.rest
        priors = np.array([prior_of(each, len(diagonal)) for each in self.precision])
        precision = np.outer(self.curvature, diagonal) + priors
        unscaled = precision / np.where(self.scales, self.scales, 1).astype(float) ** 2
        return self.subspace.lifted(unscaled, power=2)

    def pack(self) -> Parcel:
        names = ("scales", "curvature", "precision", "noise")
        own = Parcel({"name": self.name}, {name: getattr(self, name) for name in names})
        is_shared = self.products is self.novelty.products
        products = Parcel() if is_shared else self.products.pack().under("products")
        return own | self.subspace.pack() | self.novelty.pack().under("novelty") | products

    @classmethod
    def unpack(cls, parcel: Parcel, encoding: RowEncoding) -> LastLayer:
        subspace = Subspace.unpack(parcel)
        scales = bounded(parcel, "scales", (subspace.size + 1,), 0, 1e30)
        columns = int(encoding.layout.numeric.sum())
        novelty = Novelty.unpack(parcel.part("novelty"), len(scales), columns)
        products = novelty.products
        if not encoding.classes:
            products = LowRank.unpack(parcel.part("products"), len(scales))
        by_output = (
            bounded(parcel, name, (encoding.outputs,), *_POSITIVE)
            for name in ("curvature", "precision", "noise")
        )
        return cls(parcel.fact("name", str), subspace, scales, novelty, products, *by_output)
