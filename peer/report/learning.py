"""A neural run's loss and validation scores, as every view words them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import isfinite
from statistics import median

from peer.study.reports import AgentReport

# By their keys in `AgentReport.quality`.
MEASURES = {
    "loss": "training loss",
    "validation_loss": "validation loss",
    "validation_accuracy": "validation accuracy",
    "validation_rmse": "validation RMSE",
}


def measures_of(reports: Iterable[AgentReport]) -> dict[str, float]:
    """The median over the agents that have each."""
    found: dict[str, list[float]] = {name: [] for name in MEASURES}
    for report in reports:
        for name, values in found.items():
            if (value := report.quality.get(name)) is not None and isfinite(value):
                values.append(value)
    return {name: median(values) for name, values in found.items() if values}


def measures_text(measures: Mapping[str, float]) -> str:
    return ", ".join(
        f"{MEASURES[name]} {value:{'.1%' if name.endswith('accuracy') else '.3g'}}"
        for name, value in measures.items()
    )


def measures_sentence(reports: Iterable[AgentReport]) -> list[str]:
    """One sentence, or none for a model that has no such measures."""
    text = measures_text(measures_of(reports := list(reports)))
    if text and any(each.interim for each in reports):
        text = f"of the weights in training, which need not be the model that answers: {text}"
    return [f"{text[0].upper()}{text[1:]}."] if text else []
