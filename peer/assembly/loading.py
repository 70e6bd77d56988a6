"""Reads the sources that the settings name, and settles the columns and the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from peer.assembly.apart import load_apart
from peer.config.network import Network
from peer.data.columns import Columns
from peer.data.rows import Labels, Rows, Site
from peer.data.shards import read_site
from peer.data.side_tables import number, read_text_table
from peer.data.sources import Dataset, load, read_rows
from peer.errors import BaygoError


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
        missing=network.missing,
        encoding=network.encoding,
        names=network.names,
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


def load_sites(
    network: Network, tables: Any, only: str | None, own_model: bool = False
) -> tuple[Dataset, Network, list[str]]:
    # A file that is followed may end in half a line.
    growing = network.follow and only is not None
    columns = replace(columns_of(network), growing=growing)
    if isinstance(hypotheses := network.hypotheses or {}, Path):
        hypotheses = _read_hypotheses(hypotheses)
        network = network.changed(hypotheses=hypotheses)
    keys = {key.casefold() for each in hypotheses.values() for key in each}
    # Hypotheses without an intercept give the probabilities of classes.
    if network.model == "logistic" or (keys and "intercept" not in keys and not network.noise):
        columns = _with_categorical_target(columns)
    dataset = _read(network, columns, tables, only)
    notes = list(dataset.notes)
    if network.model is None and own_model:
        # The name only says what kind of target the user's model gets: the kind that was read.
        of_classes = any(isinstance(site.rows.target, Labels) for site in dataset.sites)
        network = network.changed(model="logistic" if of_classes else "linear")
    elif network.model is None:
        model, reason = _choose_model(network, dataset.sites)
        notes.append(f"The model is {model}: {dataset.columns.target} {reason}. --model overrides.")
        network = network.changed(model=model)
    found = replace(dataset.columns, growing=growing)
    binary = network.is_neural and not network.settled and _is_binary(network, dataset.sites)
    if (network.model == "logistic" or binary) and found.target not in (found.categorical or ()):
        dataset = _read(network, _with_categorical_target(found), tables, only)
    return dataset, with_columns(network, dataset.columns), notes


def _read_hypotheses(path: Path) -> dict[str, dict[str, float]]:
    hypotheses: dict[str, dict[str, float]] = {}
    for row in read_text_table(path, expected=("name",)):
        if (name := row.pop("name")) in hypotheses:
            raise BaygoError(f"{path} has two hypotheses named {name!r}")
        hypotheses[name] = {
            key: number(text, f"{path}, {name}, {key}") for key, text in row.items()
        }
    return hypotheses


def _is_binary(network: Network, sites: Sequence[Site]) -> bool:
    """Whether the target is a number that is only ever 0 or 1, and so names two classes."""
    numbers = [site.rows.target for site in sites if isinstance(site.rows.target, np.ndarray)]
    if not numbers or network.noise is not None:
        return False
    values = np.concatenate(numbers)
    return bool(values.any() and not values.all() and np.isin(values, (0, 1)).all())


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
            how = "name a table" if only is None else f"name the file of {only} with --data"
            raise BaygoError(f"no data was given: {how}, or put `data` in the network file")
        return Dataset((), columns)
    sites = {site.id: site for dataset in datasets for site in dataset.sites}
    notes = tuple(note for dataset in datasets for note in dataset.notes)
    return Dataset(tuple(sites.values()), datasets[-1].columns, datasets[0].test, notes)


def _read_own(network: Network, files: Sequence[tuple[str, str]], columns: Columns) -> Dataset:
    if len({name for name, _ in files}) < len(files):
        raise BaygoError("a member's `data` is one file")
    if columns.settled and all(Path(source).suffix == ".safetensors" for _, source in files):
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
        return load_apart(sources, columns, agents)
    return load(sources, columns, agents=agents, split=network.split, seed=network.seed)


def load_test(network: Network, dataset: Dataset, table: Any, notes: list[str]) -> Rows | None:
    if table is None and network.test is not None and network.test.endswith(".safetensors"):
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


def _choose_model(network: Network, sites: Sequence[Site]) -> tuple[str, str]:
    batches = [site.rows for site in sites]
    if not batches:
        raise BaygoError("an agent without rows needs `model` in the network file")
    if network.hypotheses is not None:
        return "discrete", "has hypotheses"
    if any(isinstance(each, np.ndarray) and each.ndim > 1 for each in batches[0].features.values()):
        return "mlp", "is predicted from images or other arrays"
    if isinstance(batches[0].target, Labels):
        return "logistic", "is categorical"
    if _is_binary(network, sites):
        return "logistic", "is 0 or 1"
    values = np.concatenate([np.asarray(rows.target) for rows in batches])
    whole = len(values) and network.noise is None and values.min() == 0 and not (values % 1).any()
    # Larger whole numbers are more often measurements, such as ages, than counts.
    if whole and np.median(values) <= 10 and network.algorithm == "baygo":
        return "poisson", "holds small counts"
    return "linear", "is a number"
