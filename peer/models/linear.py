"""Linear regression with a full covariance, and known or unknown noise."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.models.coefficients import Coefficients
from peer.models.design import Design, Layout
from peer.models.evidence import Evidence, Fit, Groups
from peer.models.moments import Moments, check_values, merge
from peer.models.posterior import Estimate, Numbers

# While there are fewer rows than coefficients, a prior worth this many rows on each standardised
# slope keeps things finite. It then goes, since it would bias features that are nearly collinear.
PRIOR_ROWS = 1e-9


@dataclass(frozen=True)
class LinearPosterior:
    """Student's t with `freedom` degrees, whose scale matrix is the coefficients' covariance."""

    coefficients: Coefficients
    noise_variance: float
    freedom: float = np.inf

    def estimates(self) -> dict[str, Estimate]:
        return self.coefficients.estimates(self.freedom)

    def predict(self, rows: Rows, level: float = 0.95) -> Numbers:
        mean, variance = self.coefficients.predictor(rows)
        scale, unit = np.sqrt(variance + self.noise_variance), Estimate(0, 1, self.freedom)
        reach = scale * unit.interval(level)[1]
        return Numbers(mean, scale * unit.sd, mean - reach, mean + reach)

    def pack(self) -> Parcel:
        facts = {"kind": "linear", "noise_variance": self.noise_variance}
        if np.isfinite(self.freedom):
            facts["freedom"] = self.freedom
        return self.coefficients.pack() | Parcel(facts)


def unpack_posterior(parcel: Parcel) -> LinearPosterior:
    freedom = parcel.fact("freedom", float) if "freedom" in parcel.facts else np.inf
    return LinearPosterior(
        Coefficients.unpack(parcel), parcel.fact("noise_variance", float), freedom
    )


@lru_cache(maxsize=1024)
def _layout(header: str) -> Layout:
    try:
        return Layout.from_json(json.loads(header))
    except (ValueError, RecursionError) as error:
        raise InvalidParcel("a record's header is malformed") from error


class Linear:
    """`noise` is the known sd. `prior_variance` asks for the paper's prior, and needs `noise`."""

    def __init__(
        self,
        layout: Layout,
        noise: float | None = None,
        prior_variance: float | None = None,
        half_life: float | None = None,
    ) -> None:
        self._layout = layout
        self._noise = noise
        self._prior_variance = prior_variance
        self._half_life = half_life
        self._own: Moments | None = None

    def add(self, rows: Rows) -> None:
        later = Moments.of(rows, self._half_life)
        self._own = self._own.followed_by(later, self._half_life) if self._own else later

    def evidence(self, others: Groups) -> Evidence:
        assert self._own is not None
        return Evidence(json.dumps(self._own.layout.to_json()), self._own.values())

    def is_stale(self, fit: Fit) -> bool:
        return False

    def check(self, header: str, values: np.ndarray) -> None:
        if _layout(header).kinds != self._layout.kinds:
            raise InvalidParcel("a record is about other features")
        check_values(_layout(header), values)

    def fit(self, groups: Groups) -> Fit:
        moments = merge(self._layout, [(_layout(header), groups[header]) for header in groups])
        design, notes = moments.design(identified_only=self._prior_variance is None)
        precision, shift = _normal_equations(moments, design)
        if self._prior_variance is not None and self._noise is not None:
            to_own_units = np.eye(len(shift))
            to_own_units[0, 1:] = -design.centre
            prior = to_own_units.T @ to_own_units * self._noise**2 / self._prior_variance
        else:
            worth = PRIOR_ROWS if moments.rows < len(shift) else 0.0
            prior = np.diag(np.append(0, worth * moments.scale[design.kept] ** 2))
        unit = Gaussian.from_natural(precision + prior, shift)
        variance, freedom = self._noise_of(moments, precision[1:, 1:], shift[1:], unit.mean[1:])
        if freedom <= 0:
            notes += (f"{moments.rows} rows are too few to estimate {len(shift)} coefficients",)
        coefficients = Coefficients(design, Gaussian(unit.mean, unit.covariance * variance))
        posterior = LinearPosterior(coefficients, variance, freedom)
        return Fit(posterior, coefficients, {"noise_sd": variance**0.5}, notes)

    def _noise_of(
        self, moments: Moments, scatter: np.ndarray, shift: np.ndarray, slopes: np.ndarray
    ) -> tuple[float, float]:
        """The noise variance and its degrees of freedom, under the reference prior 1 / variance."""
        if self._noise is not None:
            return self._noise**2, np.inf
        total, freedom = moments.scatter[-1, -1], moments.weight - len(slopes) - 1
        # A perfect fit leaves only rounding error, which must not make a variance zero.
        floor = 1e-16 * total + 1e-30 * moments.mean[-1] ** 2 + 1e-100
        if freedom <= 0:
            return float(total / moments.weight + floor), 0.0
        residual = total - 2 * shift @ slopes + slopes @ scatter @ slopes
        return float(max(residual, floor) / freedom), freedom


def _normal_equations(moments: Moments, design: Design) -> tuple[np.ndarray, np.ndarray]:
    """X'X and X'y of the centred design."""
    products = np.zeros((len(design.terms), len(design.terms)))
    products[0, 0] = moments.weight
    products[1:, 1:] = moments.scatter[design.kept][:, design.kept]
    return products, np.append(moments.weight * moments.mean[-1], moments.scatter[design.kept, -1])


class LinearUpdates:
    """The paper's regression: known noise, the prior N(0, v I), and a Bayesian update a round."""

    def __init__(self, layout: Layout, noise: float, prior_variance: float) -> None:
        kept = np.flatnonzero(~layout.references)
        self._design = Design(layout, kept, np.zeros(len(kept)))
        self._noise_variance = noise**2
        self._prior_variance = prior_variance

    def prior(self) -> Gaussian:
        width = len(self._design.terms)
        return Gaussian(np.zeros(width), self._prior_variance * np.eye(width))

    def update(self, belief: Gaussian, batch: Rows) -> Gaussian:
        matrix = self._design.matrix(batch)
        precision = belief.precision + matrix.T @ matrix / self._noise_variance
        shift = belief.precision @ belief.mean + matrix.T @ batch.target / self._noise_variance
        return Gaussian.from_natural(precision, shift)

    def posterior(self, belief: Gaussian) -> LinearPosterior:
        return LinearPosterior(Coefficients(self._design, belief), self._noise_variance)
