"""Which columns a study derives from a table's own, and which of those it must read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from peer.data.columns import Columns
from peer.data.formulas.expressions import parse_expression
from peer.data.formulas.formula import Formula, Product, Variable, coded, name_of, parse_formula
from peer.data.formulas.syntax import Tree
from peer.data.rows import Term
from peer.data.values import key
from peer.errors import BaygoError

_OF_FORMULA = ("time", "event", "offset")


@dataclass(frozen=True)
class Derivation:
    columns: Columns

    @cached_property
    def formula(self) -> Formula | None:
        return None if self.columns.formula is None else parse_formula(self.columns.formula)

    @cached_property
    def where(self) -> Tree | None:
        return None if self.columns.where is None else parse_expression(self.columns.where)

    @property
    def target(self) -> Tree | None:
        """With or without a formula."""
        if self.formula is None:
            return None if self.columns.target is None else Tree("column", self.columns.target)
        return None if self.formula.event or self.columns.predicting else self.formula.outcome

    @cached_property
    def roles(self) -> dict[str, tuple[str, Tree]]:
        """The name and the expression of each derived column that has a role."""
        formula, columns, roles = self.formula, self.columns, {}
        if formula and formula.event and not columns.predicting:
            event = formula.event
            if columns.event is not None:
                event = Tree("operator", "==", (event, Tree("text", columns.event)))
            roles["time"] = name_of(formula.outcome), formula.outcome
            roles["event"] = name_of(event), event
        if formula and formula.offset:
            roles["offset"] = f"offset({formula.offset})", formula.offset
        if columns.row_weights is not None:
            weights = parse_expression(columns.row_weights)
            roles["weight"] = f"weights({weights})", weights
        return roles

    @property
    def plain_roles(self) -> dict[str, str]:
        """Those that are read as they are."""
        derived = (*self.roles, *(_OF_FORMULA if self.formula else ()))
        return {role: name for role, name in self.columns.roles.items() if role not in derived}

    @cached_property
    def named(self) -> list[Variable]:
        """The variables that the formula names and keeps."""
        if self.formula is None:
            return []
        plain = [each.name for each in self.formula.variables if each.node.kind == "column"]
        kept = {each for term in self.formula.products(plain) for each in term}
        return [each for each in self.formula.variables if each in kept]

    @cached_property
    def removed(self) -> list[str]:
        named = self.formula.variables if self.formula else []
        return [name for each in named if each not in self.named for name in each.node.columns]

    @property
    def expressions(self) -> list[Tree]:
        others = [self.where, self.target, *(node for _, node in self.roles.values())]
        return [*filter(None, others), *(each.node for each in self.named)]

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for node in self.expressions for name in node.columns))

    @cached_property
    def not_features(self) -> set[str]:
        """The keys of the names that neither `.` nor the default features stand for."""
        formula, names = self.formula, [self.columns.site or ""]
        nodes = [node for _, node in self.roles.values()]
        if formula:
            nodes += filter(None, [formula.outcome, formula.event])
            names += [name for name in self.removed if name not in self.inputs]
            for each in formula.variables:
                names += each.features if each.name != each.node.value else ()
        return set(map(key, [*names, *(name for node in nodes for name in node.columns)]))

    def products(self, features: Sequence[str]) -> list[Product]:
        """`features` are the table's own, or those that the formula has made of them."""
        if self.formula is None:
            return [(Variable.of(Tree("column", name)),) for name in features]
        return self.formula.products([n for n in features if key(n) not in self.not_features])

    @property
    def terms(self) -> tuple[Term, ...]:
        """Of settled columns."""
        if self.formula is None:
            return ()
        categorical = set(map(key, self.columns.categorical or ()))
        products = self.products(self.columns.features or ())
        return coded(products, lambda name: key(name) in categorical)

    @property
    def lacking_knots(self) -> dict[str, int]:
        """The degrees of freedom of each spline whose knots the sites' totals must place."""
        splines = (each for each in self.named if each.spline and not each.knots)
        return {each.name: each.spline for each in splines if each.name not in self.columns.knots}

    def require_knots(self) -> None:
        """For a study that has no stage in which to place them."""
        for name, degrees_of_freedom in self.lacking_knots.items():
            raise BaygoError(
                f"All sites need the same knots for {name}, and they find them together only for "
                f"a regression on fixed data. Name {degrees_of_freedom + 1} of them, from end to "
                "end, as in ns(x, knots=[...]); a study with --model describe gives the quartiles."
            )

    @property
    def specification(self) -> dict[str, object]:
        """What must be equal at all sites, however each has written it."""
        columns = self.columns
        texts = {"formula": self.formula, "where": self.where, "event": columns.event}
        texts["row_weights"] = self.roles["weight"][0] if "weight" in self.roles else None
        found = {name: str(each) for name, each in texts.items() if each is not None}
        lists = {"unknown": sorted(map(key, columns.unknown)), "knots": dict(columns.knots)}
        return {**found, **{name: each for name, each in lists.items() if each}}
