"""From a table's own columns to a model's terms, as `data/formulas` and `Layout` make them.

NaN is a missing value, an unknown level, or a value that cannot be worked out, such as log(0).
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from math import factorial, log, nan

import numpy as np

from peer.data.cleaning.levels import plain_level, yes_no_level
from peer.data.cleaning.marks import marks_of
from peer.data.columns import Columns
from peer.data.formulas.derivation import Derivation
from peer.data.formulas.deriving import UNKNOWN
from peer.data.formulas.expressions import is_match, is_truth, match_of, number_of
from peer.data.formulas.splines import Knots, natural_spline
from peer.data.formulas.syntax import Tree
from peer.data.spelling import BINARY, class_level, level_key, level_positions
from peer.data.values import YES_NO, YES_NO_WORDS, key, parse_number
from peer.errors import BaygoError
from peer.export.graph import Graph, Value
from peer.models.design import Layout

_OPERATORS = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "^": "Pow", "pmin": "Min"}
_OPERATORS |= {"pmax": "Max", "log": "Log", "exp": "Exp", "sqrt": "Sqrt", "abs": "Abs"}
_OPERATORS |= {"floor": "Floor", "ceiling": "Ceil", "round": "Round", "sin": "Sin", "cos": "Cos"}
_COMPARISONS = {"<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_NUMERAL = r"[+-]?(\d{1,30}\.?\d*|\.\d+)([eE][+-]?\d\d?)?"


class Inputs:
    """Adds an input to the graph for each column that is used, when it is first used."""

    def __init__(self, graph: Graph, columns: Columns, knots: Knots | None = None) -> None:
        self.graph, self.columns = graph, columns
        self._knots = {key(n): each for n, each in {**columns.knots, **(knots or {})}.items()}
        self._derivation = Derivation(columns)
        self._variables = {key(n): each for each in self._derivation.named for n in each.features}
        self._read: dict[str, Value] = {}
        self._features: dict[str, Value] = {}
        self.levels: dict[str, list[str]] = {}  # that the model knows, of each input that has some

    def matrix(self, layout: Layout, unseen: Collection[str] = ()) -> Value:
        """Shape (rows, terms). `unseen` are terms of levels that count as unknown."""
        levels = {key(name): each for name, each in layout.features}
        blocks = []
        for term, width in zip(layout.products, layout.widths, strict=True):
            block, *others = [self._feature(name, levels[key(name)], unseen) for name, _ in term]
            for other in others:
                crossed = block.op("Unsqueeze", np.array([2])) * other.op(
                    "Unsqueeze", np.array([1])
                )
                block = crossed.op("Flatten")
            blocks.append(block.reshape(-1, width))
        return self.graph.op("Concat", *blocks, axis=1)

    def offset(self) -> Value | float:
        roles = self._derivation.roles
        return self._evaluate(roles["offset"][1]) if "offset" in roles else 0.0

    def _feature(self, name: str, levels: Sequence[str] | None, unseen: Collection[str]) -> Value:
        """Shape (rows, 1), or one column a level."""
        if key(name) in self._features:
            return self._features[key(name)]
        variable = self._variables.get(key(name))
        node = variable.node if variable else Tree("column", name)
        if variable and variable.spline:
            knots = variable.knots or self._knots[key(variable.name)]
            basis = _basis(self._evaluate(node), knots)
            self._features |= {key(n): basis.take([i], 1) for i, n in enumerate(variable.features)}
            return self._features[key(name)]
        if levels is None:
            return self._evaluate(node).reshape(-1, 1)
        if node.kind == "column":
            self.levels[node.value] = [each for each in levels if f"{name}={each}" not in unseen]
            codes = np.where(np.isin(levels, self.levels[node.value]), range(len(levels)), -2)
            values = self._positions(node.value, levels)
        else:
            values = self._evaluate(node)
            codes = np.array([BINARY.index(n) if is_truth(node) else float(n) for n in levels])
            # A level's name has the digits of single precision if those are enough.
            values, codes = values.cast(np.float32), codes.astype(np.float32)
        indicators = values.reshape(-1, 1).op("Equal", codes).cast(float)
        self._features[key(name)] = indicators / indicators.sum(1).reshape(-1, 1)  # 0/0: unknown
        return self._features[key(name)]

    def _positions(self, name: str, levels: Sequence[str]) -> Value:
        spellings = sorted(_spellings([*levels, *YES_NO]))
        places = level_positions([self._level(name, each) for each in spellings], levels)
        found = positions(self._column(name), dict(zip(spellings, places, strict=True)))
        lacking = level_positions([UNKNOWN], levels)[0] if self._has_unknown(name) else -1
        return (
            (found < np.int64(0)).op("And", self._is_missing(name)).where(np.int64(lacking), found)
        )

    def _level(self, name: str, word: str) -> str:
        is_yes_no = key(name) in map(key, self.columns.yes_no)
        return (yes_no_level(word) or "") if is_yes_no else plain_level(word)

    def _has_unknown(self, name: str) -> bool:
        return key(name) in map(key, self.columns.unknown)

    def _is_text(self, node: Tree) -> bool:
        return node.kind == "column" and key(node.value) in map(key, self.columns.categorical or ())

    def _column(self, name: str) -> Value:
        if key(name) not in self._read:
            is_text = self._is_text(Tree("column", name))
            column = self.graph.input(name, object if is_text else float)
            marks = () if is_text else sorted(marks_of(name, self.columns.missing, False))
            for code in (parse_number(mark, ".") for mark in marks):
                column = column if code is None else column.op("Equal", code).where(nan, column)
            self._read[key(name)] = column
        return self._read[key(name)]

    def _is_missing(self, name: str) -> Value:
        marks = marks_of(name, self.columns.missing, False)
        return self._matches(name, f"(?i:{_any_of(marks)})")

    def _matches(self, name: str, pattern: str) -> Value:
        return self._column(name).op("RegexFullMatch", pattern=rf"\s*(?:{pattern})\s*")

    def _is_level(self, name: str, written: str) -> Value:
        wanted = level_key(class_level(self._level(name, written)))
        same = [
            each
            for each in _spellings([written, plain_level(written), *YES_NO])
            if level_key(class_level(self._level(name, each))) == wanted
        ]
        flags = "i" if level_key(written.upper()) == level_key(written.lower()) else ""
        found = self._matches(name, rf"(?{flags}:{_any_of(same)})\.?").cast(float)
        lacking = float(wanted == UNKNOWN) if self._has_unknown(name) else nan
        return self._is_missing(name).where(lacking, found)

    def _as_number(self, name: str) -> Value:
        """Levels count as the numbers that they are written as, and no and yes as 0 and 1."""
        is_numeral = self._column(name).op("RegexFullMatch", pattern=_NUMERAL)
        numbers = is_numeral.where(self._column(name), "nan").cast(float)
        no, yes = (self._is_level(name, answer) for answer in BINARY)
        return (yes > 0).where(1, (no > 0).where(0, numbers + yes))

    def _evaluate(self, node: Tree) -> Value:
        """As `Evaluator` does."""
        if node.kind == "number":
            return self.graph.value(float(node.value))
        if node.kind == "column":
            return self._as_number(node.value) if self._is_text(node) else self._column(node.value)
        if is_match(node):
            subject, options = match_of(node)
            found = reduce(_either, (self._equal(subject, each) for each in options))
            return 1 - found if node.value == "!=" else found
        if node.is_call("is.na") and self._is_text(inner := node.parts[0]):
            return self._is_missing(inner.value).cast(float) * (not self._has_unknown(inner.value))
        first, *others = map(self._evaluate, node.parts)
        match node.value:
            case "is.na":
                return first.op("IsNaN").cast(float)
            case "ifelse":
                return first.op("Equal", 0).where(others[1], others[0]) + first.blanks()
            case "|":
                return _either(first, others[0])
            case "&":
                return 1 - _either(_not(first), _not(others[0]))
            case "!":
                return _not(first)
        found = _calculated(node.value, first, *others)
        return reduce(Value.__add__, map(Value.blanks, (found, first, *others)), found)

    def _equal(self, subject: Tree, option: Tree) -> Value:
        if self._is_text(subject) and option.kind in ("text", "number"):
            return self._is_level(subject.value, option.value)
        if self._is_text(subject) and self._is_text(option):
            raise BaygoError(
                f"ONNX cannot compare the categories of {subject} with those of {option}: put the "
                "comparison in a column of its own"
            )
        is_text = option.kind == "text"
        other = number_of(option.value) or 0.0 if is_text else self._evaluate(option)
        return _not(self._evaluate(subject) - other)


def positions(texts: Value, places: dict[str, int]) -> Value:
    """Each text's place, or -1."""
    keys, values = list(places), list(places.values())
    return texts.op("LabelEncoder", domain="ai.onnx.ml", keys_strings=keys, values_int64s=values)


def _spellings(levels: Iterable[str]) -> set[str]:
    """The usual ones. ONNX cannot change letter case without a locale, which devices may lack."""
    words = [*levels, *YES_NO_WORDS]
    cases = {change(word) for word in words for change in (str, str.lower, str.upper, str.title)}
    return cases | {f"{word}.0" for word in words if word.lstrip("-").isdigit()}


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(words)))


def _not(value: Value) -> Value:
    return value.op("Equal", 0).cast(float) + value.blanks()


def _either(one: Value, other: Value) -> Value:
    holds = (one.op("Abs") > 0).op("Or", other.op("Abs") > 0)
    return holds.where(1, one.blanks() + other.blanks())


def _calculated(name: str, first: Value, *others: Value) -> Value:
    match name:
        case "I":
            return first
        case "-" if not others:
            return 0 - first
        case "log2" | "log10":
            return first.op("Log") / log(int(name.removeprefix("log")))
        case "log1p":
            return (first + 1).op("Log")
        case "%%":  # with the divisor's sign, where fmod has the dividend's
            rest = first.op("Mod", others[0], fmod=1)
            return (rest * others[0] < 0).where(rest + others[0], rest)
    if name in _COMPARISONS:
        return first.op(_COMPARISONS[name], *others).cast(float)
    return first.op(_OPERATORS[name], *others)


def _basis(values: Value, knots: Sequence[float]) -> Value:
    """Shape (rows, knots - 1), by the Taylor series at the knot that each row's piece starts at."""
    spline, starts = natural_spline(knots), np.array([knots[0], *knots])
    piece = (values.reshape(-1, 1) > np.array(knots)).cast(np.int64).sum(1)
    graph = values.graph
    beyond = (values - graph.op("Gather", starts, piece)).reshape(-1, 1)
    series = [spline(starts, nu=order) / factorial(order) for order in (3, 2, 1, 0)]
    for curved in series[:2]:
        curved[[0, -1]] = 0  # straight beyond the ends
    terms = (graph.op("Gather", each, piece) for each in series)
    return reduce(lambda total, term: total * beyond + term, terms)
