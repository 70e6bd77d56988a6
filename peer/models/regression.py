"""The posterior of a regression of any family."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.catalogue import MODELS, model_class
from peer.data.formulas.splines import Knots, with_bases
from peer.data.rows import Rows
from peer.models.coefficients import Coefficients
from peer.models.fit_statistics import FitStatistics
from peer.models.likelihoods.base import Dispersion, Likelihood
from peer.models.novelty import Extent
from peer.models.posterior import Estimate, Prediction
from peer.models.validation.scores import Scores, pack_scores, unpack_scores


@dataclass(frozen=True)
class RegressionPosterior:
    """The coefficients' covariance includes the dispersion. Under Student's t it is the scale.

    `unbounded` has the directions of separation, if there are any: see `separation.py`.
    """

    coefficients: Coefficients
    likelihood: Likelihood
    dispersion: Dispersion
    unbounded: np.ndarray | None = None
    statistics: FitStatistics | None = None  # None where rows fade
    validation: Mapping[str, Scores] = field(default_factory=dict)
    knots: Knots = field(default_factory=dict)  # those that the sites' totals have placed
    extent: Extent | None = None  # None where no totals describe the rows

    @property
    def classes(self) -> tuple[str, ...]:
        return self.likelihood.classes

    def estimates(self) -> dict[str, Estimate]:
        return self.coefficients.estimates(self.dispersion.degrees_of_freedom)

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        rows = with_bases(rows, self.knots)
        prediction = self.likelihood.predict(self.averaged, rows, self.dispersion, level)
        return replace(prediction, novelty=self.extent.novelty(rows) if self.extent else None)

    @cached_property
    def averaged(self) -> Coefficients:
        """What predictions average over: all but the directions of separation.

        Along those the true posterior lies wholly on one side, while its Gaussian straddles both
        and would give even odds to a level that has only ever had one class.
        """
        if self.unbounded is None:
            return self.coefficients
        mean, root = self.coefficients.belief.mean, self.coefficients.belief.root
        bounded = root - root @ self.unbounded @ self.unbounded.T
        return replace(self.coefficients, belief=Gaussian.from_root(mean, bounded))

    def pack(self) -> Parcel:
        facts = {"kind": "regression", "family": self.likelihood.name}
        numbers = {"dispersion": float(self.dispersion.value)}
        if np.isfinite(self.dispersion.degrees_of_freedom):
            numbers["degrees_of_freedom"] = float(self.dispersion.degrees_of_freedom)
        arrays = {} if self.unbounded is None else {"unbounded": self.unbounded}
        own = Parcel({**facts, **numbers, "classes": list(self.classes)}, arrays)
        own |= pack_scores(self.validation) | (self.extent.pack() if self.extent else Parcel())
        if self.knots:
            knots = {f"knots {at}": np.array(each) for at, each in enumerate(self.knots.values())}
            own |= Parcel({"splines": list(self.knots)}, knots)
        return (
            self.coefficients.pack()
            | own
            | (self.statistics.pack() if self.statistics else Parcel())
        )


def unpack_posterior(parcel: Parcel) -> RegressionPosterior:
    coefficients = Coefficients.unpack(parcel)
    name = parcel.fact("family", str)
    if name not in MODELS or not hasattr(model_class(name), "family"):
        raise InvalidParcel(f"{name!r} is not a family of regression")
    likelihood = model_class(name).family(parcel.names("classes"))
    if len(coefficients.equations) != likelihood.equations:
        raise InvalidParcel("the equations do not match the classes")
    numbers = {key: parcel.fact(key, float) for key in {"degrees_of_freedom"} & parcel.facts.keys()}
    dispersion, unbounded = Dispersion(parcel.fact("dispersion", float), **numbers), None
    if "unbounded" in parcel.arrays:
        unbounded = parcel.array("unbounded", (len(coefficients.names), None))
    statistics = FitStatistics.unpack(parcel, len(coefficients.design.layout.terms))
    knots = _unpack_knots(parcel, coefficients.design.layout.kinds)
    scores, extent = unpack_scores(parcel), Extent.unpack(parcel, coefficients.design.layout)
    return RegressionPosterior(
        coefficients, likelihood, dispersion, unbounded, statistics, scores, knots, extent
    )


def _unpack_knots(parcel: Parcel, features: Collection[object]) -> Knots:
    knots = {}
    for at, name in enumerate(parcel.names("splines") if "splines" in parcel.facts else ()):
        each = parcel.array(f"knots {at}", (None,))
        columns = {f"{name}[{place}]".casefold() for place in range(1, len(each))}
        if not (columns and columns <= {*features} and (np.diff(each) > 0).all()):
            raise InvalidParcel("the knots are not those of its splines")
        knots[name] = tuple(each.tolist())
    return knots
