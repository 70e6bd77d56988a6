"""The table of coefficients as text, for the terminal and the report."""

from __future__ import annotations

from math import isnan

from peer.models.inference import coefficient_rows, ratio_name, statistics_of
from peer.models.posterior import Posterior
from peer.models.regression import RegressionPosterior
from peer.report.figures import figure, p_figure, ratio_figure


def estimate_cells(posterior: Posterior) -> tuple[list[str], list[list[str]]]:
    """A header and rows. Where coefficients are logarithms, the interval is their ratio's."""
    ratio, rows, estimates = (
        ratio_name(posterior),
        coefficient_rows(posterior),
        posterior.estimates(),
    )
    tested = any(not isnan(row["p_value"]) for row in rows.values())

    def cells(name: str, row: dict[str, float]) -> list[str]:
        scale = estimates[name].scale
        if not ratio:
            ends = " to ".join(figure(row[end], scale) for end in ("lower", "upper"))
            middle = ["-" if isnan(scale) else ends]
        elif isnan(row["ratio"]):
            middle = ["", ""]
        else:
            ends = " to ".join(ratio_figure(row[e], scale) for e in ("ratio_lower", "ratio_upper"))
            middle = [ratio_figure(row["ratio"], scale), ends]
        p_value = [p_figure(row["p_value"])] * tested
        return [name, figure(row["mean"], scale), figure(row["sd"]), *middle, *p_value]

    header = ["coefficient", "mean", "sd", *filter(None, [ratio]), "95% interval", *["p"] * tested]
    return header, list(map(cells, rows, rows.values()))


def reading_sentence(posterior: Posterior) -> list[str]:
    """What a regression's effects are measured against."""
    if not isinstance(posterior, RegressionPosterior):
        return []
    layout = posterior.coefficients.design.layout
    levels = dict.fromkeys(
        f"{each.name}={level}" for each, level in layout.reference_levels.items()
    )
    told = [f"Reference levels: {', '.join(levels)}."] * bool(levels)
    if any(name.startswith("ns(") for name in layout.terms):
        told.append("A spline's terms mean nothing one by one: baygo predict gives its curve.")
    if any(len(each) > 1 for each in layout.coding):
        told.append("A term that is also in an interaction is its effect where the others are 0.")
    return told


def fit_sentence(posterior: Posterior) -> list[str]:
    """One sentence for a regression with a deviance, and none for another model."""
    if (found := statistics_of(posterior)) is None:
        return []
    size = f"{found.parameters:,} parameter{'s' * (found.parameters != 1)}"
    if found.log_likelihood is None:
        return [f"Deviance {figure(found.deviance, 1)}, with {size}."]
    return [f"Log-likelihood {found.log_likelihood:,.2f}, AIC {found.aic:,.2f}, with {size}."]
