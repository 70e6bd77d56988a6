"""What a study asks of a model, and the options that several models share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from peer.data.rows import Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.options import Options

if TYPE_CHECKING:
    from peer.models.descriptive.procedure import Disclosure
    from peer.models.evidence import EvidenceModel

# Squares and sums of such values cannot overflow.
_LARGEST_VALUE = 1e40


class Model(Options):
    """A subclass's fields are the model's options. `peer.catalogue` names it."""

    name: str = Field("", exclude=True)
    # The code of a model of the user's own.
    factory: Any = Field(None, exclude=True)

    # The default limit on a message between agents.
    message_mb: ClassVar[int] = 64
    needs_torch: ClassVar[bool] = False
    # A regression whose loss has a bounded curvature, so that a fixed gradient step is stable.
    is_smooth: ClassVar[bool] = False
    # What it takes of a formula's `time`, `event`, `offset` and `weight`, under `baygo`.
    roles: ClassVar[tuple[str, ...]] = ()
    # Whether it has coefficients, and so takes interactions and reference levels.
    takes_terms: ClassVar[bool] = False
    # For the guard: whether its sums multiply columns, and the further points at which a site
    # must be able to expand its rows for the fit to converge.
    cross_products: ClassVar[bool] = True
    expansions: ClassVar[int] = 0

    @property
    def needs_classes(self) -> bool:
        """Whether a target that is written as numbers names classes."""
        return False

    def loaded(self) -> Self:
        """With the values of the tables that its options name. Refuses options that conflict."""
        return self

    def schema_for(self, schema: Schema, batches: Sequence[Rows]) -> Schema:
        """With whatever more the model must know of the columns before it starts."""
        return schema

    def check(self, schema: Schema, rows: Rows) -> None:
        """Refuses rows that the model could not take, before they are stored."""

    def specification(self, schema: Schema, seed: int) -> dict[str, Any]:
        """What must be equal between neighbours."""
        return self.given()

    def frozen_features(self, schema: Schema, seed: int) -> int:
        """For the guard: the columns that a network's frozen body makes of a row, in any study."""
        return 0


class ExactModel(Model):
    """A model whose posterior follows from a total over sites."""

    # Whether it runs in stages even when its totals are open.
    is_staged: ClassVar[bool] = False

    def evidence_model(self, schema: Schema) -> EvidenceModel:
        """What one agent adds to the total, and makes of it."""
        raise NotImplementedError

    def at_site(self, schema: Schema, disclosure: Disclosure) -> EvidenceModel:
        """What an agent of a study runs. Override it if the site or its guard matters."""
        return self.evidence_model(schema)

    def check(self, schema: Schema, rows: Rows) -> None:
        for name, column in _numbers(schema, rows):
            if column.ndim > 1:
                raise BaygoError(
                    f"{name} holds arrays, which need --model mlp or a module of your own"
                )
        check_magnitudes(schema, rows)


def check_magnitudes(schema: Schema, rows: Rows) -> None:
    for name, column in _numbers(schema, rows):
        # No narrower type holds such a number, so images need not be read.
        if column.itemsize > 4 and (
            max(column.max(initial=0), -column.min(initial=0.0)) > _LARGEST_VALUE
        ):
            raise BaygoError(f"{name} holds a number beyond {_LARGEST_VALUE:g}")


def _numbers(schema: Schema, rows: Rows) -> list[tuple[str | None, np.ndarray]]:
    columns = *rows.features.items(), (schema.target, rows.target), *rows.roles.items()
    return [(name, each) for name, each in columns if isinstance(each, np.ndarray)]


class Forgetting(Options):
    title = "Streams"

    half_life: float | None = Field(
        None, ge=1, description="Forget: a row counts half after this many more at its site."
    )


class KnownNoise(Options):
    title = "Noise and prior"

    noise: float | None = Field(
        None, gt=1e-50, lt=1e50, description="The sd of a numeric target's noise, if it is known."
    )


class NormalPrior(Options):
    title = "Noise and prior"

    prior_variance: float | None = Field(
        None, gt=1e-50, lt=1e50, description="Use the paper's prior, N(0, this), on each weight."
    )


class Minibatches(Options):
    title, harmless = "Local updates", True

    batch: int | None = Field(None, ge=1, description="Rows in one local update.")


class Standardising(Options):
    title, harmless = "Local updates", True

    standardise: bool | None = Field(
        None,
        description="Scale the inputs. Default: yes, unless a pretrained layer reads them. Turn it "
        "off for token numbers.",
    )

    @property
    def may_standardise(self) -> bool:
        return self.standardise is not False
