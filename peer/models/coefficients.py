"""A Gaussian over a regression's coefficients, and how agents with different rows compare it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer.beliefs.gaussian import Gaussian, folded_size
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.models.design import Design, blocks
from peer.models.posterior import Estimate

# A summary whose covariance would be longer than this carries the variances alone.
_MOST_SUMMARY_NUMBERS = 2000


@dataclass(frozen=True)
class Coefficients:
    """For each equation in turn: the intercept at the design's centre, then the slopes.

    Only a multinomial model has more than one equation; each is named after its class.
    """

    design: Design
    belief: Gaussian
    equations: tuple[str, ...] = ("",)

    @cached_property
    def names(self) -> tuple[str, ...]:
        if len(self.equations) == 1:
            return self.design.terms
        return tuple(f"{each}: {term}" for each in self.equations for term in self.design.terms)

    def in_own_units(self) -> Gaussian:
        """With intercepts at zero, as any regression program reports them."""
        return _moved(self.belief, -self.design.centre)

    def estimates(self, freedom: float = np.inf) -> dict[str, Estimate]:
        belief = self.in_own_units()
        scales = np.sqrt(np.abs(belief.covariance.diagonal())).tolist()
        return {
            name: Estimate(mean, scale, freedom)
            for name, mean, scale in zip(self.names, belief.mean.tolist(), scales, strict=True)
        }

    def predictor(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of each row's linear predictor, for a single equation."""
        mean, variance = np.empty(len(rows)), np.empty(len(rows))
        for block in blocks(len(rows), len(self.names)):
            matrix = self.design.matrix(rows[block])
            mean[block] = matrix @ self.belief.mean
            variance[block] = np.einsum("ij,ij->i", matrix @ self.belief.covariance, matrix)
        return mean, np.maximum(variance, 0)

    def summary(self) -> Parcel:
        frame = Parcel({"names": list(self.names)}, {"centre": self.design.centre})
        if folded_size(len(self.names)) <= _MOST_SUMMARY_NUMBERS:
            return frame | self.belief.pack()
        variances = self.belief.covariance.diagonal()
        return frame | Parcel(arrays={"mean": self.belief.mean, "variances": variances})

    def kl(self, summary: Parcel) -> float | None:
        """KL(own || theirs) over the coefficients that both have; None if it cannot be computed."""
        names, centre = summary.names("names"), summary.array("centre", (None,))
        own, theirs = self.belief, _read_belief(summary)
        if not names or len(theirs.mean) != len(names) or len(names) % (len(centre) + 1):
            raise InvalidParcel("the coefficients do not match their names")
        if names == self.names and len(centre) == len(self.design.centre):
            theirs = _moved(theirs, self.design.centre - centre)
        elif len(self.equations) > 1 or len(names) > len(centre) + 1 or names[0] != "intercept":
            return None
        else:
            own_centre = dict(zip(self.names[1:], self.design.centre, strict=True))
            goal = [own_centre.get(name, at) for name, at in zip(names[1:], centre, strict=True)]
            shared = [name for name in self.names if name in names]
            own = _marginal(own, [self.names.index(name) for name in shared])
            theirs = _marginal(_moved(theirs, goal - centre), [names.index(n) for n in shared])
        if "variances" in summary.arrays:
            own, theirs = (
                Gaussian(b.mean, np.diag(b.covariance.diagonal())) for b in (own, theirs)
            )
        try:
            return own.kl(theirs)
        except np.linalg.LinAlgError:
            return None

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
    equations = mean.reshape(-1, len(shift) + 1, mean[0].size).copy()
    equations[:, 0] += shift @ equations[:, 1:]
    return equations.reshape(mean.shape)


def _moved(belief: Gaussian, shift: np.ndarray) -> Gaussian:
    mean, covariance = belief.mean.copy(), belief.covariance.copy()
    for intercept in range(0, len(mean), len(shift) + 1):
        slopes = slice(intercept + 1, intercept + 1 + len(shift))
        mean[intercept] += shift @ mean[slopes]
        covariance[intercept] += shift @ covariance[slopes]
        covariance[:, intercept] += covariance[:, slopes] @ shift
    return Gaussian(mean, covariance)


def _marginal(belief: Gaussian, positions: list[int]) -> Gaussian:
    return Gaussian(belief.mean[positions], belief.covariance[np.ix_(positions, positions)])


def _read_belief(summary: Parcel) -> Gaussian:
    if "variances" not in summary.arrays:
        return Gaussian.unpack(summary)
    variances = summary.array("variances", (len(summary.names("names")),), positive=True)
    if len(variances) > 10_000:
        raise InvalidParcel("it has more coefficients than a model may have")
    return Gaussian(summary.array("mean", variances.shape), np.diag(variances))
