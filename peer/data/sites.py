"""Who holds which rows: the sites' ids, their shares, and what each had to leave out."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from peer.data.cleaning import missing
from peer.data.cleaning.reader import Typed
from peer.data.columns import Columns
from peer.data.rows import MissingValues, Site, concatenate
from peer.data.spelling import level_key
from peer.data.splits import Split, assign, group
from peer.data.values import key, quoted
from peer.errors import BaygoError

MAX_SITES = 2_000


def agent_ids(agents: int | Sequence[str]) -> list[str]:
    count = agents if isinstance(agents, int) else len(agents)
    if not 1 <= count <= MAX_SITES:
        raise BaygoError(f"The number of agents must be from 1 to {MAX_SITES:,}, not {count}.")
    if isinstance(agents, int):
        return [f"a{number}" for number in range(1, agents + 1)]
    for name, uses in Counter(agents).items():
        if uses > 1:
            raise BaygoError(f"Two agents have the id {quoted(name)}.")
    return list(agents)


def ids_from_paths(paths: Sequence[str]) -> list[str]:
    """Each file's stem, or else its folder, or as much of its path as tells them apart."""
    files = [Path(os.path.abspath(path)) for path in paths]
    stems = [Path(file.stem if file.suffix.lower() == ".gz" else file.name).stem for file in files]
    choices = [stems, [file.parent.name for file in files]]
    choices += [[f"{file.parent.name}-{stem}" for file, stem in zip(files, stems, strict=True)]]
    choices += [[file.name for file in files]]
    for ids in choices:
        if len(set(map(key, ids))) == len(ids):
            return ids
    root = os.path.commonpath(files)
    return ["-".join(file.relative_to(root).parts) for file in files]


def split_owners(typed: Typed, columns: Columns, split: Split, count: int, seed: int) -> np.ndarray:
    """Usable rows go by the split. The others are dealt out in turn, only to be counted."""
    if count == 1:
        return np.zeros(typed.count, dtype=np.int16)
    complete = missing.usable(typed)
    by = split.column or columns.target or columns.roles.get("time") or next(iter(typed.values))
    name = next(n for n in typed.values if key(n) == key(by))
    owners = np.zeros(typed.count, dtype=np.int16)
    owners[complete] = assign(split, typed.values[name][complete], count, seed)
    lacking = missing.incomplete(typed, complete)
    owners[lacking] = np.arange(len(lacking)) % count
    return owners


def share_out(
    typed: Typed, columns: Columns, ids: Sequence[str], owners: np.ndarray, source: str
) -> Iterator[tuple[Site, tuple[str, ...]]]:
    """Each site, with the columns in which it has no value at all if it has no usable row."""
    if not ids:
        return
    complete = missing.usable(typed)
    lacking = missing.incomplete(typed, complete)
    accounts = [missing.account(typed, lacking[own]) for own in group(owners[lacking], len(ids))]
    shares = missing.take(typed, columns, group(np.where(complete, owners, -1), len(ids)))
    for name, rows, (left_out, gaps, absent) in zip(ids, shares, accounts, strict=True):
        site = Site(name, rows, source, left_out, codings=typed.codings, missing_values=gaps)
        yield site, () if len(rows) else absent


def merge(parts: Sequence[Site], by_key: bool) -> list[Site]:
    """Join the parts of a site whose rows are in several files; `by_key`, however it is spelt."""
    by_id: dict[str, list[Site]] = {}
    for part in parts:
        by_id.setdefault(level_key(part.id) if by_key else part.id, []).append(part)
    return [
        Site(
            own[0].id,
            concatenate([part.rows for part in own]),
            ", ".join(part.source for part in own),
            dict(sum((Counter(part.left_out) for part in own), Counter[str]())),
            codings=own[0].codings,
            missing_values=missing_values_of(own),
        )
        for own in by_id.values()
    ]


def missing_values_of(sites: Iterable[Site]) -> dict[str, MissingValues]:
    """Of all of them together, the emptiest column first."""
    found: dict[str, MissingValues] = {}
    for name, more in (each for site in sites for each in site.missing_values.items()):
        held = found.get(name, MissingValues(0, 0))
        found[name] = MissingValues(held.rows + more.rows, held.only_this + more.only_this)
    return dict(sorted(found.items(), key=lambda item: -item[1].rows))


def complete_case_notes(sites: Sequence[Site], columns: Columns, dealt: bool) -> list[str]:
    """What leaving out the rows with a missing value costs. `dealt`: the sites are mere shares."""

    def lost(site: Site) -> int:
        return sum(n for why, n in site.left_out.items() if why.startswith(missing.MISSING))

    if not (by_column := missing_values_of(sites)):
        return []
    total, used = sum(map(lost, sites)), sum(len(site.rows) for site in sites)
    listed = [f"{quoted(n)} in {rows:,} ({only:,})" for n, (rows, only) in by_column.items()]
    note = (
        f"Missing values cost {total:,} of {total + used:,} rows. By column (and as the only "
        f"gap): {', '.join(listed[:10] + ['...'] * (len(listed) > 10))}."
    )
    if len(sites) > 1 and not dealt:
        worst = max(sites, key=lambda site: lost(site) / max(lost(site) + len(site.rows), 1))
        note += (
            f" Site {worst.id} loses most: {lost(worst):,} of {lost(worst) + len(worst.rows):,}."
        )
    levelled = set(columns.categorical or ()) & set(columns.features or ())
    if names := [name for name in by_column if name in levelled and by_column[name].only_this]:
        note += f" --unknown gives the gaps in {quoted(names[0])} a level of their own."
    return [note]


def emptied_notes(sites: Sequence[Site], absent: dict[str, tuple[str, ...]]) -> list[str]:
    """Which columns left which sites with no rows."""
    notes = []
    by_column: dict[str, list[str]] = {}
    for site in sites:
        if len(site.rows):
            continue
        for column in absent[key(site.id)]:
            by_column.setdefault(column, []).append(site.id)
        if not absent[key(site.id)]:
            counts = ", ".join(f"{count:,} {reason}" for reason, count in site.left_out.items())
            notes.append(f"Site {site.id} has no usable rows" + (f": {counts}." if counts else "."))
    return [
        f"Column {quoted(column)} has no values at {', '.join(ids)}, which leaves no rows there."
        for column, ids in sorted(by_column.items(), key=lambda item: -len(item[1]))
    ] + notes
