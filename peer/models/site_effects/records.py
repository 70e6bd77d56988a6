"""Site effects on open totals, where every agent makes the sums from the sites' records.

The test reads the pooled model's records as they are. Only if a generalised model's sites get
intercepts does each add a second expansion, at its own. Until it has, its first stands in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from peer.data.rows import Rows
from peer.models.evidence import Addend, Evidence, EvidenceModel, Fit, Groups, OpenTotals
from peer.models.generalised.model import Generalised, Laplace
from peer.models.generalised.records import constants_of, parse_header
from peer.models.linear import Linear
from peer.models.site_effects.conflicts import explained
from peer.models.site_effects.estimation import Criteria, Within, advanced, tested
from peer.models.site_effects.expansion import Cavity, OwnExpansion, site_ratio
from peer.models.site_effects.families import Expansions, Family, LeastSquares
from peer.models.site_effects.reporting import OwnGram, SearchResult, amended
from peer.models.site_effects.stages import StagedEffects
from peer.models.site_effects.sums import SiteMeans, Sums, Whitening, scores_of
from peer.totals.double_double import DoubleDouble
from peer.totals.records import addends_of, check_records, to_record

# Ends the header of a record that has both expansions.
_BOTH = "+own"

# Headers, each with its sites' addends, one a row.
Addends = list[tuple[str, DoubleDouble]]


@dataclass(frozen=True, kw_only=True)
class _Fit(Fit):
    """With what a site needs to decide on its second expansion."""

    pooled: Fit
    found: SearchResult | None = None
    own: OwnGram | None = None


class SiteEffects(OpenTotals):
    """`name` is this site's, for the notes."""

    def __init__(self, pooled: EvidenceModel, rules: Criteria, name: str) -> None:
        assert isinstance(pooled, OpenTotals)
        model = pooled.model
        assert isinstance(model, Linear | Generalised)
        self._family: Family = (
            Expansions() if isinstance(model, Generalised) else LeastSquares(model.weighted)
        )
        super().__init__(StagedEffects(model, self._family, rules, name))
        self._pooled, self._rules, self._name = model, rules, name
        self._expects_intercepts = False
        self._first: Addend | None = None  # as last published, like the next two
        self._second: DoubleDouble | None = None
        self._expansion: OwnExpansion | None = None
        self._only_second_is_stale = False

    def add(self, rows: Rows) -> None:
        self.model.add(rows)
        self._only_second_is_stale = False

    def evidence(self, others: Groups) -> Evidence:
        if not (self._first and self._only_second_is_stale and others):
            header = self._first and self._first.header
            self._first = self._pooled.addend(_totals(_split(others)[0]))
            self._second = self._second if header == self._first.header else None
        self._only_second_is_stale = False
        if others and self._expects_intercepts:
            header, own = self._record()
            records = np.vstack([others.get(header, own[None][:0]), own])
            self._second = self._expand(self.fit({**others, header: records}))
        else:
            self._second = None
        return self._record()

    def _record(self) -> Evidence:
        assert self._first is not None
        header, first = self._first
        if self._second is None:
            return Evidence(header, to_record(first))
        tail = self._second[len(parse_header(header).described(first).high) :]
        return Evidence(header + _BOTH, to_record(DoubleDouble.joined(first, tail)))

    def is_stale(self, fit: Fit) -> bool:
        assert isinstance(fit, _Fit)
        cavity = self._cavity(fit)
        self._expects_intercepts = cavity is not None
        self._only_second_is_stale = not self._pooled.is_stale(fit.pooled)
        if not self._only_second_is_stale or cavity is None:
            return not self._only_second_is_stale
        assert isinstance(self._pooled, Generalised) and isinstance(fit.pooled, Laplace)
        if (
            self._second is None
            or self._expansion is None
            or (point := self._last_point(fit.pooled)) is None
        ):
            return True
        return not self._expansion.holds(self._pooled.own(fit.pooled.coordinates), cavity, point)

    def check(self, header: str, values: np.ndarray) -> None:
        check_records(values)
        if not (isinstance(self._pooled, Generalised) and header.endswith(_BOTH)):
            self._pooled.check(header, addends_of(values).high)
            return
        for ((text, addends),) in _split({header: values}):
            self._pooled.check(text, addends.high)

    def fit(self, groups: Groups) -> Fit:
        firsts, seconds = _split(groups)
        pooled = self._pooled.fit(_totals(firsts))
        several = sum(map(len, groups.values())) > 1
        wanted = several and (self._rules.asked != "none" or self._rules.clustered)
        if not wanted or (frame := self._family.frame(pooled)) is None:
            return _Fit(**vars(pooled.base()), pooled=pooled)
        found, own = self._search(pooled, frame, firsts, seconds), None
        # With more than two classes no site has an intercept of its own, or a check for conflicts.
        is_single = frame.pooled.likelihood.equations == 1
        if is_single and self._first is not None and _is_among(self._first, firsts):
            second = self._second if found.search.has_intercepts else None
            addend = self._first.values if second is None else second
            own = self._family.gram(pooled, frame, self._first.header, addend)
        fit = amended(pooled, found, self._rules, own, self._name)
        return _Fit(**vars(fit), pooled=pooled, found=found, own=own)

    def _search(
        self, pooled: Fit, frame: Whitening, firsts: Addends, seconds: Addends
    ) -> SearchResult:
        family, addends = self._family, firsts

        def means() -> SiteMeans:
            rows = [family.intercept_rows(pooled, frame, h, each.high) for h, each in addends]
            return SiteMeans.of(frame, np.concatenate(rows))

        def grams() -> Iterator[tuple[np.ndarray, SiteMeans]]:
            for header, each in addends:
                for at in range(len(each.high)):
                    gram = family.gram(pooled, frame, header, each[at]).gram
                    yield gram, SiteMeans.of_gram(frame, gram)

        sites, gram, constants = means(), frame.gram, []
        within = Within(frame, sums := Sums.of(gram, sites, 0.0))
        one_class = sum((2 * family.has_one_class(h) - 1) * a.high[:, 0].sum() for h, a in firsts)
        search, point = tested(within, self._rules, one_class > 0), np.zeros(len(frame.root))
        # The kind of effects is chosen on the first expansions alone, so it cannot oscillate.
        if search.kind == "compare":
            search, _ = advanced(search, within, Sums.of(gram, sites, search.ratio))
        if search.has_intercepts and isinstance(family, Expansions):
            addends = seconds
            totals = [(parse_header(header), total) for header, total in _totals(seconds).items()]
            chi_square = sum(header.chi_square(total) for header, total in totals)
            constants = [chi_square, constants_of(totals).saturated]
            sites, gram = means(), family.total(pooled, totals)
            within = Within(frame, Sums.of(gram, sites, 0.0))
        while not search.done:
            sums = Sums.of(gram, sites, search.ratio, constants)
            search, solution = advanced(search, within, sums)
            point = solution.point
        sandwich = None
        if self._rules.clustered:
            scores = np.array([scores_of(*each, search.ratio, point) for each in grams()])
            sandwich = scores.T @ scores
        return SearchResult(
            search, within, sums, sandwich, lambda: sum(explained(*each) for each in grams())
        )

    def _cavity(self, fit: Fit) -> Cavity | None:
        """None unless this site should add a second expansion."""
        assert isinstance(fit, _Fit)
        pooled, found, own = fit.pooled, fit.found, fit.own
        if not (isinstance(pooled, Laplace) and found and own and found.search.has_intercepts):
            return None
        frame, ratio = found.within.frame, site_ratio(found.search)
        site = SiteMeans.of_gram(frame, own.gram)
        gram = found.within.gram - own.gram + site.weighted(site.weights)
        others = found.sums.between[1] - site.weighted(site.shrunk(found.search.ratio))
        # Under fixed effects the others' means only anchor the intercept, and faintly.
        gram += others * (1 if found.search.kind == "random" else 1 / ratio**2)
        back = np.linalg.inv(pooled.mode.root)
        precision = back.T @ gram[:-1, :-1] @ back
        shift = gram[:-1, -1] @ back + precision @ pooled.mode.mean
        assert hasattr(fit.posterior, "dispersion")
        return Cavity.of(precision, shift, found.search, fit.posterior.dispersion.value)

    def _expand(self, fit: Fit) -> DoubleDouble | None:
        if (cavity := self._cavity(fit)) is None:
            return None
        assert isinstance(fit, _Fit) and isinstance(fit.pooled, Laplace) and self._first
        assert isinstance(self._pooled, Generalised)
        own, last = self._pooled.own(fit.pooled.coordinates), self._last_point(fit.pooled)
        start = fit.pooled.mode.mean if last is None else last
        self._expansion = OwnExpansion.at_mode(own, cavity, start)
        header, found = parse_header(self._first.header), self._expansion.tilted()
        constants = own.site.constants(own.likelihood, found)
        parts = found.chi_square, own.site.about_origin(found)
        return header.addend(header.described(self._first.values), *parts, constants).values

    def _last_point(self, pooled: Laplace) -> np.ndarray | None:
        if self._expansion is None:
            return None
        return pooled.coordinates.moved(self._expansion.point, self._expansion.own.coordinates)


def _is_among(own: Addend, addends: Addends) -> bool:
    """False after a withdrawal, and while an older record of the site is in the total."""
    alike = (each.high for header, each in addends if header == own.header)
    return any((each == own.values.high).all(axis=1).any() for each in alike)


def _split(groups: Groups) -> tuple[Addends, Addends]:
    """The pooled model's addends, and the same with the second expansions where there are any."""
    firsts, seconds = [], []
    for text, records in groups.items():
        header, first = text.removesuffix(_BOTH), addends_of(records)
        second = first
        if header != text:
            described = len(parse_header(header).described(first[0]).high)
            length = (first.high.shape[1] + described) // 2
            places = np.r_[:described, length : first.high.shape[1]]
            first, second = first[:, :length], first[:, places]
        firsts.append((header, first))
        seconds.append((header, second))
    return firsts, seconds


def _totals(addends: Addends) -> dict[str, DoubleDouble]:
    totals: dict[str, DoubleDouble] = {}
    for header, each in addends:
        totals[header] = totals[header] + each.sum() if header in totals else each.sum()
    return totals
