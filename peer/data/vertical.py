"""Reading sites whose tables have different columns, as the views of social learning do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from peer.data.columns import Columns
from peer.data.formats.opening import Source, is_path, open_table
from peer.data.sources import Dataset, listed, load, source_ids
from peer.errors import BaygoError


def load_vertical(
    sources: Sequence[Source] | Mapping[str, Source],
    columns: Columns,
    agents: int | Sequence[str] | None = None,
) -> Dataset:
    """One site a source, with those of the features that it has. `columns` ends as the union."""
    given = listed(sources)
    parts = [
        load({name: source}, _within(source, name, columns))
        for name, source in zip(source_ids(sources, agents), given, strict=True)
    ]
    settled = replace(
        parts[0].columns,
        features=_union(part.columns.features for part in parts),
        categorical=_union(part.columns.categorical for part in parts),
        yes_no=_union(part.columns.yes_no for part in parts),
    )
    if columns.settled:
        settled = columns
    elif absent := set(map(str.casefold, columns.features or ())) - set(
        map(str.casefold, settled.features or ())
    ):
        raise BaygoError(f"no site has the feature {min(absent)!r}")
    sites = tuple(site for part in parts for site in part.sites)
    return Dataset(sites, settled, None, tuple(note for part in parts for note in part.notes))


def _within(source: Source, site: str, columns: Columns) -> Columns:
    name = str(source) if is_path(source) else f"the table of site {site}"
    table = open_table(source, replace(columns, features=None), name)

    def present(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(each for each in names if table.find(each) is not None)

    return replace(
        columns,
        features=None if columns.features is None else present(columns.features),
        categorical=present(columns.categorical or ()),
        yes_no=present(columns.yes_no),
    )


def _union(lists: Iterable[Sequence[str] | None]) -> tuple[str, ...]:
    return tuple({name.casefold(): name for names in lists for name in names or ()}.values())
