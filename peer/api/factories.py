"""A `factory` makes a torch module or an `EvidenceModel`. The setting `model` tells which."""

from __future__ import annotations

from typing import Any

from peer.config.network import Network
from peer.errors import BaygoError
from peer.models.neural.architecture import cause_of

_METHODS = ("add", "evidence", "is_stale", "check", "fit")
_FOR_BUILT_IN_MODELS = ("noise", "prior_variance", "hypotheses", "half_life")


def model_name(factory: Any) -> str | None:
    """The setting `model` for a torch factory."""
    if not callable(factory) or hasattr(factory, "evidence"):
        return None
    return f"{factory.__module__}:{getattr(factory, '__name__', 'factory')}"


def check_factory(network: Network, factory: Any) -> None:
    """Refuses the settings under which a built-in model would silently take its place."""
    if factory is None:
        return
    if not callable(factory):
        raise BaygoError(
            f"`factory` takes a class or function that makes the model, not {factory!r:.80}"
        )
    # In social learning an agent's view may name a module, whatever the network's model is.
    if model_name(factory) and (network.is_neural or network.algorithm == "social"):
        return
    advice = "a torch module needs a `model` of the form MODULE:FACTORY"
    try:
        model = factory()
    except Exception as error:
        raise BaygoError(f"`factory` failed with {cause_of(error)}; {advice}") from error
    if lacking := [name for name in _METHODS if not hasattr(model, name)]:
        raise BaygoError(f"an EvidenceModel needs the method `{lacking[0]}`; {advice}")
    if not network.keeps_evidence:
        raise BaygoError("an EvidenceModel needs the algorithm baygo, and no neural `model`")
    if given := [key for key in _FOR_BUILT_IN_MODELS if getattr(network, key) is not None]:
        raise BaygoError(f"`{given[0]}` is for the built-in models, and would not reach yours")
