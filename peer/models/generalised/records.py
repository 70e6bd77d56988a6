"""What a site adds to the total of a generalised linear model."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from peer.beliefs.gaussian import folded_size, unfold
from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Rows
from peer.data.spelling import merge_levels
from peer.models.design import Layout, blocks
from peer.models.evidence import Addend, Totals
from peer.models.moments import Moments, addend_size, check_moments, row_weights
from peer.models.size import MOST_COEFFICIENTS, Shape
from peer.totals.cross_products import folded, translated, translated_sums, unfolded
from peer.totals.double_double import DoubleDouble

# The two powers of a feature's sizes whose sums give their Lehmer mean.
POWERS = np.array([1 / 8, 1 / 4])


@dataclass(frozen=True)
class Quadratic:
    """A log-likelihood to second order, as natural parameters, which add whatever their point."""

    precision: DoubleDouble
    shift: DoubleDouble

    def translated(self, offset: np.ndarray) -> Quadratic:
        """After `offset` is added to the terms of each equation."""
        equations = len(self.shift.high) // (len(offset) + 1)
        return Quadratic(
            translated(self.precision, offset, equations),
            translated_sums(self.shift, offset, equations),
        )

    def transformed(self, matrix: np.ndarray) -> Quadratic:
        """Over the coefficients that `matrix` takes to these, in each equation."""
        # A class that is certain has no information of its own to show its terms' sizes.
        diagonals = np.abs(self.precision.high.diagonal()).reshape(-1, len(matrix))
        sizes = np.tile(np.sqrt(diagonals.max(axis=0)) + 1e-50, len(diagonals))
        matrix = np.kron(np.eye(len(diagonals)), matrix)
        half = self.precision.premultiplied(matrix, sizes).transposed()
        shift = self.shift[:, None].premultiplied(matrix, sizes)[:, 0]
        return Quadratic(half.premultiplied(matrix, sizes), shift)


class Constants(NamedTuple):
    """The sums that turn a `Quadratic` into a deviance and a log-likelihood."""

    rows: float = 0.0  # that they cover: none in a record of format 1
    deviance: float = 0.0  # as the quadratic has it, where all coefficients are zero
    saturated: float = 0.0  # the log-likelihood at a deviance of zero
    outcome: float = 0.0


CONSTANTS = len(Constants._fields)


@dataclass(frozen=True)
class Header:
    """An addend is the moments, `power_sums`, Pearson's chi-square, a `Quadratic` and `Constants`.

    The quadratic is over an intercept and every term of the layout, about the origin, for each
    class of `basis` but its first. The moments and power sums stay when a site expands again.
    """

    layout: Layout
    classes: tuple[str, ...]  # of this site's rows
    basis: tuple[str, ...]  # all the classes that the site knew of

    @cached_property
    def text(self) -> str:
        return json.dumps([self.layout.to_json(), self.classes, self.basis])

    @cached_property
    def size(self) -> int:
        return Shape(self.layout, self.basis).size

    @cached_property
    def _chi_square_at(self) -> int:
        return addend_size(self.layout) + len(POWERS) * len(self.layout.terms)

    def addend(
        self, described: DoubleDouble, chi_square: float, expansion: Quadratic, constants: Constants
    ) -> Addend:
        statistic = DoubleDouble.of(np.array([chi_square]))
        parts = described, statistic, expansion.shift, folded(expansion.precision)
        return Addend(self.text, DoubleDouble.joined(*parts, DoubleDouble.of(np.array(constants))))

    def described(self, total: DoubleDouble) -> DoubleDouble:
        return total[: self._chi_square_at]

    def power_sums(self, total: DoubleDouble) -> np.ndarray:
        return total.high[addend_size(self.layout) : self._chi_square_at].reshape(len(POWERS), -1)

    def chi_square(self, total: DoubleDouble) -> float:
        return float(total.high[self._chi_square_at])

    def expansion(self, total: DoubleDouble) -> Quadratic:
        rest = total[self._chi_square_at + 1 : -CONSTANTS]
        return Quadratic(unfolded(rest[self.size :], self.size), rest[: self.size])

    def check(self, addends: np.ndarray) -> None:
        """Of their high parts, one site a row."""
        if max(self.size, Shape(self.layout, self.classes).size) > MOST_COEFFICIENTS:
            raise InvalidParcel("a record has more coefficients than a model may have")
        start, width = self._chi_square_at + 1 + self.size, len(self.layout.terms) + 1
        if addends.shape[1] != start + folded_size(self.size) + CONSTANTS:
            raise InvalidParcel("a record has the wrong length")
        check_moments(self.layout, addends[:, : addend_size(self.layout)])
        if (addends[:, addend_size(self.layout) : self._chi_square_at + 1] < 0).any():
            raise InvalidParcel("a record has a negative sum of sizes or squares")
        precisions = unfold(addends[:, start:-CONSTANTS], self.size)
        diagonals = np.einsum("sii->si", precisions)
        # Room for rounding, also where a probability has rounded to one and its variance to zero.
        squares = addends[:, 1 + unfold(np.arange(folded_size(width + 1)), width + 1).diagonal()]
        diagonals += (
            1e-6 * diagonals + 1e-10 * np.tile(squares[:, :-1], self.size // width) + 1e-200
        )
        try:
            np.linalg.cholesky(precisions)
        except np.linalg.LinAlgError:
            raise InvalidParcel("a record's precision is not positive semi-definite") from None


# Each header with the total of its sites.
ParsedTotals = list[tuple[Header, DoubleDouble]]


@lru_cache(maxsize=1024)
def parse_header(text: str) -> Header:
    try:
        features, classes, basis = json.loads(text)
        # The numbers follow the order in which the basis was written.
        written = tuple(dict.fromkeys(map(str.strip, basis)))
        return Header(Layout.from_json(features), merge_levels([classes]), written)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidParcel("a record's header is malformed") from error


def parse_totals(totals: Totals) -> ParsedTotals:
    return [(parse_header(text), total) for text, total in totals.items()]


def constants_of(totals: ParsedTotals) -> Constants:
    return Constants(*np.sum([total.high[-CONSTANTS:] for _, total in totals], axis=0).tolist())


def describe(moments: Moments, sums: np.ndarray) -> DoubleDouble:
    """The start of an addend."""
    return DoubleDouble.joined(moments.addend(), DoubleDouble.of(sums.ravel()))


def power_sums(rows: Rows, layout: Layout, half_life: float | None) -> np.ndarray:
    """Shape (powers, terms): the weighted sums of |x| to the `POWERS`, and 0 for levels."""
    sums, weights = np.zeros((len(POWERS), len(layout.terms))), row_weights(len(rows), half_life)
    for block in blocks(len(rows), 1):
        for positions, values in layout.entries(rows[block]):
            if isinstance(values, float):
                continue
            fourth = np.sqrt(np.sqrt(np.abs(values, dtype=float)))
            powers = np.array([np.sqrt(fourth), fourth])
            if isinstance(positions, int):
                sums[:, positions] += powers @ weights[block]
            else:
                sums += [np.bincount(positions, p * weights[block], layout.width) for p in powers]
    return sums
