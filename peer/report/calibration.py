"""Whether a posterior's predictions are as sure as they should be."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from peer.data.rows import Rows, concatenate
from peer.errors import BaygoError
from peer.models.inference import validation_of
from peer.models.posterior import Classes
from peer.models.regression import RegressionPosterior
from peer.models.scoring import calibration, predict_known
from peer.models.site_effects.posterior import at_new_site, with_intercepts
from peer.models.validation.scores import Scores
from peer.report.charts import line_chart
from peer.report.markup import Markup, table, tag
from peer.report.validation import NAMES, validation_cells
from peer.seeds import generator
from peer.study.outcome import AgentOutcome, Outcome

_MOST_ROWS, _MOST_NEURAL_ROWS = 20_000, 2_000
_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
# A bin with fewer rows says too little to be drawn.
_FEWEST_IN_A_BIN = 5
_ADVICE = "With --validation the sites compute an AUC, and check the risks leaving each site out."


def calibration_section(outcome: Outcome, agent: AgentOutcome) -> list[Markup]:
    study, posterior = outcome.plan.study, agent.posterior
    assert posterior is not None
    if getattr(posterior, "adaptation", None):
        return [tag("p", "A launch model is judged after it has adapted to a task, not as it is.")]
    if validation := validation_of(posterior):
        return _validation(validation)
    if outcome.plan.test is None and not any(
        len(site.rows) for site in outcome.plan.sites.values()
    ):
        return [tag("p", _ADVICE)] * (
            len(getattr(posterior, "classes", ())) == 2 and study.is_exact
        )
    rows, which = _rows(outcome, agent)
    if outcome.plan.test is not None:
        posterior = at_new_site(posterior)  # as they are scored: they are not this agent's rows
    try:
        if getattr(posterior, "needs_factory", False):
            posterior = posterior.with_factory(study.model.name)  # type: ignore[attr-defined]
        prediction, rows = predict_known(posterior, rows)
    except BaygoError as error:
        return [tag("p", f"It cannot be shown: {error}")]
    if not len(rows):
        return [tag("p", "There are no rows to judge it on.")]
    about = f"The predictions of agent {agent.report.id} for {len(rows):,} {which}"
    reading = "On the diagonal they are as sure as they should be; below it, too sure."
    if isinstance(prediction, Classes):
        counts, expected, observed = calibration(prediction, rows)
        filled = counts >= min(_FEWEST_IN_A_BIN, counts.max())
        points = np.column_stack([expected, observed])[filled] / counts[filled, None]
        title, label = "How often the likeliest class was right", "the probability given to it"
        if len(prediction.classes) == 2:
            title, label = f"How often the class was {prediction.classes[1]}", "its predicted risk"
            reading = "On the diagonal the risks are right; above it they are too low."
            reading += f" {_ADVICE}" * study.is_exact
    elif np.isnan(prediction.sd).all():
        return [tag("p", f"{study.algorithm.name} gives no intervals, so there are none to check.")]
    else:
        truth, covered = np.asarray(rows.target), []
        for level in _LEVELS:
            ends = posterior.predict(rows, level)
            assert not isinstance(ends, Classes)
            covered.append(np.mean((ends.lower <= truth) & (truth <= ends.upper)))
        points = np.column_stack([_LEVELS, covered])
        title, label = "How often the interval held the value", "the level of the interval"
        if isinstance(posterior, RegressionPosterior):
            about = f"{about} {posterior.likelihood.coverage_note}".strip()
    chart = line_chart(title, label, {"": points.tolist()}, _percent, square=True)
    return [tag("p", f"{about} {reading}"), tag("div", chart, class_="charts")]


def _validation(validation: Mapping[str, Scores]) -> list[Markup]:
    series = {}
    for kind, scores in validation.items():
        others, events, expected = scores.groups.T
        series[NAMES[kind]] = (np.stack([expected, events]) / (others + events)).T.tolist()
    about = (
        "Each site scored its own rows. The fit of all sites has seen them, which flatters it; "
        "that of the other sites has not, and is pessimistic if base rates differ. A dot is about "
        "a tenth of the rows: on the diagonal their risks are right, and above it too low."
    )
    chart = line_chart("Observed risk", "predicted risk", series, _percent, square=True)
    return [
        tag("p", about),
        table(*validation_cells(validation)),
        tag("div", chart, class_="charts"),
    ]


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _rows(outcome: Outcome, agent: AgentOutcome) -> tuple[Rows, str]:
    plan = outcome.plan
    if plan.test is not None:
        batches, which = [plan.test], "test rows."
    else:
        # Agents that may end with different models are each judged on their own site.
        pooled = plan.study.algorithm.asynchronous and not with_intercepts(agent.posterior)
        pooled &= not plan.study.schema.lazy
        sites = plan.sites.values() if pooled else [plan.sites[agent.report.id]]
        batches = [site.rows for site in sites]
        which = "rows that it learned from, which flatter it: --test gives a fair check."
    most = _MOST_NEURAL_ROWS if plan.study.model.needs_torch else _MOST_ROWS
    share = most / max(sum(map(len, batches)), most)
    random = generator(0, "calibration")
    drawn = (random.choice(len(each), round(share * len(each)), replace=False) for each in batches)
    return concatenate([each[np.sort(at)] for each, at in zip(batches, drawn, strict=True)]), which
