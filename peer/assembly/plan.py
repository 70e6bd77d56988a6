"""From what the user said to everything that agents need: rows by site and settled settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from peer.assembly.catalogue import family_of
from peer.assembly.membership import with_members
from peer.assembly.small import read_hypotheses
from peer.config.network import Network
from peer.config.unused import unused_settings
from peer.data.columns import Columns
from peer.data.rows import Column, Labels, Rows, Site, concatenate, merge_levels
from peer.data.sources import Dataset, load, read_rows
from peer.errors import BaygoError
from peer.models.design import used_levels


@dataclass(frozen=True)
class Plan:
    """`network` names its model, its columns and each member's neighbours."""

    network: Network
    sites: Mapping[str, Site]
    test: Rows | None = None
    notes: tuple[str, ...] = ()


def plan_network(network: Network, tables: Any = None, test: Any = None) -> Plan:
    """Reads every site's rows. `tables` and `test`, in memory, stand in for the files."""
    dataset, network, notes = _load(network, tables, only=None)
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
    return _finish(network, list(sites), sites, _test_rows(network, dataset, test, notes), notes)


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


def plan_agent(network: Network, agent: str, table: Any = None) -> Plan:
    """Reads the rows of `agent` alone; the other sites' files need not be on this machine."""
    if agent not in network.members:
        known = (
            "it was removed"
            if agent in network.removed
            else f"they are {', '.join(network.members)[:500]}"
        )
        raise BaygoError(f"{agent} is not among the members in the network file: {known}")
    dataset, network, notes = _load(network, None if table is None else {agent: table}, only=agent)
    site = next((each for each in dataset.sites if each.id == agent), None)
    sites = {agent: site or _empty_site(agent, network)}
    return _finish(
        network, list(network.members), sites, _test_rows(network, dataset, None, notes), notes
    )


def columns_of(network: Network) -> Columns:
    features, task = network.features, network.task
    if features is not None and task and task.casefold() not in map(str.casefold, features):
        features = (*features, task)
    return Columns(
        target=network.target,
        features=features,
        categorical=network.categorical,
        site=network.site,
        decimal=network.decimal,
        settled=network.settled,
        yes_no=network.yes_no,
    )


def with_columns(network: Network, columns: Columns) -> Network:
    return network.changed(
        target=columns.target,
        features=columns.features,
        categorical=columns.categorical,
        yes_no=columns.yes_no,
        settled=True,
    )


def _finish(
    network: Network, ids: list[str], sites: dict[str, Site], test: Rows | None, notes: list[str]
) -> Plan:
    network.check_belonging(network.algorithm)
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


def _load(network: Network, tables: Any, only: str | None) -> tuple[Dataset, Network, list[str]]:
    # A file that is followed may end in half a line.
    growing = network.follow and only is not None
    columns = replace(columns_of(network), growing=growing)
    if isinstance(network.hypotheses, Path):
        network = network.changed(hypotheses=read_hypotheses(network.hypotheses))
    keys = {key.casefold() for each in (network.hypotheses or {}).values() for key in each}
    # Hypotheses without an intercept give the probabilities of classes.
    if network.model == "logistic" or (keys and "intercept" not in keys and not network.noise):
        columns = _with_categorical_target(columns)
    dataset = _read(network, columns, tables, only)
    notes = list(dataset.notes)
    if network.model is None:
        model, reason = _choose_model(network, [site.rows for site in dataset.sites])
        notes.append(f"The model is {model}: {dataset.columns.target} {reason}. --model overrides.")
        network = network.changed(model=model)
    found = replace(dataset.columns, growing=growing)
    if network.model == "logistic" and found.target not in (found.categorical or ()):
        dataset = _read(network, _with_categorical_target(found), tables, only)
    return dataset, with_columns(network, dataset.columns), notes


def _with_categorical_target(columns: Columns) -> Columns:
    if columns.target is None:
        return columns
    return replace(columns, categorical=(*(columns.categorical or ()), columns.target))


def _read(network: Network, columns: Columns, tables: Any, only: str | None) -> Dataset:
    own = {name: each.data for name, each in network.members.items() if each.data}
    sharers = [name for name in network.members if name not in own]
    shared = tables if tables is not None else () if only in own else network.data
    datasets = []
    if len(shared):
        named = len(shared) == 1 and network.site is None and not isinstance(shared, Mapping)
        agents = network.agents if network.agents is not None else (named and sharers) or None
        one_each = network.site is None and (len(shared) > 1 or isinstance(shared, Mapping))
        datasets.append(_load_sources(network, shared, columns, agents, one_each))
        columns = datasets[0].columns
    files = [
        (name, source)
        for name, sources in own.items()
        for source in sources
        if only in (None, name) and tables is None
    ]
    if files:
        datasets.append(_read_own(network, files, replace(columns, site=None)))
    if not datasets:
        if only is None or not columns.settled:
            raise BaygoError("no data was given: name a table, or put `data` in the network file")
        return Dataset((), columns)
    sites = {site.id: site for dataset in datasets for site in dataset.sites}
    notes = tuple(note for dataset in datasets for note in dataset.notes)
    return Dataset(tuple(sites.values()), datasets[-1].columns, datasets[0].test, notes)


def _read_own(network: Network, files: Sequence[tuple[str, str]], columns: Columns) -> Dataset:
    if len({name for name, _ in files}) < len(files):
        raise BaygoError("a member's `data` is one file")
    if columns.settled and all(Path(source).suffix == ".safetensors" for _, source in files):
        from peer.data.shards import read_site

        sites = (replace(read_site(Path(source)), id=name) for name, source in files)
        return Dataset(tuple(sites), columns)
    return _load_sources(network.changed(split="iid"), dict(files), columns, None, one_each=True)


def _load_sources(
    network: Network,
    sources: Any,
    columns: Columns,
    agents: int | Sequence[str] | None,
    one_each: bool,
) -> Dataset:
    if one_each and network.algorithm == "social" and network.split == "iid":
        from peer.assembly.apart import load_apart

        return load_apart(sources, columns, agents)
    return load(sources, columns, agents=agents, split=network.split, seed=network.seed)


def _test_rows(network: Network, dataset: Dataset, table: Any, notes: list[str]) -> Rows | None:
    if table is None and network.test is not None and network.test.endswith(".safetensors"):
        from peer.data.shards import read_site

        return read_site(Path(network.test)).rows
    source = network.test if table is None else table
    if source is None:
        return dataset.test
    rows, usable = read_rows(source, dataset.columns)
    if len(rows) < len(usable):
        notes.append(
            f"{len(usable) - len(rows):,} test rows have a missing value, and are not scored."
        )
    return rows


def _choose_model(network: Network, batches: Sequence[Rows]) -> tuple[str, str]:
    if not batches:
        raise BaygoError("an agent without rows needs `model` in the network file")
    if network.hypotheses is not None:
        return "discrete", "has hypotheses"
    if any(isinstance(each, np.ndarray) and each.ndim > 1 for each in batches[0].features.values()):
        return "mlp", "is predicted from images or other arrays"
    if isinstance(batches[0].target, Labels):
        return "logistic", "is categorical"
    values = np.concatenate([np.asarray(rows.target) for rows in batches])
    if len(values) and network.noise is None and values.min() == 0 and not (values % 1).any():
        if values.max() == 1:
            return "logistic", "is 0 or 1"
        # Larger whole numbers are more often measurements, such as ages, than counts.
        if np.median(values) <= 10 and network.algorithm == "baygo":
            return "poisson", "holds small counts"
    return "linear", "is a number"


def _empty_site(name: str, network: Network) -> Site:
    def column(name: str | None) -> Column:
        categorical = name in (network.categorical or ())
        return Labels(np.zeros(0, np.int32), ()) if categorical else np.zeros(0)

    features = {feature: column(feature) for feature in network.features or ()}
    return Site(name, Rows(features, column(network.target)))


def _guarded(site: Site, min_rows: int) -> Site:
    if not 0 < len(site.rows) < min_rows:
        return site
    return replace(site, rows=site.rows[:0], left_out={**site.left_out, "min_rows": len(site.rows)})


def _pooled(sites: Sequence[Site]) -> dict[str, Site]:
    left_out: dict[str, int] = {}
    for site in sites:
        for reason, count in site.left_out.items():
            left_out[reason] = left_out.get(reason, 0) + count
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
