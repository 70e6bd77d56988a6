"""What a formula says: its outcome, variables and terms, in Wilkinson notation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from itertools import pairwise, product

from peer.data.formulas.expressions import checked, is_truth
from peer.data.formulas.syntax import COMPARISONS, FormulaError, Parser, Tree
from peer.data.rows import Factor, Term
from peer.data.values import key, quoted

MOST_TERMS, _MOST_SPLINE_COLUMNS = 1_000, 50


@dataclass(frozen=True)
class Variable:
    """A column or an expression. A column is the same variable inside `C()` and outside it."""

    identity: str
    name: str = field(compare=False)
    node: Tree = field(compare=False)
    categorical: bool = field(default=False, compare=False)  # whatever its values
    reference: str = field(default="", compare=False)
    spline: int = field(default=0, compare=False)  # its degrees of freedom
    knots: tuple[float, ...] = field(default=(), compare=False)  # if the formula gives them

    @classmethod
    def of(cls, node: Tree) -> Variable:
        if node.kind == "column":
            return cls(key(node.value), node.value, node)
        if node.is_call("C", "factor"):
            return _factor(node)
        if node.is_call("ns"):
            return _spline(node)
        return cls(key(str(checked(node))), str(node), node, is_truth(node))

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(f"{self.name}[{at + 1}]" for at in range(self.spline)) or (self.name,)


Product = tuple[Variable, ...]


@dataclass(frozen=True)
class Formula:
    outcome: Tree  # the time, where there is an event
    event: Tree | None
    summands: tuple[tuple[str, Tree], ...]  # each with its sign
    offset: Tree | None

    def __str__(self) -> str:
        left = self.outcome if self.event is None else f"Surv({self.outcome}, {self.event})"
        right = [f"{sign} ({node})" for sign, node in self.summands]
        return " ".join([f"{left} ~ 1", *right, *[f"+ offset({self.offset})"] * bool(self.offset)])

    @property
    def has_dot(self) -> bool:
        return any(each.kind == "dot" for _, node in self.summands for each in node.walk())

    @property
    def variables(self) -> list[Variable]:
        """Those that it names, also to remove them. Each has what any `C()` says of it."""
        found: dict[Variable, Variable] = {}
        for variable in (each for _, node in self.summands for each in _variables(node)):
            held = found.setdefault(variable, variable)
            if held.reference and variable.reference not in ("", held.reference):
                raise FormulaError(f"{variable.name} has two reference levels", variable.node.at)
            if held.knots != variable.knots:
                raise FormulaError(f"{variable.name} has two sets of knots", variable.node.at)
            if variable.reference or variable.categorical > held.categorical:
                found[variable] = variable
        return list(found.values())

    def products(self, dot: Sequence[str] = ()) -> list[Product]:
        """Main effects first, then interactions by their order. `dot` is what `.` stands for."""
        others: list[Product] = [(Variable.of(Tree("column", name)),) for name in dot]
        terms: list[Product] = []
        for sign, node in self.summands:
            terms = _combined(sign, terms, _expanded(node, others), node.at)
        named = {each: each for each in self.variables}
        return sorted((tuple(named.get(v, v) for v in term) for term in terms if term), key=len)


@lru_cache(maxsize=64)
def parse_formula(text: str) -> Formula:
    """Raises FormulaError."""
    parser = Parser(text)
    if parser.take("~"):
        raise FormulaError("name the outcome before ~", 0)
    outcome, event = parser.expression(), None
    if outcome.is_call("Surv"):
        given = _arguments(outcome, "time", "event")
        if len(given) < 2:
            raise FormulaError("write Surv(time, event)", outcome.at)
        outcome, event = given["time"], checked(given["event"])
    parser.expect("~")
    summands, offsets = [], []
    sign = parser.take("-", "+") or "+"
    while sign:
        node = parser.product()
        if node.is_call("offset") and sign == "+" and len(node.parts) == 1:
            offsets.append(checked(node.parts[0]))
        else:
            summands.append((sign, node))
        sign = parser.take("+", "-") or ""
    at = parser.at
    if parser.take(*COMPARISONS, "&", "|"):
        raise FormulaError("a comparison among the terms goes inside I()", at)
    parser.finish()
    if len(offsets) > 10:
        raise FormulaError("add these up inside one offset()", offsets[10].at)
    offset = reduce(lambda *two: Tree("operator", "+", two), offsets) if offsets else None
    formula = Formula(checked(outcome), event, tuple(summands), offset)
    for variable in {each for term in formula.products() for each in term}:
        if variable.identity in (key(name_of(each)) for each in (outcome, event) if each):
            raise FormulaError(
                f"{variable.name} is the outcome, so it is no term", variable.node.at
            )
    return formula


def name_of(node: Tree) -> str:
    return node.value if node.kind == "column" else str(node)


def coded(products: Sequence[Product], is_categorical: Callable[[str], bool]) -> tuple[Term, ...]:
    """Treatment coding, by the marginality rule. Empty if it is the default.

    A factor loses its reference level if the term without that factor is in the model already.
    """
    if all(len(term) == 1 and not term[0].reference for term in products):
        return ()
    terms: list[Term] = []
    earlier: list[set[Variable]] = [set()]
    numbers = {each for term in products for each in term if not is_categorical(each.name)}
    for term in products:
        choices = []
        for each in term:
            margin = set(term) - {each}
            spanned = any(margin <= other and not (other - margin) & numbers for other in earlier)
            reference = each.reference if spanned and each not in numbers else None
            choices.append([Factor(name, reference) for name in each.features])
        for factors in product(*choices):
            terms.append(factors)
            if len(terms) > MOST_TERMS:
                raise _too_many(term[0].node.at)
        earlier.append(set(term))
    return tuple(terms)


def _variables(node: Tree) -> Iterable[Variable]:
    if node.kind == "operator":
        return (each for part in node.parts for each in _variables(part))
    return () if node.kind in ("dot", "number") else (Variable.of(node),)


def _expanded(node: Tree, dot: list[Product]) -> list[Product]:
    """The intercept is the empty product."""
    if node.kind == "dot":
        return dot
    if node.kind == "number":
        if node.value == "1":
            return [()]
        raise _no_intercept(node.at) if node.value == "0" else _not_a_term(node)
    if node.kind != "operator":
        return [(Variable.of(node),)]
    if len(node.parts) == 1 or node.value not in ("+", "-", "*", ":", "/", "^"):
        raise _not_a_term(node)
    left, right = _expanded(node.parts[0], dot), node.parts[1]
    if node.value != "^":
        if node.value in "*:/" and "number" in (part.kind for part in node.parts):
            raise _not_a_term(node)
        return _combined(node.value, left, _expanded(right, dot), node.at)
    # R reads x^2 as x, which is never what was meant.
    is_sum = node.parts[0].kind in ("operator", "dot")
    if not (is_sum and right.kind == "number" and right.value in tuple("123456789")):
        raise _not_a_term(node)
    return reduce(lambda a, b: _combined("*", a, b, node.at), [left] * int(right.value))


def _combined(sign: str, left: list[Product], right: list[Product], at: int) -> list[Product]:
    if sign == "-":
        if () in right:
            raise _no_intercept(at)
        removed = set(map(frozenset, right))
        return [term for term in left if frozenset(term) not in removed]
    if sign in "*:" and len(left) * len(right) > 10 * MOST_TERMS:
        raise _too_many(at)
    outer = [tuple(each for term in left for each in term)] if sign == "/" else left
    crossed = [] if sign == "+" else [(*one, *other) for one in outer for other in right]
    kept = {"+": left + right, "*": left + right, "/": left, ":": []}[sign]
    terms: dict[frozenset[Variable], Product] = {}
    for term in kept + crossed:
        terms.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
    if len(terms) > MOST_TERMS:
        raise _too_many(at)
    return list(terms.values())


def _factor(node: Tree) -> Variable:
    given = _arguments(node, "x", "ref")
    inner, reference = checked(given["x"]), given.get("ref", Tree("text"))
    if reference.kind != "text":
        reference = Tree("text", repr(_constant(reference, "a level in quotes")).removesuffix(".0"))
    name = inner.value if inner.kind == "column" else f"C({inner})"
    return Variable(key(name), name, inner, True, reference.value)


def _spline(node: Tree) -> Variable:
    given = _arguments(node, "x", "df", "knots", "bounds")
    inner, knots = checked(given["x"]), []
    if given.keys() == {"x", "df"}:
        count = _constant(given["df"])
    elif given.keys() - {"bounds"} == {"x", "knots"}:
        knots = _constants(given["knots"])
        if "bounds" in given:
            if len(bounds := _constants(given["bounds"])) != 2:
                raise FormulaError("bounds are two numbers", given["bounds"].at)
            knots = [bounds[0], *knots, bounds[1]]
        if len(knots) < 3 or any(low >= high for low, high in pairwise(knots)):
            raise FormulaError(
                "give three rising knots or more, bounds included", given["knots"].at
            )
        count = len(knots) - 1
    else:
        raise FormulaError("write ns(x, 3), or ns(x, knots=[20, 40, 60, 80])", node.at)
    if count not in range(1, _MOST_SPLINE_COLUMNS + 1):
        raise FormulaError(
            f"a spline has from 1 to {_MOST_SPLINE_COLUMNS} degrees of freedom", node.at
        )
    name = f"ns({inner}, {int(count)})"
    return Variable(key(name), name, inner, spline=int(count), knots=tuple(knots))


def _arguments(call: Tree, *names: str) -> dict[str, Tree]:
    """By name. The first is required."""
    given: dict[str, Tree] = {}
    for at, part in enumerate(call.parts):
        name = part.value if part.kind == "keyword" else "".join(names[at : at + 1])
        name = "bounds" if name == "Boundary.knots" else name
        if name not in names or name in given:
            raise FormulaError(f"{call.value}() takes {', '.join(names)}, each once", part.at)
        given[name] = part.parts[0] if part.kind == "keyword" else part
    if names[0] not in given:
        raise FormulaError(f"{call.value}() needs a column", call.at)
    return given


def _constant(node: Tree, wanted: str = "a number") -> float:
    if node.kind == "operator" and node.value == "-" and len(node.parts) == 1:
        return -_constant(node.parts[0], wanted)
    if node.kind != "number":
        raise FormulaError(f"expected {wanted}, not {quoted(str(node))}", node.at)
    return float(node.value)


def _constants(node: Tree) -> list[float]:
    return [_constant(each) for each in (node.parts if node.kind == "list" else [node])]


def _not_a_term(node: Tree) -> FormulaError:
    return FormulaError(
        f"{quoted(str(node))} is not a term. To calculate it, put it in I()", node.at
    )


def _no_intercept(at: int) -> FormulaError:
    return FormulaError("every model has an intercept, which cannot be removed", at)


def _too_many(at: int) -> FormulaError:
    return FormulaError(f"this makes more than {MOST_TERMS:,} terms", at)
