"""What a model hands to its users: estimates and predictions that need no network."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal, Protocol

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.errors import BaygoError

# Each module has `unpack_posterior`, and is imported only when a posterior of its kind is met.
_KINDS = {
    "regression": "peer.models.regression",
    "sites": "peer.models.site_effects.posterior",
    "linear": "peer.models.format_1",
    "generalised": "peer.models.format_1",
    "cox": "peer.models.survival.cox",
    "summary": "peer.models.descriptive.summary",
    "discrete": "peer.models.discrete",
    "neural": "peer.models.neural.posterior",
    "point": "peer.models.point.posterior",
    "own": "peer.models.own",
}


@dataclass(frozen=True)
class Estimate:
    """One coefficient in the data's own units: Student's t, of which the normal is the limit.

    `scale` is NaN for an algorithm that gives no uncertainty.
    """

    mean: float
    scale: float
    degrees_of_freedom: float = np.inf

    @property
    def sd(self) -> float:
        degrees = self.degrees_of_freedom
        return self.scale / (1 - 2 / degrees) ** 0.5 if degrees > 2 else np.inf

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        from scipy.special import stdtrit

        degrees = self.degrees_of_freedom
        width = stdtrit(degrees, (1 + level) / 2) if degrees > 0 else np.inf
        return self.mean - float(width) * self.scale, self.mean + float(width) * self.scale

    @property
    def p_value(self) -> float:
        """Of the two-sided Wald test against zero."""
        from scipy.special import stdtr

        if not (self.scale > 0 and self.degrees_of_freedom > 0):
            return np.nan
        return float(2 * stdtr(self.degrees_of_freedom, -abs(self.mean) / self.scale))


@dataclass(frozen=True)
class Numbers:
    """Predictions of a numeric target: a mean and an sd a row, and a central interval.

    `novelty` is each row's squared distance from the rows learned from, over the most that an
    ordinary row has: above 1 the row is unfamiliar. None if the model cannot tell.
    """

    mean: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    novelty: np.ndarray | None = None
    support: Literal["real", "positive", "counts"] = "real"
    targets: tuple[str, ...] = ()  # if there are several, the arrays have a column for each

    @classmethod
    def bare(cls, mean: np.ndarray, targets: tuple[str, ...] = ()) -> Numbers:
        """Of a model that gives no uncertainty."""
        unknown = np.full(mean.shape, np.nan)
        return cls(mean, unknown, unknown, unknown, targets=targets)


@dataclass(frozen=True)
class Classes:
    """Predictions of a categorical target: `probabilities` has shape (rows, classes)."""

    classes: tuple[str, ...]
    probabilities: np.ndarray
    novelty: np.ndarray | None = None  # as in `Numbers`


Prediction = Numbers | Classes


class Posterior(Protocol):
    """Immutable, so any thread may use it while the agent learns on."""

    def estimates(self) -> Mapping[str, Estimate]:
        """The coefficients by name; empty where there are too many to read."""

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        """The posterior predictive. The same rows give the same answer. Raises BaygoError."""

    def pack(self) -> Parcel:
        """Everything that is needed to make it again. A built-in one adds the fact `kind`."""


def unpack_posterior(parcel: Parcel) -> Posterior:
    kind = parcel.fact("kind", str)
    if kind not in _KINDS:
        raise InvalidParcel(f"{kind!r} is not a kind of posterior")
    posterior: Posterior = import_module(_KINDS[kind]).unpack_posterior(parcel)
    return posterior


class Overflow(BaygoError):
    """Of a prediction. `rows` is true where it is not finite."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__("a row is so far from the training rows that the network overflows")
        self.rows = rows


def spread(prediction: Prediction, usable: np.ndarray) -> Prediction:
    """From the usable rows of a table to all of them, with NaN for the others."""

    def widen(values: np.ndarray) -> np.ndarray:
        wide = np.full((len(usable), *values.shape[1:]), np.nan)
        wide[usable] = values
        return wide

    wide: dict[str, Any] = {name: widen(each) for name, each in arrays_of(prediction).items()}
    return replace(prediction, **wide)


def arrays_of(prediction: Prediction) -> dict[str, np.ndarray]:
    """Its fields that have an entry for each row."""
    return {name: each for name, each in vars(prediction).items() if isinstance(each, np.ndarray)}
