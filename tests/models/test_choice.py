"""The default model follows how the target behaves, not how it is coded."""

import numpy as np
import pytest

from peer.data.rows import Rows
from peer.models.choice import choose_model

TARGETS = {
    "rare counts": ("poisson", lambda r, n: r.poisson(0.3, n)),
    "counts": ("poisson", lambda r, n: r.poisson(np.exp(0.5 + 0.3 * r.normal(size=n)))),
    "overdispersed": ("poisson", lambda r, n: r.poisson(r.gamma(0.5, 5, n))),
    "extra zeros": ("poisson", lambda r, n: r.poisson(2, n) * (r.random(n) < 0.6)),
    "bell rating": ("linear", lambda r, n: r.binomial(5, 0.5, n)),
    "flat rating": ("linear", lambda r, n: r.integers(0, 11, n)),
    "low rating": ("linear", lambda r, n: r.choice(6, n, p=[0.4, 0.25, 0.15, 0.1, 0.06, 0.04])),
    "high rating": ("linear", lambda r, n: r.choice(6, n, p=[0.15, 0.05, 0.05, 0.1, 0.25, 0.4])),
    "two values": ("logistic", lambda r, n: r.choice([0, 5], n)),
}


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("sites", [1, 3, 60])
def test_the_choice_holds_for_any_number_of_sites_and_any_start_of_a_scale(kind, sites):
    expected, draw = TARGETS[kind]
    values = draw(np.random.default_rng(0), 900).astype(float)
    for shift in (0,) if expected == "poisson" else (0, 3):
        parts = [Rows({}, part + shift) for part in np.split(values, sites)]
        assert choose_model(parts)[0] == expected
