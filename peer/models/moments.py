"""Counts, means and centred cross-products: all that scales, levels and least squares need."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from peer.beliefs.gaussian import fold, folded_size, unfold
from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Rows
from peer.models.design import Design, Layout, blocks

# A term is collinear when the terms before it leave less than this share of its variance.
# Rounding error in the cross-products is about a hundredth of it.
_COLLINEAR = 1e-13


@dataclass(frozen=True)
class Moments:
    """Over the layout's terms and, last, the target (zero if it is not a number).

    `weight` is the sum of the rows' weights: their number, unless old rows are being forgotten.
    """

    layout: Layout
    rows: int
    weight: float
    mean: np.ndarray
    scatter: np.ndarray

    @classmethod
    def of(cls, rows: Rows, half_life: float | None = None) -> Moments:
        """There must be at least one row."""
        layout, weights, parts = Layout.of(rows), row_weights(len(rows), half_life), []
        for block in blocks(len(rows), len(layout.terms)):
            some, weight = rows[block], weights[block]
            target = some.target if isinstance(some.target, np.ndarray) else np.zeros(len(some))
            mean, centred = _centre(np.column_stack([layout.matrix(some), target]), weight)
            scatter = (centred.T * weight) @ centred
            parts.append(cls(layout, len(some), weight.sum(), mean, scatter).values())
        return merge(layout, [(layout, np.array(parts))])

    def followed_by(self, later: Moments, half_life: float | None = None) -> Moments:
        fade = fading(later.rows, half_life)
        faded = Moments(self.layout, self.rows, self.weight * fade, self.mean, self.scatter * fade)
        return merge(self.layout, [(each.layout, each.values()[None]) for each in (faded, later)])

    def values(self) -> np.ndarray:
        """Rows, weight, means, folded scatter: `values_size` numbers."""
        return np.concatenate([[self.rows, self.weight], self.mean, fold(self.scatter)])

    @property
    def scale(self) -> np.ndarray:
        """The sd of each numeric term that varies, and 1 for the others."""
        sd = np.sqrt(self.scatter.diagonal()[:-1] / self.weight)
        return np.where(self.layout.numeric & (sd > 0), sd, 1.0)

    def design(self, identified_only: bool = True) -> tuple[Design, tuple[str, ...]]:
        """The centred design without reference levels, and a note on each other term left out."""
        kept, notes = np.flatnonzero(~self.layout.references), []
        if identified_only:
            scatter = self.scatter.diagonal()[kept]
            constant = scatter <= self.weight * (1e-15 * self.mean[kept]) ** 2
            notes += [
                f"{self.layout.terms[position]} is the same in every row, and is left out"
                for position in kept[constant]
            ]
            kept = kept[~constant]
            # With too few rows every term is collinear; the wide intervals then say so.
            collinear = _collinear(self.scatter[kept][:, kept]) if self.rows > len(kept) else []
            notes += [
                f"{self.layout.terms[position]} is collinear with the columns before it, and is "
                "left out; if it truly differs from them, centre it or give the difference"
                for position in kept[collinear]
            ]
            kept = np.delete(kept, collinear) if collinear else kept
        return Design(self.layout, kept, self.mean[kept]), tuple(notes)


def fading(age: int | np.ndarray, half_life: float | None) -> float | np.ndarray:
    """The weight of a row with `age` rows after it at its site; never quite zero."""
    return 1.0 if half_life is None else np.exp2(-np.minimum(age / half_life, 200))


def row_weights(count: int, half_life: float | None) -> np.ndarray:
    return np.broadcast_to(fading(np.arange(count)[::-1] if half_life else 0, half_life), count)


def values_size(layout: Layout) -> int:
    width = len(layout.terms) + 1
    return 2 + width + folded_size(width)


def means_of(layout: Layout, values: np.ndarray) -> np.ndarray:
    return values[:, 2 : 3 + len(layout.terms)]


def check_values(layout: Layout, values: np.ndarray) -> None:
    """`values` holds the `Moments.values` of one site a row."""
    width = len(layout.terms) + 1
    if values.shape[1] != values_size(layout):
        raise InvalidParcel("a record has the wrong length")
    scatter = unfold(values[:, 2 + width :], width)
    variances = np.einsum("sii->si", scatter)
    if (variances < 0).any() or not ((values[:, 1] > 0) & (values[:, 1] <= values[:, 0])).all():
        raise InvalidParcel("a record has a negative variance or weight")
    if (scatter**2 > 1.001 * variances[:, None] * variances[:, :, None] + 1e-200).any():
        raise InvalidParcel("a record has a correlation above one")


def merge(order: Layout, groups: Iterable[tuple[Layout, np.ndarray]]) -> Moments:
    """The moments of all the sites' rows together, with features in the order of `order`.

    Each group holds the `Moments.values` of the sites that share a layout, one site a row.
    """
    groups = list(groups)
    layout = order.widened([each for each, _ in groups])
    width = len(layout.terms) + 1
    counts = np.concatenate([values[:, :2] for _, values in groups])
    means, scatter, start = np.zeros((len(counts), width)), np.zeros((width, width)), 0
    for each, values in groups:
        positions = np.append(each.positions_in(layout), width - 1)
        means[start : start + len(values), positions] = means_of(each, values)
        within = values[:, 2 + len(positions) : values_size(each)].sum(axis=0)
        scatter[positions[:, None], positions] += unfold(within, len(positions))
        start += len(values)
    weights = counts[:, 1]
    mean, centred = _centre(means, weights)
    scatter += (centred.T * weights) @ centred
    return Moments(layout, int(counts[:, 0].sum()), float(weights.sum()), mean, scatter)


def _centre(matrix: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Measured from one of the rows, a constant column centres to exactly zero.
    offsets = matrix - matrix[-1]
    shift = weights @ offsets / weights.sum()
    offsets -= shift
    return matrix[-1] + shift, offsets


def _collinear(scatter: np.ndarray) -> list[int]:
    sd = np.sqrt(scatter.diagonal())
    residual = scatter / sd / sd[:, None]
    if np.linalg.eigvalsh(residual).min(initial=1) > _COLLINEAR:
        return []
    # Each row makes a term's residual from the terms. Rounding error grows with its length, as
    # for a duration beside the two timestamps that it is the difference of.
    recipes, collinear = np.eye(len(residual)), []
    for term in range(len(residual)):
        if residual[term, term] <= _COLLINEAR * recipes[term] @ recipes[term]:
            collinear.append(term)
        else:
            shares = residual[term] / residual[term, term]
            recipes -= np.outer(shares, recipes[term])
            residual -= np.outer(shares, residual[term])
    return collinear
