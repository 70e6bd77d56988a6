"""Linear regression with a full covariance, and known or unknown noise."""

from __future__ import annotations

import json
from functools import lru_cache

import numpy as np

from peer.beliefs.gaussian import Gaussian, qr_factor
from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.coefficients import Coefficients
from peer.models.design import Design, Layout
from peer.models.evidence import Addend, EvidenceModel, Fit, OpenTotals, Totals
from peer.models.fit_statistics import FitStatistics
from peer.models.glm import GeneralisedLinearModel
from peer.models.likelihoods.base import Dispersion
from peer.models.likelihoods.normal import Normal
from peer.models.model import KnownNoise, NormalPrior
from peer.models.moments import Moments, addend_size, check_moments, pooled
from peer.models.novelty import Extent
from peer.models.regression import RegressionPosterior
from peer.models.size import MOST_COEFFICIENTS, Shape, within_limit
from peer.models.staged import OneStage
from peer.totals.double_double import DoubleDouble

# While there are fewer rows than coefficients, a prior worth this many rows on each standardised
# slope keeps things finite. It then goes, since it would bias features that are nearly collinear.
PRIOR_ROWS = 1e-9
# The paper's settings for body fat. It states no noise.
_PAPER_NOISE, _PAPER_PRIOR_VARIANCE = 1.0, 0.5


@lru_cache(maxsize=1024)
def parse_layout(header: str) -> Layout:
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
        weighted: bool = False,
    ) -> None:
        self.weighted = weighted
        self._layout = layout
        self._noise = noise
        self._prior_variance = prior_variance
        self._half_life = half_life
        self._own: Moments | None = None

    def add(self, rows: Rows) -> None:
        later = Moments.of(Normal().without_offsets(rows), self._half_life, self.weighted)
        self._own = self._own.followed_by(later, self._half_life) if self._own else later

    def addend(self, others: Totals) -> Addend:
        assert self._own is not None
        return Addend(json.dumps(self._own.layout.to_json()), self._own.addend())

    def shape(self) -> Shape:
        return Shape(self._own.layout if self._own else self._layout)

    def in_stages(self, shape: Shape) -> OneStage:
        def addend() -> DoubleDouble:
            assert self._own is not None
            return self._own.widened(shape.layout).addend()

        header = json.dumps(shape.layout.to_json())
        return OneStage(self, header, addend_size(shape.layout), addend)

    def is_stale(self, fit: Fit) -> bool:
        return False

    def check(self, header: str, addends: np.ndarray) -> None:
        if parse_layout(header).kinds != self._layout.kinds:
            raise InvalidParcel("a record is about other features")
        if Shape(parse_layout(header)).size > MOST_COEFFICIENTS:
            raise InvalidParcel("a record has more coefficients than a model may have")
        check_moments(parse_layout(header), addends, self.weighted)

    def fit(self, totals: Totals) -> Fit:
        """Least squares by QR, with the prior as extra rows."""
        totals, problems = within_limit(totals, lambda header: Shape(parse_layout(header)))
        moments = pooled(self._layout, (Moments.read(parse_layout(h), totals[h]) for h in totals))
        design, factor, notes = moments.design(identified_only=self._prior_variance is None)
        size = len(design.terms)
        triangle = qr_factor(np.vstack([factor, self._prior_rows(moments, design)]))
        degrees = (moments.rows if self.weighted else moments.weight) - size
        dispersion = self._dispersion(moments, triangle[size, size] ** 2, degrees)
        if dispersion.degrees_of_freedom <= 0:
            notes += (f"{moments.rows} rows are too few to estimate {size} coefficients",)
        root = np.linalg.inv(triangle[:size, :size])
        mean = root @ triangle[:size, size]
        mean[0] += moments.mean[-1]
        belief = Gaussian(mean, root * dispersion.value**0.5)
        squares = float(
            np.square(factor[:, :size] @ (root @ triangle[:size, size]) - factor[:, size]).sum()
        )
        statistics = self._statistics(moments, size, squares)
        coefficients = Coefficients(design, belief)
        posterior = RegressionPosterior(
            coefficients,
            Normal(),
            dispersion,
            None,
            statistics,
            extent=Extent.of(moments, degrees + size),
        )
        quality = {"noise_sd": dispersion.value**0.5}
        return Fit(posterior, posterior.coefficients, quality, notes, problems)

    def _statistics(self, moments: Moments, size: int, squares: float) -> FitStatistics | None:
        """Under weights the log-likelihood would need the sum of their logarithms."""
        if self._half_life:
            return None
        rows, value = moments.rows, None
        variance = squares / rows if self._noise is None else self._noise**2
        if variance > 0 and rows > size and not self.weighted:
            value = float(-rows * np.log(2 * np.pi * variance) - squares / variance) / 2
        return FitStatistics.of(moments, size, squares, moments.mean[-1] * moments.weight, value)

    def _prior_rows(self, moments: Moments, design: Design) -> np.ndarray:
        """Over the centred design and the centred target."""
        rows = np.eye(len(design.terms), len(design.terms) + 1)
        if self._prior_variance is not None and self._noise is not None:
            rows[0, 1:] = -np.append(design.centre, moments.mean[-1])
            return np.asarray(rows * self._noise / self._prior_variance**0.5)
        worth = PRIOR_ROWS if moments.rows < len(design.terms) else 0.0
        return np.asarray(rows[1:] * worth**0.5 * moments.scale[design.kept, None])

    def _dispersion(self, moments: Moments, squares: float, degrees: float) -> Dispersion:
        if self._noise is not None:
            return Dispersion(self._noise**2)
        # A perfect fit leaves only rounding error, which must not make a variance zero.
        floor = 1e-30 * moments.mean[-1] ** 2 + 1e-100
        if degrees <= 0:
            variance = abs(moments.products.scatter[-1, -1]) / moments.weight
            return Dispersion(float(variance + floor), 0.0)
        return Normal().dispersion(float(max(squares, floor)), degrees)


class LinearUpdates:
    """The paper's regression: known noise, the prior N(0, v I), and a Bayesian update a round."""

    def __init__(self, layout: Layout, noise: float, prior_variance: float) -> None:
        kept = np.flatnonzero(~layout.references)
        self._design = Design(layout, kept, np.zeros(len(kept)))
        self._noise_variance = noise**2
        self._prior_variance = prior_variance

    def prior(self) -> Gaussian:
        width = len(self._design.terms)
        return Gaussian(np.zeros(width), self._prior_variance**0.5 * np.eye(width))

    def update(self, belief: Gaussian, batch: Rows) -> Gaussian:
        matrix = self._design.matrix(batch)
        precision = belief.precision + matrix.T @ matrix / self._noise_variance
        shift = belief.precision @ belief.mean + matrix.T @ batch.target / self._noise_variance
        return Gaussian.from_natural(precision, shift)

    def posterior(self, belief: Gaussian) -> RegressionPosterior:
        coefficients = Coefficients(self._design, belief)
        return RegressionPosterior(coefficients, Normal(), Dispersion(self._noise_variance))


class LinearRegression(GeneralisedLinearModel, KnownNoise, NormalPrior):
    family, is_smooth, expansions = Normal, True, 0

    def evidence_model(self, schema: Schema) -> EvidenceModel:
        layout, weighted = Layout.of(schema.no_rows()), schema.row_weights is not None
        if weighted and self.half_life:
            raise BaygoError("a linear model takes --row-weights or --half-life, but not both")
        return OpenTotals(Linear(layout, self.noise, self.prior_variance, self.half_life, weighted))

    def conjugate_model(self, schema: Schema) -> LinearUpdates:
        prior_variance = self.prior_variance or _PAPER_PRIOR_VARIANCE
        return LinearUpdates(Layout.fixed(schema), self.noise or _PAPER_NOISE, prior_variance)
