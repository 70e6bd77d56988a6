"""Reads the sources that the settings name, and settles the columns and the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from peer.assembly.apart import load_apart
from peer.assembly.stored import choices_of_agent, choices_of_run
from peer.config.files import from_options
from peer.config.network import Network
from peer.data.codings import refuse_recoded, with_codings
from peer.data.columns import Columns
from peer.data.formats.opening import Source, is_path
from peer.data.rows import Labels, Rows
from peer.data.shards import read_site
from peer.data.side_tables import number, read_text_table
from peer.data.sources import Dataset, header_of, is_site, load, read_rows, with_classes
from peer.data.values import key
from peer.errors import BaygoError
from peer.models.choice import choose_model, two_classes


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
    network: Network,
    tables: Any,
    only: str | None,
    own_model: bool = False,
    state: Path | None = None,
) -> tuple[Dataset, Network, list[str]]:
    """`only` is the one agent whose rows are needed, and `state` its folder."""
    if isinstance(hypotheses := network.hypotheses or {}, Path):
        hypotheses = _read_hypotheses(hypotheses)
        network = network.changed(hypotheses=hypotheses)
    # Two values of the target are taken for one outcome, unless the user has said what it is.
    said = key(network.target or "") in map(key, (*(network.categorical or ()), *network.yes_no))
    may_be_binary = network.model in (None, "logistic") and not (
        said or network.noise or hypotheses
    )
    network, stays_numeric = _resumed(network, tables, only, state)
    # A file that is followed may end in half a line.
    columns = replace(columns_of(network), growing=network.follow and only is not None)
    keys = {term.casefold() for each in hypotheses.values() for term in each}
    # Hypotheses without an intercept give the probabilities of classes.
    if network.model == "logistic" or (keys and "intercept" not in keys and not network.noise):
        columns = _with_categorical_target(columns)
    dataset, alone = _read(network, columns, tables, only)
    notes, target = list(dataset.notes), dataset.columns.target
    binary = target if may_be_binary else None
    if not network.settled and not dataset.dealt:
        refuse_recoded(dataset.sites, binary)
    batches = [site.rows for site in dataset.sites]
    if network.model is None and own_model:
        # The name only says what kind of target the user's model gets: the kind that was read.
        of_classes = any(isinstance(rows.target, Labels) for rows in batches)
        network = network.changed(model="logistic" if of_classes else "linear")
    elif network.model is None:
        model, reason = _choose_model(network, batches, dataset.dealt, alone)
        notes.append(f"The model is {model}: {target} {reason}. --model overrides.")
        network = network.changed(model=model)
    if alone:
        dataset = replace(dataset, sites=(with_codings(dataset.sites[0], binary),))
    free = network.is_neural and not (network.settled or network.noise or stays_numeric)
    if network.model == "logistic" or (free and two_classes(batches)):
        dataset = with_classes(dataset)
    return dataset, with_columns(network, dataset.columns), notes


def _resumed(
    network: Network, tables: Any, only: str | None, state: Path | None
) -> tuple[Network, bool]:
    """With the defaults that stored work began with, and whether its target was a number."""
    if network.settled:
        return network, False
    if only is None:
        held = choices_of_run(network.out, network.target) if network.out else {}
        found = from_options(held)
        changes = {
            name: getattr(found, name)
            for name in held
            if getattr(network, name) in (None, False, {})
        }
        for name in held.keys() & {"categorical", "yes_no"}:
            listed = *getattr(found, name), *(getattr(network, name) or ())
            changes[name] = tuple(dict.fromkeys(listed))
        return network.changed(**changes), False
    sources = list(tables.values()) if tables else network.members[only].data
    chosen = state and sources and choices_of_agent(state, network.target or "")
    if not chosen:
        return network, False
    target = key(network.target or "")
    header = header_of(sources[0], replace(columns_of(network), growing=network.follow))
    names = [name for name in header if key(name) in chosen.kinds]
    kept = tuple(name for name in names if key(name) != target)
    return network.changed(
        model=network.model or chosen.model,
        features=kept if network.features is None else network.features,
        categorical=(*(network.categorical or ()), *(n for n in names if chosen.kinds[key(n)])),
    ), not chosen.kinds[target]


def _read_hypotheses(path: Path) -> dict[str, dict[str, float]]:
    hypotheses: dict[str, dict[str, float]] = {}
    for row in read_text_table(path, expected=("name",)):
        if (name := row.pop("name")) in hypotheses:
            raise BaygoError(f"{path} has two hypotheses named {name!r}")
        hypotheses[name] = {
            key: number(text, f"{path}, {name}, {key}") for key, text in row.items()
        }
    return hypotheses


def _with_categorical_target(columns: Columns) -> Columns:
    if columns.target is None or columns.target in (columns.categorical or ()):
        return columns
    return replace(columns, categorical=(*(columns.categorical or ()), columns.target))


def _read(
    network: Network, columns: Columns, tables: Any, only: str | None
) -> tuple[Dataset, bool]:
    """The rows, and whether they are those of a site that settles its columns alone."""
    own = {name: each.data for name, each in network.members.items() if each.data}
    if any(len(own[name]) > 1 for name in own if only in (None, name)):
        raise BaygoError("a member's `data` is one file")
    sharers = [name for name in network.members if name not in own]
    files = {name: sources[0] for name, sources in own.items() if only in (None, name)}
    shared = () if only in own else network.data
    if tables is not None:
        files, shared = ({}, tables) if only is None else (tables, ())
    datasets = []
    if len(shared):
        named = len(shared) == 1 and network.site is None and not isinstance(shared, Mapping)
        agents = network.agents if network.agents is not None else (named and sharers) or None
        one_each = network.site is None and (len(shared) > 1 or isinstance(shared, Mapping))
        datasets.append(_load_sources(network, shared, columns, agents, one_each))
        columns = datasets[0].columns
    apart = only is not None and len(network.members) > 1 and network.algorithm != "social"
    apart = apart and bool(files) and not columns.settled
    datasets += _read_own(network, files, columns, only, apart)
    if not datasets:
        if only is None or not columns.settled:
            how = "name a table" if only is None else f"name the file of {only} with --data"
            raise BaygoError(f"no data was given: {how}, or put `data` in the network file")
        return Dataset((), columns), False
    sites = {site.id: site for dataset in datasets for site in dataset.sites}
    notes = tuple(note for dataset in datasets for note in dataset.notes)
    whole = Dataset(
        tuple(sites.values()),
        datasets[-1].columns,
        datasets[0].test,
        notes,
        len(datasets) == 1 and datasets[0].dealt,
    )
    return whole, apart and len(sites) == 1


def _read_own(
    network: Network, files: Mapping[str, Source], columns: Columns, only: str | None, alone: bool
) -> list[Dataset]:
    """Of a file that has the site column, a member takes its own rows."""
    staged = [is_path(each) and Path(each).suffix == ".safetensors" for each in files.values()]
    if columns.settled and files and all(staged):
        sites = (replace(read_site(Path(source)), id=name) for name, source in files.items())
        return [Dataset(tuple(sites), columns)]
    column, datasets = columns.site, []
    mixed = [n for n in files if column and key(column) in map(key, header_of(files[n], columns))]
    if plain := {name: source for name, source in files.items() if name not in mixed}:
        each_own = network.changed(split="iid"), plain, replace(columns, site=None)
        datasets.append(_load_sources(*each_own, None, True, alone))
        columns = replace(datasets[0].columns, site=column)
    for name in mixed:
        whole = load([files[name]], columns, alone=alone)
        found = [replace(site, id=name) if is_site(site.id, name) else site for site in whole.sites]
        if name not in (ids := [site.id for site in found]) and not network.follow:
            raise BaygoError(
                f"{found[0].source} has no rows of {name}: column {column!r} names "
                f"{', '.join(ids)[:300]}"
            )
        # A lone agent settles on every site's rows that it has, as `simulate` would.
        datasets.append(replace(whole, sites=tuple(s for s in found if only or s.id == name)))
        columns = whole.columns
    return datasets


def _load_sources(
    network: Network,
    sources: Any,
    columns: Columns,
    agents: int | Sequence[str] | None,
    one_each: bool,
    alone: bool = False,
) -> Dataset:
    if one_each and network.algorithm == "social" and network.split == "iid":
        return load_apart(sources, columns, agents)
    split, seed = network.split, network.seed
    return load(sources, columns, agents=agents, split=split, seed=seed, alone=alone)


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


def _choose_model(
    network: Network, batches: Sequence[Rows], dealt: bool, alone: bool
) -> tuple[str, str]:
    if not batches:
        raise BaygoError("an agent without rows needs `model` in the network file")
    if network.hypotheses is not None:
        return "discrete", "has hypotheses"
    models = ("linear",) if network.noise else ("linear", "logistic")
    counts = () if network.noise or network.algorithm != "baygo" else ("poisson",)
    return choose_model(batches, (*models, *counts), dealt, alone)
