"""A forest plot, as a column of small pictures beside the table of coefficients."""

from __future__ import annotations

from math import isfinite, log

from peer.models.inference import intercepts_of, ratio_name
from peer.models.posterior import Posterior
from peer.report.charts import Axis
from peer.report.estimates import estimate_cells
from peer.report.markup import Markup, table, tag

_WIDTH, _MARGIN, _HEIGHT = 320, 20.0, 28
# An interval that reaches past this ratio, or its inverse, does not set the scale.
_WIDEST_LOG = log(1000)
_ABOVE_ONE = (1.01, 1.02, 1.05, 1.1, 1.2, 1.5, 2, 3, 5, 10, 20, 50, 100, 1000)
_BELOW_ONE = (0.99, 0.98, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01, 0.001)
_TICK_GAP = 36


def forest_table(posterior: Posterior) -> Markup:
    header, rows = estimate_cells(posterior)
    is_log, intercepts = bool(ratio_name(posterior)), intercepts_of(posterior)
    drawn = {
        name: (each.mean, *ends)
        for name, each in posterior.estimates().items()
        if name not in intercepts
        and not name.startswith("ns(")
        and all(map(isfinite, ends := each.interval()))
    }
    if not drawn:
        return table(header, rows)
    in_scale = (each for each in drawn.values() if not is_log or max(map(abs, each)) < _WIDEST_LOG)
    axis = Axis.over(
        [0, *(end for each in in_scale for end in each)], _MARGIN, _WIDTH - _MARGIN, 0.03
    )
    ticks = _ratio_ticks(axis) if is_log else {at: axis.label(at) for at in axis.ticks()}
    labels = (
        tag("text", text, x=axis.at(at), y=_HEIGHT - 8, text_anchor="middle")
        for at, text in ticks.items()
    )

    def picture(name: str) -> Markup:
        marks = [
            tag(
                "line",
                x1=(x := axis.at(at)),
                x2=x,
                y1=0,
                y2=_HEIGHT,
                class_="grid" if at else "ideal",
            )
            for at in ticks
        ]
        if name in drawn:
            (mean, low, high), y = map(axis.at, drawn[name]), _HEIGHT / 2
            dot = [tag("circle", cx=mean, cy=y, r=3.5)] * (axis.low <= drawn[name][0] <= axis.high)
            # An arrow shows that the interval goes on.
            cuts = (low, 6, drawn[name][1] < axis.low), (high, -6, drawn[name][2] > axis.high)
            for end, back, is_cut in cuts:
                corners = f"{end + back:.1f},{y - 4} {end:.1f},{y} {end + back:.1f},{y + 4}"
                dot += [tag("polyline", points=corners)] * is_cut
            marks.append(tag("g", tag("line", x1=low, x2=high, y1=y, y2=y), *dot, class_="effect"))
        return _strip(*marks)

    return table([*header, _strip(*labels)], ([*row, picture(row[0])] for row in rows))


def _ratio_ticks(axis: Axis) -> dict[float, str]:
    """Round ratios on a logarithmic axis, as many as have room."""
    ticks = {0.0: "1"}
    for ratios in (_ABOVE_ONE, _BELOW_ONE):
        last = 0.0
        for ratio in ratios:
            at = log(ratio)
            if axis.low <= at <= axis.high and abs(axis.at(at) - axis.at(last)) >= _TICK_GAP:
                ticks[last := at] = f"{ratio:g}"
    return ticks


def _strip(*parts: Markup) -> Markup:
    return tag(
        "svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", class_="forest", aria_hidden="true"
    )
