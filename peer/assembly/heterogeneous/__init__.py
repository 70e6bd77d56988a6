"""Rules for sites that differ: diffusion, multitask, subspace, Dif-MAML and social learning."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from peer.algorithms.rule import Roster, Rule
from peer.assembly.catalogue import Family
from peer.assembly.heterogeneous import links, modules, regressions, social
from peer.config.network import Network
from peer.data.rows import Site
from peer.errors import BaygoError


def prepare(network: Network, sites: Mapping[str, Site]) -> Network:
    if network.algorithm != "social" and (network.noise or network.prior_variance):
        raise BaygoError(f"{network.algorithm} has no prior, so no --noise or --prior-variance")
    return _part(network).prepare(links.prepare(network), sites)


def specification(network: Network, site: Site, factory: Any = None) -> dict[str, Any]:
    keys = {"rounds", "step", "cooling", "intercept", "eta", "ways", "inner_step", "inner_steps"}
    own = network.model_dump(mode="json", include=keys | {"forgetting", "episode"})
    own["weights"] = network.weights if isinstance(network.weights, str | None) else "given"
    return own | _part(network).specification(network, site, factory)


def build_rule(network: Network, site: Site, roster: Roster, factory: Any = None) -> Rule:
    return _part(network).build_rule(network, site, roster, factory)


def _part(network: Network) -> Family:
    if network.algorithm == "social":
        return cast(Family, social)
    takes_module = network.is_neural and network.algorithm == "diffusion"
    return cast(Family, modules if takes_module or network.algorithm == "dif-maml" else regressions)
