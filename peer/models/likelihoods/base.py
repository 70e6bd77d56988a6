"""What a generalised linear model needs of its target's distribution: link, variance and score."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from peer.data.rows import Column, Labels, Rows
from peer.errors import BaygoError
from peer.models.coefficients import Coefficients
from peer.models.design import offsets_of
from peer.models.posterior import Prediction

# exp() of more than this is no plausible mean, and would overflow in products.
_LARGEST_LOG = 100.0


class Dispersion(NamedTuple):
    """The factor on a family's variance. Intervals are Student's t with these degrees."""

    value: float = 1.0
    degrees_of_freedom: float = np.inf


@dataclass(frozen=True)
class Likelihood(ABC):
    """Responses, predictors and means have shape (..., equations, rows).

    The caller adds offsets to the predictors, and multiplies each row's terms by its weight.
    """

    name: ClassVar[str]
    categorical: ClassVar[bool] = False
    # With a canonical link the expected information is the observed one, and scoring is Newton's.
    canonical: ClassVar[bool] = True
    # What the exponential of a coefficient is called, if it means something.
    ratio: ClassVar[str | None] = None
    # Said beside a plot of how often the predictive's intervals held the value.
    coverage_note: ClassVar[str] = ""

    classes: tuple[str, ...] = ()  # of a categorical target; the first is the reference

    @property
    def equations(self) -> int:
        return max(len(self.classes) - 1, 1)

    def check_target(self, target: Column, name: str) -> None:
        """Raises BaygoError for values that the family cannot have."""
        if isinstance(target, Labels) and not self.categorical:
            raise BaygoError(
                f"{name} is categorical, so the model must be logistic, not {self.name}"
            )

    def without_offsets(self, rows: Rows) -> Rows:
        """With the numeric target that each row would have had at an offset of 0."""
        if "offset" not in rows.roles or not isinstance(rows.target, np.ndarray):
            return rows
        return replace(rows, target=self.shifted(rows.target, -offsets_of(rows)))

    def shifted(self, mean: np.ndarray, by: np.ndarray) -> np.ndarray:
        """The mean after `by` is added to its predictor."""
        return np.asarray(mean + by)

    def response(self, target: Column) -> np.ndarray:
        return np.asarray(target)[None]

    @abstractmethod
    def start(self, mean: float) -> float:
        """An intercept to begin from, for a target with this mean."""

    @abstractmethod
    def mean(self, predictors: np.ndarray) -> np.ndarray:
        """The inverse of the link."""

    @abstractmethod
    def variance(self, mean: np.ndarray) -> np.ndarray:
        """At a dispersion of 1."""

    def slope(self, mean: np.ndarray) -> np.ndarray:
        """The derivative of the mean by the predictor."""
        return self.variance(mean)

    @abstractmethod
    def log_likelihood(
        self, response: np.ndarray, predictors: np.ndarray, mean: np.ndarray
    ) -> np.ndarray:
        """Shape (..., rows): at a dispersion of 1, and less what the predictors do not change."""

    def saturated(self, target: Column) -> tuple[np.ndarray | float, np.ndarray | float]:
        """Each row's `log_likelihood` at a mean equal to its response; and that with constants."""
        return 0.0, 0.0

    def outcome(self, target: Column) -> np.ndarray:
        """The target as numbers. Those of classes are their positions."""
        return target.positions(self.classes) if isinstance(target, Labels) else target

    def is_quasi(self, dispersion: Dispersion) -> bool:
        """Whether this is Pearson's estimate, with which only two moments are modelled."""
        return dispersion != Dispersion()

    def score(self, response: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """The derivative of the log-likelihood by the predictors."""
        factor = 1.0 if self.canonical else self.slope(mean) / self.variance(mean)
        return np.asarray((response - mean) * factor)

    def weights(self, mean: np.ndarray, one: int) -> np.ndarray:
        """IRLS weights: each row's expected information between `one` and those from it on."""
        return np.asarray(self.slope(mean) ** 2 / self.variance(mean))

    def chi_square(self, response: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Each row's term of Pearson's statistic."""
        return np.asarray(((response - mean) ** 2 / self.variance(mean)).sum(axis=-2))

    def dispersion(self, chi_square: float, degrees_of_freedom: float) -> Dispersion:
        """Pearson's estimate. A perfect fit must not make it zero."""
        if degrees_of_freedom <= 0:
            return Dispersion(1.0, 0.0)
        return Dispersion(max(chi_square / degrees_of_freedom, 1e-30))

    def quality(self, chi_square: float, degrees_of_freedom: float) -> dict[str, float]:
        return {"dispersion": chi_square / degrees_of_freedom} if degrees_of_freedom > 0 else {}

    def notes(self, dispersion: Dispersion) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def predict(
        self, coefficients: Coefficients, rows: Rows, dispersion: Dispersion, level: float
    ) -> Prediction:
        """The predictive, averaged over the coefficients."""


class LogLink(Likelihood):
    def start(self, mean: float) -> float:
        return float(np.log(mean)) if mean > 0 else 0.0

    def mean(self, predictors: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(predictors.clip(-_LARGEST_LOG, _LARGEST_LOG)))

    def slope(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def shifted(self, mean: np.ndarray, by: np.ndarray) -> np.ndarray:
        return np.asarray(mean * self.mean(by))
