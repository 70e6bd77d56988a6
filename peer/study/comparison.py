"""The likelihood-ratio test of two nested regressions, from their saved results alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from peer.data.formulas.derivation import Derivation
from peer.data.rows import Term
from peer.errors import BaygoError
from peer.models.design import Layout
from peer.models.fit_statistics import FitStatistics
from peer.models.regression import RegressionPosterior
from peer.study.results import SavedPosterior

# Two totals of the same rows differ by less than this share of their size.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Comparison:
    """`test` is "chi-square", or "F" if the larger model's dispersion is estimated."""

    test: str
    statistic: float
    degrees_of_freedom: int
    residual_degrees_of_freedom: int | None  # of an F test
    p_value: float
    rows: int
    added: tuple[str, ...]  # the coefficients that only the larger model has
    aic: tuple[float | None, float | None]  # of the smaller model, and of the larger

    def __str__(self) -> str:
        degrees = f"{self.degrees_of_freedom:,}"
        degrees += f" and {self.residual_degrees_of_freedom:,}" if self.test == "F" else ""
        lines = [
            f"Both models are of the same {self.rows:,} rows. The larger adds "
            f"{', '.join(self.added)}.",
            f"{self.test} = {self.statistic:.4g} on {degrees} df, p = {self.p_value:.3g}",
        ]
        if None not in self.aic:
            lines.append("AIC: {:,.2f} for the smaller, {:,.2f} for the larger".format(*self.aic))
        return "\n".join(lines)


@dataclass(frozen=True)
class _Fitted:
    posterior: RegressionPosterior
    statistics: FitStatistics
    about: dict[str, object]  # what two results must share

    @classmethod
    def of(cls, saved: SavedPosterior) -> _Fitted:
        posterior, columns = saved.posterior, saved.columns
        if not isinstance(posterior, RegressionPosterior) or posterior.statistics is None:
            raise BaygoError(
                "only regressions by the baygo algorithm, without --half-life, have a deviance to "
                "compare. One that an earlier version fitted must be fitted again"
            )
        if saved.missing or saved.problems:
            raise BaygoError("a result that is not complete cannot be compared")
        roles = {role: name.casefold() for role, (name, _) in Derivation(columns).roles.items()}
        about: dict[str, object] = {
            "model": posterior.likelihood.name,
            "outcome": ((columns.target or "").casefold(), posterior.classes, columns.event),
            **{role: roles.get(role) for role in ("time", "event", "offset", "weight")},
        }
        return cls(posterior, posterior.statistics, about)

    @property
    def layout(self) -> Layout:
        return self.posterior.coefficients.design.layout


def compare(one: SavedPosterior, other: SavedPosterior) -> Comparison:
    """In either order. Raises BaygoError unless they are nested, and of the same rows."""
    from scipy.special import chdtrc, fdtrc

    small, large = sorted(map(_Fitted.of, (one, other)), key=lambda f: f.statistics.parameters)
    if differing := [key for key, value in small.about.items() if large.about[key] != value]:
        raise BaygoError(f"the results differ in their {differing[0]}, so they are not nested")
    _check_rows(small, large)
    kinds = {getattr(each.posterior, "site_effects", "none") for each in (small, large)}
    if len(kinds) > 1:
        raise BaygoError(
            f"the results have different site effects, {' and '.join(sorted(kinds))}: fit both "
            "with the same --site-effects"
        )
    for term in small.layout.products:
        if not any(
            _spans(large.layout, wide, small.layout, term) for wide in large.layout.products
        ):
            raise BaygoError(
                f"the models are not nested: the larger lacks {':'.join(n for n, _ in term)}. "
                "Compare their AICs instead"
            )
    if not (degrees := large.statistics.parameters - small.statistics.parameters):
        raise BaygoError("the models are the same: neither has a coefficient more than the other")
    dispersion, rows = large.posterior.dispersion, large.statistics.rows
    statistic = max(small.statistics.deviance - large.statistics.deviance, 0) / dispersion.value
    has_dispersion = np.isfinite(dispersion.degrees_of_freedom)
    lower, higher = small.statistics.log_likelihood, large.statistics.log_likelihood
    if kinds == {"random"} and lower is not None and higher is not None:
        statistic, has_dispersion = max(2 * (higher - lower), 0), False
    test, residual, p_value = "chi-square", None, chdtrc(degrees, statistic)
    if has_dispersion or higher is None:
        if (residual := rows - large.statistics.parameters) <= 0:
            raise BaygoError(f"{rows} rows are too few to test the larger model")
        test, statistic = "F", statistic / degrees
        p_value = fdtrc(degrees, residual, statistic)
    kept = small.posterior.estimates()
    added = tuple(name for name in large.posterior.estimates() if name not in kept)
    aic = small.statistics.aic, large.statistics.aic
    return Comparison(test, float(statistic), degrees, residual, float(p_value), rows, added, aic)


def _check_rows(small: _Fitted, large: _Fitted) -> None:
    """By their number, and by the sums of the outcome and of each term that both have."""
    ours, theirs = small.statistics, large.statistics
    if ours.rows != theirs.rows:
        raise BaygoError(
            f"the results are of different rows: {ours.rows:,} and {theirs.rows:,}. If the larger "
            "model lost rows to missing values, leave those out of the smaller too, with --where"
        )
    keys = large.layout.keys
    pairs = [(at, keys[key]) for key, at in small.layout.keys.items() if key in keys]
    here, there = np.transpose([*pairs, (-1, -1)])
    sizes = np.abs(ours.means[here]) + ours.sds[here]
    gaps = np.abs([ours.means[here] - theirs.means[there], ours.sds[here] - theirs.sds[there]])
    allowed = _ROUNDING * (abs(ours.outcome) + ours.rows * sizes[-1])
    if (gaps > _ROUNDING * sizes).any() or abs(ours.outcome - theirs.outcome) > allowed:
        raise BaygoError("the results are of different rows: as many, but with other values")


def _spans(layout: Layout, wide: Term, narrow_layout: Layout, narrow: Term) -> bool:
    """Whether a model with the product `wide` can fit all that `narrow` can."""
    levels = {name.casefold(): each for name, each in layout.features}
    was_number = {name.casefold(): each is None for name, each in narrow_layout.features}
    left = {name.casefold() for name, _ in wide}
    for name in (name.casefold() for name, _ in narrow):
        # A number is a special case of its own levels, and of its spline.
        same = name in left and (was_number[name] or levels[name] is not None)
        splines = (each for each in left if was_number[name] and each.startswith(f"ns({name}, "))
        if (match := name if same else next(splines, None)) is None:
            return False
        left.remove(match)
    return all(levels[name] is not None for name in left)
