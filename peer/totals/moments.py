"""Means and variances of separate columns over all sites, for models that need no covariances."""

from __future__ import annotations

import numpy as np

from peer.totals.cross_products import CrossProducts


def pooled_moments(
    counts: np.ndarray, means: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From each site's count, means and variances, one site a row. Zeros without any rows."""
    if not counts.any():
        return np.zeros(means.shape[1]), np.zeros(means.shape[1])
    scatters = (counts[:, None] * variances)[..., None, None]
    sites = CrossProducts.from_moments(counts[:, None], means[..., None], scatters)
    total = CrossProducts(sites.matrix.sum())
    return total.mean[:, 0], total.scatter[:, 0, 0] * total.varies[:, 0] / total.weight


def central_moments(
    weight: float, sums: np.ndarray, squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From sums that were added in float64, where under 1e-14 of a mean square is rounding."""
    mean, square = sums / (weight or 1), squares / (weight or 1)
    return mean, np.where(square - mean**2 > 1e-14 * square, square - mean**2, 0)
