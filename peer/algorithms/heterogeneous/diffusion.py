"""One model for all sites (Chen and Sayed, 2012). With the MAML cost this is Dif-MAML."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from peer.algorithms.heterogeneous.adapt_combine import AdaptThenCombine, NeighbourState, weights_of
from peer.algorithms.heterogeneous.combination import Weighted
from peer.algorithms.heterogeneous.gradient import RegressionSteps
from peer.algorithms.heterogeneous.mixing import mixed
from peer.algorithms.heterogeneous.schedule import LearningRateSchedule
from peer.algorithms.rule import Publication, Round, Rule
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Site
from peer.errors import BaygoError
from peer.graph.weights import Weighting
from peer.membership.members import Roster
from peer.models.model import Model
from peer.models.neural.model import Neural
from peer.models.point.descent import Descent

if TYPE_CHECKING:
    from peer.models.neural.point.descent import NeuralDescent
    from peer.study.study import Study

_NEURAL_RATE, _NEURAL_BATCH, _NEURAL_STEPS, _NEURAL_ROUNDS = 0.003, 64, 20, 100


class DiffusionRule(AdaptThenCombine[Descent]):
    def __init__(
        self, descent: Descent, roster: Roster, schedule: LearningRateSchedule, by: Weighting
    ) -> None:
        super().__init__(descent, roster, schedule)
        self._weighting = by

    def _mix(self, round: Round, heard: Mapping[str, NeighbourState]) -> np.ndarray:
        return mixed(self._adapted, weights_of(heard), self._row(heard))

    def _row(self, heard: Mapping[str, NeighbourState]) -> Mapping[str, float]:
        return self._weighting(self._degree, {name: each.degree for name, each in heard.items()})


class NeuralDiffusionRule(DiffusionRule):
    """Averages the size of the gradients too: see `NeuralDescent`."""

    _descent: NeuralDescent

    def publish(self) -> Publication:
        square = Parcel({"square": self._descent.network_square})
        return Publication(super().publish().summary | square)

    def read(self, neighbour: str, parcel: Parcel) -> NeighbourState:
        if parcel.fact("square", float) < 0:
            raise InvalidParcel("a mean square is negative")
        return super().read(neighbour, parcel)

    def _mix(self, round: Round, heard: Mapping[str, NeighbourState]) -> np.ndarray:
        squares = {name: np.array(each.parcel.facts["square"]) for name, each in heard.items()}
        own = np.array(self._descent.network_square)
        self._descent.network_square = float(mixed(own, squares, self._row(heard)))
        return super()._mix(round, heard)


class Diffusion(RegressionSteps, Weighted):
    models = "a linear or logistic model, or a neural one"

    def takes(self, model: Model) -> bool:
        return isinstance(model, Neural) or super().takes(model)

    def default_rounds(self, study: Study, sites: Mapping[str, Site]) -> int:
        if not isinstance(study.model, Neural):
            return super().default_rounds(study, sites)
        if not self.intercept:
            raise BaygoError("--no-intercept is for linear and logistic models")
        return _NEURAL_ROUNDS

    def specification(self, study: Study) -> dict[str, Any]:
        own = super().specification(study)
        if isinstance(study.model, Neural):
            del own["batch"]  # sites may size their batches to their memory
            own |= study.model.specification(study.schema, study.seed)
        return own

    def rule(self, study: Study, site: Site, roster: Roster) -> Rule:
        schedule, weighting = self.schedule(study), self.weighting(site.id)
        if isinstance(model := study.model, Neural):
            from peer.models.neural.point.descent import DescentOptions, NeuralDescent

            steps = _NEURAL_STEPS if model.local_steps is None else model.local_steps
            rate = self.step or model.learning_rate or _NEURAL_RATE
            options = DescentOptions(rate, steps, self.batch or _NEURAL_BATCH)
            architecture = model.architecture(study.schema, study.seed)
            descent = NeuralDescent(architecture, site.rows, options, site.id)
            return NeuralDiffusionRule(descent, roster, schedule, weighting)
        return DiffusionRule(self.descent(study, site), roster, schedule, weighting)
