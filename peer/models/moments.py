"""The cross-products of a table's terms: the sufficient statistics of least squares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer.beliefs.gaussian import folded_size, unfold
from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Rows
from peer.models.design import Design, Layout, weights_of
from peer.totals.cross_products import CrossProducts, collinear
from peer.totals.double_double import DoubleDouble

# QR is fastest on blocks that fit a cache, and are still several times longer than wide.
_BLOCK_NUMBERS, _BLOCK_WIDTHS = 1 << 16, 8
# Of a row's own weight, so that weighted sums of squares can neither overflow nor vanish.
WEIGHT_RANGE = 1e-20, 1e20


@dataclass(frozen=True)
class Moments:
    """Over the layout's terms and, last, the target (zero if it is not a number)."""

    layout: Layout
    rows: int
    products: CrossProducts

    @classmethod
    def of(cls, rows: Rows, half_life: float | None = None, weighted: bool = False) -> Moments:
        """There must be at least one row. `weighted`: by the rows' own weights too."""
        layout, weights = Layout.of(rows), row_weights(len(rows), half_life)
        weights = weights * weights_of(rows) if weighted else weights
        return cls(layout, len(rows), CrossProducts.of(_blocks(rows, layout, weights)))

    @classmethod
    def read(cls, layout: Layout, total: DoubleDouble) -> Moments:
        """From the start of a sum of `addend`s."""
        folded = total[1 : addend_size(layout)]
        return cls(
            layout, int(total.high[0]), CrossProducts.unfolded(folded, len(layout.terms) + 1)
        )

    def addend(self) -> DoubleDouble:
        """The rows, and the folded cross-products."""
        return DoubleDouble.joined(DoubleDouble.of(np.array([self.rows])), self.products.folded())

    def widened(self, layout: Layout) -> Moments:
        """With zeros for the levels of `layout` that these rows lack."""
        zeros = DoubleDouble.of(np.zeros((len(layout.terms) + 2,) * 2))
        return pooled(layout, [Moments(layout, 0, CrossProducts(zeros)), self])

    def followed_by(self, later: Moments, half_life: float | None = None) -> Moments:
        faded = CrossProducts(self.products.matrix * fading(later.rows, half_life))
        return pooled(self.layout, [Moments(self.layout, self.rows, faded), later])

    @property
    def weight(self) -> float:
        """The sum of the rows' weights: their number, unless they are weighted or fade."""
        return self.products.weight

    @property
    def mean(self) -> np.ndarray:
        return self.products.mean

    @cached_property
    def scale(self) -> np.ndarray:
        """The sd of each numeric term that varies, and 1 for the others."""
        variances = self.products.scatter.diagonal()[:-1] / self.weight
        return np.sqrt(np.where(self.layout.numeric & self.products.varies[:-1], variances, 1.0))

    def design(self, identified_only: bool = True) -> tuple[Design, np.ndarray, tuple[str, ...]]:
        """The centred design without reference levels, and a note on each other term left out.

        The matrix between them has the cross-products of the design and the centred target.
        """
        kept, terms = np.flatnonzero(~self.layout.references), self.layout.terms
        notes = list(self.layout.notes)
        if identified_only:
            varies = self.products.varies[kept]
            notes += [
                f"{terms[at]} is the same in every row, and is left out" for at in kept[~varies]
            ]
            kept = kept[varies]
        factor = self.products.factor(np.append(kept, len(terms)))
        # With too few rows every term is collinear; the wide intervals then say so.
        if identified_only and self.rows > len(kept) > 1:
            dependent = collinear(factor[:, 1:-1], self.products.rounding[kept])
            notes += [
                f"{terms[at]} is collinear with the columns before it, and is left out"
                for at in kept[dependent]
            ]
            kept, factor = kept[~dependent], np.delete(factor, 1 + dependent.nonzero()[0], axis=1)
        return Design(self.layout, kept, self.mean[kept]), factor, tuple(notes)


def pooled(order: Layout, parts: Iterable[Moments]) -> Moments:
    """The moments of all the parts' rows together. `order` has their features."""
    parts = list(parts)
    layout = order.widened([each.layout for each in parts])
    if len(parts) == 1 and parts[0].layout == layout:
        return parts[0]
    width = len(layout.terms) + 2
    total = DoubleDouble.of(np.zeros((width, width)))
    for each in parts:
        positions = np.concatenate([[0], 1 + each.layout.positions_in(layout), [width - 1]])
        total[positions[:, None], positions] += each.products.matrix
    return Moments(layout, sum(each.rows for each in parts), CrossProducts(total))


def fading(age: int | np.ndarray, half_life: float | None) -> float | np.ndarray:
    """The weight of a row with `age` rows after it at its site; never quite zero."""
    return 1.0 if half_life is None else np.exp2(-np.minimum(age / half_life, 200))


def row_weights(count: int, half_life: float | None) -> np.ndarray:
    return np.broadcast_to(fading(np.arange(count)[::-1] if half_life else 0, half_life), count)


def addend_size(layout: Layout) -> int:
    return 1 + folded_size(len(layout.terms) + 2)


def check_moments(layout: Layout, addends: np.ndarray, weighted: bool = False) -> None:
    """`addends` holds the high parts of one site's `Moments.addend` a row."""
    if addends.shape[1] != addend_size(layout):
        raise InvalidParcel("a record has the wrong length")
    rows, products = addends[:, 0], unfold(addends[:, 1:], len(layout.terms) + 2)
    least, most = WEIGHT_RANGE if weighted else (0.5, 1.0)
    if not ((products[:, 0, 0] >= least) & (products[:, 0, 0] <= most * rows * (1 + 1e-12))).all():
        raise InvalidParcel("a record has a negative variance or weight")
    scatter = products - products[:, :1] * (products[:, :, :1] / products[:, :1, :1])
    variances = np.einsum("sii->si", scatter) + 1e-12 * np.einsum("sii->si", products) + 1e-150
    if (variances < 0).any():
        raise InvalidParcel("a record has a negative variance or weight")
    if (scatter**2 > 1.001 * variances[:, None] * variances[:, :, None]).any():
        raise InvalidParcel("a record has a correlation above one")


def _blocks(
    rows: Rows, layout: Layout, weights: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    width = len(layout.terms) + 1
    size = max(_BLOCK_NUMBERS // width, _BLOCK_WIDTHS * width)
    # The newest first: they weigh the most, and the first block gives the centre.
    for end in range(len(rows), 0, -size):
        some = rows[block := slice(max(end - size, 0), end)]
        matrix = np.zeros((len(some), width), order="F")
        matrix[:, :-1] = layout.matrix(some)
        if isinstance(some.target, np.ndarray):
            matrix[:, -1] = some.target
        yield matrix, weights[block]
