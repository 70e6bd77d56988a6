"""The report's descriptive table and survival curves."""

from __future__ import annotations

from peer.models.descriptive.summary import SummaryTables
from peer.report.charts import survival_chart
from peer.report.markup import Markup, table, tag
from peer.report.summaries import summary_tables, views_of

# The style sheet has this many colours.
_MOST_CURVES = 4


def summary_sections(summary: SummaryTables) -> dict[str, list[Markup]]:
    tables = [
        part
        for caption, header, rows in summary_tables(summary)
        for part in (tag("p", f"{caption}."), table(header, rows))
    ]
    if not (curves := summary.content.get("survival")):
        return {"Description": tables} if tables else {}
    every = [(name, each["points"]) for name, each in views_of(curves).items()]
    parts = [
        every[:1],
        *(every[at : at + _MOST_CURVES] for at in range(1, len(every), _MOST_CURVES)),
    ]
    charts = (survival_chart(curves["time"], dict(part)) for part in parts)
    about = f"Kaplan-Meier curves. Times are rounded up to multiples of {curves['step']:g}."
    return {"Survival": [tag("p", about), tag("div", *charts, class_="charts"), *tables]}
