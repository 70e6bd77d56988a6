"""Natural cubic splines, in the basis of R's `ns`. Knots run from one boundary to the other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from peer.data.rows import Rows

if TYPE_CHECKING:
    from scipy.interpolate import BSpline

# By the name of the spline.
Knots = Mapping[str, Sequence[float]]
# In sds from the mean. Uniform values end at 1.73, and 87% of normal ones lie within it.
_REACH = 1.5


def quantile_knots(values: np.ndarray, degrees_of_freedom: int) -> tuple[float, ...]:
    return tuple(np.quantile(values, np.linspace(0, 1, degrees_of_freedom + 1)).tolist())


def spread_knots(mean: float, sd: float, degrees_of_freedom: int) -> tuple[float, ...]:
    """Evenly spaced, and rounded to two digits of their spacing. None is a row's own value."""
    sd = max(sd, 1e-6 * abs(mean)) or 1.0
    knots = mean + sd * np.linspace(-_REACH, _REACH, degrees_of_freedom + 1)
    digits = 1 - int(np.floor(np.log10(knots[1] - knots[0])))
    return tuple(round(knot, digits) + 0.0 for knot in knots.tolist())


def with_bases(rows: Rows, knots: Knots) -> Rows:
    """For rows that were read before their knots were known, and so hold the arguments."""
    features, spelt = dict(rows.features), {name.casefold(): name for name in rows.features}
    for spline, each in knots.items():
        names = [spelt[f"{spline}[{at}]".casefold()] for at in range(1, len(each))]
        basis = natural_basis(np.asarray(features[names[0]]), each)
        features.update(zip(names, basis, strict=True))
    return replace(rows, features=features)


def natural_spline(knots: Sequence[float]) -> BSpline:
    """Between the ends: cubic B-splines, combined so as to have no curvature at either end."""
    from scipy.interpolate import BSpline

    low, high = knots[0], knots[-1]
    padded = np.array([low] * 3 + list(knots) + [high] * 3)
    without_intercept = np.eye(len(knots) + 2)[:, 1:]
    curvature = BSpline(padded, without_intercept, 3)([low, high], nu=2)
    straight = np.linalg.qr(curvature.T, mode="complete").Q[:, 2:]
    return BSpline(padded, without_intercept @ straight, 3)


def natural_basis(values: np.ndarray, knots: Sequence[float]) -> np.ndarray:
    """Shape (knots - 1, rows). It is straight beyond the ends."""
    spline, inside = natural_spline(knots), values.clip(knots[0], knots[-1])
    basis = np.ascontiguousarray(spline(inside).T)
    beyond = np.flatnonzero(np.abs(values - inside) > 0)
    basis[:, beyond] += spline(inside[beyond], nu=1).T * (values - inside)[beyond]
    return basis
