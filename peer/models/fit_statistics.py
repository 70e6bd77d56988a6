"""What a regression's totals say beside its coefficients: how well it fits, and which rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.models.moments import Moments


@dataclass(frozen=True)
class FitStatistics:
    rows: int
    parameters: int  # without the dispersion, as statsmodels counts them
    deviance: float  # at a dispersion of 1
    outcome: float  # the sum of the responses: of two classes, the events
    # With its constants. None under a quasi-likelihood, or if the totals lack those.
    log_likelihood: float | None
    # Of each of the layout's terms and, last, of a numeric target.
    means: np.ndarray
    sds: np.ndarray

    @classmethod
    def of(
        cls, moments: Moments, parameters: int, deviance: float, outcome: float, value: float | None
    ) -> FitStatistics:
        variances = np.abs(moments.products.scatter.diagonal()) / moments.weight
        sds = np.sqrt(variances * moments.rows / max(moments.rows - 1, 1))
        return cls(moments.rows, parameters, deviance, outcome, value, moments.mean, sds)

    @property
    def aic(self) -> float | None:
        return None if self.log_likelihood is None else 2 * (self.parameters - self.log_likelihood)

    def pack(self) -> Parcel:
        facts = {name: each for name, each in vars(self).items() if isinstance(each, int | float)}
        return Parcel(facts, {"means": self.means, "sds": self.sds}).under("statistics")

    @classmethod
    def unpack(cls, parcel: Parcel, terms: int) -> FitStatistics | None:
        if not (part := parcel.part("statistics")).facts:
            return None
        counts = part.fact("rows", int), part.fact("parameters", int)
        sums = part.fact("deviance", float), part.fact("outcome", float)
        value = part.fact("log_likelihood", float) if "log_likelihood" in part.facts else None
        means, sds = (part.array(name, (terms + 1,)) for name in ("means", "sds"))
        return cls(*counts, *sums, value, means, sds)
