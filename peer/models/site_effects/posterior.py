"""A regression whose sites have intercepts of their own, or whose errors are clustered by site."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models import regression
from peer.models.coefficients import Coefficients
from peer.models.posterior import Estimate, Posterior
from peer.models.regression import RegressionPosterior

# With fewer degrees of freedom an estimate would have no sd. Its scale is widened instead.
_LEAST_DEGREES = 3.0


@dataclass(frozen=True, kw_only=True)
class SitePosterior(RegressionPosterior):
    """`coefficients` are the shared ones, with the intercept of an average site."""

    site_effects: str  # none, random or fixed
    site_sd: float
    errors: np.ndarray  # each estimate's scale, and below it its degrees of freedom
    pooled: np.ndarray  # each estimate's mean, and below it its scale, were the site ignored
    # This site's intercept less the average: its mean, its own sd, and its loadings on the columns
    # of the coefficients' root. None for a site without rows.
    deviation: np.ndarray | None = None

    def estimates(self) -> dict[str, Estimate]:
        from scipy.special import stdtrit

        scales, degrees = self.errors[0], np.maximum(self.errors[1], _LEAST_DEGREES)
        if (few := self.errors[1] < degrees).any():
            scales = scales.copy()
            scales[few] *= stdtrit(self.errors[1, few], 0.975) / stdtrit(_LEAST_DEGREES, 0.975)
        parts = self.coefficients.in_own_units().mean, scales, degrees
        found = map(Estimate, *(part.tolist() for part in parts))
        return dict(zip(self.coefficients.names, found, strict=True))

    def pooled_estimates(self) -> dict[str, Estimate]:
        found = map(Estimate, *self.pooled.tolist())
        return dict(zip(self.coefficients.names, found, strict=True))

    def own_intercept(self) -> Estimate | None:
        if self.deviation is None:
            return None
        own = self._at_site(self.coefficients.belief.root).estimates()
        return own["intercept"]

    @cached_property
    def averaged(self) -> Coefficients:
        return self._at_site(self.coefficients.belief.root, self.unbounded)

    def _at_site(self, root: np.ndarray, unbounded: np.ndarray | None = None) -> Coefficients:
        deviation = self.deviation
        if deviation is None:
            deviation = np.append([0, self.site_sd], np.zeros(len(root)))
        intercept = np.eye(len(root), 1)
        root = root + intercept * deviation[2:]
        if unbounded is not None:
            root = root - root @ unbounded @ unbounded.T
        mean = self.coefficients.belief.mean + intercept[:, 0] * deviation[0]
        belief = Gaussian.from_root(mean, np.hstack([root, intercept * deviation[1]]))
        return replace(self.coefficients, belief=belief)

    def pack(self) -> Parcel:
        facts = {"kind": "sites", "site_effects": self.site_effects, "site_sd": self.site_sd}
        own = {} if self.deviation is None else {"deviation": self.deviation}
        return super().pack() | Parcel(facts, {"errors": self.errors, "pooled": self.pooled, **own})


def unpack_posterior(parcel: Parcel) -> SitePosterior:
    shared = regression.unpack_posterior(parcel)
    size, kind = len(shared.coefficients.names), parcel.fact("site_effects", str)
    if kind not in ("none", "random", "fixed"):
        raise InvalidParcel(f"{kind!r} is not a kind of site effects")
    return SitePosterior(
        **vars(shared),
        site_effects=kind,
        site_sd=parcel.fact("site_sd", float),
        errors=parcel.array("errors", (2, size)),
        pooled=parcel.array("pooled", (2, size)),
        deviation=parcel.array("deviation", (2 + size,)) if "deviation" in parcel.arrays else None,
    )


def with_intercepts(posterior: Posterior | None) -> SitePosterior | None:
    if isinstance(posterior, SitePosterior) and posterior.site_effects != "none":
        return posterior
    return None


def at_new_site(posterior: Posterior) -> Posterior:
    """Without one site's intercept: predictions then have the spread between sites too."""
    own = with_intercepts(posterior)
    return replace(own, deviation=None) if own else posterior
