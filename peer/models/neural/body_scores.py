"""The scores of an adopted model that has no last layer to fit, as one total over the sites.

Those from training will not do: each is of the site's own model, which leans to its own rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models.neural.validation import ScoreSums
from peer.totals.double_double import DoubleDouble


@dataclass(frozen=True)
class BodyScores:
    """A `Computation`."""

    own: Callable[[], ScoreSums]

    def length(self, state: Parcel) -> int:
        return len(ScoreSums())

    def addend(self, state: Parcel) -> DoubleDouble:
        return DoubleDouble.of(np.array(self.own(), float))

    def advance(self, state: Parcel, total: DoubleDouble) -> Parcel:
        return Parcel({"final": True}) | ScoreSums(*total.high.tolist()).pack()

    def check(self, state: Parcel) -> None:
        if state.facts.get("final") is not True:
            raise InvalidParcel("a model's scores take one stage")
        ScoreSums.unpack(state)
