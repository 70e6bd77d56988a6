"""Reads the sources that the settings name: the shared ones, and each member's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from peer.catalogue import names_code
from peer.data.columns import Columns
from peer.data.formats.opening import Source, is_path
from peer.data.rows import ITEM, Rows, Site
from peer.data.shards import read_site
from peer.data.sources import Dataset, header_of, is_site, listed, load, read_rows
from peer.data.values import key
from peer.data.vertical import load_vertical
from peer.errors import BaygoError
from peer.models.neural.architecture import import_factory
from peer.models.neural.job import Job, is_job
from peer.models.neural.store import DatasetOpener
from peer.study.lazy_sources import labelled_rows, load_lazily, staged_site
from peer.study.settings import Settings


@dataclass(frozen=True)
class Reader:
    """`only` is the one agent whose rows are needed. `tables` stand in for the files."""

    settings: Settings
    tables: Any = None
    only: str | None = None
    vertical: bool = False  # the sites' tables have different columns
    factory: Any = None  # the model's code, if it was given and not named

    @cached_property
    def opener(self) -> DatasetOpener:
        schema, name = self.settings.schema, self.settings.learning.model or ""
        code = self.factory or (import_factory(name) if names_code(name) else None)
        job = Job.of(code) if is_job(code) else None
        return DatasetOpener(job, schema.target, schema.image_shape or schema.shapes.get(ITEM))

    def read(self, columns: Columns) -> tuple[Dataset, bool]:
        """The rows, and whether they are those of a site that settles its columns alone."""
        members, sites, only = self.settings.network.members, self.settings.sites, self.only
        own = {name: each.data for name, each in members.items() if each.data}
        if any(len(own[name]) > 1 for name in own if only in (None, name)):
            raise BaygoError("a member's `data` is one file")
        files = {name: sources[0] for name, sources in own.items() if only in (None, name)}
        shared = () if only in own else sites.data
        if self.tables is not None:
            files, shared = ({}, self.tables) if only is None else (self.tables, ())
        datasets = []
        if len(shared):
            one_each = columns.site is None and (len(shared) > 1 or isinstance(shared, Mapping))
            sharers = [name for name in members if name not in own]
            dealt = columns.site is None and not one_each
            agents = sites.agents if sites.agents is not None else (dealt and sharers) or None
            datasets.append(self._load(shared, columns, agents, one_each, sites.split))
            columns = datasets[0].columns
        alone = only is not None and len(members) > 1 and not self.vertical
        alone = alone and bool(files) and not columns.settled
        datasets += self._own(files, columns, alone)
        if not datasets:
            if only is None or not columns.settled:
                how = "name a table" if only is None else f"name the file of {only} with --data"
                raise BaygoError(f"no data was given: {how}, or put `data` in the network file")
            return Dataset((), columns), False
        found = {site.id: site for dataset in datasets for site in dataset.sites}
        whole = Dataset(
            tuple(found.values()),
            datasets[-1].columns,
            datasets[0].test,
            tuple(note for dataset in datasets for note in dataset.notes),
            len(datasets) == 1 and datasets[0].dealt,
        )
        return whole, alone and len(found) == 1

    def test_rows(self, dataset: Dataset, table: Any, notes: list[str]) -> Rows | None:
        named = self.settings.run.test
        if table is None and named is not None and named.endswith(".safetensors"):
            return self._staged(named).rows
        if (source := named if table is None else table) is None:
            return dataset.test
        if dataset.columns.lazy:
            return self._lazy_test_rows(dataset, source, notes)
        rows, usable = read_rows(source, dataset.columns)
        if lacking := len(usable) - len(rows):
            why = "have a missing value" + " or are excluded by --where" * bool(
                dataset.columns.where
            )
            notes.append(f"{lacking:,} test rows {why}, and are not scored.")
        return rows

    def _lazy_test_rows(self, dataset: Dataset, source: Source, notes: list[str]) -> Rows:
        """With images in the shape that the sites' have."""
        shapes = (site.rows.store.shape for site in dataset.sites if site.rows.store)
        opener = replace(self.opener, image_shape=self.opener.image_shape or next(shapes, None))
        try:
            rows = labelled_rows(store := opener.open(source))
        except BaygoError as error:
            raise BaygoError(f"the test rows: {error}") from None
        notes += store.notes
        return rows

    def _staged(self, path: Source) -> Site:
        is_lazy = self.settings.schema.lazy
        return staged_site(Path(path), self.opener) if is_lazy else read_site(Path(path))

    def _own(self, files: Mapping[str, Source], columns: Columns, alone: bool) -> list[Dataset]:
        """Of a file that has the site column, a member takes its own rows."""
        staged = [is_path(each) and Path(each).suffix == ".safetensors" for each in files.values()]
        if columns.settled and files and all(staged):
            sites = (replace(self._staged(source), id=name) for name, source in files.items())
            return [Dataset(tuple(sites), columns)]
        column, datasets = columns.site, []
        mixed = [
            n for n in files if column and key(column) in map(key, header_of(files[n], columns))
        ]
        if plain := {name: source for name, source in files.items() if name not in mixed}:
            datasets.append(
                self._load(plain, replace(columns, site=None), None, True, "iid", alone)
            )
            columns = replace(datasets[0].columns, site=column)
        for name in mixed:
            whole = load([files[name]], columns, alone=alone)
            found = [replace(s, id=name) if is_site(s.id, name) else s for s in whole.sites]
            if (
                name not in (ids := [site.id for site in found])
                and not self.settings.streams.follow
            ):
                raise BaygoError(
                    f"{found[0].source} has no rows of {name}: column {column!r} names "
                    f"{', '.join(ids)[:300]}"
                )
            # A lone agent settles on every site's rows that it has, as `simulate` would.
            kept = tuple(site for site in found if self.only or site.id == name)
            datasets.append(replace(whole, sites=kept))
            columns = whole.columns
        return datasets

    def _load(
        self,
        sources: Any,
        columns: Columns,
        agents: int | Sequence[str] | None,
        one_each: bool,
        split: str,
        alone: bool = False,
    ) -> Dataset:
        seed = self.settings.learning.seed
        if not self.vertical and any(map(self.opener.takes, listed(sources))):
            return load_lazily(sources, columns, self.opener, agents, split, seed)
        if one_each and self.vertical and split == "iid":
            return load_vertical(sources, columns, agents)
        return load(sources, columns, agents=agents, split=split, seed=seed, alone=alone)
