"""An experiment's charts as PNG files. Needs the extra `figures`."""

from __future__ import annotations

from pathlib import Path

from peer.experiments.findings import Chart

_STYLES = {"line": "-", "dashed": "--", "points": "o"}


def draw(chart: Chart, folder: Path) -> Path:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.add_subplot(xscale=chart.x_scale, yscale=chart.y_scale)
    colours: dict[str, str] = {}
    for series in chart.series:
        colour = colours.setdefault(series.group or series.label, f"C{len(colours)}")
        style = _STYLES[series.style]
        axes.plot(series.x, series.y, style, color=colour, label=series.label, markersize=5)
    axes.set(title=chart.title, xlabel=chart.x_label, ylabel=chart.y_label)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    path = folder / f"{chart.name}.png"
    figure.savefig(path, dpi=120)
    return path
