"""From what the user said to everything that agents need: rows by site and settled settings."""

from __future__ import annotations

import filecmp
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from peer.algorithms.small_cells import SmallCellGuard
from peer.assembly.catalogue import family_of
from peer.assembly.loading import load_sites, load_test
from peer.assembly.membership import with_members
from peer.config.network import Network
from peer.config.unused import unused_settings
from peer.data.rows import Column, Labels, Rows, Site, concatenate, merge_levels
from peer.errors import BaygoError
from peer.models.design import used_levels


@dataclass(frozen=True)
class Plan:
    """`network` names its model, its columns and each member's neighbours."""

    network: Network
    sites: Mapping[str, Site]
    test: Rows | None = None
    notes: tuple[str, ...] = ()


def plan_network(
    network: Network, tables: Any = None, test: Any = None, own_model: bool = False
) -> Plan:
    """Reads every site's rows. `tables` and `test`, in memory, stand in for the files."""
    dataset, network, notes = load_sites(network, tables, None, own_model)
    sites = {site.id: site for site in dataset.sites if site.id not in network.removed}
    _check_sharing(network, sites, tables is not None)
    if network.members and (strangers := sorted(sites.keys() - network.members.keys())):
        raise BaygoError(f"the data has rows for {strangers[0]}, which is not a member")
    notes += [
        f"{name} has no data, and only relays." for name in network.members if name not in sites
    ]
    notes += unused_settings(network)
    sites = {
        name: sites.get(name) or _empty_site(name, network) for name in network.members or sites
    }
    if network.algorithm == "centralised":
        with_members(network, list(sites))  # a wrong graph is refused all the same
        sites, network = _pooled(list(sites.values())), network.changed(members={}, graph=None)
    return _finish(network, list(sites), sites, load_test(network, dataset, test, notes), notes)


def _check_sharing(network: Network, sites: Mapping[str, Site], in_memory: bool) -> None:
    shared = bool(network.data) or in_memory
    if not shared and (network.agents or network.site or network.split != "iid"):
        raise BaygoError("each member has its own data, so there is none for agents, site or split")
    if network.split != "iid" and len(sites) == 1 and network.agents is None:
        raise BaygoError(f"--split {network.split} needs --agents, to say how many share the rows")
    listed = len(network.members) + len(network.removed)
    if isinstance(network.agents, int) and network.members and network.agents > listed:
        raise BaygoError(
            f"the file lists {listed} members, so there cannot be {network.agents} agents"
        )


def check_feed(network: Network) -> None:
    if network.feed and network.data != ("demo",):
        raise BaygoError('`feed` generates rows for data = "demo" only')


def plan_agent(
    network: Network,
    agent: str,
    table: Any = None,
    own_model: bool = False,
    state: Path | None = None,
) -> Plan:
    """Reads the rows of `agent` alone; the other sites' files need not be on this machine."""
    if agent not in network.members:
        known = (
            "it was removed"
            if agent in network.removed
            else f"they are {', '.join(network.members)[:500]}"
        )
        raise BaygoError(f"{agent} is not among the members in the network file: {known}")
    own = network.members[agent].data
    if own and _is_the_shared_file(network, own[0]):
        own, member = (), network.members[agent].model_copy(update={"data": ()})
        network = network.changed(members={**network.members, agent: member})
    if network.follow and network.settled and network.model and own:
        # The follower reads the file, and a bad line in it must not keep the agent from serving.
        return _finish(
            network, list(network.members), {agent: _empty_site(agent, network)}, None, []
        )
    dataset, network, notes = load_sites(
        network, None if table is None else {agent: table}, agent, own_model, state
    )
    site = next((each for each in dataset.sites if each.id == agent), None)
    sites = {agent: site or _empty_site(agent, network)}
    return _finish(
        network, list(network.members), sites, load_test(network, dataset, None, notes), notes
    )


def _is_the_shared_file(network: Network, source: str) -> bool:
    """Of a table that a split shares out, an agent takes its share, however it came by the file."""
    if len(network.data) != 1 or network.site is not None or network.agents is None:
        return False
    files = Path(source), Path(network.data[0])
    return all(file.is_file() for file in files) and filecmp.cmp(*files, shallow=False)


def _finish(
    network: Network, ids: list[str], sites: dict[str, Site], test: Rows | None, notes: list[str]
) -> Plan:
    network.check_belonging(network.algorithm)
    if network.ways:
        test = None  # a launch model for tasks of random classes has none to be scored on
    if network.until_accuracy is not None and not (test and isinstance(test.target, Labels)):
        raise BaygoError("--until-accuracy needs a categorical target, and rows under --test")
    if not network.keeps_evidence:
        if network.follow or network.feed or network.half_life:
            raise BaygoError("follow, feed and half_life need a small model and --algorithm baygo")
        sites = {name: _guarded(site, network.min_rows) for name, site in sites.items()}
        if len(sites) == len(ids):
            network = _with_vocabulary(network, [site.rows for site in sites.values()])
    network = with_members(network, ids)
    return Plan(family_of(network).prepare(network, sites), sites, test, tuple(notes))


def _empty_site(name: str, network: Network) -> Site:
    def column(name: str | None) -> Column:
        categorical = name in (network.categorical or ())
        return Labels(np.zeros(0, np.int32), ()) if categorical else np.zeros(0)

    features = {feature: column(feature) for feature in network.features or ()}
    return Site(name, Rows(features, column(network.target)))


def _guarded(site: Site, min_rows: int) -> Site:
    """Without the rows that a model would give away, and so without their levels' names."""
    rows = SmallCellGuard(site.rows, min_rows).release(0) or site.rows[:0]
    if not (held := len(site.rows) - len(rows)):
        return site
    return replace(site, rows=rows, left_out={**site.left_out, "min_rows": held})


def _pooled(sites: Sequence[Site]) -> dict[str, Site]:
    left_out = dict(sum((Counter(site.left_out) for site in sites), Counter[str]()))
    rows = concatenate([site.rows for site in sites])
    return {"centre": Site("centre", rows, sites[0].source, left_out)}


def _with_vocabulary(network: Network, batches: Sequence[Rows]) -> Network:
    """Rules without evidence records need every level and class before they start."""

    def levels(columns: Sequence[Column | None]) -> tuple[str, ...]:
        return merge_levels([used_levels(each) for each in columns if isinstance(each, Labels)])

    names = dict.fromkeys(name for rows in batches for name in rows.features)
    found = {name: levels([rows.features.get(name) for rows in batches]) for name in names}
    return network.changed(
        levels={**{name: each for name, each in found.items() if each}, **network.levels},
        classes=network.classes or levels([rows.target for rows in batches]) or None,
    )
