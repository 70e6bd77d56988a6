"""A posterior as papers report it: ratios, intervals, p-values and measures of fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from peer.models.fit_statistics import FitStatistics
from peer.models.posterior import Posterior
from peer.models.regression import RegressionPosterior
from peer.models.validation.scores import Scores

RATIO_KEYS = ("ratio", "ratio_lower", "ratio_upper")


def ratio_name(posterior: Posterior | None) -> str | None:
    """Such as "odds ratio". None if the coefficients are not logarithms."""
    return posterior.likelihood.ratio if isinstance(posterior, RegressionPosterior) else None


def statistics_of(posterior: Posterior | None) -> FitStatistics | None:
    return posterior.statistics if isinstance(posterior, RegressionPosterior) else None


def validation_of(posterior: Posterior | None) -> Mapping[str, Scores]:
    return posterior.validation if isinstance(posterior, RegressionPosterior) else {}


def validation_json(posterior: Posterior | None) -> dict[str, Any]:
    return {kind: scores.as_json() for kind, scores in validation_of(posterior).items()}


def intercepts_of(posterior: Posterior) -> tuple[str, ...]:
    if not isinstance(posterior, RegressionPosterior):
        return ("intercept",)
    return posterior.coefficients.names[:: len(posterior.coefficients.design.terms)]


def coefficient_rows(posterior: Posterior, level: float = 0.95) -> dict[str, dict[str, float]]:
    """By term, all with the same keys. What does not apply is NaN, as is an intercept's ratio."""
    rows, intercepts = {}, intercepts_of(posterior)
    for name, each in posterior.estimates().items():
        lower, upper = each.interval(level)
        tested = isinstance(posterior, RegressionPosterior)
        rows[name] = {"mean": each.mean, "sd": each.sd, "lower": lower, "upper": upper}
        rows[name]["p_value"] = each.p_value if tested else np.nan
        if ratio_name(posterior):
            with np.errstate(over="ignore"):
                ratios = np.exp([np.nan] * 3 if name in intercepts else [each.mean, lower, upper])
            rows[name] |= zip(RATIO_KEYS, ratios.tolist(), strict=True)
    return rows


def fit_measures(posterior: Posterior | None) -> dict[str, float | None]:
    found = statistics_of(posterior)
    return {name: getattr(found, name, None) for name in ("log_likelihood", "aic", "deviance")}
