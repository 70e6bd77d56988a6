"""A site's log-odds under the fit of the other sites, worked out at that site alone.

At the mode the other sites' score is minus this site's, and their information is the total less
this site's. One Newton step then gives their fit (one-step deletion), and nothing leaves the site.
"""

from __future__ import annotations

import numpy as np

from peer.data.rows import Rows
from peer.models.design import blocks, offsets_of, weights_of
from peer.models.regression import RegressionPosterior
from peer.models.site_effects.posterior import with_intercepts

# A direction in which the other sites hold less of the information than this is not theirs to fit.
_LEAST_SHARE = 1e-3


def log_odds(posterior: RegressionPosterior, rows: Rows, sites: int) -> np.ndarray:
    """Shape (2, rows): with this site's own intercept, and as a new site to the others' fit."""
    design, belief = posterior.coefficients.design, posterior.coefficients.belief
    own = belief.mean.copy()
    by_site = with_intercepts(posterior)
    deviation = by_site.deviation[0] if by_site and by_site.deviation is not None else 0.0
    own[0] += deviation
    score, information = np.zeros(len(own)), np.zeros((len(own),) * 2)
    for block in blocks(len(rows), len(own)):
        matrix, weights = design.matrix(some := rows[block]), weights_of(some)
        assert some.target is not None
        risk = posterior.likelihood.mean((matrix @ own + offsets_of(some))[None])[0]
        score += ((posterior.likelihood.response(some.target)[0] - risk) * weights) @ matrix
        information += (matrix.T * risk * (1 - risk) * weights) @ matrix
    is_fixed = by_site is not None and by_site.site_effects == "fixed"
    if by_site:
        # The site's own intercept is profiled out.
        prior = 1e-18 if is_fixed else max(by_site.site_sd, 1e-9) ** -2
        information -= np.outer(information[0], information[0]) / (information[0, 0] + prior)
    taken, axes = np.linalg.eigh(belief.root.T @ information @ belief.root)
    shared, axes = 1 - taken > _LEAST_SHARE, belief.root @ axes
    others = belief.mean - axes[:, shared] @ (score @ axes[:, shared] / (1 - taken[shared]))
    # What only this site has, such as a level of its own, has no effect in the others' fit.
    others -= axes[:, ~shared] @ np.linalg.lstsq(axes[1:, ~shared], others[1:])[0]
    others[0] -= deviation / max(sites - 1, 1) if is_fixed else 0
    both = np.stack([own, others])
    found = [both @ design.matrix(rows[block]).T for block in blocks(len(rows), len(own))]
    return np.asarray(np.hstack(found) + offsets_of(rows))
