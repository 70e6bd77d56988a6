"""From tables to the columns of a study: cleaning, then `where`, then the formula."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from peer.data.cleaning import missing
from peer.data.cleaning.levels import plain_level
from peer.data.cleaning.reader import Typed
from peer.data.cleaning.typed import clean
from peer.data.columns import Columns
from peer.data.formats.cells import MAX_LEVELS, Table
from peer.data.formulas.derivation import Derivation
from peer.data.formulas.expressions import Evaluator, is_level, is_truth
from peer.data.formulas.formula import Variable, name_of
from peer.data.formulas.splines import natural_basis, quantile_knots, spread_knots
from peer.data.formulas.syntax import Tree
from peer.data.rows import Column, Labels
from peer.data.spelling import (
    BINARY,
    OTHER_THAN,
    class_level,
    level_positions,
    merge_levels,
    number_level,
)
from peer.data.values import key, quoted
from peer.errors import BaygoError

EXCLUDED, WEIGHTLESS = "excluded by --where", "of weight 0"
UNKNOWN, _WHERE = "unknown", "--where"


def derive(
    tables: Sequence[Table], asked: Columns, alone: bool = False
) -> tuple[list[Typed], Columns, list[str]]:
    """As `clean`, whose columns are replaced by those that the study makes of them."""
    if asked.target and asked.targets:
        further = {f"target {at}": name for at, name in enumerate(asked.targets[1:], 2)}
        asked = replace(asked, roles={**asked.roles, **further})
    typed, columns, notes = (_derived if asked.derives else clean)(tables, asked, alone)
    for each in typed if asked.incomplete else ():
        missing.fill_gaps(each, columns.features or ())
    return typed, columns, notes


def _derived(
    tables: Sequence[Table], asked: Columns, alone: bool
) -> tuple[list[Typed], Columns, list[str]]:
    derivation = Derivation(asked)
    for name in () if asked.settled else derivation.removed:
        tables[0].position(name)
    exclude = partial(_exclude, derivation)
    typed, read, notes = clean(tables, _inputs(derivation), alone, derivation.not_features, exclude)
    alone = alone and not (typed[0].site and typed[0].site.levels[1:])
    derivation = derivation if asked.formula else Derivation(replace(read, extra=asked.extra))
    products = derivation.products(read.features or ())
    variables = list(dict.fromkeys(each for term in products for each in term))
    parts = [_Part(*pair, derivation, variables) for pair in zip(tables, typed, strict=True)]
    if not asked.settled:
        notes += _absent_levels(parts, derivation, variables, alone)
    splines = (each for each in variables if each.spline)
    knots = {each.name: found for each in splines if (found := _knots(each, parts, asked))}
    for part in parts:
        part.finish(knots)
    labels = [name for name, each in typed[0].values.items() if isinstance(each, Labels)]
    settled = replace(
        read,
        target=name_of(derivation.target) if derivation.target else None,
        features=tuple(name for each in variables for name in each.features),
        categorical=tuple(dict.fromkeys([*(read.categorical or ()), *labels])),
        roles={**read.roles, **{role: name for role, (name, _) in derivation.roles.items()}},
        extra=asked.extra,
        knots=knots,
    )
    terms = Derivation(settled).terms
    for each in typed:
        each.terms = terms
    return typed, settled, notes


def _inputs(derivation: Derivation) -> Columns:
    """The table's own columns."""
    asked, formula, target = derivation.columns, derivation.formula, derivation.target
    features = asked.features
    if formula and features is not None:
        features = tuple(name for name in features if key(name) not in derivation.not_features)
    factors = [v.name for v in derivation.named if v.categorical and v.node.kind == "column"]
    return replace(
        asked,
        target=target.value if target and target.kind == "column" else None,
        features=() if formula and not formula.has_dot else features,
        categorical=(*(asked.categorical or ()), *factors),
        extra=(*asked.extra, *derivation.inputs, *(() if asked.settled else asked.unknown)),
        roles=derivation.plain_roles,
    )


def _exclude(derivation: Derivation, table: Table, typed: Typed) -> None:
    """Unknown levels come first, so that `where` can name them."""
    for name in filter(
        None, map(_spellings(table, typed).get, map(key, derivation.columns.unknown))
    ):
        typed.values[name] = _with_unknown(name, typed.values[name])
    if derivation.where:
        with _naming(table):
            typed.excluded[EXCLUDED] = _evaluator(table, typed)(derivation.where) == 0


def _spellings(table: Table, typed: Typed) -> dict[str, str]:
    """The names in `typed`, by the keys of all that they may be called."""
    spelt = {key(name): name for name in typed.values}
    return spelt | {alias: spelt[key(n)] for alias, n in table.aliases.items() if key(n) in spelt}


def _evaluator(table: Table, typed: Typed) -> Evaluator:
    return Evaluator({alias: typed.values[n] for alias, n in _spellings(table, typed).items()})


@contextmanager
def _naming(table: Table) -> Iterator[None]:
    try:
        yield
    except BaygoError as error:
        raise BaygoError(f"{table.name}: {error}.") from None


class _Part:
    """One table's derived columns, which take the place of those in `typed`."""

    def __init__(
        self, table: Table, typed: Typed, derivation: Derivation, variables: Sequence[Variable]
    ) -> None:
        self._table, self.typed, self._derivation = table, typed, derivation
        self._variables, own, asked = variables, typed.values, derivation.columns
        spelt, self.evaluate = _spellings(table, typed), _evaluator(table, typed)
        nodes = {each.name: each.node for each in variables}
        nodes |= dict(derivation.roles.values())
        nodes |= {name_of(derivation.target): derivation.target} if derivation.target else {}
        nodes |= {n: Tree("column", n) for n in (*asked.extra, *derivation.plain_roles.values())}
        nodes |= {_WHERE: derivation.where} if derivation.where else {}
        with _naming(table):
            typed.values = {name: self._value(name, node) for name, node in nodes.items()}
        if "weight" in derivation.roles:
            typed.excluded[WEIGHTLESS] = self._weights == 0
        # A row is put down to the table's own column, and only if it was lost for want of that.
        typed.lacking = {}
        for name, node in nodes.items():
            lost = missing.gaps(typed.values[name])
            for source in (spelt[key(each)] for each in node.columns if lost.any()):
                found = lost & missing.gaps(own[source])
                typed.lacking[source] = typed.lacking.get(source, False) | found
        self.used = missing.usable(typed)
        for name, node in nodes.items():
            if node.kind != "column" and (row := self._first(np.isinf(typed.values[name]))) >= 0:  # type: ignore[arg-type]
                raise self._refusal(row, self.evaluate.fault(node, row))
        if "weight" in derivation.roles and (row := self._first(self._weights < 0)) >= 0:
            raise self._refusal(row, f"the weight {self._weights[row]:g} is negative")

    def finish(self, knots: dict[str, tuple[float, ...]]) -> None:
        """Makes categories and splines of the numbers, now that all of them are known."""
        values, asked = self.typed.values, self._derivation.columns
        for each in self._variables:
            if each.spline:
                numbers = np.where(self.used, np.asarray(values.pop(each.name)), np.nan)
                # Until a total has placed the knots, each column holds the argument.
                own = knots.get(each.name)
                basis = natural_basis(numbers, own) if own else np.tile(numbers, (each.spline, 1))
                values.update(zip(each.features, basis, strict=True))
            elif each.categorical:
                values[each.name] = self._labels(each.name)
        if (target := self._derivation.target) is None:
            return
        name = name_of(target)
        if asked.event is not None:
            labels, event = self._labels(name), class_level(plain_level(asked.event))
            codes = np.append(is_level(labels, event), -1).astype(np.int32)[labels.codes]
            values[name] = Labels(codes, (OTHER_THAN + event, event))
        elif key(name) in map(key, asked.categorical or ()):
            values[name] = self._labels(name)

    def has_level(self, name: str, level: str) -> bool:
        labels = self._labels(name)
        return bool(is_level(labels, level)[labels.codes[self.used]].any())

    @property
    def _weights(self) -> np.ndarray:
        return np.asarray(self.typed.values[self._derivation.roles["weight"][0]])

    def _value(self, name: str, node: Tree) -> Column:
        """A column that is named as it is keeps its kind, unless it is a time."""
        is_time = name == self._derivation.roles.get("time", ("",))[0]
        if node.kind == "column" and name == node.value and not is_time:
            return self.evaluate.columns[key(name)]
        return self.evaluate(node)

    def _labels(self, name: str) -> Labels:
        if isinstance(column := self.typed.values[name], Labels):
            return column
        codes = np.full(len(column), -1, dtype=np.int32)
        if any(each.name == name and is_truth(each.node) for each in self._variables):
            codes[self.used] = column[self.used]
            return Labels(codes, BINARY)
        found, codes[self.used] = np.unique(column[self.used], return_inverse=True)
        if len(found) > MAX_LEVELS:
            raise BaygoError(
                f"{self._table.name}: {name} has over {MAX_LEVELS:,} levels, the limit."
            )
        return Labels(codes, tuple(map(number_level, found.tolist())))

    def _first(self, rows: np.ndarray) -> int:
        return int(np.argmax(found)) if (found := rows & self.used).any() else -1

    def _refusal(self, row: int, problem: str) -> BaygoError:
        way = "remove the row" if self._derivation.columns.predicting else "exclude it with --where"
        return BaygoError(
            f"{self._table.name}, row {self._table.rows_before + row + 1}: {problem}. Correct the "
            f"value or the formula, or {way}."
        )


def _with_unknown(name: str, column: Column) -> Labels:
    if not isinstance(column, Labels):
        raise BaygoError(
            f"--unknown adds a level to categories, but {quoted(name)} holds numbers. If they name "
            "categories, list it in --categorical too."
        )
    levels = merge_levels([(*column.levels, UNKNOWN)])
    recoded = np.array(level_positions((*column.levels, UNKNOWN), levels), dtype=np.int32)
    return Labels(recoded[column.codes], levels)


def _knots(spline: Variable, parts: Sequence[_Part], asked: Columns) -> tuple[float, ...]:
    """Empty if they are left to the sites' totals."""
    if spline.knots:
        return spline.knots
    if (knots := tuple(asked.knots.get(spline.name, ()))) == ():
        values = np.concatenate([np.asarray(p.typed.values[spline.name])[p.used] for p in parts])
        if asked.knots_from == "totals" or asked.settled or not len(values):
            return ()
        if asked.knots_from == "moments":
            return spread_knots(float(values.mean()), float(values.std()), spline.spline)
        knots = quantile_knots(values, spline.spline)
    if len(knots) != spline.spline + 1 or any(low >= high for low, high in pairwise(knots)):
        found = ", ".join(f"{each:g}" for each in knots)
        raise BaygoError(
            f"{spline.name} needs distinct, rising knots, but has {found}: use knots=."
        )
    return knots


def _absent_levels(
    parts: Sequence[_Part], derivation: Derivation, variables: Sequence[Variable], alone: bool
) -> list[str]:
    """A level that the user names may be misspelt. A site that reads alone may just lack it."""
    required = [(each.name, each.reference, "ref") for each in variables if each.reference]
    if (event := derivation.columns.event) is not None and derivation.target:
        required.append((name_of(derivation.target), event, "--event"))
    for name, level, option in () if alone else required:
        if not any(part.has_level(name, level) for part in parts):
            raise BaygoError(
                f"{option}: there is no usable row in which {name} is {quoted(level)}."
            )
    unmatched = [
        {pair for node in derivation.expressions for pair in part.evaluate.unmatched(node)}
        for part in parts
    ]
    return [
        f"There is no row in which {quoted(name)} is {quoted(level)}."
        for name, level in sorted(set.intersection(*unmatched))
    ]
