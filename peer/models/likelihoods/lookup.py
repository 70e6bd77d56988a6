"""Finds a family by the name that `--model` and saved posteriors give it."""

from __future__ import annotations

from peer.beliefs.parcel import InvalidParcel
from peer.models.likelihoods.base import Likelihood
from peer.models.likelihoods.logistic import Logistic
from peer.models.likelihoods.normal import Normal
from peer.models.likelihoods.poisson import Poisson

LIKELIHOODS: dict[str, type[Likelihood]] = {each.name: each for each in (Normal, Logistic, Poisson)}


def likelihood_named(name: str, classes: tuple[str, ...] = ()) -> Likelihood:
    if name not in LIKELIHOODS:
        raise InvalidParcel(f"{name!r} is not a family of regression")
    return LIKELIHOODS[name](classes)
