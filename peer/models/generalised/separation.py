"""Separation: directions in which the likelihood rises for ever, and only the prior bounds a fit.

Along one, the log-likelihood is about -A exp(-t). At the mode its slope balances the prior's, so
its curvature is t times the prior's, where t is log-odds of some tens at most. In a direction that
the rows do bound, the curvature is thousands of times the prior's. Neither depends on units.
"""

from __future__ import annotations

import numpy as np

from peer.models.coefficients import Coefficients

# In an unbounded direction the prior has more than this share of the posterior's precision.
_PRIOR_SHARE = 0.01


def unbounded_directions(root: np.ndarray, prior: np.ndarray) -> np.ndarray | None:
    """Orthonormal columns U: `root` @ U is the root of the covariance that the prior bounds."""
    shares = root.T @ prior @ root
    if not shares.trace() > _PRIOR_SHARE:
        return None
    values, vectors = np.linalg.eigh(shares)
    return vectors[:, values > _PRIOR_SHARE] if values[-1] > _PRIOR_SHARE else None


def is_complete(mode: np.ndarray, precision: np.ndarray, prior: np.ndarray, width: int) -> bool:
    """Whether no row's outcome is in doubt, but for those that the prior holds at the boundary.

    The intercepts' information, the sum of p (1 - p), counts such rows. The prior holds fewer than
    its own quadratic form at the mode.
    """
    in_doubt = np.linalg.eigvalsh(precision[::width, ::width])[0]
    return bool(in_doubt < max(1, mode @ prior @ mode))


def separation_notes(
    coefficients: Coefficients, unbounded: np.ndarray, complete: bool, scale: np.ndarray
) -> tuple[str, ...]:
    """Names the terms that owe most of their variance to the unbounded directions."""
    design, belief, shape = coefficients.design, coefficients.belief, (-1, len(scale))
    loose = (((belief.root @ unbounded) ** 2).sum(axis=1) > belief.variances / 2).reshape(shape)
    loose, sizes = loose[:, 1:], np.abs(belief.mean.reshape(shape) * scale)[:, 1:]
    # Under complete separation no term is well bounded, and the steepest are the cause.
    if complete:
        loose &= sizes >= sizes.max(axis=1, keepdims=True, initial=0) / 4
    named = loose.any(axis=0)
    causes, start = [], 0
    for product, width in zip(design.layout.products, design.layout.widths, strict=True):
        name = ":".join(factor.name for factor in product)
        own = (design.kept >= start) & (design.kept < (start := start + width))
        # When the reference level is the separated one, all the others are unbounded.
        whole = own.sum() > 1 and named[own].all()
        causes += [name] if whole else [design.layout.terms[at] for at in design.kept[own & named]]
    return tuple(
        f"{cause} separates the target: its estimate is bounded only by the prior, and should not "
        "be read as an effect"
        for cause in causes
    )
