"""A user's own `EvidenceModel`, and its saved posterior. A file is never trusted to name code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.evidence import EvidenceModel
from peer.models.model import ExactModel
from peer.models.neural.architecture import import_factory
from peer.models.neural.job import cause_of, without_exit
from peer.models.posterior import Estimate, Posterior, Prediction

OWN = "own"
_METHODS = ("add", "evidence", "is_stale", "check", "fit")


class Own(ExactModel):
    """It has no options: its prior and any forgetting are its own."""

    def loaded(self) -> Self:
        advice = "a torch module needs a `model` of the form MODULE:FACTORY"
        try:
            with without_exit():
                model = self.factory()
        except Exception as error:
            raise BaygoError(f"`factory` failed with {cause_of(error)}; {advice}") from error
        if lacking := [name for name in _METHODS if not hasattr(model, name)]:
            raise BaygoError(f"an EvidenceModel needs the method `{lacking[0]}`; {advice}")
        return self

    def evidence_model(self, schema: Schema) -> EvidenceModel:
        model: EvidenceModel = self.factory()
        return model


@dataclass(frozen=True)
class OwnPosterior:
    """Has the estimates as they were saved, and predicts only when it is given the model."""

    packed: Parcel
    saved_estimates: dict[str, Estimate]

    def estimates(self) -> dict[str, Estimate]:
        return self.saved_estimates

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        raise BaygoError(
            "this result needs the code of its model to predict, which a file is not trusted to "
            "name: give it with --model, or to `load` as `factory`"
        )

    def with_factory(self, factory: Any) -> Posterior:
        make: Any = import_factory(factory) if isinstance(factory, str) else factory
        try:
            posterior: Posterior = make().unpack(self.packed)
        except Exception as error:
            raise BaygoError(
                "the model needs a method `unpack`, the inverse of its posterior's `pack`, that "
                f"reads this result: {cause_of(error)}"
            ) from error
        return posterior

    def pack(self) -> Parcel:
        rows = {
            name: [e.mean, e.scale, e.degrees_of_freedom]
            for name, e in self.saved_estimates.items()
        }
        estimates = {name: [float(number) for number in row] for name, row in rows.items()}
        return self.packed.under("own") | Parcel({"kind": "own", "estimates": estimates})


def storable(posterior: Posterior) -> Parcel:
    """Packed, so that `unpack_posterior` reads it whoever wrote its class."""
    if type(posterior).__module__.startswith("peer."):
        return posterior.pack()
    return OwnPosterior(posterior.pack(), dict(posterior.estimates())).pack()


def unpack_posterior(parcel: Parcel) -> OwnPosterior:
    try:
        saved = parcel.fact("estimates", dict).items()
        estimates = {name: Estimate(*map(float, row)) for name, row in saved}
    except (TypeError, ValueError):
        raise InvalidParcel("its estimates are malformed") from None
    return OwnPosterior(parcel.part("own"), estimates)
