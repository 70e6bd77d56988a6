"""The last layer as a computation on totals. It sees sums alone, and needs no torch.

| Phase | A site adds |
| --- | --- |
| scale | its rows, and its features' squared lengths |
| sketch | its features' cross-products, and the histograms of a table's numbers |
| threshold | the histograms of its rows' leverages |
| select | the loss and the gradient without the validation rows, and its scores on those |
| fit | the loss and the gradient, with the validation rows if they may join |

Sums with and without the validation rows differ by those rows' own. So a site's validation rows
join only if they pass the guard alone, and are otherwise in no sketch and no gradient.

The prior of a classifier whose body was trained is chosen by the validation loss along a path of
ever weaker ones: that body has seen the other rows, so their marginal likelihood would flatter it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import TYPE_CHECKING

import numpy as np

from peer.beliefs.meanfield import LARGEST_WEIGHT, bounded
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models.neural.encoding import Scaler
from peer.models.neural.last_layer import novelty, sums
from peer.models.neural.last_layer.fit import LastLayer, scaled, scales_of
from peer.models.neural.last_layer.low_rank import LowRank, sketch, sketch_shape
from peer.models.neural.last_layer.novelty import Novelty
from peer.models.neural.last_layer.search import Evaluation, Lbfgs, Problem
from peer.models.neural.last_layer.subspace import Subspace
from peer.models.neural.validation import ScoreSums, is_held_out
from peer.totals.double_double import DoubleDouble
from peer.totals.encoding import EXACT, Encoding

if TYPE_CHECKING:
    from peer.models.neural.last_layer.features import Features

_PHASES = ("scale", "sketch", "threshold", "select", "fit", "done")
_FIRST_PRECISION, _PATH_FACTOR, _PATH_LENGTH = 5.0, 5, 7
_FEWEST_HELD_OUT = 50  # for the path
# A phase ends when the next step would gain less than this, as `Lbfgs.gain` measures it.
_ON_THE_PATH, _NEAR, _CONVERGED = 0.015, 2e-3, 1e-6
# A rough fit takes one weak prior, stops early, and leaves out the validation rows.
_ROUGH_PRECISION, _ROUGH = 0.02, 0.05
_QUANTILE_ROWS = 10_000  # enough for the leverages' 99th percentile
_MOST_STAGES = 300  # in a phase
# A site's sums are cut off at this much a row. Only a step that has failed comes near it.
_LARGEST_A_ROW = 64


@dataclass(frozen=True)
class LastLayerFit:
    """`centre` is the prior's, as `LinearLayer.weights` gives it. `rows` are those of all sites.

    `prior_variance` and `noise`, in the target's units, are learned unless they are given.
    """

    name: str
    centre: np.ndarray
    subspace: Subspace  # in which the weights may leave the centre
    has_bias: bool
    is_frozen: bool  # the body
    scaler: Scaler
    rows: int
    min_rows: int  # as in `is_held_out`
    rows_needed: int  # by the guard, for a sum of these features
    prior_variance: float | None
    noise: float | None
    features: Callable[[], Features]  # of this site, like `targets`
    targets: Callable[[], np.ndarray]
    is_rough: bool = False

    @property
    def _is_numeric(self) -> bool:
        return not self.scaler.encoding.classes

    @property
    def _is_trained_classifier(self) -> bool:
        """Its search stops long before the rounding of its points and gradients would show."""
        return not (self._is_numeric or self.is_frozen)

    @property
    def _shape(self) -> tuple[int, int]:
        """Of a point of the search."""
        return len(self.centre), self.subspace.size + 1

    def _weights(self, point: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return np.asarray(self.centre + self.subspace.lifted(point * scales))

    @property
    def _columns(self) -> int:
        return int(self.scaler.encoding.layout.numeric.sum())

    @property
    def _score_count(self) -> int:
        return len(self.centre) if self._is_numeric else 1 + len(sums.TEMPERATURES)

    def _shapes(self, state: Parcel) -> list[tuple[int, ...]]:
        """Of the parts of an addend, which follow its count."""
        outputs, size = self._shape
        match _phase(state):
            case "scale":
                return [(3,)]
            case "sketch":
                sketches = 1 + self._is_numeric, *sketch_shape(size)
                return [sketches, (self._columns, len(novelty.RANGE_EDGES) - 1)]
            case "threshold":
                return [(2, len(novelty.LEVERAGE_EDGES))]
        return [(outputs, size), (outputs,), (1,), (self._score_count,)]

    def length(self, state: Parcel) -> int:
        return 1 + sum(int(np.prod(shape)) for shape in self._shapes(state))

    def encoding(self, state: Parcel) -> Encoding:
        if (phase := _phase(state)) == "scale":
            return EXACT
        return Encoding.narrow(self.rows * (2 if phase == "sketch" else _LARGEST_A_ROW))

    def addend(self, state: Parcel) -> DoubleDouble:
        own, phase = self.features(), _phase(state)
        parts = [np.zeros(shape) for shape in self._shapes(state)]
        all_held = is_held_out(own.rows, self.rows, self.min_rows)
        if self.is_frozen and self.min_rows > 1:
            # Its totals can be subtracted from later ones, which would isolate a few new such rows.
            all_held = np.zeros_like(all_held)
        all_unfitted = all_held & (all_held.sum() < self.rows_needed)
        if phase == "scale":
            parts[0] += all_held.sum(), all_unfitted.sum(), own.squares_in(self.subspace)
            return DoubleDouble.of(np.append(own.rows, parts[0]))
        scales, coordinates = state.arrays["scales"], self.subspace.coordinates
        leverages = self._leverages(state) if phase == "threshold" else None
        for positions, features in own.blocks():
            held, unfitted = all_held[positions], all_unfitted[positions]
            if phase == "sketch":
                features = scaled(coordinates(features), scales)
                parts[0][0] += sketch(novelty.unit_length(features[~held]))
                parts[0][1:] += sketch(features[~unfitted]) if self._is_numeric else 0
            elif leverages:
                chosen = held | (positions % ceil(self.rows / _QUANTILE_ROWS) == 0)
                found, held = leverages(scaled(coordinates(features[chosen]), scales)), held[chosen]
                parts[0] += [novelty.leverage_counts(found[which]) for which in (~held, held)]
            else:
                left_out = held if phase == "select" else unfitted
                self._add_terms(parts, state, features, self.targets()[positions], left_out)
        if phase == "sketch":
            parts[1] += own.ranges
        elif phase != "threshold" and self._is_trained_classifier:
            parts[0] = _brain_float(parts[0])
        largest = _LARGEST_A_ROW * self.rows
        whole = np.concatenate([[own.rows], *(part.ravel() for part in parts)])
        return DoubleDouble.of(np.nan_to_num(whole, nan=largest).clip(-largest, largest))

    def _leverages(self, state: Parcel) -> Callable[[np.ndarray], np.ndarray]:
        """Without validation rows, the others must stand in for new ones."""
        found = self._novelty(state)
        return found.leverages if state.facts["held"] else found.leverages_left_out

    def _add_terms(
        self,
        parts: list[np.ndarray],
        state: Parcel,
        features: np.ndarray,
        targets: np.ndarray,
        held: np.ndarray,
    ) -> None:
        scales = state.arrays["scales"]
        weights = self._weights(state.arrays["point"], scales)
        outputs = (features @ weights[:, :-1].T + weights[:, -1]).T.astype(float, order="C")
        terms = sums.number_terms if self._is_numeric else sums.class_terms
        scores = sums.number_scores if self._is_numeric else sums.class_scores
        errors = np.zeros(outputs.shape, np.float32)
        errors[:, ~held], losses, curvature = terms(outputs[:, ~held], targets[~held])
        gradient = self.subspace.coordinates(errors @ features)
        parts[0] += np.column_stack([gradient, errors.sum(1)]) * scales
        parts[1] += losses
        parts[2] += curvature
        if _phase(state) == "select":
            parts[3] += scores(outputs[:, held], targets[held])

    def advance(self, state: Parcel, total: DoubleDouble) -> Parcel:
        shapes, phase = self._shapes(state), _phase(state)
        ends = np.cumsum([1, *map(np.prod, shapes)])
        parts = list(map(np.reshape, np.split(total.high.astype(float), ends)[1:], shapes))
        try:
            with np.errstate(all="ignore"):
                following: Parcel = getattr(self, f"_after_{phase}")(state, *parts)
        except np.linalg.LinAlgError as error:
            raise InvalidParcel(str(error)) from error
        if self._is_trained_classifier:
            arrays = following.arrays.items()
            following |= Parcel(arrays={n: _brain_float(a) for n, a in arrays if _is_matrix(a)})
        self.check(following)
        return following

    def _after_scale(self, state: Parcel, total: np.ndarray) -> Parcel:
        norm = max((abs(total[2]) / self.rows) ** 0.5, 1e-15)
        scales = scales_of(norm, self.subspace.size, self.has_bias)
        counts = {"held": round(total[0]), "fitted": self.rows - round(total[1])}
        return Parcel({"phase": "sketch", **counts}, {"scales": scales})

    def _after_sketch(self, state: Parcel, sketches: np.ndarray, counts: np.ndarray) -> Parcel:
        state |= Novelty(LowRank.of(sketches[0]), novelty.ranges_of(counts)).pack().under("novelty")
        if self._is_numeric:
            state |= LowRank.of(sketches[1]).pack().under("products")
        return state | Parcel({"phase": "threshold"})

    def _after_threshold(self, state: Parcel, counts: np.ndarray) -> Parcel:
        found = replace(self._novelty(state), threshold=novelty.threshold_of(*counts.round()))
        problem, ones = self._problem(state), np.ones(len(self.centre))
        first = problem.precision or (_FIRST_PRECISION if self._takes_path(state) else 0.1)
        search = Lbfgs(problem, first * ones, ones if problem.noise is None else problem.noise)
        point, path = np.zeros(self._shape, np.float32), np.empty((0, self._score_count))
        state |= found.pack().under("novelty") | search.pack().under("search")
        return state | Parcel({"phase": "select", "steps": 0}, {"point": point, "path": path})

    def _after_select(self, state: Parcel, *parts: np.ndarray) -> Parcel:
        search = self._including(state, self.rows - state.facts["held"], *parts[:3])
        path, on_path = state.arrays["path"], self._takes_path(state)
        gain = _ROUGH if self.is_rough else _ON_THE_PATH if on_path else _NEAR
        if not self._has_reached(search, state, gain):
            return self._next_step(state, search)
        path = np.vstack([path, parts[3].clip(0)])
        state |= Parcel(arrays={"path": path})
        if self.is_rough:
            return self._final(state, search)
        if on_path:
            losses = np.array([sums.least_loss(each) for each in path])
            behind = len(path) - 1 - int(losses.argmin())
            if len(path) < _PATH_LENGTH and behind < 2 and losses[-1] < 1.02 * losses.min():
                weaker = search.precision / _PATH_FACTOR
                return self._next_step(state, replace(search, precision=weaker))
            search = replace(search, precision=search.precision * _PATH_FACTOR**behind)
            state |= Parcel(arrays={"path": path[: len(path) - behind]})
        return self._next_step(state | Parcel({"phase": "fit", "steps": 0}), search)

    def _after_fit(self, state: Parcel, *parts: np.ndarray) -> Parcel:
        search = self._including(state, state.facts["fitted"], *parts[:3])
        if not self._has_reached(search, state, _CONVERGED if self.is_frozen else _NEAR):
            return self._next_step(state, search)
        return self._final(state, search)

    def _final(self, state: Parcel, search: Lbfgs) -> Parcel:
        best, held, scores = search.best, state.facts["held"], state.arrays["path"][-1]
        temperature, noise, loss = 1.0, search.noise, best.losses.sum()
        if self._is_numeric:
            if not (self.noise or self.is_frozen):
                noise = sums.noise_of(noise, scores, held)
            loss, validation_loss = 2 * loss / len(noise), scores.mean()
            measure = np.mean(scores * self.scaler.target_scale**2)
        else:
            (temperature, validation_loss), measure = sums.temperature_of(scores), scores[0]
            if self.prior_variance:
                temperature, validation_loss = 1.0, scores[1 + sums.PLAIN]
        scales, problem = state.arrays["scales"], search.problem
        curvature = max(best.curvature, 1e-20) * best.rows / problem.rows / noise
        found = self._novelty(state)
        products = problem.products if self._is_numeric else found.products
        layer = LastLayer(
            self.name, self.subspace, scales, found, products, curvature, search.precision, noise
        )
        weights = (self._weights(best.point, scales) / temperature).astype(np.float32)
        final = Parcel({"phase": "done", "final": True}, {"weights": weights})
        return (
            final | layer.pack() | ScoreSums(best.rows, loss, held, validation_loss, measure).pack()
        )

    def _including(
        self,
        state: Parcel,
        rows: int,
        gradient: np.ndarray,
        losses: np.ndarray,
        curvatures: np.ndarray,
    ) -> Lbfgs:
        point, curvature = state.arrays["point"], max(float(curvatures[0]), 0) / rows
        new = Evaluation(point, gradient.astype(np.float32), losses.clip(0), rows, curvature)
        search = self._search(state).including(new)
        return search if self._takes_path(state) else search.retuned()

    def _has_reached(self, search: Lbfgs, state: Parcel, gain: float) -> bool:
        is_near = search.gain < gain and not search.failures
        return is_near or search.is_stuck or state.facts["steps"] >= _MOST_STAGES

    def _next_step(self, state: Parcel, search: Lbfgs) -> Parcel:
        step = Parcel({"steps": state.facts["steps"] + 1}, {"point": search.next_point()})
        return state | search.pack().under("search") | step

    def _takes_path(self, state: Parcel) -> bool:
        return (
            self._is_trained_classifier
            and not self.is_rough
            and state.facts["held"] >= _FEWEST_HELD_OUT
        )

    def _novelty(self, state: Parcel) -> Novelty:
        return Novelty.unpack(state.part("novelty"), self._shape[1], self._columns)

    def _problem(self, state: Parcel) -> Problem:
        precision, noise = _ROUGH_PRECISION if self.is_rough else None, None
        if self.prior_variance:
            precision = float(state.arrays["scales"][0]) ** 2 / self.prior_variance
        if not self._is_numeric:
            rows = self.rows - state.facts["held"]
            return Problem(self._novelty(state).products, rows, False, precision, None)
        if self.noise:
            noise = np.square(self.noise / self.scaler.target_scale)
        products = LowRank.unpack(state.part("products"), self._shape[1])
        return Problem(products, state.facts["fitted"], True, precision, noise)

    def _search(self, state: Parcel) -> Lbfgs:
        return Lbfgs.unpack(state.part("search"), self._problem(state), self._shape)

    def check(self, state: Parcel) -> None:
        phase = state.fact("phase", str)
        if phase not in _PHASES[1:] or (phase == "done") != (state.facts.get("final") is True):
            raise InvalidParcel("the last layer is in no known phase")
        bounded(state, "scales", self._shape[1:], 0, 1e30)
        if phase == "done":
            self.result(state)
            return
        if not 0 <= self.rows - state.fact("fitted", int) <= state.fact("held", int) < self.rows:
            raise InvalidParcel("more rows are held out than there are")
        if phase != "sketch":
            self._novelty(state), self._problem(state)
        if phase in ("select", "fit"):
            self._search(state), state.fact("steps", int)
            bounded(state, "point", self._shape, -1e30, 1e30)
            path = bounded(state, "path", (None, self._score_count), 0, 1e30, np.float64)
            if phase == "fit" and not len(path):
                raise InvalidParcel("the last layer lacks its validation scores")

    def result(self, state: Parcel) -> tuple[LastLayer, np.ndarray, ScoreSums]:
        """Of the final state: the layer, its weights, and the scores. Raises InvalidParcel."""
        layer = replace(LastLayer.unpack(state, self.scaler.encoding), name=self.name)
        if layer.subspace != self.subspace:
            raise InvalidParcel("the last layer is fitted in other directions")
        weights = bounded(state, "weights", self.centre.shape, -LARGEST_WEIGHT, LARGEST_WEIGHT)
        return layer, weights, ScoreSums.unpack(state)


def _is_matrix(array: np.ndarray) -> bool:
    return array.ndim == 2 and array.dtype == np.float32


def _brain_float(array: np.ndarray) -> np.ndarray:
    """Float32s with the digits of a bfloat16, which compress to little over half the bytes."""
    bits = array.astype(np.float32).view(np.uint32)
    return np.asarray((bits + 0x8000) & 0xFFFF0000).view(np.float32)


def _phase(state: Parcel) -> str:
    return str(state.facts.get("phase", "scale"))
