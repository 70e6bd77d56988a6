"""Site effects in stages, after the pooled model's. No addend has a place for a single site.

The phases: a "screen" of a few numbers; only if the sites may differ, the "sums" for the test and
for each step of the search; and last the "sandwich" for clustered errors or else, if the sums were
blurred, what that "noise" has done to the estimates.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from peer.beliefs.gaussian import folded_size
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows, concatenate
from peer.models.evidence import Addend, Fit, Totals
from peer.models.generalised.model import Generalised, Laplace
from peer.models.linear import Linear
from peer.models.site_effects.blurring import Blur, OwnNoise
from peer.models.site_effects.estimation import Criteria, Search, Solution, Within, advanced, tested
from peer.models.site_effects.expansion import Cavity, OwnExpansion
from peer.models.site_effects.families import Family, in_frame
from peer.models.site_effects.reporting import OwnGram, SearchResult, amended
from peer.models.site_effects.screening import Screen
from peer.models.site_effects.sums import SiteMeans, Sums, Whitening, scores_of
from peer.models.size import Shape
from peer.totals.double_double import DoubleDouble
from peer.totals.records import addends_of
from peer.totals.stages import Computation

# The coefficients have settled when they move by less than this many pooled standard errors.
_TOLERANCE = 5e-3
_MOST_STAGES = 80
# With fewer small sites, the noise in their means does too little to the intercept to mend.
_MANY_SMALL = 5


@dataclass
class StagedEffects:
    """The pooled `model`, with further stages."""

    model: Linear | Generalised
    family: Family
    rules: Criteria
    name: str
    rows: int = 0
    _batches: list[Rows] = field(default_factory=list)

    def add(self, rows: Rows) -> None:
        self.model.add(rows)
        self.rows += len(rows)
        self._batches += [rows] * self.rules.masked
        vars(self).pop("noise", None)

    @cached_property
    def noise(self) -> OwnNoise:
        self._batches = [concatenate(self._batches)]
        return OwnNoise(self._batches[0], self.rules.guard, self.rules.secret)

    @property
    def _is_small(self) -> bool:
        return bool(self.rules.is_small and self.rules.is_small.is_set()) or self.noise.is_needed

    def addend(self, others: Totals) -> Addend:
        return self.model.addend(others)

    def is_stale(self, fit: Fit) -> bool:
        return self.model.is_stale(fit)

    def check(self, header: str, addends: np.ndarray) -> None:
        self.model.check(header, addends)

    def fit(self, totals: Totals) -> Fit:
        return self.model.fit(totals)

    def shape(self) -> Shape:
        return self.model.shape()

    def in_stages(self, shape: Shape) -> Computation:
        return _Stages(self, self.model.in_stages(shape))

    def amended(self, fit: Fit, state: Parcel) -> Fit:
        """The pooled `fit` stands until the search is done."""
        search, own = _search(state), None
        if search is None or _phase(state) != "done" or (frame := self.family.frame(fit)) is None:
            return fit
        # A site that has no part in the total may have levels that the total lacks.
        with suppress(KeyError):
            own = self.own_gram(search, _at(state), fit, frame)[0] if self.rows else None
        screen, size = _screen(state), 2 * len(frame.root)
        if search.has_intercepts:
            sums = Sums.unflat(state.arrays["sites.sums"], len(frame.root))
            within = _within(frame, sums)
        else:
            within = Within(
                frame, sums := Sums.beside_the_rest(frame, own.gram if own else None, screen.sites)
            )
        sandwich = (
            state.arrays["sites.sandwich"].reshape(size, -1) if self.rules.clustered else None
        )
        noise = _is_blurred(state, self.rules), state.arrays.get("sites.noise")
        found = SearchResult(search, within, sums, sandwich, lambda: screen.explained, *noise)
        return amended(fit, found, self.rules, own, self.name)

    def is_expanded_again(self, search: Search) -> bool:
        return search.has_intercepts and isinstance(self.model, Generalised)

    def own_gram(
        self, search: Search, at: np.ndarray, fit: Fit, frame: Whitening, blur: Blur | None = None
    ) -> tuple[OwnGram, list[float]]:
        """With the `constants` of its `Sums`. `at` is a point, and last the dispersion."""
        if not (isinstance(fit, Laplace) and isinstance(self.model, Generalised)):
            exact = self.family.gram(fit, frame, *self.model.addend({}))
            return replace(exact, gram=blur.least_squares()) if blur else exact, []
        own, point = self.model.own(fit.coordinates), fit.mode.mean
        if blur:
            weights = own.site.weights * blur.weights[-len(own.site.weights) :]
            own = replace(own, site=replace(own.site, weights=weights))
        if search.has_intercepts:
            point = point + fit.mode.root @ at[:-1]
            cavity = Cavity.holding(point, fit.precision, search, at[-1])
            expansion = OwnExpansion.at_mode(own, cavity, point)
            point, found = expansion.point, expansion.tilted()
        else:
            found = own.expand(point)
        information = own.to_site.T @ found.information @ own.to_site
        shift = found.score @ own.to_site + information @ point
        constants = own.site.constants(own.likelihood, found)
        gram = OwnGram(
            in_frame(fit, information, shift, constants.deviance), own.site.moments.weight
        )
        return gram, [found.chi_square, constants.saturated] * search.has_intercepts

    def own_screen(self, fit: Fit, frame: Whitening) -> Screen:
        gram = self.own_gram(Search(), np.zeros(0), fit, frame)[0].gram
        one_class = isinstance(self.model, Generalised) and len(self.model.shape().classes) == 1
        screen = Screen.of(frame, gram, self.rows, one_class, self.rules)
        if not (self.rules.masked and self._is_small):
            return screen
        weight = float(SiteMeans.of_gram(frame, gram).weights.sum())
        return screen.blurred(self.noise, frame, weight, self.rules.members)

    def own_sums(
        self, state: Parcel, search: Search, fit: Fit, frame: Whitening, blur: Blur | None
    ) -> Sums:
        own, constants = self.own_gram(search, _at(state), fit, frame, blur)
        gram, site = own.gram, SiteMeans.of_gram(frame, own.gram)
        if blur:
            within, first = gram - site.weighted(site.weights), state.arrays["sites.first"]
            # How a small site's means move from step to step would be free of the noise.
            if self._is_small and self.is_expanded_again(search):
                begun = search._replace(ratio=float(first[-1]))
                kept = self.own_gram(begun, first[:-1], fit, frame, blur)[0]
                site = SiteMeans.of_gram(frame, kept.gram)
            purpose = search.kind == "test", self.is_expanded_again(search)
            site = blur.means(site, first[:-2], float(first[-2]), purpose)
            gram = within + site.weighted(site.weights)
        if search.kind == "test":
            # The pooled fit has the sum of squares already, as Pearson's. Only a change is added.
            exact = self.own_gram(search, _at(state), fit, frame)[0] if blur else own
            gram = gram.copy()
            gram[-1, -1] -= exact.gram[-1, -1]
        return Sums.of(gram, site, search.ratio, constants)

    def own_scores(
        self, state: Parcel, search: Search, fit: Fit, frame: Whitening, blur: Blur | None
    ) -> np.ndarray:
        at = _at(state)
        gram = self.own_gram(search, at, fit, frame)[0].gram
        if search.has_intercepts and not blur:
            return scores_of(gram, SiteMeans.of_gram(frame, gram), search.ratio, at[:-1])
        scores = np.append(gram[:-1, -1], np.zeros(len(frame.root)))
        if search.has_intercepts:
            sums = self.own_sums(state, search, fit, frame, blur)
            scores = np.vstack([sums.within[:-1], sums.between[1, :-1]]) @ np.append(-at[:-1], 1)
        scores[: len(frame.root)] += blur.scores(at[-1]) if blur else 0
        return scores

    def own_noise(
        self, state: Parcel, search: Search, fit: Fit, frame: Whitening, blur: Blur
    ) -> np.ndarray:
        sums = Sums.unflat(state.arrays["sites.sums"], size := len(frame.root))
        found = Solution(_within(frame, sums), sums, search.ratio, search.kind == "fixed")
        site = SiteMeans.of_gram(frame, self.own_gram(search, _at(state), fit, frame)[0].gram)
        intercept = [0.0] * 3
        if _screen(state).small >= _MANY_SMALL:
            intercept = blur.intercept(site, found.point, search.ratio, found.dispersion.value)
        influence = frame.root @ found.influence[:, :size]
        false = blur.false_information(site, search.ratio)
        return np.concatenate([intercept, [false], blur.added_variances(site, influence)])


@dataclass(frozen=True)
class _Stages:
    """The state is the pooled model's last and, under "sites", the search and its totals.

    "at" is the point and the dispersion. "first" is what the test left of them, and its ratio.
    """

    site: StagedEffects
    pooled: Computation

    def length(self, state: Parcel) -> int:
        if (search := _search(state)) is None:
            return self.pooled.length(state)
        size = len(_at(state)) - 1
        if _phase(state) == "sums":
            return 1 + int(self._is_summed(search, size).sum())
        if _phase(state) == "noise":
            return 5 + size
        return 1 + (2 * size) ** 2 if _phase(state) == "sandwich" else len(Screen._fields)

    def _is_summed(self, search: Search, size: int) -> np.ndarray:
        """Of `Sums.flat`. What an earlier stage has given, or this one does not need, is not."""
        again, tests = self.site.is_expanded_again(search), search.kind == "test"
        matrices = np.repeat([tests or again] * 2 + [not tests] * 3, folded_size(size + 1))
        return np.append(matrices, np.ones(Sums.TRACES + 2 * again, bool))

    def addend(self, state: Parcel) -> DoubleDouble:
        if (search := _search(state)) is None:
            return self.pooled.addend(state)
        site, (fit, frame), blur = self.site, self._fitted(state), None
        if _phase(state) == "screen":
            return DoubleDouble.of(np.array(site.own_screen(fit, frame), float))
        if _is_blurred(state, site.rules):
            screen, has_counts = _screen(state), isinstance(site.model, Generalised)
            blur = Blur(site.noise, frame, round(screen.sites), screen.rows, has_counts)
        if _phase(state) == "sums":
            flat = site.own_sums(state, search, fit, frame, blur).flat()
            values = flat[self._is_summed(search, len(frame.root))]
        elif blur and _phase(state) == "noise":
            values = site.own_noise(state, search, fit, frame, blur)
        else:
            values = np.outer(scores := site.own_scores(state, search, fit, frame, blur), scores)
        return DoubleDouble.of(np.append(site.rows, values))

    def advance(self, state: Parcel, total: DoubleDouble) -> Parcel:
        if (search := _search(state)) is None:
            return self._begun(self.pooled.advance(state, total))
        if (phase := _phase(state)) in ("sandwich", "noise"):
            return _with(state | Parcel({}, {f"sites.{phase}": total.high[1:]}), search, "done")
        frame, rules = self._fitted(state)[1], self.site.rules
        if _phase(state) == "screen":
            state |= Parcel({}, {"sites.screen": total.high})
            search = _screen(state).search(frame, rules)
        else:
            state, search = self._after_sums(state, search, frame, total.high[1:])
        if search.steps >= _MOST_STAGES and not search.done:
            state, search = state | Parcel({"converged": False}), search._replace(done=True)
        return _with(state, search, self._last(state, search) if search.done else "sums")

    def _last(self, state: Parcel, search: Search) -> str:
        """The phase after the search. A sandwich of blurred scores has the noise in it already."""
        if self.site.rules.clustered:
            return "sandwich"
        return "noise" if search.has_intercepts and _is_blurred(state, self.site.rules) else "done"

    def _after_sums(
        self, state: Parcel, search: Search, frame: Whitening, total: np.ndarray
    ) -> tuple[Parcel, Search]:
        is_summed = self._is_summed(search, size := len(frame.root))
        flat, earlier = np.zeros(len(is_summed)), state.arrays.get("sites.sums", np.zeros(0))
        flat[: len(earlier)], flat[is_summed] = earlier, total
        if search.kind == "test":
            sums = Sums.unflat(flat, size)
            sums.gram[-1, -1] += frame.chi_square
            within = _within(frame, sums)
            search = tested(within, self.site.rules, _screen(state).has_one_class)
            arrays = {"sites.sums": sums.flat()}
            if not search.done:
                arrays["sites.first"] = np.r_[within.point, within.dispersion.value, search.ratio]
            return state | Parcel({}, arrays), search
        again, point = self.site.is_expanded_again(search), _at(state)[:-1]
        sums, state = Sums.unflat(flat, size), state | Parcel({}, {"sites.sums": flat})
        search, solution = advanced(search, _within(frame, sums), sums)
        step, dispersion = solution.point - point, solution.dispersion.value
        if again and np.linalg.norm(step) > _TOLERANCE * dispersion**0.5:
            search = search._replace(done=False)
        if self.site.is_expanded_again(search):
            if search.done:
                return state, search
            state |= Parcel({}, {"sites.step": (step := _damped(state, step, frame))})
        return state | Parcel({}, {"sites.at": np.append(point + step, dispersion)}), search

    def check(self, state: Parcel) -> None:
        self.pooled.check(state)
        if (search := _search(state)) is None:
            return
        size, phase = len(self._fitted(state)[1].root), _phase(state)
        state.array("sites.step", (size,))
        at, first = state.array("sites.at", (size + 1,)), state.array("sites.first", (size + 2,))
        if not (at[-1] > 0 and first[-2] > 0 and first[-1] >= 0):
            raise InvalidParcel("a dispersion is not positive")
        if (
            phase != "screen"
            and not state.array("sites.screen", (len(Screen._fields),))[:2].min() > 0
        ):
            raise InvalidParcel("a total has no rows")
        if "sites.sums" in state.arrays or search.kind not in ("test", "none"):
            whole = len(self._is_summed(search, size))
            if len(state.array("sites.sums", (None,))) not in (
                whole,
                len(self._is_summed(Search(), size)),
            ):
                raise InvalidParcel("the sites' sums have the wrong length")
        if search.done and phase not in (self._last(state, search), "done"):
            raise InvalidParcel("the search for the sites' intercepts is malformed")
        if phase == "done" and self.site.rules.clustered:
            state.array("sites.sandwich", ((2 * size) ** 2,))
        if "sites.noise" in state.arrays:
            state.array("sites.noise", (4 + size,))

    def _begun(self, state: Parcel) -> Parcel:
        wanted = self.site.rules.asked != "none" or self.site.rules.clustered
        if not (wanted and state.facts.get("final") and state.facts.get("converged", True)):
            return state
        if (frame := self.site.family.frame(self._fit(state))) is None:
            return state
        at = np.append(start := np.zeros(len(frame.root)), frame.pooled.dispersion.value)
        arrays = {"sites.step": start, "sites.at": at, "sites.first": np.append(at, 0.0)}
        return _with(state | Parcel({}, arrays), Search(), "screen")

    def _fit(self, state: Parcel) -> Fit:
        total = addends_of(state.arrays["total"][None])[0]
        return self.site.model.fit({state.fact("header", str): total})

    def _fitted(self, state: Parcel) -> tuple[Fit, Whitening]:
        if "total" not in state.arrays or not (
            frame := self.site.family.frame(fit := self._fit(state))
        ):
            raise InvalidParcel("there is no pooled fit for the sites' intercepts to start from")
        return fit, frame


def _damped(state: Parcel, step: np.ndarray, frame: Whitening) -> np.ndarray:
    """A trust region: predictors move by at most 1, and by half the last step when turning back."""
    last, length = state.arrays["sites.step"], float(np.linalg.norm(step))
    radius = float(np.linalg.norm(frame.intercepts))
    if step @ last < 0 and (before := float(np.linalg.norm(last))) > 1:
        radius = min(radius, before / 2)
    return step if length <= radius else step * radius / length


def _within(frame: Whitening, sums: Sums) -> Within:
    """Under a `Blur` the residuals' sum of squares is not quite the pooled fit's."""
    squares = frame.chi_square if len(sums.constants) else float(sums.gram[-1, -1])
    return Within(replace(frame, chi_square=squares), sums)


def _with(state: Parcel, search: Search, phase: str) -> Parcel:
    facts = {f"sites.{key}": value for key, value in search._asdict().items()}
    # For the guard: until the sites have intercepts, all stages are at the pooled mode.
    facts["points"] = state.facts.get("steps", 0) + 1 + search.has_intercepts + search.steps
    return state | Parcel({**facts, "sites.phase": phase, "final": phase == "done"})


def _at(state: Parcel) -> np.ndarray:
    return state.arrays["sites.at"]


def _phase(state: Parcel) -> str:
    return state.fact("sites.phase", str)


def _screen(state: Parcel) -> Screen:
    return Screen(*state.arrays["sites.screen"].tolist())


def _is_blurred(state: Parcel, rules: Criteria) -> bool:
    return rules.masked and _screen(state).small > 0


def _search(state: Parcel) -> Search | None:
    if "sites.kind" not in state.facts:
        return None
    defaults = Search()._asdict().items()
    search = Search(*(state.fact(f"sites.{key}", type(value)) for key, value in defaults))
    kinds = ("none", "random", "fixed") if search.done else ("test", "compare", "random", "fixed")
    under_way = ("sums", "screen")[: 1 + (search == Search())]
    phases = ("sandwich", "noise", "done") if search.done else under_way
    if search.kind not in kinds or _phase(state) not in phases or search.ratio < 0:
        raise InvalidParcel("the search for the sites' intercepts is malformed")
    return search
