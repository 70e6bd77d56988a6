"""What every result for a torch module holds, be it a posterior or a point. Free of torch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.formats.opening import Source
from peer.errors import BaygoError
from peer.models.neural.architecture import Architecture, Factory, Perceptron
from peer.models.neural.encoding import Scaler
from peer.models.neural.store import DatasetOpener, DatasetStore
from peer.models.posterior import Estimate, Overflow

if TYPE_CHECKING:
    from peer.models.neural.flat import FlatModule

# In a result's folder, the frozen weights that its posteriors share.
FROZEN = "frozen.safetensors"


@dataclass(frozen=True)
class Fitted:
    """`signature` and `constants` are those of the `FlatModule` that was trained.

    Frozen weights may be many, so `constants` may lack them. The factory must then make the same,
    which `checksums` tell.
    """

    architecture: Architecture
    scaler: Scaler
    signature: str
    constants: Mapping[str, np.ndarray]
    checksums: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, compare=False)

    @property
    def needs_factory(self) -> bool:
        return self.architecture.factory is None

    def with_factory(self, factory: Factory | str) -> Self:
        """With the code of a user's module, or its `module:factory` name. Raises BaygoError."""
        return replace(self, architecture=self.architecture.with_factory(factory))

    @property
    def scores(self) -> Mapping[str, Callable[[Any, Any], float]]:
        """The job's own."""
        return {} if self.needs_factory else self.architecture.job.scores or {}

    def open(self, source: Source, target: str | None) -> DatasetStore:
        """Lazy rows to predict, read as those that it learned from were."""
        return DatasetOpener(
            self.architecture.job, target, self.scaler.encoding.shape or None
        ).open(source)

    def estimates(self) -> Mapping[str, Estimate]:
        return {}

    @property
    def frozen(self) -> dict[str, np.ndarray]:
        return {name: each for name, each in self.constants.items() if each.dtype.kind == "f"}

    def without_frozen(self) -> Self:
        frozen = self.frozen
        others = {name: each for name, each in self.constants.items() if name not in frozen}
        return replace(self, constants=others, checksums=self.checksums or _checksums(frozen))

    def trained(self) -> FlatModule:
        """A new module with the final weights."""
        return self._build()

    def _build(self) -> FlatModule:
        model = self.architecture.build()
        if model.signature != self.signature:
            raise BaygoError("the model's parameters are not those of this result")
        try:
            model.set_constants(self.constants)
        except (RuntimeError, AttributeError) as error:
            raise BaygoError(f"the result does not fit its model: {error}") from error
        model.take_as_statistics_all_but(self.checksums or self.constants)
        found = _checksums(model.constants())
        for name, expected in self.checksums.items():
            # Processors differ in the last bit of a random draw.
            if not np.isclose(found.get(name, np.nan), expected, 1e-4, 1e-6):
                raise BaygoError(
                    f"the model's frozen {name} is not the one that this result was trained with: "
                    f"give the factory those weights, or use the result's folder with its {FROZEN}"
                )
        return model

    def pack(self) -> Parcel:
        architecture = self.architecture
        facts = {"model": architecture.name, "seed": architecture.seed, "layout": self.signature}
        if isinstance(architecture.factory, Perceptron):
            facts["hidden"] = list(architecture.factory.hidden)
        facts |= {"frozen": dict(self.checksums)} if self.checksums else {}
        constants = Parcel(arrays=self.constants).under("constant")
        return Parcel(facts) | self.scaler.pack().under("inputs") | constants

    @classmethod
    def _unpack(cls, parcel: Parcel, size: int, **own: Any) -> Self:
        """`size` counts the stored weights, and `own` holds the subclass's fields."""
        scaler, factory = Scaler.unpack(parcel.part("inputs")), None
        if "hidden" in parcel.facts:
            factory = Perceptron(tuple(parcel.fact("hidden", list)))
            sound = all(type(width) is int and width > 0 for width in factory.hidden)
            if not sound or factory.size(scaler.encoding) != size:
                raise InvalidParcel("its layers do not match its weights")
        name, seed = parcel.fact("model", str), parcel.fact("seed", int)
        architecture = Architecture(name, factory, scaler.encoding, seed)
        constants = parcel.part("constant").arrays
        if "frozen" in parcel.facts:
            listed = Parcel(parcel.fact("frozen", dict))
            own["checksums"] = {name: listed.fact(name, float) for name in listed.facts}
        return cls(architecture, scaler, parcel.fact("layout", str), constants, **own)


def _checksums(arrays: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Of each array, a fixed projection of values from all over it."""
    samples = {name: each.ravel()[:: 1 + each.size // 4096] for name, each in arrays.items()}
    finite = {
        name: np.nan_to_num(each.astype(float), False, 0, 0, 0) for name, each in samples.items()
    }
    return {name: float(each @ np.cos(np.arange(len(each)))) for name, each in finite.items()}


def check_finite(outputs: np.ndarray) -> None:
    if (rows := ~np.isfinite(outputs).all(axis=1)).any():
        raise Overflow(rows)
