"""From tables to typed columns: the one path that every source takes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from peer.data.cleaning import levels
from peer.data.cleaning.costly import costly_features
from peer.data.cleaning.kinds import ColumnKind, infer, is_unclear, is_yes_no, yes_no_codings
from peer.data.cleaning.marks import refuse_doubtful_na, refuse_sentinels
from peer.data.cleaning.reader import CellReader, Typed
from peer.data.columns import Columns
from peer.data.formats.cells import MAX_LEVELS, Table, listing
from peer.data.spelling import class_level
from peer.data.values import key, quoted
from peer.errors import BaygoError
from peer.options import split_commas

_NUMERIC_ROLES = ("time", "offset", "weight")


def clean(
    tables: Sequence[Table],
    asked: Columns,
    alone: bool = False,
    unused: Collection[str] = (),
    exclude: Callable[[Table, Typed], None] | None = None,
) -> tuple[list[Typed], Columns, list[str]]:
    """The tables' typed columns, the settled `Columns`, and notes on what was dropped or merged.

    `alone`: other sites settle their columns on their own, so nothing is guessed that their rows
    could overturn unnoticed. `unused` are the keys of columns that are no features by default.
    `exclude` marks the rows that are not asked for, whose gaps and odd values then do not count.
    """
    columns, optional = _resolve(tables, asked, unused)
    outcomes = _distinct([columns.target, *columns.roles.values()])
    wanted = _distinct([*outcomes, *(columns.features or ()), *columns.extra])
    declared = _declared(tables, columns)
    reader = CellReader(tables, columns, wanted, optional, declared)
    typed = reader.typed
    alone = alone and not columns.settled and not (typed[0].site and typed[0].site.levels[1:])
    notes = [note for table in tables for note in table.notes] + [
        f"{table.name}: column {position + 1} has no name, so it is not a feature."
        for table in (tables if optional else ())
        for position, name in enumerate(table.header)
        if not name and any(table.header[position:])
    ]
    kinds: dict[str, ColumnKind] = {}
    merges: dict[str, list[str]] = {}
    for name in wanted:
        cells = reader.cells(name)
        if alone and key(name) not in declared and is_unclear(name, cells[:1], name in optional):
            raise BaygoError(
                f"{tables[0].name}: one site's rows cannot show whether column {quoted(name)} "
                "holds categories. Give `init` --categorical for it, or --features without it."
            )
        kind = _kind(name, reader, columns, key(name) in declared, name not in optional)
        if kind is ColumnKind.NUMBERS:
            reader.convert_numbers(name)
        elif kind in (ColumnKind.LABELS, ColumnKind.YES_NO):
            if alone:
                typed[0].codings |= yes_no_codings(name, cells, kind)
            merges[name] = reader.convert_labels(name, _level_of(name, kind, columns))
        elif name in optional:
            notes.append(f"Column {quoted(name)} {kind.value}, so it is not a feature.")
            continue
        else:
            raise BaygoError(
                f"{tables[0].name}: column {quoted(name)} {kind.value}. Leave it out, turn it into "
                f"numbers, or, for up to {MAX_LEVELS:,} categories, name it in --categorical."
            )
        kinds[name] = kind
    where = tables[0].name if len(tables) == 1 else "The data"
    if not columns.settled:
        refuse_doubtful_na(where, {name: reader.words[name] for name in merges}, columns.missing)
    for table, each in zip(tables, typed, strict=True):
        if exclude:
            exclude(table, each)
    # A column that was declared categorical has been named too.
    spare = [name for name in kinds if name in optional and key(name) not in declared]
    spare = [] if columns.incomplete else spare
    keep_one = len(spare) == len(kinds.keys() & set(columns.features or ()))
    for name, why in costly_features(typed, [t.name for t in tables], spare, keep_one).items():
        notes.append(f"Column {quoted(name)} {why}, so it is not a feature. --features keeps it.")
        del kinds[name]
        for each in typed:
            del each.values[name]
    for table in tables:
        for name in kinds:
            table.position(name)
    # Of columns with levels, only a target may be one merely because its model needs that.
    checked = [name for name in kinds if name not in merges]
    if columns.target in merges and not tables[0].is_categorical_target(columns.target):
        checked.append(columns.target)
    rows = [each.asked_for if each.excluded else slice(None) for each in typed]
    values = {
        n: [each.values[n][at] for each, at in zip(typed, rows, strict=True)] for n in checked
    }
    refuse_sentinels(where, values, columns.missing, columns.settled)
    if optional and not optional & kinds.keys():
        notes.append("No column is left as a feature.")
    features = [name for name in columns.features or () if name in kinds]
    if optional:
        # Of the tables' orders, the one that `Layout.widened` takes from separate agents' records.
        orders = (sorted(features, key=table.position) for table in tables)
        features = min(orders, key=lambda names: list(map(key, names)))
    settled = replace(
        columns,
        features=tuple(features),
        categorical=tuple(name for name, kind in kinds.items() if kind is not ColumnKind.NUMBERS),
        yes_no=tuple(name for name, kind in kinds.items() if kind is ColumnKind.YES_NO),
        settled=True,
    )
    return typed, settled, notes + [note for name in kinds for note in merges.get(name, ())]


def _kind(
    name: str, reader: CellReader, columns: Columns, declared: bool, named: bool
) -> ColumnKind:
    cells = reader.cells(name)
    if declared:
        pinned = key(name) in map(key, columns.yes_no)
        return (
            ColumnKind.YES_NO
            if pinned or (not columns.settled and is_yes_no(cells))
            else ColumnKind.LABELS
        )
    if columns.settled or not cells or name in map(columns.roles.get, _NUMERIC_ROLES):
        return ColumnKind.NUMBERS
    return infer(name, cells, named, name in (columns.target, *columns.roles.values()))


def _level_of(name: str, kind: ColumnKind, columns: Columns) -> levels.LevelOf:
    if kind is ColumnKind.YES_NO:
        return levels.yes_no_level
    if name == columns.target:
        return lambda word: class_level(levels.plain_level(word), columns.decimal)
    return levels.plain_level


def _resolve(
    tables: Sequence[Table], asked: Columns, unused: Collection[str]
) -> tuple[Columns, set[str]]:
    """One spelling for each column, and which features are there only by default."""
    first = tables[0]
    spellings: dict[str, str] = {}

    def spell(name: str) -> str:
        name = name if asked.settled else first.aliases.get(key(name), name.strip())
        return spellings.setdefault(key(name), name)

    target = None if asked.target is None else spell(asked.target)
    roles = {role: spell(name) for role, name in asked.roles.items()}
    features = asked.features if asked.features is not None else first.usual_features
    optional: set[str] = set()
    if features is None:
        taken = {key(spell(name)) for name in (target, asked.site, *roles.values()) if name}
        others = [
            name for table in tables for name in table.header if name and key(name) not in unused
        ]
        features = tuple(spell(name) for name in others if key(name) not in taken)
        optional = set(features) - {spell(name) for name in asked.extra}
    features = tuple(_distinct(map(spell, features)))
    for role, name in {"target": target, **roles}.items():
        if name is not None and name in features:
            raise BaygoError(f"{quoted(name)} is the {role}, so it cannot be a feature too.")
    site = None if asked.site is None else spell(asked.site)
    extra = tuple(_distinct(map(spell, asked.extra)))
    found = replace(asked, target=target, features=features, site=site, extra=extra, roles=roles)
    return found, optional


def _declared(tables: Sequence[Table], columns: Columns) -> set[str]:
    """The keys of the columns that are categorical whatever they hold."""
    names = [*(columns.categorical or ()), *columns.yes_no]
    if not columns.settled:
        for name in names:
            if all(table.find(name) is None for table in tables):
                tables[0].position(name)
        names += [name for table in tables for name in table.categorical]
        if columns.target and tables[0].is_categorical_target(columns.target):
            names.append(columns.target)
    return {key(name) for name in (*names, columns.site) if name is not None}


def _distinct(names: Iterable[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name is not None]


def require_target(table: Table, columns: Columns) -> Columns:
    names = tuple(_distinct(split_commas(target := columns.target or "")))
    if len(names) > 1 and table.find(target) is None:
        return replace(columns, target=names[0], targets=names)
    if (
        columns.target is not None
        or columns.formula
        or "time" in columns.roles
        or columns.incomplete
    ):
        return columns
    if table.usual_target is None:
        raise BaygoError(
            f"Say which column of {table.name} to predict, with --target. {listing(table.header)}"
        )
    return replace(columns, target=table.usual_target)
