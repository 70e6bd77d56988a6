"""Algorithm 1 of the BayGO paper and its three baselines, with the paper's defaults."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from peer.algorithms.algorithm import Algorithm, Following
from peer.algorithms.pooling import (
    Batched,
    Conjugate,
    LocalBaseline,
    PaperPooling,
    UniformPooling,
    UpdatingModel,
)
from peer.algorithms.rule import Rule
from peer.data.rows import Site, concatenate
from peer.membership.members import Roster
from peer.membership.network import Network
from peer.models.model import Minibatches, Model
from peer.models.neural.model import Neural

if TYPE_CHECKING:
    from peer.study.study import Study

_ROUNDS = 100
_NEURAL_RATE, _NEURAL_BATCH, _NEURAL_PRIOR_VARIANCE, _NEURAL_ROUNDS = 0.001, 1024, 1.0, 15
_CENTRE = "centre"


class Uniform(Algorithm, Minibatches):
    title, harmless = "The paper's algorithms (baygo-paper, uniform, alone, centralised)", True
    models = "a linear, discrete or neural model"

    round_share: float = Field(
        1.0, gt=0, le=1, description="The share of a site's rows that a neural round draws."
    )

    def takes(self, model: Model) -> bool:
        return isinstance(model, Conjugate | Neural)

    def default_rounds(self, study: Study, sites: Mapping[str, Site]) -> int:
        return _NEURAL_ROUNDS if isinstance(study.model, Neural) else _ROUNDS

    def rule(self, study: Study, site: Site, roster: Roster) -> Rule:
        return UniformPooling(self._local_update(study, site), roster)

    def _local_update(self, study: Study, site: Site) -> UpdatingModel[Any]:
        if isinstance(model := study.model, Conjugate):
            updates = model.conjugate_model(study.schema)
            return Batched(updates, site.rows, self.batch, study.seed, site.id)
        assert isinstance(model, Neural)
        from peer.models.neural.variational import Variational, VariationalOptions

        options = VariationalOptions(
            rate=model.learning_rate or _NEURAL_RATE,
            batch=self.batch or _NEURAL_BATCH,
            prior_variance=model.prior_variance or _NEURAL_PRIOR_VARIANCE,
            share=self.round_share,
            steps=model.local_steps,
            noise=model.noise,
        )
        architecture = model.architecture(study.schema, study.seed)
        return Variational(architecture, options, site.rows, site.id)


class BaygoPaper(Uniform, Following):
    title, harmless = Uniform.title, True
    why_missing = "The paper's rule can pass a neighbour over for good."

    delta: float = Field(0.5, gt=0, lt=1, description="baygo-paper: an agent's weight on itself.")

    def rule(self, study: Study, site: Site, roster: Roster) -> Rule:
        return PaperPooling(self._local_update(study, site), roster, self.delta)


class Alone(Uniform):
    why_missing = "Going alone shares nothing, so it is never complete."

    def rule(self, study: Study, site: Site, roster: Roster) -> Rule:
        return LocalBaseline(self._local_update(study, site), roster)


class Centralised(Uniform):
    """One agent with all the rows."""

    def holders(self, sites: Mapping[str, Site]) -> Mapping[str, Site]:
        parts = list(sites.values())
        left_out = dict(sum((Counter(site.left_out) for site in parts), Counter[str]()))
        rows = concatenate([site.rows for site in parts])
        return {_CENTRE: Site(_CENTRE, rows, parts[0].source, left_out)}

    def on(
        self, network: Network, ids: Sequence[str], seed: int, site_column: str | None
    ) -> tuple[Self, Network]:
        network.linked(seed, ids)  # a wrong graph is refused all the same
        return self, network.with_members({}).linked(seed, [_CENTRE], {_CENTRE: ()})
