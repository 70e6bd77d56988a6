"""Settings that were given, and that the model or algorithm has no use for."""

from typing import get_args

from peer.config.network import HeterogeneousAlgorithm, Network
from peer.config.neural import NeuralSettings


def unused_settings(network: Network) -> list[str]:
    """A note for each. They do no harm, and stay so that one command can try several algorithms."""
    algorithm, model = network.algorithm, network.model
    has_module = network.is_neural or algorithm == "social"
    of_classes = network.target in (network.categorical or ())
    applies = {
        **dict.fromkeys(NeuralSettings.model_fields, has_module),
        "threads": has_module,
        "standardise": has_module or algorithm in get_args(HeterogeneousAlgorithm),
        "delta": algorithm == "baygo-paper",
        "selection": algorithm in ("baygo", "baygo-paper"),
        "batch": not network.keeps_evidence,
        "noise": not of_classes,
        "prior_variance": model != "discrete",
    }
    return [
        f"--{key.replace('_', '-')} has no effect on this {model} model under {algorithm}."
        for key, used in applies.items()
        if not used
        and getattr(network, key)
        != Network.model_fields[key].get_default(call_default_factory=True)
    ]
