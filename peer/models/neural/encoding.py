"""From rows to a network's inputs and targets, on scales that need no pooled rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import ITEM, Column, Labels, Rows
from peer.errors import BaygoError
from peer.models.design import Layout, blocks, feature_of

# An image's scale is judged from about this many of a site's values.
_IMAGE_SAMPLE = 1 << 20

# A batch as `FlatModule.outputs` takes it. Rows in memory give an array. Lazy rows give what they
# were collated to: an array or tensor, a mapping of keyword arguments, or a tuple of arguments.
Inputs = Any


class Minibatch(NamedTuple):
    """Encoded rows, as `Scaler.inputs` and `Scaler.targets` give them."""

    inputs: Inputs
    targets: np.ndarray


@dataclass(frozen=True)
class RowEncoding:
    """`layout` has the plain columns and `arrays` the shapes of the others.

    A lone array column keeps its shape. Otherwise a row is the plain terms and then the flattened
    arrays. Without `classes` the target is a number, or one for each of `targets`.
    """

    layout: Layout
    arrays: Mapping[str, tuple[int, ...]]
    classes: tuple[str, ...]
    standardise: bool = True
    tokens: bool = False  # a lone array of integers that is passed on as it is
    lazy: bool = False  # inputs come unscaled from the rows' store; `shape` is () unless fixed
    targets: tuple[str, ...] = ()
    standardise_targets: bool = True

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if self._lone or self.lazy:
            return next(iter(self.arrays.values()), ())
        return (len(self.layout.terms) + sum(map(prod, self.arrays.values())),)

    @property
    def outputs(self) -> int:
        return len(self.classes) or self.target_scales

    @property
    def target_scales(self) -> int:
        return len(self.targets) or 1

    @property
    def scales(self) -> int:
        """One for an image or one for each input, and one for each target."""
        return (1 if self._is_image or self.lazy else self.shape[0]) + self.target_scales

    @cached_property
    def _lone(self) -> bool:
        return len(self.arrays) == 1 and not self.layout.features

    @cached_property
    def _is_image(self) -> bool:
        return self._lone and (len(self.shape) > 1 or "image" in self.arrays)

    def raw(self, rows: Rows) -> np.ndarray:
        """Shape (rows, *shape), in the data's own units."""
        arrays = []
        for name, shape in self.arrays.items():
            column = feature_of(rows, name)
            if isinstance(column, Labels) or prod(column.shape[1:]) != prod(shape):
                found = "text" if isinstance(column, Labels) else f"shape {column.shape[1:]}"
                raise BaygoError(f"the model takes {name} of shape {shape}, not {found}")
            arrays.append(column.reshape(len(rows), prod(shape)))
        if self._lone:
            return arrays[0].reshape(len(rows), *self.shape)
        return np.hstack([self.layout.matrix(rows), *arrays])

    def moments(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """A mean and a variance for each scale; zero for levels and classes, which need none."""
        mean, variance = np.zeros((2, self.scales))
        if not len(rows):
            return mean, variance
        last = -self.target_scales
        if isinstance(rows.target, np.ndarray) and self.standardise_targets:
            mean[last:], variance[last:] = rows.target.mean(0, float), rows.target.var(0, float)
        if self.lazy:
            return mean, variance
        if self.standardise and self._is_image:
            sample = self.raw(rows[:: 1 + len(rows) * prod(self.shape) // _IMAGE_SAMPLE])
            mean[0], variance[0] = sample.mean(dtype=float), sample.var(dtype=float)
        elif self.standardise:
            parts = [rows[block] for block in blocks(len(rows), self.shape[0])]
            mean[:last] = sum(self.raw(part).sum(0, float) for part in parts) / len(rows)
            variance[:last] = sum(((self.raw(part) - mean[:last]) ** 2).sum(0) for part in parts)
            variance[:last] /= len(rows)
            levels = np.flatnonzero(~self.layout.numeric)
            mean[levels] = variance[levels] = 0
        return mean, variance

    def scaled(self, mean: np.ndarray, variance: np.ndarray) -> Scaler:
        centre = mean.copy()
        if self._is_image and mean[0] ** 2 < variance[0]:
            # A mostly blank image keeps its zeros, so a blank pixel's weights get no gradient.
            centre[0] = 0
        spread = np.sqrt(variance + (mean - centre) ** 2)
        return Scaler(self, centre, np.where(spread > 1e-12 * np.abs(mean), spread, 1.0))

    def pack(self) -> Parcel:
        return Parcel(
            {
                "features": self.layout.to_json(),
                "arrays": [[name, list(shape)] for name, shape in self.arrays.items()],
                "classes": list(self.classes),
                "standardise": self.standardise,
                "tokens": self.tokens,
                "lazy": self.lazy,
                "targets": list(self.targets),
            }
        )

    @classmethod
    def unpack(cls, parcel: Parcel) -> RowEncoding:
        try:
            arrays = {
                str(name): tuple(map(int, shape)) for name, shape in parcel.fact("arrays", list)
            }
        except (TypeError, ValueError) as error:
            raise InvalidParcel("the list of array columns is malformed") from error
        if any(min(shape, default=0) < 1 for shape in arrays.values()):
            raise InvalidParcel("an array column has no values")
        return cls(
            Layout.from_json(parcel.fact("features", list)),
            arrays,
            parcel.names("classes"),
            parcel.fact("standardise", bool),
            parcel.fact("tokens", bool),
            "lazy" in parcel.facts and parcel.fact("lazy", bool),
            parcel.names("targets") if "targets" in parcel.facts else (),
        )


@dataclass(frozen=True)
class Scaler:
    """`centre` and `scale` have the encoding's `scales`: the inputs' and, last, the targets'.

    It makes every batch: `rows[positions]` is cheap for any rows, and lazy ones are read here.
    """

    encoding: RowEncoding
    centre: np.ndarray
    scale: np.ndarray

    @property
    def target_centre(self) -> np.ndarray:
        """Shape (targets,), like `target_scale`."""
        return self.centre[-self.encoding.target_scales :]

    @property
    def target_scale(self) -> np.ndarray:
        return self.scale[-self.encoding.target_scales :]

    def inputs(self, rows: Rows) -> Inputs:
        """Without augmentation. Of rows in memory a new float32 array, or int64 for tokens."""
        if self.encoding.lazy:
            return self._read(rows, training=False)[0]
        raw = self.encoding.raw(rows)
        if self.encoding.tokens:
            return raw.astype(np.int64)
        # Centring comes before the cast to float32, which would blur a timestamp.
        last = -self.encoding.target_scales
        centred = raw - self.centre[:last] if self.centre[:last].any() else raw
        inverse = (1 / self.scale[:last]).astype(np.result_type(centred, np.float32))
        return np.ascontiguousarray(centred * inverse, np.float32)

    def targets(self, rows: Rows) -> np.ndarray:
        """Positions among the classes, or standardised numbers: (rows,), or (rows, targets)."""
        return self._encoded(rows.target)

    def _encoded(self, target: Column | None) -> np.ndarray:
        if isinstance(target, Labels):
            return target.positions(self.encoding.classes).astype(np.int64)
        return ((target - self.target_centre) / self.target_scale).astype(np.float32)

    def batch(self, rows: Rows, training: bool = True) -> Minibatch:
        """In `training` a job's data set may augment the inputs, and the targets with them."""
        if not self.encoding.lazy:
            return Minibatch(self.inputs(rows), self.targets(rows))
        inputs, target = self._read(rows, training)
        return Minibatch(inputs, self._encoded(target))

    def _read(self, rows: Rows, training: bool) -> tuple[Inputs, Column | None]:
        if rows.store is None:
            raise BaygoError("this model takes a folder of images or a data set, not a table")
        inputs, target = rows.store.read(np.asarray(rows.features[ITEM]), training)
        found, shape = tuple(getattr(inputs, "shape", ()))[1:], self.encoding.shape
        if shape and found != shape:
            raise BaygoError(f"the model takes rows of the shape {shape}, not {found}")
        return inputs, target

    def pack(self) -> Parcel:
        return self.encoding.pack() | Parcel(arrays={"centre": self.centre, "scale": self.scale})

    @classmethod
    def unpack(cls, parcel: Parcel) -> Scaler:
        encoding = RowEncoding.unpack(parcel)
        shape = (encoding.scales,)
        return cls(
            encoding, parcel.array("centre", shape), parcel.array("scale", shape, positive=True)
        )
