"""Predictions for rows of several sites, each with its own intercept."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.data.rows import Rows
from peer.models.posterior import Estimate, Posterior, Prediction, arrays_of

# Each site's posterior, which is read only if it is needed.
SitePosteriors = Mapping[str, Callable[[], Posterior]]
# The role of the column that holds each row's position among those sites, or -1.
SITE = "site"


@dataclass(frozen=True)
class BySite:
    """`new` predicts the rows of any other site."""

    new: Posterior
    sites: SitePosteriors

    def estimates(self) -> Mapping[str, Estimate]:
        return self.new.estimates()

    def pack(self) -> Parcel:
        return self.new.pack()

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        whole, positions = self.new.predict(rows, level), np.asarray(rows.roles[SITE])
        loaders = list(self.sites.values())
        for position in np.unique(positions[positions >= 0]):
            own = positions == position
            part = loaders[position]().predict(rows[own], level)
            for name, into in arrays_of(whole).items():
                into[own] = getattr(part, name)
        return whole
