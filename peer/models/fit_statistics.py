"""How well a regression fits its rows: all that AIC and a test of nested models need."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from peer.beliefs.parcel import Parcel


@dataclass(frozen=True)
class FitStatistics:
    rows: int
    parameters: int  # without the dispersion, as statsmodels counts them
    deviance: float  # at a dispersion of 1
    # The sum of the responses. With `rows`, it shows whether two fits are of the same rows.
    outcome: float
    # With its constants. None under a quasi-likelihood, or if the totals lack those.
    log_likelihood: float | None = None

    @property
    def aic(self) -> float | None:
        return None if self.log_likelihood is None else 2 * (self.parameters - self.log_likelihood)

    def pack(self) -> Parcel:
        facts = {name: value for name, value in asdict(self).items() if value is not None}
        return Parcel(facts).under("statistics")

    @classmethod
    def unpack(cls, parcel: Parcel) -> FitStatistics | None:
        if not (part := parcel.part("statistics")).facts:
            return None
        counts = part.fact("rows", int), part.fact("parameters", int)
        value = part.fact("log_likelihood", float) if "log_likelihood" in part.facts else None
        return cls(*counts, part.fact("deviance", float), part.fact("outcome", float), value)
