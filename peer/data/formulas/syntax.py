"""From text to a tree, by precedence climbing. Nothing here or later hands the text to Python."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from peer.data.values import key
from peer.errors import BaygoError

MOST_CHARACTERS, MOST_DEPTH = 10_000, 60

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "in")
# How tightly each operator binds, as in R.
_BINDING = {"|": 1, "&": 2, **dict.fromkeys(COMPARISONS, 4), "+": 5, "-": 5}
_BINDING |= {"*": 6, "/": 6, "%%": 6, ":": 7, "^": 9}
_PREFIX = {"!": 3, "-": 8}
_ATOM = 10
_SYNONYMS = {"or": "|", "||": "|", "and": "&", "&&": "&", "not": "!", "**": "^", "%in%": "in"}
_SYNONYMS |= {"%": "%%", "in": "in"}
_TRUTHS = {"TRUE": 1.0, "True": 1.0, "true": 1.0, "FALSE": 0.0, "False": 0.0, "false": 0.0}
_NAME = r"(?:[^\W\d]|\.(?=[^\W\d]))[\w.]*"
_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    rf"|(?P<name>{_NAME})|(?P<quoted>`[^`]*`)|(?P<text>'[^']*'|\"[^\"]*\")"
    r"|(?P<sign>%in%|%%|\*\*|&&|\|\||[=!<>]=|[-+*/^%:~<>=!&|(),.\[\]])|(?P<other>\S)"
)


class FormulaError(BaygoError):
    """`at` is the position in the text."""

    def __init__(self, problem: str, at: int) -> None:
        super().__init__(problem)
        self.at = at

    def shown_in(self, text: str) -> str:
        start = max(self.at - 50, 0)
        line = "".join(each if each.isprintable() else " " for each in text[start : self.at + 25])
        return f"{self} (at character {self.at + 1})\n  {line}\n  {' ' * (self.at - start)}^"


@dataclass(frozen=True)
class Tree:
    """`value` is a leaf's content, or the name of the operator, function or keyword."""

    kind: Literal["number", "text", "column", "dot", "list", "operator", "call", "keyword"]
    value: str = ""
    parts: tuple[Tree, ...] = ()
    at: int = field(default=0, compare=False)
    depth: int = field(default=1, compare=False)

    def walk(self) -> Iterator[Tree]:
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.value for each in self.walk() if each.kind == "column"))

    def is_call(self, *names: str) -> bool:
        return self.kind == "call" and self.value in names

    def __str__(self) -> str:
        """One spelling of all that parse to this tree."""
        listed = "" if self.kind == "operator" else ", ".join(map(str, self.parts))
        match self.kind:
            case "column":
                reserved = self.value in _SYNONYMS or self.value in _TRUTHS
                if re.fullmatch(_NAME, self.value) and not reserved:
                    return self.value
                return f"Q({_in_quotes(self.value)})" if "`" in self.value else f"`{self.value}`"
            case "text":
                return _in_quotes(self.value)
            case "list":
                return f"[{listed}]"
            case "call":
                return f"{self.value}({listed})"
            case "keyword":
                return f"{self.value}={listed}"
            case "operator" if len(self.parts) == 1:
                return self.value + self.parts[0]._within(self._binding)
            case "operator":
                left = self._binding + (self.value in ("^", *COMPARISONS))
                right = self._binding + (self.value != "^")
                sign = self.value if self.value in "^:" else f" {self.value} "
                return self.parts[0]._within(left) + sign + self.parts[1]._within(right)
        return self.value

    @property
    def _binding(self) -> int:
        if self.kind != "operator":
            return _ATOM
        return (_PREFIX if len(self.parts) == 1 else _BINDING)[self.value]

    def _within(self, binding: int) -> str:
        return str(self) if self._binding >= binding else f"({self})"


def _in_quotes(text: str) -> str:
    return f'"{text}"' if "'" in text else f"'{text}'"


class _Token(NamedTuple):
    kind: str
    text: str
    at: int


class Parser:
    def __init__(self, text: str) -> None:
        if len(text) > MOST_CHARACTERS:
            raise FormulaError(f"it is longer than {MOST_CHARACTERS:,} characters", MOST_CHARACTERS)
        tokens = [_token(match) for match in _TOKEN.finditer(text)]
        self._tokens = [_Token("end", "", len(text)), *reversed(tokens)]
        self._nesting = 0
        self._spellings: dict[str, str] = {}

    @property
    def at(self) -> int:
        return self._tokens[-1].at

    def take(self, *signs: str) -> str | None:
        kind, text, _ = self._tokens[-1]
        return self._tokens.pop().text if kind == "sign" and text in signs else None

    def expect(self, sign: str) -> None:
        if not self.take(sign):
            raise self._unexpected(f"'{sign}'")

    def finish(self) -> None:
        if self._tokens[-1].kind != "end":
            raise self._unexpected("an operator")

    def product(self) -> Tree:
        """What stands between two signs of a sum."""
        return self.expression(_BINDING["*"])

    def expression(self, binding: int = 0) -> Tree:
        self._nesting += 1
        if self._nesting > MOST_DEPTH:
            raise _too_deep(self.at)
        at, compared = self.at, None
        if sign := self.take(*_PREFIX):
            left = _joined("operator", sign, [self.expression(_PREFIX[sign])], at)
        else:
            left = self._atom()
        while True:
            at = self.at
            if not (sign := self.take(*(s for s in _BINDING if _BINDING[s] >= binding))):
                break
            right = self.expression(_BINDING[sign] + (sign != "^"))
            if compared is not None and sign in COMPARISONS:  # 1 < x < 5
                second = _joined("operator", sign, [compared, right], at)
                left = _joined("operator", "&", [left, second], at)
            else:
                left = _joined("operator", sign, [left, right], at)
            compared = right if sign in COMPARISONS else None
        self._nesting -= 1
        return left

    def _atom(self) -> Tree:
        kind, text, at = self._tokens[-1]
        if self.take("("):
            inner = self.expression()
            self.expect(")")
            return inner
        if self.take("["):
            return _joined("list", "", self._arguments("]"), at)
        if self.take("."):
            return Tree("dot", ".", at=at)
        if kind in ("sign", "end"):
            raise self._unexpected("a column, a number or a function")
        self._tokens.pop()
        if kind == "name" and self.take("("):
            parts = self._arguments(")")
            if text == "Q" and [each.kind for each in parts] == ["text"]:
                return self._column(parts[0].value, at)
            return (
                _joined("list", "", parts, at) if text == "c" else _joined("call", text, parts, at)
            )
        if kind == "number" or (kind == "name" and text in _TRUTHS):
            if not math.isfinite(number := _TRUTHS[text] if kind == "name" else float(text)):
                raise FormulaError("the number is too large", at)
            return Tree("number", repr(number).removesuffix(".0"), at=at)
        if kind == "text":
            return Tree("text", text[1:-1], at=at)
        return self._column(text[1:-1] if kind == "quoted" else text, at)

    def _column(self, name: str, at: int) -> Tree:
        if not key(name):
            raise FormulaError("a column needs a name", at)
        return Tree("column", self._spellings.setdefault(key(name), name.strip()), at=at)

    def _arguments(self, closing: str) -> list[Tree]:
        parts: list[Tree] = []
        while not self.take(closing):
            if parts and not self.take(","):
                raise self._unexpected(f"',' or '{closing}'")
            kind, name, at = self._tokens[-1]
            if kind == "name" and self._tokens[-2][:2] == ("sign", "="):
                del self._tokens[-2:]
                parts.append(_joined("keyword", name, [self.expression()], at))
            else:
                parts.append(self.expression())
        return parts

    def _unexpected(self, wanted: str) -> FormulaError:
        kind, text, at = self._tokens[-1]
        if kind == "end":
            return FormulaError(f"it ends where {wanted} should follow", at)
        hint = ". To compare, write ==" if text == "=" else ""
        if kind in ("name", "number"):
            hint = ". A column's name with spaces or signs goes in `backticks`"
        return FormulaError(f"expected {wanted}, not {text[:30]!r}{hint}", at)


def _token(match: re.Match[str]) -> _Token:
    kind, text, at = match.lastgroup or "", match[0], match.start()
    if kind == "other":
        problem = "this quote is not closed" if text in "'\"`" else f"{text!r} has no meaning here"
        raise FormulaError(problem, at)
    return _Token("sign", _SYNONYMS[text], at) if text in _SYNONYMS else _Token(kind, text, at)


def _joined(
    kind: Literal["list", "operator", "call", "keyword"], value: str, parts: list[Tree], at: int
) -> Tree:
    if (depth := 1 + max((part.depth for part in parts), default=0)) > MOST_DEPTH:
        raise _too_deep(at)
    return Tree(kind, value, tuple(parts), at, depth)


def _too_deep(at: int) -> FormulaError:
    return FormulaError(f"more than {MOST_DEPTH} operations or brackets lie within each other", at)
