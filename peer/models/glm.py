"""A generalised linear model as a study names it. A subclass gives only its family."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from peer.data.rows import Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.design import Layout
from peer.models.evidence import EvidenceModel, OpenTotals
from peer.models.generalised.model import Generalised
from peer.models.likelihoods.base import Likelihood
from peer.models.model import ExactModel, Forgetting
from peer.models.size import Shape, too_large


class GeneralisedLinearModel(ExactModel, Forgetting):
    family: ClassVar[type[Likelihood]]

    @property
    def needs_classes(self) -> bool:
        return self.family.categorical

    def check(self, schema: Schema, rows: Rows) -> None:
        super().check(schema, rows)
        assert schema.target and rows.target is not None
        self.family().check_target(rows.target, schema.target)
        if reason := too_large([Shape.of(rows)]):
            raise BaygoError(reason)

    def schema_for(self, schema: Schema, batches: Sequence[Rows]) -> Schema:
        if len(batches) > 1 and (reason := too_large([Shape.of(rows) for rows in batches])):
            raise BaygoError(f"over all sites {reason}. Merge levels, or choose --features")
        return schema

    def evidence_model(self, schema: Schema) -> EvidenceModel:
        # Levels come from the records alone, so that all agents have the same.
        return OpenTotals(Generalised(Layout.of(schema.no_rows()), self.family(), self.half_life))
