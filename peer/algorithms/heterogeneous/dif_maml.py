"""Dif-MAML (Kayaalp, Vlaski and Sayed, 2022): diffusion on the cost of meta-learning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import Field

from peer.algorithms.heterogeneous.combination import Weighted
from peer.algorithms.heterogeneous.diffusion import NeuralDiffusionRule
from peer.algorithms.heterogeneous.gradient import GradientSteps
from peer.algorithms.rule import Rule
from peer.data.columns import Columns
from peer.data.rows import Labels, Rows, Site
from peer.data.schema import Schema
from peer.data.values import key
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.design import feature_of
from peer.models.model import Model
from peer.models.neural.model import Neural
from peer.models.point.episodes import Episodes

if TYPE_CHECKING:
    from peer.study.study import Study

_RATE, _ROUNDS = 0.003, 1000
# New classes are learned from nothing, and their loss levels off, so a long step is safe.
_INNER_STEP_WAYS = 0.4


class DifMaml(GradientSteps, Weighted):
    title = "Dif-MAML"
    models = "mlp or a torch module of your own"
    common = ("step", "cooling", "ways", "inner_step", "inner_steps")

    task: str | None = Field(None, description="The column that says which task a row belongs to.")
    ways: int | None = Field(
        None, ge=2, le=1000, description="Make each task from this many random classes."
    )
    shots: int = Field(
        5, ge=1, description="Examples to adapt to, of a task or of each of its classes."
    )
    queries: int | None = Field(
        None, ge=1, description="Examples that judge an adaptation. Default: --shots."
    )
    tasks: int = Field(4, ge=1, le=10_000, description="Tasks that an agent draws a round.")
    inner_step: float | None = Field(
        None,
        gt=0,
        lt=1e50,
        description="The step of an adaptation. Default: from the module, or 0.4 with --ways.",
    )
    inner_steps: int = Field(1, ge=1, le=100, description="Steps in an adaptation.")
    first_order: bool = Field(False, description="Leave out second derivatives.")

    def columns(self, asked: Columns) -> Columns:
        if asked.features is None or not self.task or any(map(self._is_task, asked.features)):
            return asked
        return replace(asked, features=(*asked.features, self.task))

    def model_for(self, model: Model, keys: Mapping[str, Any]) -> Model:
        """A regression is the module with no hidden layer."""
        return Neural.of(keys, name="mlp", hidden=()).loaded() if model.is_smooth else model

    def takes(self, model: Model) -> bool:
        return isinstance(model, Neural)

    def modules(self, model: Model) -> set[str]:
        return super().modules(model) or {"mlp"}

    def schema_for(self, model: Model, schema: Schema, batches: Sequence[Rows]) -> Schema:
        # With random classes their own names play no part, so no site need know another's.
        ways = tuple(f"way {n + 1}" for n in range(self.ways or 0))
        levels = {name: each for name, each in schema.levels.items() if not self._is_task(name)}
        schema = schema.knowing(levels=levels, classes=ways or schema.classes)
        return model.schema_for(schema, batches)

    def test_rows(self, rows: Rows | None, asked: bool) -> Rows | None:
        if self.ways and asked:
            raise BaygoError("with --ways there are no classes to --test on until `baygo adapt`")
        return None if self.ways else rows

    def prepared(self, study: Study, site: Site) -> Site:
        if self.ways and not isinstance(site.rows.target, Labels):
            raise BaygoError(f"--ways needs classes: name {study.schema.target} in --categorical")
        rows = replace(site.rows, target=None) if self.ways else site.rows
        study.model.check(self._inputs(study), rows)
        return site

    def default_rounds(self, study: Study, sites: Mapping[str, Site]) -> int:
        episodes = (self._episodes(study, site.rows) for site in sites.values())
        if len(sites) == len(self.links) and not any(each.rows for each in episodes):
            what = f"{self.ways} classes in one task, each" if self.ways else "a task"
            raise BaygoError(
                f"no site has {what} with {self.shots} rows to adapt to (--shots) and "
                f"{self.queries or self.shots} more to judge by (--queries)"
            )
        return _ROUNDS

    def specification(self, study: Study) -> dict[str, Any]:
        module = study.model.specification(self._inputs(study), study.seed)
        return super().specification(study) | module

    def rule(self, study: Study, site: Site, roster: Roster) -> Rule:
        from peer.models.neural.point.descent import DescentOptions, MetaCost, MetaDescent
        from peer.models.neural.point.maml import Adaptation, natural_step

        model = study.model
        assert isinstance(model, Neural)
        architecture = model.architecture(self._inputs(study), study.seed)
        step = self.inner_step or (_INNER_STEP_WAYS if self.ways else natural_step(architecture))
        adaptation = Adaptation(step, self.inner_steps)
        cost = MetaCost(self._episodes(study, site.rows), adaptation, not self.first_order)
        steps = 1 if model.local_steps is None else model.local_steps
        options = DescentOptions(self.step or model.learning_rate or _RATE, steps, self.tasks)
        descent = MetaDescent(architecture, site.rows, options, site.id, cost)
        left_out = {"too few in a task or class": len(site.rows) - descent.rows}
        schedule = self.schedule(study, left_out)
        return NeuralDiffusionRule(descent, roster, schedule, self.weighting(site.id))

    def _is_task(self, column: str) -> bool:
        return self.task is not None and key(column) == key(self.task)

    def _inputs(self, study: Study) -> Schema:
        """Without the task's column, which a new task would have no use for."""
        features = study.schema.features or ()
        return study.schema.of_features([name for name in features if not self._is_task(name)])

    def _episodes(self, study: Study, rows: Rows) -> Episodes:
        task = None
        if self.task and not self._is_task(study.schema.site or ""):
            try:
                task = feature_of(rows, self.task.strip())
            except KeyError:
                raise BaygoError(
                    f"the task's column, {self.task}, was not read: name the others in --features"
                ) from None
        assert rows.target is not None
        return Episodes(task, rows.target, self.ways, self.shots, self.queries or self.shots)
