"""What the descriptive models share: their options, and a result that is tables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.descriptive.procedure import Disclosure, ProceduralModel
from peer.models.evidence import EvidenceModel, Fit, OpenTotals
from peer.models.model import ExactModel
from peer.models.posterior import Estimate, Prediction
from peer.options import Options


@dataclass(frozen=True)
class SummaryTables:
    """A result without coefficients. `content` has its keys of the result's JSON."""

    content: Mapping[str, Any]

    def estimates(self) -> dict[str, Estimate]:
        return {}

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        raise BaygoError("this result describes rows, and has no model to predict with")

    def pack(self) -> Parcel:
        return Parcel({"kind": "summary", "content": dict(self.content)})

    def summary(self) -> Parcel:
        return Parcel()

    def kl(self, summary: Parcel) -> None:
        """Agents all have the same result, or none yet."""

    def as_fit(self, notes: list[str]) -> Fit:
        return Fit(self, self, notes=tuple(notes))


def unpack_posterior(parcel: Parcel) -> SummaryTables:
    if not (content := parcel.fact("content", dict)).keys() <= {"description", "survival"}:
        raise InvalidParcel("a summary has unknown content")
    return SummaryTables(content)


class Grouping(Options):
    title = "Descriptive tables and survival curves"

    by: str | None = Field(None, description="A column whose groups are also shown one by one.")


class DescriptiveModel(ExactModel, Grouping):
    """It always runs in stages, open or masked, and guards each of its cells itself."""

    is_staged = True

    def asks(self, schema: Schema) -> Schema:
        """The columns to read, for those that the user named."""
        raise NotImplementedError

    def on(self, schema: Schema, disclosure: Disclosure) -> ProceduralModel:
        raise NotImplementedError

    def at_site(self, schema: Schema, disclosure: Disclosure) -> EvidenceModel:
        return OpenTotals(self.on(schema, disclosure))
