"""Descriptive tables and survival curves as rows of text, for the terminal and the report alike."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any, NamedTuple

from peer.models.descriptive.quartiles import CLOSE_ENOUGH
from peer.models.descriptive.summary import SummaryTables
from peer.models.posterior import Posterior
from peer.report.figures import figure

_MOST_VIEWS, _MOST_TIMES = 8, 12
_WITHHELD = "-"

Views = Mapping[str, Mapping[str, Any]]


class PrintedTable(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]


def summary_tables(posterior: Posterior | None) -> Iterator[PrintedTable]:
    """None for a posterior of another kind."""
    content = posterior.content if isinstance(posterior, SummaryTables) else {}
    if described := content.get("description"):
        yield from description_tables(described)
    if curves := content.get("survival"):
        yield from _survival_tables(curves)


def views_of(whole: Mapping[str, Any]) -> Views:
    groups = {f"{whole['by']}={level}": each for level, each in whole["groups"].items()}
    return {"all": whole["overall"], **groups}


def description_tables(described: Mapping[str, Any]) -> Iterator[PrintedTable]:
    overall = described["overall"]["columns"]
    caption = "All rows" + (f", and by {described['by']}" if described["by"] else "")
    for title, views in ((caption, views_of(described)), ("By site", described["sites"])):
        for part in _in_parts(views):
            rows = [["rows", *(f"{each['rows']:,}" for each in part.values())]]
            for name, whole in overall.items():
                rows += _column_rows(name, whole, [v["columns"].get(name) for v in part.values()])
            yield _marked(title, part, rows, "marks quartiles that are interpolated between counts")


def _marked(caption: str, views: Views, rows: list[list[str]], meaning: str) -> PrintedTable:
    rough = any(cell.startswith("~") for row in rows for cell in row[1:])
    return PrintedTable(caption + f". ~ {meaning}" * rough, ["", *views], rows)


def _column_rows(name: str, whole: Mapping[str, Any], views: list[Any]) -> list[list[str]]:
    def row(label: str, needs: str, text: Any) -> list[str]:
        return [label, *(text(each) if each and needs in each else _WITHHELD for each in views)]

    def number(value: float | None) -> str:
        return figure(value, whole.get("sd") or 0)

    def share(level: str) -> list[str]:
        def text(each: Mapping[str, Any]) -> str:
            count = each["levels"].get(level, {"count": 0})["count"]
            return f"{count:,} ({count / max(each['count'], 1):.1%})"

        return row(f"{name}={level}", "levels", text)

    if "levels" in whole:
        rows = [share(level) for level in whole["levels"]]
    else:
        rows = [
            row(f"{name}, mean (sd)", "mean", lambda f: f"{number(f['mean'])} ({figure(f['sd'])})"),
            row(f"{name}, median (quartiles)", "quartiles", _quartiles),
        ]
    rows += [row(f"{name}, missing", "missing", lambda f: f"{f['missing']:,}")] * (
        whole["missing"] > 0
    )
    return [each for each in rows if set(each[1:]) != {_WITHHELD}]


def _quartiles(figures: Mapping[str, Any]) -> str:
    first, _, third = figures["quartiles"]
    low, median, high = (figure(each, third - first) for each in figures["quartiles"])
    close = 2 * CLOSE_ENOUGH * (third - first or abs(first) or 1)
    rough = any(most - least > close for least, most in figures.get("quartile_bounds", ()))
    return f"{'~' * rough}{median} ({low} to {high})"


def _median(curve: Mapping[str, Any]) -> str:
    earliest, latest = curve["median_bounds"]
    if earliest == latest:
        return "not reached" if latest is None else figure(latest)
    return f"{figure(earliest)} " + ("or later" if latest is None else f"to {figure(latest)}")


def _survival_tables(curves: Mapping[str, Any]) -> Iterator[PrintedTable]:
    step, last = curves["step"], max(curves["overall"]["points"]["time"], default=0)
    steps = round(last / step)
    strides = (unit * 10**power for power in range(3) for unit in (1, 2, 5))
    stride = next(each for each in strides if steps <= _MOST_TIMES * each)
    shown = [min(step * stride * n, last) for n in range(1, ceil(steps / stride) + 1)]

    def at(curve: Mapping[str, Any], time: float) -> str:
        points = curve["points"]
        place = bisect_right(points["time"], time + step / 2) - 1
        mark = "~" * any(abs(each - time) < step / 2 for each in curve["merged_times"])
        if place < 0:
            return f"{mark}1.000; {curve['rows']:,}"
        left = points["at_risk"][place] - points["events"][place] - points["censored"][place]
        if not left and time > points["time"][place] + step / 2 and points["survival"][place]:
            return _WITHHELD
        survival, lower, upper = (points[key][place] for key in ("interpolated", "lowest", "upper"))
        return f"{mark}{survival:.3f} ({lower:.3f} to {upper:.3f}); {left:,}"

    for part in _in_parts(views_of(curves)):
        rows = [[name, *(f"{c[name]:,}" for c in part.values())] for name in ("rows", "events")]
        rows.append(["median", *map(_median, part.values())])
        rows += [
            [f"{curves['time']} {time:g}", *(at(each, time) for each in part.values())]
            for time in shown
        ]
        caption = "Survival (95% band); rows still at risk"
        yield _marked(caption, part, rows, "is interpolated within a merged interval")


def _in_parts(views: Views) -> Iterator[Views]:
    items = list(views.items())
    return (dict(items[at : at + _MOST_VIEWS]) for at in range(0, len(items), _MOST_VIEWS))
