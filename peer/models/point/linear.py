"""A regression's coefficients, with no claim about how sure they are."""

from __future__ import annotations

from dataclasses import dataclass
from math import nan

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.data.rows import Labels, Rows
from peer.models.coefficients import recentred
from peer.models.design import Design, UnknownLevel, blocks, feature_of
from peer.models.likelihoods.logistic import Logistic
from peer.models.likelihoods.normal import Normal
from peer.models.posterior import Estimate, Prediction


def point_likelihood(classes: tuple[str, ...]) -> Logistic | Normal:
    """The families whose curvature is bounded, so that a fixed step is stable."""
    return Logistic(classes) if classes else Normal()


def coefficient_names(design: Design, classes: tuple[str, ...], intercept: bool) -> list[str]:
    terms = design.terms[0 if intercept else 1 :]
    if len(classes) <= 2:
        return list(terms)
    return [f"{equation}: {term}" for equation in classes[1:] for term in terms]


@dataclass(frozen=True)
class LinearPoint:
    """`centred` has a row for each equation."""

    design: Design
    classes: tuple[str, ...]
    intercept: bool
    centred: np.ndarray
    unseen: tuple[str, ...] = ()  # the terms of levels that it has learned nothing of

    @property
    def coefficients(self) -> np.ndarray:
        """In the data's own units and the order of `coefficient_names`."""
        if not self.intercept:
            return self.centred[:, 1:].ravel()
        return recentred(self.centred.ravel(), -self.design.centre)

    def estimates(self) -> dict[str, Estimate]:
        names = coefficient_names(self.design, self.classes, self.intercept)
        terms = self.design.terms[0 if self.intercept else 1 :] * len(self.centred)
        found = zip(names, terms, self.coefficients.tolist(), strict=True)
        return {name: Estimate(mean, nan) for name, term, mean in found if term not in self.unseen}

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        for name, levels in self.design.layout.features:
            if isinstance(column := feature_of(rows, name), Labels):
                known = tuple(each for each in levels or () if f"{name}={each}" not in self.unseen)
                if len(strange := column.codes[column.positions(known) < 0]):
                    raise UnknownLevel(name, column.levels[strange[0]], known)
        predictors = np.empty((len(rows), len(self.centred)))
        for block in blocks(len(rows), self.centred.shape[1]):
            predictors[block] = self.design.matrix(rows[block]) @ self.centred.T
        return point_likelihood(self.classes).plug_in(predictors.T)

    def pack(self) -> Parcel:
        facts = {"classes": list(self.classes), "intercept": self.intercept}
        facts["unseen"] = list(self.unseen)
        arrays = {"centred": self.centred}
        return self.design.pack() | Parcel({"kind": "point", "form": "linear", **facts}, arrays)

    @classmethod
    def unpack(cls, parcel: Parcel) -> LinearPoint:
        design, classes = Design.unpack(parcel), parcel.names("classes")
        centred = parcel.array("centred", (max(len(classes) - 1, 1), len(design.terms)))
        return cls(design, classes, parcel.fact("intercept", bool), centred, parcel.names("unseen"))
