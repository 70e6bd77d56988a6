"""Named facts and arrays: the shape of every summary, payload, checkpoint and result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import Any, TypeVar, cast

import numpy as np

T = TypeVar("T")


class InvalidParcel(ValueError):
    """A parcel that must not be used. The message says what is wrong with it."""


@dataclass(frozen=True)
class Parcel:
    """`facts` hold JSON values. Read what came from outside through the checking methods.

    Arrays may be read-only and shared between agents: copy one before changing it.
    """

    facts: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    _read: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __or__(self, other: Parcel) -> Parcel:
        return Parcel({**self.facts, **other.facts}, {**self.arrays, **other.arrays})

    def under(self, prefix: str) -> Parcel:
        """The same entries with prefixed names, to be joined with others and found by `part`."""
        return Parcel(
            {f"{prefix}.{name}": fact for name, fact in self.facts.items()},
            {f"{prefix}.{name}": array for name, array in self.arrays.items()},
        )

    def part(self, prefix: str) -> Parcel:
        if (part := self._read.get(prefix)) is None:
            start = f"{prefix}."
            part = Parcel(_strip(self.facts, start), _strip(self.arrays, start))
            self._read[prefix] = part
        return part

    def as_read_by(self, reader: Callable[[Parcel], T]) -> T:
        """`reader(self)`, worked out once: a summary is appraised again after every round."""
        if reader not in self._read:
            self._read[reader] = reader(self)
        return cast(T, self._read[reader])

    def fact(self, name: str, kind: type[T]) -> T:
        value = self.facts.get(name)
        if not isinstance(value, kind) or (isinstance(value, float) and not isfinite(value)):
            raise InvalidParcel(f"{name} is missing or is not a valid {kind.__name__}")
        return value

    def names(self, name: str) -> tuple[str, ...]:
        values = self.fact(name, list)
        if not set(map(type, values)) <= {str}:
            raise InvalidParcel(f"{name} is not a list of names")
        return tuple(values)

    def array(
        self,
        name: str,
        shape: tuple[int | None, ...],
        dtype: type[np.generic] = np.float64,
        *,
        positive: bool = False,
    ) -> np.ndarray:
        """The finite array of this type and shape. None in `shape` stands for any length."""
        array = self.arrays.get(name)
        if array is None or array.dtype != dtype:
            raise InvalidParcel(f"{name} is missing or is not an array of {dtype.__name__}")
        if array.shape != shape and not _fits(array.shape, shape):
            raise InvalidParcel(f"{name} has shape {array.shape}, not {shape}")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InvalidParcel(f"{name} is not finite")
        if positive and not (array > 0).all():
            raise InvalidParcel(f"{name} is not positive")
        return array


def _fits(found: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    pairs = zip(found, wanted, strict=True)
    return len(found) == len(wanted) and all(size in (None, length) for length, size in pairs)


def _strip(entries: Mapping[str, T], start: str) -> dict[str, T]:
    return {name[len(start) :]: entries[name] for name in entries if name.startswith(start)}
