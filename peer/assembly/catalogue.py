"""Which module builds the rule for a network. Each is imported only when it is needed."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any, Protocol, cast, get_args

from peer.algorithms.rule import Roster, Rule
from peer.config.network import HeterogeneousAlgorithm, Network
from peer.data.rows import Site


class Family(Protocol):
    def prepare(self, network: Network, sites: Mapping[str, Site]) -> Network:
        """Refuses what cannot work, and fills in defaults. A lone agent has only its own site."""

    def specification(self, network: Network, site: Site, factory: Any = None) -> dict[str, Any]:
        """JSON values that must be equal between neighbours, beside the common ones."""

    def build_rule(self, network: Network, site: Site, roster: Roster, factory: Any = None) -> Rule:
        """`factory` makes a model of the user's own."""


def family_name(network: Network) -> str:
    if network.algorithm in get_args(HeterogeneousAlgorithm):
        return "peer.assembly.heterogeneous"
    return "peer.assembly.neural" if network.is_neural else "peer.assembly.small"


def family_of(network: Network) -> Family:
    return cast(Family, import_module(family_name(network)))
