"""The value of an expression in every row.

A truth is 0 or 1. NaN is a missing value, and infinity one that could not be worked out, such as
log(0). Both spread to the result, unless `&`, `|` or `ifelse` has no need of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce

import numpy as np

from peer.data.cleaning.levels import plain_level
from peer.data.cleaning.missing import gaps
from peer.data.formulas.syntax import COMPARISONS, FormulaError, Parser, Tree
from peer.data.rows import Column, Labels
from peer.data.spelling import class_level, level_positions
from peer.data.values import YES_NO_WORDS, key, parse_number, quoted
from peer.errors import BaygoError

_OPERATORS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
_FUNCTIONS: dict[str, np.ufunc] = {
    "I": np.positive,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "floor": np.floor,
    "ceiling": np.ceil,
    "round": np.rint,
    "sin": np.sin,
    "cos": np.cos,
    "pmin": np.minimum,
    "pmax": np.maximum,
}
_ARGUMENTS = {name: each.nin for name, each in _FUNCTIONS.items()} | {"ifelse": 3, "is.na": 1}
# These make a term or the outcome, and so are no part of an expression.
WHOLE_TERMS = ("C", "factor", "ns", "offset", "Surv")


def parse_expression(text: str) -> Tree:
    parser = Parser(text)
    node = parser.expression()
    parser.finish()
    return checked(node)


def checked(node: Tree) -> Tree:
    """Refuses what no table could give a value to."""
    _check(node)
    if not node.columns:
        raise FormulaError("this names no column", node.at)
    return node


def _check(node: Tree) -> None:
    parts = list(node.parts)
    if node.kind == "call":
        _check_call(node)
    elif node.kind == "text":
        problem = "a text can only follow ==, != or in. A column's name goes in `backticks`"
        raise FormulaError(problem, node.at)
    elif node.kind in ("dot", "list", "keyword") or (node.kind, node.value) == ("operator", ":"):
        raise FormulaError(f"{quoted(node.value or str(node))} has no meaning here", node.at)
    elif is_match(node):
        subject, options = match_of(node)
        if node.value == "in" and (parts[1].kind != "list" or not options):
            raise FormulaError("`in` takes a list, such as ['a', 'b']", parts[1].at)
        parts = [subject, *(each for each in options if each.kind != "text")]
    for part in parts:
        _check(part)


def _check_call(node: Tree) -> None:
    name = node.value
    if name in WHOLE_TERMS:
        raise FormulaError(f"{name}() cannot stand here", node.at)
    if name not in _ARGUMENTS:
        known = [*_ARGUMENTS, *WHOLE_TERMS]
        near = get_close_matches(name, known, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"There are {', '.join(known)}"
        raise FormulaError(f"there is no function {quoted(name)}. {hint}", node.at)
    if len(node.parts) != (count := _ARGUMENTS[name]):
        raise FormulaError(f"{name}() takes {count} argument{'s' * (count > 1)}", node.at)


def is_truth(node: Tree) -> bool:
    if node.is_call("I"):
        return is_truth(node.parts[0])
    logical = node.kind == "operator" and node.value in (*COMPARISONS, "&", "|", "!")
    return logical or node.is_call("is.na")


def is_match(node: Tree) -> bool:
    return node.kind == "operator" and node.value in ("==", "!=", "in")


def match_of(node: Tree) -> tuple[Tree, tuple[Tree, ...]]:
    """What is compared, and with what."""
    left, right = node.parts
    if node.value == "in":
        return left, right.parts
    return (right, (left,)) if left.kind in ("text", "number") else (left, (right,))


def is_level(column: Labels, written: str) -> np.ndarray:
    """Which levels the user means by `written`, which is read as a cell would be."""
    wanted = plain_level(written)
    found = np.arange(len(column.levels)) == level_positions([wanted], column.levels)[0]
    return (
        found
        if found.any()
        else np.array([class_level(each) == wanted for each in column.levels], bool)
    )


@dataclass(frozen=True)
class Evaluator:
    """`columns` are by `key`. A constant's value has the shape ()."""

    columns: Mapping[str, Column]

    def __call__(self, node: Tree) -> np.ndarray:
        if node.kind == "number":
            return np.array(float(node.value))
        if node.kind == "column":
            return _numbers(node.value, self.columns[key(node.value)])
        if is_match(node):
            subject, options = match_of(node)
            found = reduce(_either, (self._equal(subject, each) for each in options))
            return _apply(np.logical_not, found) if node.value == "!=" else found
        if node.is_call("is.na") and (labels := self._labels(node.parts[0])) is not None:
            return gaps(labels).astype(float)
        parts = [self(part) for part in node.parts]
        match node.value:
            case "is.na":
                return np.where(np.isinf(parts[0]), np.inf, np.isnan(parts[0]))
            case "ifelse":
                chosen = np.where(parts[0] != 0, parts[1], parts[2])
                return np.where(np.isfinite(parts[0]), chosen, parts[0])
            case "|":
                return _either(*parts)
            case "&":
                return np.where(
                    (parts[0] == 0) | (parts[1] == 0), 0.0, _apply(np.logical_and, *parts)
                )
            case "!" | "-" if len(parts) == 1:
                return _apply(np.negative if node.value == "-" else np.logical_not, *parts)
        return _apply((_FUNCTIONS if node.kind == "call" else _OPERATORS)[node.value], *parts)

    def fault(self, node: Tree, row: int) -> str:
        """Why `node` has no value in this row: the innermost operation that failed."""
        there = Evaluator({name: each[row : row + 1] for name, each in self.columns.items()})

        def failed(part: Tree) -> bool:
            if part.kind == "list":
                return any(map(failed, part.parts))
            return part.kind in ("call", "operator") and bool(np.isinf(there(part)).any())

        while (inner := next(filter(failed, node.parts), None)) is not None:
            node = inner
        values = (f"{part} is {there(part).item():g}" for part in node.parts if part.columns)
        return f"{node} has no finite value" + "".join(
            f" {'and' if at else 'where'} {each}" for at, each in enumerate(values)
        )

    def unmatched(self, node: Tree) -> set[tuple[str, str]]:
        """Each column and text that `node` compares, and that no row has."""
        matches = [match_of(each) for each in node.walk() if is_match(each)]
        return {
            (subject.value, option.value)
            for subject, options in matches
            if (labels := self._labels(subject)) is not None
            for option in options
            if option.kind == "text" and not is_level(labels, option.value).any()
        }

    def _labels(self, node: Tree) -> Labels | None:
        column = self.columns[key(node.value)] if node.kind == "column" else None
        return column if isinstance(column, Labels) else None

    def _equal(self, subject: Tree, option: Tree) -> np.ndarray:
        labels, others = self._labels(subject), self._labels(option)
        if labels is not None and option.kind in ("text", "number"):
            return _by_level(labels, is_level(labels, option.value))
        if labels is not None and others is not None:
            same = others.positions(labels.levels) == labels.codes
            return np.where(gaps(labels) | gaps(others), np.nan, same)
        values = self(subject)
        if option.kind != "text":
            return _apply(np.equal, values, self(option))
        if (number := number_of(option.value)) is None and not np.isnan(values).all():
            raise BaygoError(
                f"{subject} holds numbers, so it is never {quoted(option.value)}. If they name "
                "categories, list it in --categorical"
            )
        return _apply(np.equal, values, np.array(number or 0.0))


def _apply(function: Callable[..., np.ndarray], *parts: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        result = np.asarray(function(*parts), dtype=float)
    if np.isfinite(result).all() and all(np.isfinite(part).all() for part in parts):
        return result
    failed = reduce(np.logical_or, map(np.isinf, parts), ~np.isfinite(result))
    lacking = reduce(np.logical_or, map(np.isnan, parts))
    return np.where(lacking, np.nan, np.where(failed, np.inf, result))


def _either(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    holds = (np.isfinite(one) & (one != 0)) | (np.isfinite(other) & (other != 0))
    return np.where(holds, 1.0, _apply(np.logical_or, one, other))


def _by_level(column: Labels, values: np.ndarray | list[float | None]) -> np.ndarray:
    return np.asarray(np.array([*values, np.nan], dtype=float)[column.codes])


def number_of(level: str) -> float | None:
    if (answer := YES_NO_WORDS.get(key(level))) is not None:
        return float(answer == "yes")
    return parse_number(class_level(level), ".")


def _numbers(name: str, column: Column) -> np.ndarray:
    """Levels count as the numbers that they are written as, and no and yes as 0 and 1."""
    if isinstance(column, np.ndarray):
        if column.ndim > 1:
            raise BaygoError(f"{quoted(name)} holds arrays, which cannot be calculated with")
        return column.astype(float, copy=False)
    values = [number_of(level) for level in column.levels]
    if None in values:
        raise BaygoError(
            f"column {quoted(name)} holds {quoted(column.levels[values.index(None)])}, which is "
            "not a number. Words can only be compared, with ==, != or in"
        )
    return _by_level(column, values)
