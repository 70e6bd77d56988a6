"""Folders of images and data sets as sites' rows, of which only the targets are held in memory."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from peer.data.columns import Columns
from peer.data.formats.opening import Source, is_path
from peer.data.images import USUAL_SHAPE, ImageFolder
from peer.data.rows import ITEM, Labels, Rows, Site
from peer.data.shards import read_site
from peer.data.sites import agent_ids
from peer.data.sources import Dataset, listed, refuse_repeats, source_ids
from peer.data.splits import assign, group, parse_split
from peer.errors import BaygoError
from peer.models.neural.store import LABEL, DatasetOpener, DatasetStore, is_dataset


def load_lazily(
    sources: Sequence[Source] | Mapping[str, Source],
    columns: Columns,
    opener: DatasetOpener,
    agents: int | Sequence[str] | None,
    split: str,
    seed: int,
) -> Dataset:
    """As `peer.data.sources.load`. A site whose data set fails gets no rows, and a `problem`."""
    rule, given = parse_split(split), listed(sources)
    one_each = isinstance(sources, Mapping) or len(given) > 1
    if columns.derives or columns.site or rule.column or columns.features not in (None, (ITEM,)):
        raise BaygoError(
            "a folder of images or a data set has no columns for --features, --formula, --where, "
            "--event, --site or a threshold"
        )
    if one_each and rule.kind != "iid":
        raise BaygoError(f"The split {split!r} shares out one source, but there is one a site.")
    refuse_repeats(given)
    ids = source_ids(sources, agents) if one_each else agent_ids(agents or 1)
    sites = [_site(name, source, opener) for name, source in zip(ids, given, strict=False)]
    stores = [site.rows.store for site in sites if isinstance(site.rows.store, DatasetStore)]
    if not stores:
        raise BaygoError(" ".join(f"{site.problem.removesuffix('.')}." for site in sites[:5]))
    notes = [note for store in stores for note in store.notes]
    if all(map(is_path, given)) and not (opener.opens_all or opener.image_shape):
        shapes = {store.dataset.stored_shape for store in stores}
        opener = replace(opener, image_shape=shapes.pop() if len(shapes) == 1 else USUAL_SHAPE)
        sites = [_site(name, source, opener) for name, source in zip(ids, given, strict=False)]
        shape = ",".join(map(str, opener.image_shape or ()))
        notes.append(
            f"Images are read as {shape} (channels,height,width). --image-shape overrides."
        )
    like = _alike([site for site in sites if not site.problem])
    sites = [replace(site, rows=like[:0]) if site.problem else site for site in sites]
    if not one_each:
        by = like.target
        assert by is not None
        by = by if isinstance(by, Labels) or by.ndim == 1 else by[:, 0]
        shares = group(assign(rule, by, len(ids), seed), len(ids))
        whole, others = sites[0], replace(sites[0], left_out={})
        sites = [
            replace(others if at else whole, id=name, rows=like[share])
            for at, (name, share) in enumerate(zip(ids, shares, strict=True))
        ]
    return Dataset(tuple(sites), _settled(columns, like), None, tuple(notes), not one_each)


def labelled_rows(store: DatasetStore) -> Rows:
    target = (rows := store.rows()).target
    if target is None:
        raise BaygoError("an item must be (input, target), or a dict with the key `label`")
    if isinstance(target, Labels) and target.levels == ("",):
        raise BaygoError("the images must lie in one sub-folder for each class")
    return rows


def staged_site(path: Path, opener: DatasetOpener) -> Site:
    """From the file by which a launcher hands an agent its rows."""
    site = read_site(path)
    if not len(site.rows):
        return site
    return replace(site, rows=opener.open(site.source).reopened(site.rows))


def _site(name: str, source: Source, opener: DatasetOpener) -> Site:
    where = os.fspath(source) if is_path(source) else ""
    try:
        rows = labelled_rows(store := opener.open(source))
        left_out = store.dataset.left_out if isinstance(store.dataset, ImageFolder) else {}
    except BaygoError as error:
        if not (opener.opens_all or is_dataset(source)):  # no code of the user's has failed
            raise BaygoError(f"site {name}: {error}") from None
        return Site(name, Rows({}), where, problem=f"{name} goes on without its rows: {error}")
    return Site(name, rows, where, left_out)


def _alike(sites: Sequence[Site]) -> Rows:
    """The first site's rows, if all sites have inputs and targets of their kind."""

    def kind(rows: Rows) -> str:
        assert rows.store is not None and rows.target is not None
        target = rows.target
        what = "a class" if isinstance(target, Labels) else f"{target[0].size} numeric targets"
        return f"the shape {rows.store.shape} and {what}" if rows.store.shape else what

    kinds = {kind(site.rows): site.id for site in sites}
    if len(kinds) > 1:
        told = ", but ".join(f"{each} at {name}" for each, name in list(kinds.items())[:2])
        raise BaygoError(f"the sites' data sets differ: a row has {told}")
    return sites[0].rows


def _settled(columns: Columns, like: Rows) -> Columns:
    name, target = columns.target or LABEL, like.target
    is_class = isinstance(target, Labels)
    if columns.settled and is_class != (name in (columns.categorical or ())):
        kinds = ("numbers", "classes")
        raise BaygoError(f"the study's targets are {kinds[not is_class]}, not {kinds[is_class]}")
    width = sum(getattr(target, "shape", ())[1:])
    return replace(
        columns,
        target=name,
        targets=tuple(f"{name}{at + 1}" for at in range(width)),
        features=(ITEM,),
        categorical=(name,) * is_class,
        settled=True,
        lazy=True,
    )
