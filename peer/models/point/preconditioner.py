"""Whitened coordinates and a stable step size, from the sites' means and covariances."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from peer.beliefs.gaussian import fold, folded_size, unfold
from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.models.design import Design, blocks
from peer.models.likelihoods.logistic import Logistic
from peer.models.likelihoods.normal import Normal
from peer.models.point.linear import point_likelihood

# A direction with less than this share of the variance is collinear, and is not stretched.
_FLAT = 1e-10


@dataclass(frozen=True)
class RegressionForm:
    """Least squares, or logistic regression over `classes`, of which the first is the reference."""

    design: Design  # uncentred
    classes: tuple[str, ...]
    intercept: bool
    standardise: bool
    batch: int

    @property
    def likelihood(self) -> Logistic | Normal:
        return point_likelihood(self.classes)

    @property
    def equations(self) -> int:
        return self.likelihood.equations

    @property
    def width(self) -> int:
        return len(self.design.kept) + self.intercept

    def moments(self, rows: Rows) -> np.ndarray:
        """The count, the target's mean and variance, and the terms' means and covariance.

        It has no product of a term with the target, so it does not reveal the site's own fit.
        """
        size = len(self.design.kept)
        if not len(rows):
            return np.zeros(3 + size + folded_size(size))
        target = rows.target if isinstance(rows.target, np.ndarray) else np.zeros(1)
        # Measured from one of the rows, a constant column has exactly no variance.
        shifted = replace(self.design, centre=self.design.matrix(rows[:1])[0, 1:])
        parts = (shifted.matrix(rows[block]) for block in blocks(len(rows), size))
        moments = np.sum([part.T @ part for part in parts], axis=0) / len(rows)
        offset = moments[0, 1:]
        covariance = moments[1:, 1:] - np.outer(offset, offset)
        head = [len(rows), target.mean(), target.var()]
        return np.concatenate([head, shifted.centre + offset, fold(covariance)])


@dataclass(frozen=True)
class Preconditioner:
    """Weights z stand for the coefficients `transform @ z` of the centred `design`."""

    design: Design
    transform: np.ndarray  # (1 + terms, width)
    mean_rows: float
    target_mean: float
    target_sd: float
    curvature: float  # the largest Lipschitz constant of a site's gradient, plus batch noise
    unseen: tuple[str, ...]  # the terms of levels that no site has a row of

    @classmethod
    def of(cls, form: RegressionForm, site_moments: np.ndarray) -> Preconditioner:
        size, counts = len(form.design.kept), site_moments[:, 0]
        shares = counts / max(counts.sum(), 1)
        means, covariances = (
            site_moments[:, 3 : 3 + size],
            unfold(site_moments[:, 3 + size :], size),
        )
        centre = np.zeros(size)
        if form.standardise and form.intercept:
            origin = means[counts.argmax()]
            centre = origin + shares @ (means - origin)
        offsets = np.column_stack([np.ones(len(counts)), means - centre])
        moments = offsets[:, :, None] * offsets[:, None, :]
        moments[:, 1:, 1:] += covariances
        transform = np.eye(1 + size)
        if form.standardise:
            transform[1:, 1:] = _whitening(np.tensordot(shares, moments, 1)[1:, 1:])
        transform = transform[:, 0 if form.intercept else 1 :]

        mean_rows = max(counts.mean(), 1e-9)
        values = np.linalg.eigvalsh(transform.T @ moments @ transform)
        # The mean-square stability bound of LMS on Gaussian rows. A full batch adds no noise.
        scatter = (values.sum(axis=1) + values[:, -1]) * (counts > form.batch) / form.batch
        curvature = form.likelihood.curvature_bound * float(
            ((values[:, -1] + scatter) * counts / mean_rows).max()
        )
        target_mean = float(shares @ site_moments[:, 1])
        variance = float(shares @ (site_moments[:, 2] + (site_moments[:, 1] - target_mean) ** 2))
        sd = variance**0.5 if variance > 0 else 1.0
        design = replace(form.design, centre=centre)
        unseen = _unseen(design, counts @ means, counts.sum())
        return cls(design, transform, mean_rows, target_mean, sd, curvature or 1.0, unseen)

    def check(self, step: float | None) -> None:
        if step is not None and step * self.curvature >= 2:
            raise BaygoError(
                f"a step of {step:g} is unstable on this data: it must be below "
                f"{2 / self.curvature:.3g}. Without --step, one is chosen"
            )


def _unseen(design: Design, totals: np.ndarray, rows: float) -> tuple[str, ...]:
    """`totals` are the sums of the kept terms. A reference level has the rows that are left."""
    counts = dict(zip((design.layout.terms[at] for at in design.kept), totals, strict=True))
    unseen: list[str] = []
    for name, levels in design.layout.features:
        terms = [f"{name}={level}" for level in levels or ()]
        rest = rows - sum(counts.get(term, 0) for term in terms)
        unseen += [term for term in terms if counts.get(term, rest) < 0.5]
    return tuple(unseen)


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """ZCA whitening of the standardised terms: an invertible W with cov(terms @ W) = I."""
    variances = covariance.diagonal()
    sd = np.sqrt(np.where(variances > 0, variances, 1))
    values, vectors = np.linalg.eigh(covariance / sd / sd[:, None])
    stretch = np.where(values > _FLAT, values, 1) ** -0.5
    return np.asarray((vectors * stretch) @ vectors.T / sd[:, None])
