"""One model for all sites (Chen and Sayed, 2012). With the MAML cost this is Dif-MAML."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from peer.algorithms.heterogeneous.adapt_combine import AdaptThenCombine, NeighbourState, weights_of
from peer.algorithms.heterogeneous.mixing import mixed
from peer.algorithms.heterogeneous.schedule import LearningRateSchedule
from peer.algorithms.rule import Roster, Round
from peer.graph.weights import Weighting
from peer.models.point.descent import Descent


class Diffusion(AdaptThenCombine[Descent]):
    def __init__(
        self, descent: Descent, roster: Roster, schedule: LearningRateSchedule, by: Weighting
    ) -> None:
        super().__init__(descent, roster, schedule)
        self._weighting = by

    def _mix(self, round: Round, heard: Mapping[str, NeighbourState]) -> np.ndarray:
        row = self._weighting(self._degree, {name: each.degree for name, each in heard.items()})
        return mixed(self._adapted, weights_of(heard), row)
