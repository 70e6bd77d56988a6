"""A Gaussian over a regression's coefficients, and how agents with different rows compare it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer.beliefs.gaussian import Gaussian, folded_size
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.models.design import Design, blocks, offsets_of
from peer.models.posterior import Estimate
from peer.models.size import MOST_COEFFICIENTS
from peer.seeds import generator

# A summary whose covariance would be longer than this carries the variances alone.
_MOST_SUMMARY_NUMBERS = 2000
_DRAW_PAIRS = 256


@dataclass(frozen=True)
class Coefficients:
    """For each equation in turn: the intercept at the design's centre, then the slopes.

    Only a multinomial model has more than one equation; each is named after its class.
    """

    design: Design
    belief: Gaussian
    equations: tuple[str, ...] = ("",)
    correlated: bool = True  # whether a short summary has the correlations

    @cached_property
    def names(self) -> tuple[str, ...]:
        if len(self.equations) == 1:
            return self.design.terms
        return tuple(f"{each}: {term}" for each in self.equations for term in self.design.terms)

    def in_own_units(self) -> Gaussian:
        """With intercepts at zero, as any regression program reports them."""
        return _moved(self.belief, -self.design.centre)

    def estimates(self, degrees_of_freedom: float = np.inf) -> dict[str, Estimate]:
        belief = self.in_own_units()
        found = zip(self.names, belief.mean.tolist(), belief.variances.tolist(), strict=True)
        return {name: Estimate(mean, v**0.5, degrees_of_freedom) for name, mean, v in found}

    def predictor(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of each row's linear predictor, for a single equation."""
        mean, variance = np.empty(len(rows)), np.empty(len(rows))
        for block in blocks(len(rows), len(self.names)):
            matrix = self.design.matrix(rows[block])
            mean[block] = matrix @ self.belief.mean
            variance[block] = np.square(matrix @ self.belief.root).sum(axis=1)
        return mean + offsets_of(rows), variance

    @cached_property
    def draws(self) -> np.ndarray:
        """Fixed antithetic draws, one a row, through the symmetric root of the correlations."""
        root = self.belief.root
        left, _, right = np.linalg.svd(root / np.sqrt(self.belief.variances + 1e-300)[:, None])
        offsets = (
            generator(0, "draws").normal(size=(_DRAW_PAIRS, len(root))) @ left @ right @ root.T
        )
        return np.asarray(self.belief.mean + np.vstack([offsets, -offsets]))

    def summary(self) -> Parcel:
        terms = Parcel({"names": list(self.names)}, {"centre": self.design.centre})
        if self.correlated and folded_size(len(self.names)) <= _MOST_SUMMARY_NUMBERS:
            return terms | self.belief.pack()
        return terms | Parcel(arrays={"mean": self.belief.mean, "variances": self.belief.variances})

    def kl(self, summary: Parcel) -> float | None:
        """KL(own || theirs) over the coefficients that both have; None if it cannot be computed."""
        own, (names, centre, theirs) = self.belief, summary.as_read_by(_read_summary)
        if names == self.names and len(centre) == len(self.design.centre):
            if "variances" not in summary.arrays:
                # Either could be moved, and theirs keeps the inverse of its root.
                return _moved(own, centre - self.design.centre).kl(theirs)
            theirs = _moved(theirs, self.design.centre - centre)
        elif len(self.equations) > 1 or len(names) > len(centre) + 1 or names[0] != "intercept":
            return None
        else:
            own_centre = dict(zip(self.names[1:], self.design.centre, strict=True))
            goal = [own_centre.get(name, at) for name, at in zip(names[1:], centre, strict=True)]
            shared = [name for name in self.names if name in names]
            own = _marginal(own, [self.names.index(name) for name in shared])
            theirs = _marginal(_moved(theirs, goal - centre), [names.index(n) for n in shared])
        if "variances" not in summary.arrays:
            return own.kl(theirs)
        ratios, gaps = own.variances / theirs.variances, own.mean - theirs.mean
        return float((ratios - 1 - np.log(ratios) + gaps**2 / theirs.variances).sum() / 2)

    def pack(self) -> Parcel:
        return self.design.pack() | self.belief.pack() | Parcel({"equations": list(self.equations)})

    @classmethod
    def unpack(cls, parcel: Parcel) -> Coefficients:
        coefficients = cls(
            Design.unpack(parcel), Gaussian.unpack(parcel), parcel.names("equations")
        )
        if len(coefficients.names) != len(coefficients.belief.mean):
            raise InvalidParcel("the coefficients do not match their names")
        return coefficients


def recentred(mean: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Coefficients, along the first axis, for a centre that has moved by `shift`."""
    if len(mean) == len(shift) + 1:
        moved = mean.copy()
        moved[0] += shift @ mean[1:]
        return moved
    equations = mean.reshape(-1, len(shift) + 1, mean[0].size).copy()
    equations[:, 0] += shift @ equations[:, 1:]
    return equations.reshape(mean.shape)


def _moved(belief: Gaussian, shift: np.ndarray) -> Gaussian:
    return Gaussian(recentred(belief.mean, shift), recentred(belief.root, shift))


def _marginal(belief: Gaussian, positions: list[int]) -> Gaussian:
    return Gaussian.from_root(belief.mean[positions], belief.root[positions])


def _read_summary(summary: Parcel) -> tuple[tuple[str, ...], np.ndarray, Gaussian]:
    names, centre = summary.names("names"), summary.array("centre", (None,))
    belief = _read_belief(summary)
    if not names or len(belief.mean) != len(names) or len(names) % (len(centre) + 1):
        raise InvalidParcel("the coefficients do not match their names")
    return names, centre, belief


def _read_belief(summary: Parcel) -> Gaussian:
    if "variances" not in summary.arrays:
        return Gaussian.unpack(summary)
    variances = summary.array("variances", (len(summary.names("names")),), positive=True)
    if len(variances) > MOST_COEFFICIENTS:
        raise InvalidParcel("it has more coefficients than a model may have")
    return Gaussian(summary.array("mean", variances.shape), np.diag(np.sqrt(variances)))
