"""Regressions as format 1 stored them: records about each site's means, and covariances."""

from __future__ import annotations

import json
from dataclasses import replace

import numpy as np

from peer.beliefs.gaussian import Gaussian, folded_size, unfold
from peer.beliefs.parcel import Parcel
from peer.models import regression
from peer.models.design import Layout
from peer.models.generalised.coordinates import prior_precision
from peer.models.generalised.records import POWERS, Constants, Quadratic, describe, parse_header
from peer.models.generalised.separation import unbounded_directions
from peer.models.moments import Moments
from peer.models.novelty import Extent
from peer.totals.cross_products import CrossProducts
from peer.totals.double_double import DoubleDouble
from peer.totals.records import to_record

# Format 1 took less than this share of a variance for rounding error.
_ROUNDING = 1e-13


def unpack_posterior(parcel: Parcel) -> regression.RegressionPosterior:
    """Of the kinds "linear" and "generalised"."""
    parcel = with_root(parcel)
    if parcel.facts["kind"] == "linear":
        facts: dict[str, object] = {
            "family": "linear",
            "classes": [],
            "dispersion": parcel.facts.get("noise_variance"),
        }
        if "freedom" in parcel.facts:
            facts["degrees_of_freedom"] = parcel.facts["freedom"]
        posterior = regression.unpack_posterior(parcel | Parcel(facts))
        return replace(posterior, extent=_extent(posterior))
    family = "logistic" if parcel.names("classes") else "poisson"
    if "metric" in parcel.arrays:
        root, width = Gaussian.unpack(parcel).root, len(parcel.array("centre", (None,))) + 1
        prior = prior_precision(parcel.array("metric", root.shape), width)
        if (unbounded := unbounded_directions(root, prior)) is not None:
            parcel |= Parcel(arrays={"unbounded": unbounded})
    return regression.unpack_posterior(parcel | Parcel({"family": family, "dispersion": 1.0}))


def _extent(posterior: regression.RegressionPosterior) -> Extent | None:
    """Under unknown noise there was no prior, so the precision holds the rows' cross-products."""
    design, (noise, degrees) = posterior.coefficients.design, posterior.dispersion
    if not 0 < degrees < np.inf:
        return None
    rows, width = degrees + len(design.terms), design.layout.width
    mean, covariance = np.zeros(width), np.zeros((width, width))
    mean[design.kept] = design.centre
    scatter = posterior.coefficients.belief.precision[1:, 1:] * noise
    covariance[np.ix_(design.kept, design.kept)] = scatter / rows
    numeric = design.layout.numeric
    return Extent(design.layout, rows, mean[numeric], covariance[np.ix_(numeric, numeric)])


def with_root(parcel: Parcel) -> Parcel:
    """With a Gaussian's root beside its covariance, which rounding may have left indefinite."""
    mean = parcel.array("mean", (None,))
    covariance = unfold(parcel.array("covariance", (folded_size(len(mean)),)), len(mean))
    values, vectors, sd = _correlation_axes(covariance)
    root = sd[:, None] * vectors * np.sqrt(values.clip(1e-17))
    return parcel | Gaussian.from_root(mean, root).pack()


def upgraded_record(model: str, header: str, values: np.ndarray) -> np.ndarray:
    """Under the same header. A user's own model has headers of its own, and keeps its values."""
    if model == "discrete" and header:
        return to_record(DoubleDouble.of(values))
    try:
        if model == "linear":
            return to_record(_moments(Layout.from_json(json.loads(header)), values).addend())
        return _generalised_record(header, values) if model in ("logistic", "poisson") else values
    except (ValueError, IndexError):
        return values


def _generalised_record(header: str, values: np.ndarray) -> np.ndarray:
    parsed = parse_header(header)
    moments, terms = _moments(parsed.layout, values), len(parsed.layout.terms)
    ends = np.cumsum([3 + terms + folded_size(terms + 1), terms, terms, 1, parsed.size])
    _, nonzero, logs, chi_square, shift, precision = np.split(values, ends)
    # These sums have the geometric mean of the nonzero sizes as their Lehmer mean.
    sums = nonzero * np.exp(POWERS[:, None] * logs / np.maximum(nonzero, 1e-100))
    centred = Quadratic(DoubleDouble.of(unfold(precision, parsed.size)), DoubleDouble.of(shift))
    expansion = centred.translated(values[2 : 2 + terms] * parsed.layout.numeric)
    return to_record(
        parsed.addend(describe(moments, sums), chi_square[0], expansion, Constants()).values
    )


def _moments(layout: Layout, values: np.ndarray) -> Moments:
    """Rounding error is taken out of the scatter, so that collinear columns stay collinear."""
    width = len(layout.terms) + 1
    variances, vectors, sd = _correlation_axes(unfold(values[2 + width :], width))
    factor = np.zeros((1 + width, 1 + width))
    factor[1:, 1:] = np.sqrt(variances * (variances > _ROUNDING))[:, None] * vectors.T * sd
    products = CrossProducts.from_factor(values[1], values[2 : 2 + width], factor)
    return Moments(layout, int(values[0]), products)


def _correlation_axes(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of its correlations, and the roots of its diagonal."""
    sd = np.sqrt(np.abs(matrix.diagonal()))
    scale = np.where(sd > 0, sd, 1)
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    return values.clip(0), vectors, sd
