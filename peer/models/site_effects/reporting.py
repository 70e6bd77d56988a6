"""The pooled fit, amended by what the search for the sites' intercepts has found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from peer.beliefs.gaussian import Gaussian
from peer.models.coefficients import Coefficients, recentred
from peer.models.evidence import Fit
from peer.models.fit_statistics import FitStatistics
from peer.models.generalised.separation import unbounded_directions
from peer.models.site_effects.conflicts import Check
from peer.models.site_effects.estimation import Criteria, Search, Solution, Within
from peer.models.site_effects.posterior import SitePosterior
from peer.models.site_effects.sums import SiteMeans, Sums

# A note compares at most this many coefficients with the pooled fit's.
_MOST_COMPARED = 3


@dataclass(frozen=True)
class OwnGram:
    gram: np.ndarray
    rows: float  # their weight, under a half-life


@dataclass(frozen=True)
class SearchResult:
    """`sums` are at the search's ratio. `sandwich` sums the outer products of `scores_of`."""

    search: Search
    within: Within
    sums: Sums
    sandwich: np.ndarray | None
    all_explained: Callable[[], float]
    is_blurred: bool = False
    noise: np.ndarray | None = None  # for `Solution.allow_for_noise`


def amended(
    pooled: Fit, found: SearchResult, rules: Criteria, own: OwnGram | None, name: str
) -> Fit:
    search, frame = found.search, found.within.frame
    fit, dispersion = pooled.base(), None
    site = SiteMeans.of_gram(frame, own.gram) if own else None
    if search.has_intercepts or found.sandwich is not None:
        solution = Solution(found.within, found.sums, search.ratio, search.kind == "fixed")
        if found.noise is not None:
            solution.allow_for_noise(found.noise, found.within, found.sums.between[1])
        fit = _with_posterior(fit, _posterior(found, solution, site), found)
        dispersion = solution.dispersion
    if search.p_value < 0:
        if rules.asked in ("random", "fixed") and found.sums.traces[0] > 1:
            note = "the features, or single rows, tell the sites apart, so they get no intercepts"
            return replace(fit, notes=(*fit.notes, note))
        return fit
    quality, notes = {**fit.quality, "site_p_value": search.p_value}, fit.notes
    single = frame.pooled.likelihood.equations == 1
    if not search.has_intercepts and search.p_value < rules.level:
        why = "most hold one class each" if single else "the target has more than two classes"
        notes += (
            f"the sites differ given the features ({_p(search.p_value)}), but {why}, so the fit "
            "is the pooled one: an effect may stand for a difference between sites",
        )
    elif own and site and single:
        dispersion = dispersion or frame.pooled.dispersion
        check = Check(
            found.within, dispersion, own.gram, site, own.rows, found.all_explained, rules.masked
        )
        quality["site_conflict"] = float((conflict := check.conflict()) is not None)
        if conflict:
            notes += (f"{name} {conflict}: check its units, coding and instruments",)
    return replace(fit, quality=quality, notes=notes)


def _posterior(found: SearchResult, solution: Solution, site: SiteMeans | None) -> SitePosterior:
    search, frame, dispersion = found.search, solution.frame, solution.dispersion
    pooled, scale = frame.pooled.coefficients, dispersion.value**0.5
    values, vectors = np.linalg.eigh(solution.covariance)
    root = Gaussian.from_root(solution.point, vectors * np.sqrt(np.maximum(values, 1e-30))).root
    mean = pooled.belief.mean + frame.root @ solution.point
    contrasts = recentred(frame.root, -pooled.design.centre)
    if found.sandwich is None:
        errors = [np.linalg.norm(contrasts @ root, axis=1) * scale, solution.degrees(contrasts)]
    else:
        # The small-sample correction is Stata's, which statsmodels follows.
        sites = found.sums.traces[0] / frame.pooled.likelihood.equations
        correction = sites / (sites - 1) * (frame.degrees + len(mean) - 1) / frame.degrees
        influence = contrasts @ solution.influence
        variances = ((influence @ found.sandwich) * influence).sum(axis=1).clip(0) * correction
        errors = [np.sqrt(variances), np.full(len(mean), sites - 1)]
    deviation = None
    if site is not None and search.has_intercepts:
        weight, means = site.weights[0], site.means[0]
        variance = search.ratio / (1 + search.ratio * weight)
        share = variance * weight
        if search.kind == "fixed":
            # A site with one outcome has no finite intercept, nor a finite variance of it.
            share, variance = 1.0, min(1 / weight, max(search.ratio, 1.0))
        gap = share * (means[-1] - means[:-1] @ solution.point)
        deviation = np.append([gap, scale * variance**0.5], -share * scale * means[:-1] @ root)
    ignoring = pooled.in_own_units()
    return SitePosterior(
        replace(pooled, belief=Gaussian(mean, frame.root @ root * scale)),
        frame.pooled.likelihood,
        dispersion,
        unbounded_directions(root, frame.prior[:-1, :-1]),
        _statistics(found, solution),
        extent=frame.pooled.extent,
        site_effects=search.kind,
        site_sd=float(scale * search.ratio**0.5),
        errors=np.array(errors),
        pooled=np.array([ignoring.mean, np.sqrt(ignoring.variances)]),
        deviation=deviation,
    )


def _statistics(found: SearchResult, solution: Solution) -> FitStatistics | None:
    """With random intercepts the likelihood is the marginal one, at the spread that was found."""
    pooled, fixed = solution.frame.pooled, found.search.kind == "fixed"
    if pooled.statistics is None or not found.search.has_intercepts:
        return pooled.statistics
    rows, dispersion = pooled.statistics.rows, solution.dispersion
    deviance, volume = max(solution.deviance, 1e-300), 0.0 if fixed else float(found.sums.traces[3])
    if len(constants := found.sums.constants):
        is_known, deviance = (
            not pooled.likelihood.is_quasi(dispersion),
            deviance + dispersion.value * volume,
        )
        value = float(constants[1]) - deviance / 2
    else:
        is_known = pooled.statistics.log_likelihood is not None
        value = -(rows * np.log(2 * np.pi * deviance / rows) + rows + volume) / 2
        if np.isinf(dispersion.degrees_of_freedom):
            # With known noise the Gram lacks the pooled fit's residuals.
            deviance = solution.deviance + pooled.statistics.deviance
            noise = dispersion.value
            value = -(rows * np.log(2 * np.pi * noise) + deviance / noise + volume) / 2
    return replace(
        pooled.statistics,
        parameters=pooled.statistics.parameters + (found.within.degrees if fixed else 1),
        deviance=float(deviance),
        log_likelihood=float(value) if is_known else None,
    )


def _with_posterior(fit: Fit, posterior: SitePosterior, found: SearchResult) -> Fit:
    search, frame, likelihood = found.search, found.within.frame, posterior.likelihood
    quality, notes = dict(fit.quality), fit.notes
    if search.has_intercepts:
        outdated = likelihood.notes(frame.pooled.dispersion)
        notes = tuple(note for note in notes if note not in outdated)
        notes += (*likelihood.notes(posterior.dispersion), _note(search, posterior))
        quality["site_sd"] = posterior.site_sd
        if "noise_sd" in quality:
            quality["noise_sd"] = posterior.dispersion.value**0.5
        if len(found.sums.constants):
            degrees = frame.degrees - found.within.degrees
            quality |= likelihood.quality(float(found.sums.constants[0]), degrees)
        if shared := _constant_terms(found.within):
            notes += (
                f"only the sites' intercepts tell the effect of {', '.join(shared[:10])}, since "
                "nothing in it varies within a site",
            )
    if found.sandwich is not None:
        notes += (f"standard errors are clustered by site, of {posterior.errors[1, 0] + 1:.0f}",)
    if found.is_blurred:
        noisy = "the estimates and the sites' sd are not exact, and the intervals allow for that"
        notes += (
            f"{noisy if search.has_intercepts else 'the clustered errors are not exact'}: a site's "
            "rows cannot pass the guard alone, so all add secret noise to their sums by site. The "
            "pooled estimates have none",
        )
    assert isinstance(fit.belief, Coefficients)
    belief = replace(fit.belief, belief=posterior.coefficients.belief)
    return replace(fit, posterior=posterior, belief=belief, quality=quality, notes=notes)


def _constant_terms(within: Within) -> list[str]:
    names = within.frame.pooled.coefficients.names
    return [name for name, varies in zip(names[1:], within.varies[1:], strict=True) if not varies]


def _note(search: Search, posterior: SitePosterior) -> str:
    note = (
        f"each site has its own intercept ({search.kind} effects): their sd is "
        f"{posterior.site_sd:.3g}, and the test of equal intercepts gives {_p(search.p_value)}"
    )
    means, scales = posterior.pooled
    moves = np.abs(means - posterior.coefficients.in_own_units().mean) / scales
    names, largest = posterior.coefficients.names, 1 + np.argsort(-moves[1:])[:_MOST_COMPARED]
    compared = [f"{names[at]} {means[at]:.3g} (sd {scales[at]:.2g})" for at in largest]
    return f"{note}. Ignoring the site gives {', '.join(compared)}" if compared else note


def _p(value: float) -> str:
    return "p < 1e-10" if value < 1e-10 else f"p = {value:.2g}"
