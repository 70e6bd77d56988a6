"""The ways in: sources to learn from, more rows for a site, and rows to test on or predict."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from peer.data import sensors
from peer.data.cleaning import missing
from peer.data.cleaning.reader import Typed
from peer.data.cleaning.typed import require_target
from peer.data.columns import Columns
from peer.data.formats.cells import MAX_LEVELS, Table
from peer.data.formats.files import enough_memory
from peer.data.formats.opening import Source, is_path, open_table
from peer.data.formulas.deriving import derive
from peer.data.rows import Column, Labels, Rows, Site, concatenate
from peer.data.sites import (
    agent_ids,
    complete_case_notes,
    emptied_notes,
    ids_from_paths,
    merge,
    share_out,
    split_owners,
)
from peer.data.spelling import level_key, number_level
from peer.data.splits import Split, parse_split
from peer.data.values import key, quoted, tidy
from peer.errors import BaygoError


@dataclass(frozen=True)
class Dataset:
    """`columns` is settled, and every site's features have its spellings, in its order."""

    sites: tuple[Site, ...]
    columns: Columns
    test: Rows | None = None
    notes: tuple[str, ...] = ()
    dealt: bool = False  # the sites are shares of one source, made by a split


@enough_memory()
def load(
    sources: Sequence[Source] | Mapping[str, Source],
    columns: Columns,
    *,
    agents: int | Sequence[str] | None = None,
    split: str = "iid",
    seed: int = 0,
    alone: bool = False,
) -> Dataset:
    """Read and clean the sources, a list or a mapping from site ids, and share out their rows.

    `alone`: these are one site's rows, and the other sites read theirs elsewhere.
    """
    rule = parse_split(split)
    if is_path(sources):
        sources = [sources]
    given = listed(sources)
    if not given:
        raise BaygoError("No data was given.")
    ids = None if agents is None else agent_ids(agents)
    one_each = isinstance(sources, Mapping) or len(given) > 1
    if rule.kind != "iid" and (one_each or columns.site is not None):
        raise BaygoError(
            f"The split {quoted(split)} shares out one source, but these rows have their sites."
        )
    if not one_each and _is_demo(given[0]):
        return _demo(columns, ids or agent_ids(sensors.SITES), rule, seed)
    if rule.column is not None:
        columns = replace(columns, extra=(*columns.extra, rule.column))

    refuse_repeats(given)
    owners = source_ids(sources, agents) if one_each and columns.site is None else None
    tables = [
        open_table(
            source, columns, _name(source, number, len(given), owners[number] if owners else None)
        )
        for number, source in enumerate(given)
    ]
    may_be_empty, columns = (
        columns.settled or (alone and bool(columns.where)),
        replace(columns, growing=False),
    )
    typed, columns, notes = derive(tables, require_target(tables[0], columns), alone)
    _refuse_copies([source for source, each in zip(given, typed, strict=True) if each.count > 2])

    parts: list[tuple[Site, tuple[str, ...]]] = []
    for number, (source, table, each) in enumerate(zip(given, tables, typed, strict=True)):
        if each.site is not None:
            names, holders = list(each.site.levels), each.site.codes
            notes += _siteless_notes(each, table, columns)
        else:
            names = [owners[number]] if owners else ids or ["a1"]
            holders = split_owners(each, columns, rule, len(names), seed)
        parts += share_out(each, columns, names, holders, _name(source, number, len(given)))
    sites = merge([site for site, _ in parts], columns.site is not None)
    if columns.site is not None:
        sites = _arranged(sites, agents, columns.site)
    emptied = emptied_notes(sites, {key(site.id): absent for site, absent in parts})
    if not sites or not (may_be_empty or any(len(site.rows) for site in sites)):
        found = " ".join(emptied[:10] or notes[:10]) if any(each.count for each in typed) else ""
        raise BaygoError(f"There are no usable rows in {tables[0].name}. {found}".strip())

    tests = [_read(table.test, columns)[0] for table in tables if table.test is not None]
    test, dealt = concatenate(tests) if tests else None, not one_each and columns.site is None
    notes += emptied + complete_case_notes(sites, columns, dealt)
    return Dataset(tuple(sites), columns, test, tuple(notes), dealt)


@enough_memory()
def read_rows(source: Source, columns: Columns) -> tuple[Rows, np.ndarray]:
    """A test set or rows to predict, and for each row of the source whether it is among them.

    Of a source that comes with a test set of its own, such as `mnist`, that is what is read.
    """
    if _is_demo(source):
        raise BaygoError("'demo' has no rows to test on or predict. Give a table.")
    table = open_table(source, columns, _name(source, 0, 1))
    return _read(table.test or table, columns)


@enough_memory()
def read_views(
    source: Source, columns: Columns, views: Sequence[tuple[str, ...]]
) -> tuple[list[tuple[Rows, np.ndarray]], Column | None]:
    """From one reading: `read_rows` of each set of features, and any target, with its gaps."""
    features = tuple(dict.fromkeys(name for view in views for name in view))
    inputs = replace(columns, target=None, features=features, site=None, extra=(), roles={})
    table = open_table(source, inputs, _name(source, 0, 1))
    table = table.test or table
    target = columns.target if table.find(columns.target or "") is not None else None
    (typed,), _, _ = derive([table], replace(inputs, target=target))
    parts = [replace(typed, values={name: typed.values[name] for name in view}) for view in views]
    found = [
        missing.complete_rows(part, replace(inputs, features=view))[:2]
        for part, view in zip(parts, views, strict=True)
    ]
    return found, typed.values.get(target or "")


@enough_memory()
def read_own_rows(source: Source, columns: Columns, site: str) -> tuple[Rows, dict[str, int]]:
    """More rows for one site, and the counts left out. A site column, if it is there, is obeyed."""
    return own_rows(open_table(source, columns, _name(source, 0, 1)), columns, site)[:2]


def own_rows(
    table: Table, columns: Columns, site: str
) -> tuple[Rows, dict[str, int], Columns, int]:
    """The same of an open table, with the settled columns and the number of rows read."""
    if columns.site is None or table.find(columns.site) is None:
        columns = replace(columns, site=None)
    (typed,), columns, _ = derive([table], columns)
    others = 0
    if typed.site is not None:
        blank = np.zeros(typed.count, dtype=bool) if typed.blank is None else typed.blank
        own = [at for at, name in enumerate(typed.site.levels) if is_site(name, site)]
        typed.blank = blank | ~np.isin(typed.site.codes, own)
        others = int(np.count_nonzero(typed.blank & ~blank))
    rows, _, left_out = missing.complete_rows(typed, columns)
    left_out |= {f"not of the site {site}": others} if others else {}
    return rows, left_out, columns, typed.count


def listed(sources: Sequence[Source] | Mapping[str, Source]) -> list[Source]:
    return list(sources.values() if isinstance(sources, Mapping) else sources)


def is_site(written: str, site: str) -> bool:
    """Whether a value of the site column names this site."""
    return level_key(tidy(written)) == level_key(tidy(site))


def header_of(source: Source, columns: Columns) -> tuple[str, ...]:
    return open_table(source, replace(columns, site=None), _name(source, 0, 1)).header


def with_classes(dataset: Dataset) -> Dataset:
    """With a class for each value of a numeric target."""
    target, columns = dataset.columns.target or "", dataset.columns
    if target in (columns.categorical or ()):
        return dataset

    def classes(rows: Rows) -> Rows:
        values, codes = np.unique(np.asarray(rows.target), return_inverse=True)
        if len(values) > MAX_LEVELS:
            raise BaygoError(f"{quoted(target)} has more classes than the limit of {MAX_LEVELS:,}.")
        levels = tuple(number_level(float(value)) for value in values)
        return replace(rows, target=Labels(codes.astype(np.int32), levels))

    return replace(
        dataset,
        sites=tuple(replace(site, rows=classes(site.rows)) for site in dataset.sites),
        columns=replace(columns, categorical=(target, *(columns.categorical or ()))),
        test=dataset.test and classes(dataset.test),
    )


def _read(table: Table, columns: Columns) -> tuple[Rows, np.ndarray]:
    if columns.features is not None:
        columns = replace(columns, site=None)
    (typed,), columns, _ = derive([table], replace(columns, extra=()))
    return missing.complete_rows(typed, columns)[:2]


def _is_demo(source: Source) -> bool:
    return isinstance(source, str) and source == "demo"


def _demo(columns: Columns, ids: Sequence[str], split: Split, seed: int) -> Dataset:
    if columns.site is not None or split.kind != "iid":
        raise BaygoError("The demo generates each agent's rows, so it takes no site or split.")
    frames = {}
    for index, name in enumerate(ids):
        rows = sensors.sensor_rows(seed, index)
        frames[name] = {**rows.features, sensors.TARGET: rows.target}
    dataset = load(frames, replace(columns, target=columns.target or sensors.TARGET))
    return replace(dataset, sites=tuple(replace(site, source="demo") for site in dataset.sites))


def _name(source: Source, number: int, count: int, site: str | None = None) -> str:
    if is_path(source):
        return os.fspath(source) + (f" (site {site})" if site else "")
    if site:
        return f"the table of site {site}"
    return "the table" if count == 1 else f"table {number + 1}"


def refuse_repeats(sources: Sequence[Source]) -> None:
    seen = set()
    for source in filter(is_path, sources):
        if (path := os.path.realpath(source)) in seen:
            raise BaygoError(f"{source} is given twice, which would count its rows twice.")
        seen.add(path)


def _refuse_copies(sources: Sequence[Source]) -> None:
    paths = (Path(source).expanduser() for source in sources if is_path(source))
    files = [path for path in paths if path.is_file()]
    sizes = Counter(path.stat().st_size for path in files)
    seen: dict[bytes, Path] = {}
    for path in (path for path in files if sizes[path.stat().st_size] > 1):
        with path.open("rb") as file:
            first = seen.setdefault(hashlib.file_digest(file, "sha256").digest(), path)
        if first != path:
            raise BaygoError(f"{path} is a copy of {first}, which would count its rows twice.")


def source_ids(
    sources: Sequence[Source] | Mapping[str, Source], agents: int | Sequence[str] | None
) -> list[str]:
    if agents is not None and len(agent_ids(agents)) != len(sources):
        raise BaygoError(
            f"Each of the {len(sources)} sources is one site, so there cannot be "
            f"{len(agent_ids(agents))} agents."
        )
    if isinstance(sources, Mapping):
        return agent_ids([str(name) for name in sources])
    if agents is not None and not isinstance(agents, int):
        return list(agents)
    if all(map(is_path, sources)):
        return ids_from_paths([os.fspath(source) for source in sources])
    return agent_ids(len(sources))


def _siteless_notes(typed: Typed, table: Table, columns: Columns) -> list[str]:
    assert typed.site is not None
    lost = missing.gaps(typed.site) & (True if typed.blank is None else ~typed.blank)
    if not lost.any():
        return []
    column, count = quoted(columns.site or ""), np.count_nonzero(lost)
    return [f"{table.name}: rows with no {column} belong to no site: {count:,} left out."]


def _arranged(sites: list[Site], agents: int | Sequence[str] | None, column: str) -> list[Site]:
    """The sites of a site column, in the order and spelling of `agents` where it names them."""
    if isinstance(agents, int) and agents != len(sites):
        raise BaygoError(f"Column {quoted(column)} names {len(sites)} sites, not {agents}.")
    if agents is None or isinstance(agents, int):
        return sorted(sites, key=lambda site: key(site.id))
    found = {key(site.id): site for site in sites}
    if odd := sorted(found.keys() ^ set(map(key, agents))):
        raise BaygoError(
            f"The agents and the sites in column {quoted(column)} differ in: {', '.join(odd)}."
        )
    return [replace(found[key(name)], id=name) for name in agents]
