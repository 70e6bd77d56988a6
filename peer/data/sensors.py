"""The demo's data: the power that pumps draw, at stations that each see narrow conditions."""

from __future__ import annotations

import numpy as np

from peer.data.rows import Rows
from peer.seeds import generator

TARGET = "power_kw"
TRUTH = {"intercept": 12.0, "temperature_c": -0.15, "flow_l_per_s": 0.4, "pressure_bar": 2.5}
# The standard deviation of the noise on the target, in kW.
NOISE = 1.5
SITES = 12

_RANGES = {"temperature_c": (0.0, 35.0), "flow_l_per_s": (10.0, 60.0), "pressure_bar": (2.0, 8.0)}
# A station's conditions vary by this fraction of the range across stations.
_SPREAD = 0.02
_SIZES = (200, 8, 45, 14, 110, 10, 28, 70, 12, 20, 150, 35)
_FEED_ROWS = 10


def sensor_rows(seed: int, site: int, batch: int = 0, count: int | None = None) -> Rows:
    """Batch 0 is what site number `site` starts with; later ones are its endless feed."""
    if count is None:
        count = _FEED_ROWS if batch else _SIZES[site % len(_SIZES)]
    random = generator(seed, "sensors", site, batch)
    features = {}
    power = TRUTH["intercept"] + random.normal(0.0, NOISE, count)
    for name, (low, high) in _RANGES.items():
        usual = generator(seed, "sensors", site, name).uniform(low, high)
        features[name] = random.normal(usual, _SPREAD * (high - low), count)
        power += TRUTH[name] * features[name]
    return Rows(features, np.asarray(power))
