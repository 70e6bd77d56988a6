"""Natural cubic splines, in the basis of R's `ns`. Knots run from one boundary to the other."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def quantile_knots(values: np.ndarray, degrees_of_freedom: int) -> tuple[float, ...]:
    return tuple(np.quantile(values, np.linspace(0, 1, degrees_of_freedom + 1)).tolist())


def natural_basis(values: np.ndarray, knots: Sequence[float]) -> np.ndarray:
    """Shape (knots - 1, rows): cubic B-splines, combined so as to be straight beyond the ends."""
    from scipy.interpolate import BSpline

    low, high = knots[0], knots[-1]
    padded = np.array([low] * 3 + list(knots) + [high] * 3)
    without_intercept = np.eye(len(knots) + 2)[:, 1:]
    curvature = BSpline(padded, without_intercept, 3)([low, high], nu=2)
    straight = np.linalg.qr(curvature.T, mode="complete").Q[:, 2:]
    spline = BSpline(padded, without_intercept @ straight, 3)
    inside = values.clip(low, high)
    basis = np.ascontiguousarray(spline(inside).T)
    beyond = np.flatnonzero(np.abs(values - inside) > 0)
    basis[:, beyond] += spline(inside[beyond], nu=1).T * (values - inside)[beyond]
    return basis
