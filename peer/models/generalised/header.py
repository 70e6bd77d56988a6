"""The records of logistic and Poisson regression: what their numbers are, and their sums."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from peer.beliefs.gaussian import fold, folded_size, unfold
from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Rows, merge_levels
from peer.models.design import Layout, blocks, feature_of
from peer.models.evidence import Evidence, Groups
from peer.models.likelihoods import Expansion
from peer.models.moments import check_values, means_of, row_weights, values_size


@dataclass(frozen=True)
class Header:
    """The values are the moments, the `log_sizes`, the misfit, the shift and the folded curvature.

    The last two are over an intercept and every term of the layout, for each class of `basis` but
    its first. Numbers are centred at the site's means; levels are not, which leaves many zeros.
    """

    layout: Layout
    classes: tuple[str, ...]  # of this site's rows
    basis: tuple[str, ...]  # all the classes that the site knew of

    @property
    def size(self) -> int:
        return equations(self.basis) * (len(self.layout.terms) + 1)

    @property
    def _misfit_at(self) -> int:
        return values_size(self.layout) + 2 * len(self.layout.terms)

    def record(self, described: np.ndarray, found: Expansion, at: np.ndarray) -> Evidence:
        """`described` is the moments and the log sizes."""
        shift = found.gradient + found.curvature @ at
        values = [described, np.array([found.misfit]), shift, fold(found.curvature)]
        text = json.dumps([self.layout.to_json(), self.classes, self.basis])
        return Evidence(text, np.concatenate(values))

    def misfits(self, values: np.ndarray) -> np.ndarray:
        return values[:, self._misfit_at]

    def log_sizes(self, values: np.ndarray) -> np.ndarray:
        """Summed over the sites."""
        return values[:, values_size(self.layout) : self._misfit_at].sum(axis=0).reshape(2, -1)

    def summed(self, values: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sites' curvatures and shifts added up, for numbers that are centred at `centre`.

        A change of centre involves the intercepts' rows alone, so no site's matrix is unfolded.
        """
        folded, shifts = self._expansions(values)
        offsets, width = np.zeros((len(values), len(centre) + 1)), len(centre) + 1
        offsets[:, 1:] = site_centres(self.layout, values) - centre
        positions = _unfolding(self.size)
        rows = folded[:, positions[::width]].transpose(1, 0, 2)  # equation, site, coefficient
        # Half of the second-order term goes with each of the two first-order ones.
        rows = rows + (rows[..., ::width, None] * offsets[:, None] / 2).reshape(rows.shape)
        moved = (offsets.T @ rows).reshape(self.size, self.size)
        shift = shifts.sum(axis=0) + (shifts[:, ::width].T @ offsets).ravel()
        return folded.sum(axis=0)[positions] + (moved + moved.T), shift

    def described(self, values: np.ndarray) -> np.ndarray:
        return values[:, : self._misfit_at]

    def _expansions(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each site's folded curvature and its shift."""
        start = self._misfit_at + 1
        end = start + self.size
        return values[:, end:], values[:, start:end]

    def check(self, values: np.ndarray) -> None:
        if values.shape[1] != self._misfit_at + 1 + self.size + folded_size(self.size):
            raise InvalidParcel("a record has the wrong length")
        check_values(self.layout, values[:, : values_size(self.layout)])
        curvatures = self._expansions(values)[0][:, _unfolding(self.size)]
        diagonals = np.einsum("sii->si", curvatures)
        if (diagonals < 0).any():
            raise InvalidParcel("a record has a negative precision")
        # Room for rounding, also where a probability has rounded to one and its variance to zero.
        width = len(self.layout.terms) + 1
        scatters = values[:, 2 + width + _unfolding(width).diagonal()[:-1]]
        squares = np.column_stack([values[:, 1], scatters + values[:, 1:2] * ~self.layout.numeric])
        diagonals += 1e-6 * diagonals + 1e-10 * np.tile(squares, equations(self.basis)) + 1e-200
        try:
            np.linalg.cholesky(curvatures)
        except np.linalg.LinAlgError:
            raise InvalidParcel("a record's precision is not positive semi-definite") from None


# Each header with the values of its sites, one site a row.
Records = list[tuple[Header, np.ndarray]]


@lru_cache(maxsize=1024)
def parse_header(text: str) -> Header:
    try:
        features, classes, basis = json.loads(text)
        # The numbers follow the order in which the basis was written.
        written = tuple(dict.fromkeys(map(str.strip, basis)))
        return Header(Layout.from_json(features), merge_levels([classes]), written)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidParcel("a record's header is malformed") from error


@lru_cache(maxsize=16)
def _unfolding(size: int) -> np.ndarray:
    return unfold(np.arange(folded_size(size)), size)


def parse_groups(groups: Groups) -> Records:
    return [(parse_header(text), values) for text, values in groups.items()]


def equations(classes: tuple[str, ...]) -> int:
    return max(len(classes) - 1, 1)


def log_sizes(rows: Rows, layout: Layout, half_life: float | None) -> np.ndarray:
    """For each numeric term, the weight of its values that are not 0; then their sum of log |x|."""
    found, weights = np.zeros((2, len(layout.terms))), row_weights(len(rows), half_life)
    numeric = (name for name, levels in layout.features if levels is None)
    for position, name in zip(np.flatnonzero(layout.numeric), numeric, strict=True):
        column = np.asarray(feature_of(rows, name))
        for block in blocks(len(rows), 1):
            sizes = np.abs(column[block], dtype=float)
            logs = np.log(np.where(sizes > 0, sizes, 1))
            found[:, position] += np.array([sizes > 0, logs]) @ weights[block]
    return found.ravel()


def site_centres(layout: Layout, moments: np.ndarray) -> np.ndarray:
    centres: np.ndarray = means_of(layout, moments)[:, :-1] * layout.numeric
    return centres
