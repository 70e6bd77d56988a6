"""The parser and the evaluator, against plain arithmetic on one row at a time."""

import math
import operator
import random

import numpy as np
import pytest

from peer.data.formulas.expressions import Evaluator, parse_expression
from peer.data.formulas.formula import parse_formula
from peer.data.formulas.splines import natural_basis, quantile_knots
from peer.data.formulas.syntax import FormulaError
from peer.data.rows import Labels
from peer.errors import BaygoError
from peer.study.settings import parse

ROWS = [
    {"a": a, "my b": b, "kind": kind}
    for a in (-2.0, 0.0, 1.5, None)
    for b in (0.0, 3.0, None)
    for kind in ("red", "blue", None)
]
EVALUATE = Evaluator(
    {name: np.array([row[name] for row in ROWS], dtype=float) for name in ("a", "my b")}
    | {"kind": Labels(np.array([1, 0, -1] * 12), ("blue", "red"))}
)
BINARY = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": math.pow,
    "<": operator.lt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
UNARY = {"log": math.log, "sqrt": math.sqrt, "abs": abs, "-": operator.neg, "not ": operator.not_}
FAILED = math.inf


def strictly(function, *values):
    if None in values:
        return None
    try:
        return FAILED if FAILED in values else float(function(*values))
    except (ValueError, ArithmeticError):
        return FAILED


def expression(draw, depth):
    """A text with every bracket written, and its value as a function of a row."""
    if not depth:
        return draw.choice(
            [
                ("a", lambda row: row["a"]),
                ("`my b`", lambda row: row["my b"]),
                ("2", lambda row: 2.0),
                ("(kind == 'RED')", lambda row: row["kind"] and float(row["kind"] == "red")),
                ("is.na(kind)", lambda row: float(row["kind"] is None)),
            ]
        )
    (x, f), (y, g), (z, h) = (expression(draw, draw.randrange(depth)) for _ in range(3))
    sign = draw.choice([*BINARY, *UNARY, "and", "or", "ifelse"])

    def value(row):
        one, other = f(row), g(row)
        if sign == "ifelse":
            return one if one in (None, FAILED) else other if one else h(row)
        if sign == "and":
            return 0.0 if 0 in (one, other) else strictly(lambda *_: 1, one, other)
        if sign == "or":
            holds = {one, other} - {None, FAILED, 0}
            return 1.0 if holds else strictly(lambda *_: 0, one, other)
        return strictly(BINARY[sign], one, other) if sign in BINARY else strictly(UNARY[sign], one)

    if sign == "ifelse":
        return f"ifelse({x}, {y}, {z})", value
    return f"({x} {sign} {y})" if sign in (*BINARY, "and", "or") else f"({sign}({x}))", value


def test_random_expressions_have_their_values_and_one_spelling():
    draw, failures = random.Random(0), 0
    for _ in range(600):
        text, value = expression(draw, 4)
        node = parse_expression(f"{text} + 0 * is.na(a)")
        assert parse_expression(str(node)) == node, text
        expected = np.array([value(row) for row in ROWS], dtype=float)
        np.testing.assert_allclose(EVALUATE(node), expected, rtol=1e-9, atol=1e-12, err_msg=text)
        for row in np.flatnonzero(np.isinf(expected))[:1]:
            assert "inf" not in EVALUATE.fault(node, row)
            failures += 1
    assert failures > 50


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-a^2", -2.25),
        ("2^a^2", 2**2.25),
        ("a - 1 - 1", -0.5),
        ("6 / a / 2", 2),
        ("a**-1 * 3", 2),
        ("1 < a < 1.2", 0),
        ("not a > 2 & a > 1", 1),
        ("a > 1 | a > 2 & a > 3", 1),
        ("kind %in% c('x', 'red') and Q('my b') in [3]", 1),
    ],
)
def test_operators_bind_as_in_r(text, expected):
    row = ROWS.index({"a": 1.5, "my b": 3.0, "kind": "red"})
    assert EVALUATE(parse_expression(text))[row] == pytest.approx(expected)


def test_any_text_is_parsed_or_refused_with_its_place():
    pieces = [*"~+-*/:^()[],.=<>!&|'`\"\\#\n 01ab", "C(", "ns(", "I(", "log(", "offset(", "Surv("]
    pieces += ["ref=", "knots=", " in ", "'x'", "1e999", "é", "²", "%", "a", "b", "+", ")", ")"]
    draw, parsed = random.Random(0), 0
    for _ in range(20_000):
        text = "y ~ " + "".join(draw.choices(pieces, k=draw.randrange(1, 7)))
        try:
            formula = parse_formula(text)
        except FormulaError as mistake:
            assert 0 <= mistake.at <= len(text)
        else:
            assert parse_formula(str(formula)).products() == formula.products()
            parsed += 1
    assert parsed > 300


@pytest.mark.parametrize(
    ("text", "problem", "place"),
    [
        ("y ~ a + lg(c)", "Did you mean log", "lg(c)"),
        ("y ~ a + (b", "ends where '\\)'", ""),
        ("y ~ blood pressure", "backticks", "pressure"),
        ("y ~ a + x^2", "put it in I", "^2"),
        ("y ~ a > 2", "inside I", "> 2"),
        ("y ~ a - 1", "intercept", "1"),
        ("y ~ I(a = 2)", "no meaning", "a = 2)"),
        ("y ~ C(b, ref=x)", "in quotes", "x)"),
        ("y ~ a + y", "is the outcome", "y"),
        ("y ~ a:offset(t)", "cannot stand", "offset(t)"),
        ("y ~ ns(d, knots=[3, 2, 5])", "rising", "[3, 2, 5])"),
        ("a + b", "'~'", ""),
    ],
)
def test_a_mistake_is_pointed_at(text, problem, place):
    with pytest.raises(BaygoError, match=problem) as caught:
        parse({"formula": text})
    _, line, caret = str(caught.value).split("\n")
    assert line[caret.index("^") :] == place


@pytest.mark.parametrize(
    "text",
    [
        "(" * 4000 + "a" + ")" * 4000,
        "I(" + "-" * 5000 + "a)",
        "I(" + "a + " * 2000 + "a)",
        "a + " * 3000 + "a",
        "*".join(f"x{n}" for n in range(40)),
        "(" + "+".join(f"x{n}" for n in range(50)) + ")^9",
    ],
    ids=range(6),
)
def test_what_is_too_long_or_deep_is_refused(text):
    with pytest.raises(BaygoError, match=r"(more|longer) than"):
        parse({"formula": f"y ~ {text}"})


def test_a_long_sum_of_terms_is_not_deep():
    assert len(parse_formula("y ~ " + "+".join(f"x{n}" for n in range(900))).products()) == 900


@pytest.mark.parametrize(
    "code",
    [
        "open('made', 'w')",
        "__import__('pathlib').Path('made').touch()",
        "I(a.tofile('made'))",
        "eval(\"open('made', 'w')\")",
        "[open('made', 'w') for x in a]",
        "(lambda: open('made', 'w'))()",
        "a; open('made', 'w')",
    ],
)
def test_python_is_only_text(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for keys in ({"formula": f"y ~ {code}"}, {"where": code}, {"row_weights": code}):
        with pytest.raises(BaygoError, match="at character"):
            parse(keys)
    assert not list(tmp_path.iterdir())


def test_a_spline_spans_the_natural_cubic_splines_and_is_zero_at_its_first_knot():
    from scipy.interpolate import CubicSpline

    knots = quantile_knots(np.random.default_rng(0).gamma(2, size=200), 4)
    inside, heights = np.linspace(knots[0], knots[-1], 50), [0, 2, -1, 4, 3]
    spline = CubicSpline(knots, heights, bc_type="natural")
    weights = np.linalg.solve(natural_basis(np.array(knots[1:]), knots).T, heights[1:])
    np.testing.assert_allclose(weights @ natural_basis(inside, knots), spline(inside), atol=1e-9)
    beyond = weights @ natural_basis(np.array([knots[0] - 2, knots[-1] + 3]), knots)
    np.testing.assert_allclose(beyond, [-2 * spline(knots[0], 1), 3 + 3 * spline(knots[-1], 1)])
