"""The option that has the sites score a fit."""

from __future__ import annotations

from collections.abc import Callable

from pydantic import Field

from peer.data.schema import Schema
from peer.models.descriptive.procedure import Disclosure
from peer.models.evidence import EvidenceModel, OpenTotals
from peer.models.staged import StagedModel
from peer.options import Options


class Validation(Options):
    title = "Validation"

    validation: bool = Field(
        False, description="Have the sites compute the AUC and calibration, also leaving each out."
    )


def asks_validation(model: Options) -> bool:
    return isinstance(model, Validation) and model.validation


def validated(
    make_model: Callable[[], EvidenceModel], schema: Schema, disclosure: Disclosure
) -> EvidenceModel:
    from peer.models.validation.stages import Validated

    model = make_model()
    assert isinstance(model, OpenTotals) and isinstance(model.model, StagedModel)
    return OpenTotals(Validated(model.model, schema.no_rows(), disclosure))
