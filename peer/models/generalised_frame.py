"""The records of logistic and Poisson regression, and the coordinates in which they add up."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from peer.beliefs.gaussian import fold, folded_size, unfold
from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Rows, merge_levels
from peer.models.design import Design, Layout, blocks, feature_of
from peer.models.evidence import Evidence, Groups
from peer.models.likelihoods import Expansion
from peer.models.moments import Moments, check_values, means_of, merge, row_weights, values_size

# On the log-odds or log-rate, of a level or of one unit of a feature's scale. A wider prior would
# only make a separated target take longer to settle.
PRIOR_SD = 100.0
# The intercept is at the features' means, which an outlier can move far from every other row.
INTERCEPT_SD = 1e5
# An outlier inflates an sd too, so a scale is at most this many times the usual size of a value.
_USUAL_SIZES = 4.0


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
        return Header(Layout.from_json(features), merge_levels([classes]), merge_levels([basis]))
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


@dataclass(frozen=True)
class Frame:
    """What the sites' moments decide: the coefficients that there are, and their prior."""

    moments: Moments
    design: Design
    classes: tuple[str, ...]
    notes: tuple[str, ...]
    scale: np.ndarray  # of each term in the design but the intercept

    @classmethod
    def of(cls, order: Layout, records: Records) -> Frame:
        moments = merge(order, [(header.layout, values) for header, values in records])
        design, notes = moments.design()
        classes = merge_levels([header.classes for header, _ in records])
        if len(classes) == 1:
            notes += (f"every row has the class {classes[0]}, so there is nothing to tell apart",)
            classes += (f"{classes[0]} (any other class)",)
        sizes = np.zeros((2, len(moments.layout.terms)))
        for header, values in records:
            sizes[:, header.layout.positions_in(moments.layout)] += header.log_sizes(values)
        usual = np.exp((sizes[1] / np.maximum(sizes[0], 1e-100)).clip(-100, 100))
        scale = np.minimum(moments.scale, _USUAL_SIZES * usual)
        return cls(moments, design, classes, notes, scale[design.kept])

    @cached_property
    def metric(self) -> np.ndarray:
        """The squared size of a vector of coefficients, on the scale of the predictor.

        It has the features' correlations, so that x beside x^2 does not count as large.
        """
        moments, kept = self.moments, self.design.kept
        variances = np.diag(np.append(1, self.scale**2))
        if moments.rows > len(kept):
            numeric = moments.layout.numeric[kept]
            both = numeric & numeric[:, None] & ~np.eye(len(kept), dtype=bool)
            ratio = self.scale / moments.scale[kept]
            covariances = moments.scatter[kept][:, kept] / moments.weight
            variances[1:, 1:] += both * covariances * ratio * ratio[:, None]
        return _for_classes(np.eye(equations(self.classes)), variances)

    @cached_property
    def prior(self) -> np.ndarray:
        """The precision."""
        precision = self.metric / PRIOR_SD**2
        intercepts = np.arange(0, len(precision), len(self.design.terms))
        precision[intercepts, intercepts] = INTERCEPT_SD**-2
        return precision

    def to_site(self, header: Header, centre: np.ndarray) -> np.ndarray | None:
        """The matrix from these coefficients to those of a site with this header and centre.

        None if the site counted on a class that there no longer is.
        """
        if (contrasts := _contrasts(header.basis, self.classes)) is None:
            return None
        positions, kept = header.layout.positions_in(self.design.layout), self.design.kept
        wide = np.zeros(len(self.design.layout.terms))
        wide[positions] = centre
        matrix = np.zeros((len(positions) + 1, len(kept) + 1))
        matrix[0, 0], matrix[0, 1:] = 1, wide[kept] - self.design.centre
        matrix[1:, 1:] = positions[:, None] == kept
        return _for_classes(contrasts, matrix)

    def natural(self, records: Records) -> tuple[np.ndarray, np.ndarray]:
        """Precision and shift of the prior times the sites' expansions."""
        precision, shift = self.prior.copy(), np.zeros(len(self.prior))
        centre = np.zeros(len(self.design.layout.terms))
        centre[self.design.kept] = self.design.centre
        for header, values in records:
            shared = centre[header.layout.positions_in(self.design.layout)] * header.layout.numeric
            if (to_sites := self.to_site(header, shared)) is not None:
                curvature, pull = header.summed(values, shared)
                precision += to_sites.T @ curvature @ to_sites
                shift += pull @ to_sites
        return precision, shift

    def outdated(self, records: Records) -> int:
        """How many sites expanded their likelihood for other classes than these."""
        return sum(
            len(values)
            for header, values in records
            if _folded(header.basis) != _folded(self.classes)
        )


@lru_cache(maxsize=256)
def _contrasts(basis: tuple[str, ...], classes: tuple[str, ...]) -> np.ndarray | None:
    """From the log-odds of `classes` against their first to those of `basis` against its first."""
    if not classes:
        return np.eye(1)
    if len(basis) < 2 or not set(_folded(basis)) <= set(_folded(classes)):
        return None
    picked = np.eye(len(classes))[[_folded(classes).index(name) for name in _folded(basis)], 1:]
    return np.asarray(picked[1:] - picked[0])


def _for_classes(contrasts: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """The Kronecker product with each matrix. numpy's own takes several times as long."""
    if contrasts.size == 1:
        return matrices
    product = contrasts[:, None, :, None] * matrices[..., None, :, None, :]
    return np.reshape(product, (*matrices.shape[:-2], len(contrasts) * matrices.shape[-2], -1))


def _folded(classes: tuple[str, ...]) -> list[str]:
    return [name.casefold() for name in classes]
