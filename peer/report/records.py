"""A result as one flat table, for a data frame or a spreadsheet."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from math import isnan
from typing import Any

from peer.models.descriptive.summary import SummaryTables
from peer.models.inference import coefficient_rows
from peer.models.posterior import Posterior
from peer.report.predictions import as_text
from peer.report.summaries import views_of

Record = dict[str, Any]


def records_of(posterior: Posterior, level: float = 0.95) -> list[Record]:
    """Its coefficients, its descriptive table or its survival curves. Empty if it has none."""
    content = posterior.content if isinstance(posterior, SummaryTables) else {}
    if described := content.get("description"):
        sites = {f"site {name}": each for name, each in described["sites"].items()}
        views = {**views_of(described), **sites}
        return [{"group": name, **row} for name in views for row in _described(views[name])]
    if curves := content.get("survival"):
        return [
            {"group": name, **dict(zip(curve["points"], point, strict=True))}
            for name, curve in views_of(curves).items()
            for point in zip(*curve["points"].values(), strict=True)
        ]
    return [{"term": name, **row} for name, row in coefficient_rows(posterior, level).items()]


def _described(view: Mapping[str, Any]) -> Iterator[Record]:
    """A record for each column, and one for each of its levels. What is withheld is left out."""
    for name, column in view["columns"].items():
        known = {key: column[key] for key in ("count", "missing", "mean", "sd") if key in column}
        quartiles = zip(("q1", "median", "q3"), column.get("quartiles", ()), strict=False)
        yield {"column": name, "level": None, **known, **dict(quartiles)}
        for level, figures in column.get("levels", {}).items():
            yield {"column": name, "level": level, **figures}


def records_csv(records: Sequence[Record]) -> str:
    """What does not apply is blank."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return as_text(value)
        return None if value is None or isnan(value) else value

    header = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([header, *([cell(each.get(key)) for key in header] for each in records)])
    return text.getvalue()
