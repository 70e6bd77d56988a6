"""Site effects in stages, after the pooled model's: one total for each step of the search.

No addend has a place for a single site, so masks can hide them all.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from peer.beliefs.gaussian import folded_size
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.models.evidence import Addend, Fit, Totals
from peer.models.generalised.model import Generalised, Laplace
from peer.models.linear import Linear
from peer.models.site_effects.conflicts import explained
from peer.models.site_effects.estimation import Criteria, Search, Within, advanced, tested
from peer.models.site_effects.expansion import Cavity, OwnExpansion
from peer.models.site_effects.families import Family, in_frame
from peer.models.site_effects.reporting import OwnGram, SearchResult, amended
from peer.models.site_effects.sums import SiteMeans, Sums, Whitening, score_products
from peer.models.size import Shape
from peer.totals.double_double import DoubleDouble
from peer.totals.records import addends_of
from peer.totals.stages import Computation

# An addend starts with the rows, those of a site with one class, and what its own slopes explain.
_HEAD = 3
# The coefficients have settled when they move by less than this many pooled standard errors.
_TOLERANCE = 5e-3
_MOST_STAGES = 80


@dataclass
class StagedEffects:
    """The pooled `model`, with further stages."""

    model: Linear | Generalised
    family: Family
    rules: Criteria
    name: str
    rows: int = 0

    def add(self, rows: Rows) -> None:
        self.model.add(rows)
        self.rows += len(rows)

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
        if search is None or not search.done or (frame := self.family.frame(fit)) is None:
            return fit
        if search.kind == "count":
            # The pooled fit may be confounded by the site, so it must not pass for complete.
            problem = (
                f"a site has fewer than {self.rules.min_rows} rows, which its means would give "
                "away, so the fit ignores the site and is not tested for differences between "
                "sites. Leave that site out, or accept the pooled fit with --site-effects none "
                "and no --cluster-errors"
            )
            return replace(fit, problems=(*fit.problems, problem))
        # A site that has no part in the total may have levels that the total lacks.
        with suppress(KeyError):
            own = self.own_gram(state, search, fit, frame)[0] if self.rows else None
        return amended(fit, self.findings(state, search, frame), self.rules, own, self.name)

    def is_expanded_again(self, search: Search) -> bool:
        return search.has_intercepts and isinstance(self.model, Generalised)

    def own_gram(
        self, state: Parcel, search: Search, fit: Fit, frame: Whitening
    ) -> tuple[OwnGram, list[float]]:
        """With the `constants` of its `Sums`."""
        if not (isinstance(fit, Laplace) and isinstance(self.model, Generalised)):
            return self.family.gram(fit, frame, *self.model.addend({})), []
        own, point = self.model.own(fit.coordinates), fit.mode.mean
        if search.has_intercepts:
            point = point + fit.mode.root @ state.arrays["sites.point"]
            cavity = Cavity.holding(point, fit.precision, search, state.facts["sites.dispersion"])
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

    def findings(self, state: Parcel, search: Search, frame: Whitening) -> SearchResult:
        total, size = state.arrays["sites.total"], len(frame.root)
        end = len(total) - self.rules.clustered * (2 * size) ** 2
        sums = Sums.unflat(total[_HEAD:end], size)
        if not self.is_expanded_again(search):
            sums = replace(sums, gram=frame.gram)
        sandwich = total[end:].reshape(2 * size, -1) if self.rules.clustered else None
        return SearchResult(search, Within(frame, sums), sums, sandwich, lambda: float(total[2]))


@dataclass(frozen=True)
class _Stages:
    """The state is the pooled model's last and, under "sites", the search, its point and total."""

    site: StagedEffects
    pooled: Computation

    def length(self, state: Parcel) -> int:
        if (search := _search(state)) is None:
            return self.pooled.length(state)
        if search.kind == "count":
            return 2
        size = len(state.arrays["sites.point"])
        sums = 5 * folded_size(size + 1) + 4 + 2 * self.site.is_expanded_again(search)
        return _HEAD + sums + self.site.rules.clustered * (2 * size) ** 2

    def addend(self, state: Parcel) -> DoubleDouble:
        if (search := _search(state)) is None:
            return self.pooled.addend(state)
        if search.kind == "count":
            return DoubleDouble.of(np.array([1, self.site.rows < self.site.rules.min_rows]))
        fit, frame = self._fitted(state)
        own, constants = self.site.own_gram(state, search, fit, frame)
        site = SiteMeans.of_gram(frame, own.gram)
        rows = self.site.rows
        one_class = (
            isinstance(self.site.model, Generalised) and len(self.site.model.shape().classes) == 1
        )
        parts = [
            np.array([rows, rows * one_class, explained(own.gram, site)]),
            Sums.of(own.gram, site, search.ratio, constants).flat(),
        ]
        if self.site.rules.clustered:
            point = state.arrays["sites.point"]
            parts.append(score_products(own.gram, site, search.ratio, point).ravel())
        return DoubleDouble.of(np.concatenate(parts))

    def advance(self, state: Parcel, total: DoubleDouble) -> Parcel:
        if (search := _search(state)) is None:
            return self._begun(self.pooled.advance(state, total))
        point, facts = state.arrays["sites.point"], {}
        state |= Parcel(arrays={"sites.total": total.high})
        if search.kind == "count":
            return _with(state, search._replace(done=True) if total.high[1] else Search(), point)
        found = self.site.findings(state, search, frame := self._fitted(state)[1])
        if search.kind == "test":
            search = tested(found.within, self.site.rules, total.high[1] > total.high[0] / 2)
        else:
            search, solution = advanced(search, found.within, found.sums)
            step = solution.point - point
            size = float(np.linalg.norm(step)) / solution.dispersion.value**0.5
            if self.site.is_expanded_again(search):
                step = _damped(state, step, frame)
                state |= Parcel(arrays={"sites.step": step})
            if size > _TOLERANCE and (
                self.site.rules.clustered or self.site.is_expanded_again(search)
            ):
                search = search._replace(done=False)
            if not search.done:
                point, facts = point + step, {"sites.dispersion": solution.dispersion.value}
        if search.steps >= _MOST_STAGES and not search.done:
            return _with(state, search._replace(done=True), point) | Parcel({"converged": False})
        return _with(state, search, point) | Parcel(facts)

    def check(self, state: Parcel) -> None:
        self.pooled.check(state)
        if (search := _search(state)) is not None:
            size = len(self._fitted(state)[1].root)
            state.array("sites.point", (size,))
            state.array("sites.step", (size,))
            if not state.fact("sites.dispersion", float) > 0:
                raise InvalidParcel("a dispersion is not positive")
            if search.done:
                state.array("sites.total", (self.length(state),))

    def _begun(self, state: Parcel) -> Parcel:
        wanted = self.site.rules.asked != "none" or self.site.rules.clustered
        if not (wanted and state.facts.get("final") and state.facts.get("converged", True)):
            return state
        if (frame := self.site.family.frame(self._fit(state))) is None:
            return state
        start = np.zeros(len(frame.root))
        first = Parcel({"sites.dispersion": 1.0}, {"sites.step": start})
        return _with(
            state | first, Search("count" if self.site.rules.min_rows > 1 else "test"), start
        )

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


def _with(state: Parcel, search: Search, point: np.ndarray) -> Parcel:
    facts = {f"sites.{key}": value for key, value in search._asdict().items()}
    # For the guard: until the sites have intercepts, all stages are at the pooled mode.
    facts["points"] = state.facts.get("steps", 0) + 1 + search.has_intercepts + search.steps
    return state | Parcel({**facts, "final": search.done}, {"sites.point": point})


def _search(state: Parcel) -> Search | None:
    if "sites.kind" not in state.facts:
        return None
    defaults = Search()._asdict().items()
    search = Search(*(state.fact(f"sites.{key}", type(value)) for key, value in defaults))
    if (
        search.kind not in ("count", "test", "compare", "none", "random", "fixed")
        or search.ratio < 0
    ):
        raise InvalidParcel("the search for the sites' intercepts is malformed")
    return search
