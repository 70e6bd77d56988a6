"""A regression's predictive, averaged over its coefficients as `Likelihood.predict` does it."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from peer.errors import BaygoError
from peer.export.graph import Value, put_classes, put_numbers
from peer.export.inputs import Inputs, positions
from peer.models.coefficients import Coefficients
from peer.models.design import Design
from peer.models.likelihoods.logistic import LOGISTIC_RULE, NORMAL_RULE
from peer.models.point.linear import LinearPoint
from peer.models.posterior import Estimate
from peer.models.regression import RegressionPosterior
from peer.models.site_effects.predicting import SitePosteriors


def put_point(point: LinearPoint, inputs: Inputs) -> None:
    predictors = _matrix(point.design, inputs, point.unseen) @ point.centred.T
    if point.classes:
        put_classes(_softmax(predictors, 1), point.classes)
    else:
        put_numbers(predictors.reshape(-1), None)


def put_regression(
    posterior: RegressionPosterior, inputs: Inputs, site: str | None, sites: SitePosteriors
) -> None:
    """With `sites`, the input `site` chooses the intercept, and `posterior` is for a new one."""
    coefficients, classes = posterior.averaged, posterior.classes
    matrix = _matrix(coefficients.design, inputs)
    if len(classes) > 2:
        draws = coefficients.draws.reshape(-1, len(coefficients.design.terms))
        predictors = (matrix @ draws.T).reshape(-1, len(coefficients.draws), len(classes) - 1)
        put_classes(_softmax(predictors, 2).mean(1), classes)
        return
    mean, spread = matrix @ coefficients.belief.mean[:, None], matrix @ coefficients.belief.root
    mean, variance = mean.reshape(-1) + inputs.offset(), (spread * spread).sum(1)
    if site and sites:
        shifts = np.array([_shift(coefficients, load()) for load in sites.values()])
        shifts = np.vstack([shifts, np.zeros_like(shifts[:1])])  # the last is what -1 picks
        chosen = positions(inputs.graph.input(site, object), {n: i for i, n in enumerate(sites)})
        own = inputs.graph.op("Gather", shifts, chosen)
        mean, variance = (
            mean + own.take(0, 1),
            variance + (own.take(range(1, shifts.shape[1]), 1) * matrix).sum(1),
        )
        inputs.levels[site] = list(sites)
    if classes:
        put_classes(_two_classes(mean, variance), classes)
    else:
        put_numbers(*_moments(posterior, mean, variance))


def _matrix(design: Design, inputs: Inputs, unseen: Collection[str] = ()) -> Value:
    """As `Design.matrix`. All of a row is NaN if any of its terms is."""
    if not design.layout.features:
        raise BaygoError("this model has no features, so it predicts the same for every row")
    terms = inputs.matrix(design.layout, unseen)
    ones = terms.blanks().sum(1).reshape(-1, 1) + 1
    return ones.op("Concat", terms.take(design.kept, 1) - design.centre, axis=1)


def _shift(new: Coefficients, known: object) -> np.ndarray:
    """What a known site adds to the predictor's mean, and then to its variance by each term.

    Sites differ only in the intercept, and so in the first row and column of the covariance.
    """
    if isinstance(known, RegressionPosterior) and known.averaged.names == new.names:
        own, sd = known.averaged.belief, np.sqrt(new.belief.variances)
        means, covariances = own.mean - new.belief.mean, own.covariance - new.belief.covariance
        gaps = [means / sd, covariances[1:].T / sd[1:] / sd[:, None]]
        if max(np.abs(each[1:]).max(initial=0) for each in gaps) < 1e-6:
            return np.array([means[0], covariances[0, 0], *2 * covariances[0, 1:]])
    raise BaygoError(
        "the sites' posteriors differ in more than the intercept: choose one with --id"
    )


def _moments(posterior: RegressionPosterior, mean: Value, variance: Value) -> tuple[Value, Value]:
    """Of a new observation, from those of its linear predictor."""
    dispersion, degrees_of_freedom = posterior.dispersion
    match name := posterior.likelihood.name:
        case "linear":
            sd = (variance + dispersion).op("Sqrt") * Estimate(0, 1, degrees_of_freedom).sd
            return mean, sd + mean.blanks()
        case "cox":
            ratio = mean.clip(-100, 100).op("Exp")
            return ratio, ratio * variance.op("Sqrt")
        case "poisson":
            count = (mean + variance / 2).clip(-200, 200).op("Exp")
            excess = variance.clip(0, 200).op("Exp") - 1
            return count, (count * dispersion + count * count * excess).op("Sqrt")
        case "gamma":
            amount = (mean + variance / 2).clip(-100, 100).op("Exp")
            spread = variance.clip(0, 100).op("Exp") * (1 + dispersion) - 1
            return amount, amount * spread.op("Sqrt")
    raise BaygoError(f"a {name} regression cannot be exported")


def _softmax(predictors: Value, axis: int) -> Value:
    """With the reference class in front."""
    logits = predictors.take([0], axis).blanks().op("Concat", predictors, axis=axis)
    return logits.op("Softmax", axis=axis) + logits.blanks()


def _two_classes(mean: Value, variance: Value) -> Value:
    """By the two quadrature rules of `Logistic`."""
    mean, sd = mean.reshape(-1, 1), variance.clip(0, np.inf).op("Sqrt").reshape(-1, 1)
    against = 0 - mean.op("Abs")
    (normal, normal_weights), (logistic, logistic_weights) = NORMAL_RULE, LOGISTIC_RULE
    odds = (against + sd * normal).op("Exp")
    narrow = (odds / (odds + 1)) @ (normal_weights / normal_weights.sum())[:, None]
    # Runtimes have the error function in single precision only.
    errors = ((against + logistic) / (sd * 2**0.5)).cast(np.float32).op("Erf").cast(float)
    wide = (errors + 1) @ (logistic_weights / logistic_weights.sum() / 2)[:, None]
    rarer = (sd > 1).where(wide, narrow)
    both = (mean > 0).where(
        rarer.op("Concat", 1 - rarer, axis=1), (1 - rarer).op("Concat", rarer, axis=1)
    )
    return both + mean.blanks()
