"""The table that describes a regression's rows, from the totals that it was fitted on."""

from __future__ import annotations

from peer.data.schema import Schema
from peer.models.posterior import Posterior
from peer.models.regression import RegressionPosterior
from peer.report.figures import figure
from peer.report.markup import Markup, table, tag


def description_section(schema: Schema, posterior: Posterior | None) -> list[Markup]:
    if not isinstance(posterior, RegressionPosterior) or not (found := posterior.statistics):
        return []
    if schema.row_weights:
        return []  # some of the totals are weighted, and describe no rows
    layout = posterior.coefficients.design.layout

    def number(at: int) -> str:
        return f"{figure(found.means[at], found.sds[at])} ({figure(found.sds[at])})"

    def count(rows: float) -> str:
        return f"{round(rows):,} ({rows / found.rows:.1%})"

    rows = [("rows", f"{found.rows:,}")]
    if "time" in schema.roles:
        rows.append(("events", count(found.outcome)))
    elif len(posterior.classes) == 2:
        rows.append((f"{schema.target}={posterior.classes[1]}", count(found.outcome)))
    elif not posterior.classes and "offset" not in schema.roles:
        rows.append((f"{schema.target}, mean (sd)", number(-1)))
    for part, at in layout.keys.items():
        name = layout.terms[at]
        if len(part) == 1 and not name.startswith("ns("):
            mean, variance = found.means[at], found.sds[at] ** 2 * (1 - 1 / found.rows)
            # Only a column of zeros and ones has this variance.
            if not layout.numeric[at] or (variance and abs(mean * (1 - mean) - variance) < 1e-12):
                rows.append((name + "=1" * bool(layout.numeric[at]), count(mean * found.rows)))
            else:
                rows.append((f"{name}, mean (sd)", number(at)))
    about = (
        "The rows that the model used. For quartiles, groups and missing values: baygo describe."
    )
    about += " For survival curves: --model kaplan-meier." * ("time" in schema.roles)
    return [tag("p", about), table(["", "all sites"], rows)]
