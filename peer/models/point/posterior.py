"""Reading back a result of the algorithms for sites that differ."""

from __future__ import annotations

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models.point.decisions import Decisions
from peer.models.point.linear import LinearPoint
from peer.models.posterior import Posterior


def unpack_posterior(parcel: Parcel) -> Posterior:
    match parcel.fact("form", str):
        case "linear":
            return LinearPoint.unpack(parcel)
        case "decisions":
            return Decisions.unpack(parcel)
        case "neural":
            from peer.models.neural.point.estimate import NeuralPoint

            return NeuralPoint.unpack(parcel)
        case form:
            raise InvalidParcel(f"{form!r} is not a form of point estimate")
