"""The options and checks that the algorithms which take gradient steps have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from peer.algorithms.heterogeneous.combination import OnGraph
from peer.algorithms.heterogeneous.schedule import LearningRateSchedule
from peer.data.rows import Site
from peer.errors import BaygoError
from peer.models.design import Design, Layout
from peer.models.model import Minibatches, Model, Standardising
from peer.models.point.preconditioner import Preconditioner, RegressionForm
from peer.models.point.regression import Regression, Replica

if TYPE_CHECKING:
    from peer.study.study import Study

_TITLE = "Gradient steps (diffusion, multitask, subspace, dif-maml)"
_ROUNDS, _MOST_ROUNDS, _BATCH, _DECAY = 1000, 20_000, 2048, 0.01
# Every agent holds each member's covariance of the terms: 32 MB at the limit.
_MOST_MOMENTS = 4_000_000


class GradientSteps(OnGraph):
    title = _TITLE

    step: float | None = Field(
        None, gt=0, lt=1e50, description="The step size. Default: from the data's curvature."
    )
    cooling: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The share of the step that is left by the last round. "
        "Default: 0.01, or 1 if --step is given.",
    )

    def require(self, model: Model) -> None:
        super().require(model)
        if model.given().keys() & {"noise", "prior_variance"}:
            raise BaygoError(f"{self.name} has no prior, so no --noise or --prior-variance")
        if model.needs_torch and (self.step or 0) > 1:
            raise BaygoError(
                "a torch module's --step is Adam's, and must be at most 1, such as 0.003"
            )

    def schedule(self, study: Study, left_out: Mapping[str, int] = {}) -> LearningRateSchedule:
        assert study.rounds is not None
        decay = self.cooling or (1.0 if self.step else _DECAY)
        return LearningRateSchedule(
            study.rounds, decay, {why: n for why, n in left_out.items() if n}
        )


class RegressionSteps(GradientSteps, Minibatches, Standardising):
    title = _TITLE
    models = "a linear or logistic model"
    common: ClassVar[tuple[str, ...]] = ("step", "cooling", "intercept")

    intercept: bool = Field(True, description="Whether a regression has one.")

    def takes(self, model: Model) -> bool:
        return model.is_smooth

    def prepared(self, study: Study, site: Site) -> Site:
        schema = study.schema
        study.model.check(schema, site.rows)
        if study.model.needs_classes and len(schema.classes or ()) < 2:
            raise BaygoError(
                f"{schema.target} needs two classes or more. A lone agent takes them from "
                "`classes` in its network file"
            )
        schema.check_levels(site.rows)
        return site

    def default_rounds(self, study: Study, sites: Mapping[str, Site]) -> int:
        form, members = self.form(study), len(self.links)
        if not form.width:
            raise BaygoError("without an intercept the model needs a feature")
        if members * form.width**2 / 2 > _MOST_MOMENTS:
            raise BaygoError(
                f"{form.width:,} terms at {members:,} sites are too many: sites times "
                f"terms squared may be at most {2 * _MOST_MOMENTS:,}"
            )
        slowness = self.slowness(study, whole := len(sites) == members)
        if self.step and whole:
            site_moments = [form.moments(site.rows) for site in sites.values()]
            Preconditioner.of(form, np.array(site_moments)).check(self.step)
        return min(_ROUNDS * ceil(max(slowness, 1) / 40), _MOST_ROUNDS)

    def slowness(self, study: Study, whole: bool) -> float:
        """The slowest mode needs rounds in proportion to this. `whole`: all sites are at hand."""
        return 0

    def specification(self, study: Study) -> dict[str, Any]:
        own = {"standardise": self.may_standardise, "batch": self.batch}
        return super().specification(study) | own

    def form(self, study: Study) -> RegressionForm:
        layout = Layout.fixed(study.schema)
        kept = np.flatnonzero(~layout.references | (not self.intercept))
        design = Design(layout, kept, np.zeros(len(kept)))
        classes = study.schema.classes or () if study.model.needs_classes else ()
        return RegressionForm(
            design, classes, self.intercept, self.may_standardise, self.batch or _BATCH
        )

    def descent(
        self, study: Study, site: Site, replicas: Sequence[Replica] = (Replica(),)
    ) -> Regression:
        return Regression(self.form(study), site.rows, self.step, study.seed, site.id, replicas)
