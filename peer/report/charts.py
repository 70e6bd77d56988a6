"""Small SVG charts: lines, and intervals side by side."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, isfinite, log10, nan

import numpy as np

from peer.models.posterior import Estimate
from peer.report.figures import figure
from peer.report.markup import Markup, shortened, tag

_WIDTH, _HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 72.0, 424.0, 12.0, 204.0
_MOST_NAMED = 14

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float, pad: float = 0.0) -> Axis:
        low, high = min(values), max(values)
        if high - low <= 1e-12 * abs(high):
            low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
        return cls(low - pad * (high - low), high + pad * (high - low), start, end)

    def at(self, value: float) -> float:
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return self.start + float(share) * (self.end - self.start)

    def ticks(self, least_step: float = 0.0) -> list[float]:
        rough = max((self.high - self.low) / 6, least_step)
        unit = 10.0 ** floor(log10(rough))
        step = next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough)
        return [step * n for n in range(ceil(self.low / step), floor(self.high / step + 1e-9) + 1)]

    def label(self, value: float) -> str:
        return figure(value, self.high - self.low)


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Points],
    y_text: Callable[[float], str] | None = None,
    *,
    logarithmic: bool = False,
    square: bool = False,
    from_zero: bool = True,
) -> Markup:
    """A `square` chart is of shares, on one scale both ways, with its diagonal and dots."""
    lines = {
        name: [(x, log10(y) if logarithmic else y) for x, y in points if isfinite(y)]
        for name, points in series.items()
    }
    every = [point for points in lines.values() for point in points] or [(0, 0)]
    both = [0, min(1.05 * max(map(max, every)), 1) or 1]
    xs = Axis.over(both if square else [0, *(x for x, _ in every)], _LEFT, _RIGHT)
    heights = both if square else [y for _, y in every]
    ends = [0, *heights] if from_zero else heights
    if logarithmic:
        ends = [floor(min(heights)), ceil(max(heights) + 1e-9)]
    ys = Axis.over(ends if any(ends) else [0, 1], _BOTTOM, _TOP)
    parts = _grid(ys, (lambda y: f"{10.0**y:g}") if logarithmic else y_text, float(logarithmic))
    x_text = y_text if square and y_text else xs.label
    parts += [_label(x_text(x), xs.at(x), _BOTTOM + 17) for x in xs.ticks()]
    parts.append(_label(x_label, (_LEFT + _RIGHT) / 2, _BOTTOM + 38))
    if square:
        parts.append(tag("line", x1=_LEFT, y1=_BOTTOM, x2=_RIGHT, y2=_TOP, class_="ideal"))
    for number, points in enumerate(lines.values()):
        places = [(xs.at(x), ys.at(y)) for x, y in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        dots = [tag("circle", cx=x, cy=y, r=3) for x, y in places if square or len(places) < 3]
        parts.append(tag("g", tag("polyline", points=path), *dots, class_=f"series{number}"))
    keys = [
        tag("span", f" ━ {name}", class_=f"series{at}") for at, name in enumerate(lines) if name
    ]
    return _figure(title, parts, *keys)


def survival_chart(x_label: str, curves: Mapping[str, Mapping[str, Sequence[float]]]) -> Markup:
    """Steps over `time` of `interpolated`, each in its band from `lowest` to `upper`."""
    xs = Axis.over([0, *(time for each in curves.values() for time in each["time"])], _LEFT, _RIGHT)
    ys = Axis(0, 1, _BOTTOM, _TOP)
    parts = _grid(ys, "{:.0%}".format)
    parts += [_label(xs.label(x), xs.at(x), _BOTTOM + 17) for x in xs.ticks()]
    parts.append(_label(x_label, (_LEFT + _RIGHT) / 2, _BOTTOM + 38))

    def steps(curve: Mapping[str, Sequence[float]], name: str) -> list[str]:
        across = np.repeat([0, *curve["time"]], 2)[1:]
        corners = zip(across, np.repeat([1, *curve[name]], 2)[:-1], strict=True)
        return [f"{xs.at(x):.1f},{ys.at(y):.1f}" for x, y in corners]

    for number, curve in enumerate(curves.values()):
        band = " ".join(steps(curve, "upper") + steps(curve, "lowest")[::-1])
        line = tag("polyline", points=" ".join(steps(curve, "interpolated")))
        parts.append(tag("g", tag("polygon", points=band), line, class_=f"curve series{number}"))
    keys = (tag("span", f" ━ {name}", class_=f"series{at}") for at, name in enumerate(curves))
    return _figure("Survival, with 95% bands", parts, *keys)


def interval_chart(title: str, sites: Mapping[str, Estimate], band: Estimate | None) -> Markup:
    """Each site's 95% interval, over the network's. Very wide ones run off the edge."""
    intervals = {name: each.interval() for name, each in sites.items()}
    whole = band.interval() if band else (nan, nan)
    in_scale = _within_scale([(sites[name].mean, *ends) for name, ends in intervals.items()], band)
    shown = [each for each in (*in_scale, *whole, *([band.mean] if band else ())) if isfinite(each)]
    ys = Axis.over(shown or [0], _BOTTOM, _TOP, pad=0.05)
    parts = _grid(ys, None)
    if band:
        top, bottom = ys.at(whole[1]), ys.at(whole[0])
        if isfinite(top):
            size = {"width": _RIGHT - _LEFT, "height": bottom - top}
            parts.append(tag("rect", x=_LEFT, y=top, **size, class_="band"))
        middle = ys.at(band.mean)
        parts.append(tag("line", x1=_LEFT, y1=middle, x2=_RIGHT, y2=middle, class_="network"))
    for number, (name, each) in enumerate(sites.items()):
        x, (low, high) = _LEFT + (number + 0.5) * (_RIGHT - _LEFT) / len(sites), intervals[name]
        marks = [tag("title", f"{name}: {figure(each.mean)} ({figure(low)} to {figure(high)})")]
        if not np.isnan(low):
            marks.append(tag("line", x1=x, y1=ys.at(low), x2=x, y2=ys.at(high)))
        if ys.low <= each.mean <= ys.high:
            marks.append(tag("circle", cx=x, cy=ys.at(each.mean), r=2.5))
        parts.append(tag("g", *marks, class_="site"))
        if len(sites) <= _MOST_NAMED:
            turn = f"rotate(-35 {x:.1f} {_BOTTOM + 12})"
            parts.append(_label(shortened(name, 10), x, _BOTTOM + 12, "end", transform=turn))
    if len(sites) > _MOST_NAMED:
        parts.append(_label("sites, from most rows to fewest", (_LEFT + _RIGHT) / 2, _BOTTOM + 22))
    return _figure(title, parts)


def _within_scale(sites: list[tuple[float, float, float]], band: Estimate | None) -> list[float]:
    """The values that decide the scale: those of very wide intervals are left out."""
    widths = [high - low for _, low, high in sites if isfinite(high - low)]
    if not widths:
        return [mean for mean, _, _ in sites]
    widest = 4 * float(np.median(widths))
    if band and isfinite(band.scale):
        widest = min(widest, 400 * band.scale)
    return [value for site in sites if site[2] - site[1] <= widest for value in site]


def _grid(ys: Axis, text: Callable[[float], str] | None, least_step: float = 0.0) -> list[Markup]:
    parts = []
    for value in ys.ticks(least_step):
        y = ys.at(value)
        parts.append(tag("line", x1=_LEFT, y1=y, x2=_RIGHT, y2=y, class_="grid"))
        parts.append(_label((text or ys.label)(value), _LEFT - 6, y + 4, "end"))
    return parts


def _label(text: str, x: float, y: float, anchor: str = "middle", **more: str) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor, **more)


def _figure(title: str, parts: list[Markup], *keys: Markup) -> Markup:
    picture = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture, tag("div", *keys, class_="keys"))
