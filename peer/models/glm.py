"""A generalised linear model as a study names it. A subclass gives only its family."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from peer.data.rows import Labels, Rows, merge_levels
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.design import Layout, offsets_of, used_levels, weights_of
from peer.models.evidence import EvidenceModel, OpenTotals
from peer.models.generalised.model import Generalised
from peer.models.likelihoods.base import Likelihood, LogLink
from peer.models.model import ExactModel, Forgetting
from peer.models.moments import WEIGHT_RANGE
from peer.models.site_effects.options import SiteOptions
from peer.models.size import Shape, too_large
from peer.totals.guard import Guard

if TYPE_CHECKING:
    from peer.models.descriptive.procedure import Disclosure

# An exposure of 10^21 in any unit. Much more would be clipped by the link.
_LARGEST_LOG_OFFSET = 50.0


class GeneralisedLinearModel(ExactModel, Forgetting, SiteOptions):
    family: ClassVar[type[Likelihood]]
    expansions = 5
    roles, takes_terms = ("offset", "weight"), True

    @property
    def needs_classes(self) -> bool:
        return self.family.categorical

    def check(self, schema: Schema, rows: Rows) -> None:
        super().check(schema, rows)
        assert schema.target and rows.target is not None
        self.family().check_target(rows.target, schema.target)
        if reason := too_large([shape := Shape.of(rows)]):
            raise BaygoError(reason)
        _check_offset(schema, shape.classes)
        offset = np.abs(offsets_of(rows)).max(initial=0)
        if issubclass(self.family, LogLink) and offset > _LARGEST_LOG_OFFSET:
            raise BaygoError(
                f"{schema.roles['offset']} reaches {offset:g}, but an offset is on the log scale: "
                "for an exposure t, write offset(log(t))"
            )
        (least, most), weights = WEIGHT_RANGE, weights_of(rows)
        if ((weights < least) | (weights > most)).any():
            raise BaygoError(f"a weight must be 0, or from {least:g} to {most:g}")

    def schema_for(self, schema: Schema, batches: Sequence[Rows]) -> Schema:
        if len(batches) > 1 and (reason := too_large([Shape.of(rows) for rows in batches])):
            raise BaygoError(f"over all sites {reason}. Merge levels, or choose --features")
        targets = (rows.target for rows in batches if isinstance(rows.target, Labels))
        _check_offset(schema, merge_levels([used_levels(each) for each in targets]))
        return schema

    def evidence_model(self, schema: Schema) -> EvidenceModel:
        # Levels come from the records alone, so that all agents have the same.
        return OpenTotals(Generalised(Layout.of(schema.no_rows()), self.family(), self.half_life))

    def at_site(self, schema: Schema, disclosure: Disclosure) -> EvidenceModel:
        from peer.models.site_effects.records import SiteEffects

        rules = self.rules(disclosure.is_stream or self.half_life is not None)._replace(
            guard=Guard(disclosure.min_rows, half_life=self.half_life),
            masked=disclosure.masked,
            members=disclosure.members,
            secret=disclosure.secret,
            is_small=disclosure.is_small,
        )
        return SiteEffects(self.evidence_model(schema), rules, disclosure.site)


def _check_offset(schema: Schema, classes: Sequence[str]) -> None:
    if "offset" in schema.roles and len(classes) > 2:
        raise BaygoError(
            f"an offset needs two classes, but {schema.target} has more: name one with --event"
        )
