"""Refusing a site's rows in words that say whose they are."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from peer.config.network import Network
from peer.data.rows import Labels, Rows, Site
from peer.errors import BaygoError


def check_sites(
    network: Network, sites: Mapping[str, Site], check_rows: Callable[[Network, Rows], None]
) -> None:
    for site in sites.values():
        try:
            check_rows(network, site.rows)
        except BaygoError as error:
            raise BaygoError(f"{site.source or 'the data'} (site {site.id}): {error}") from None


def check_levels(network: Network, rows: Rows) -> None:
    """For models whose classes and levels are fixed before they start."""
    named = [(network.target, rows.target, network.classes)]
    named += [(name, each, network.levels.get(name)) for name, each in rows.features.items()]
    for name, column, known in named:
        if isinstance(column, Labels) and known and (lost := column.positions(known) < 0).any():
            level = column.levels[column.codes[lost][0]]
            raise BaygoError(f"{name} holds {level!r}, which the network file lacks")
