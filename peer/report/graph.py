"""The physical graph as SVG, with an arrow from each agent to those that it followed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import atan2, degrees

import numpy as np

from peer.report.markup import Markup, shortened, tag

_MOST_ON_A_CIRCLE = 64
# With more agents than this, each has an arrow to the one that it followed most.
MOST_WITH_ALL_ARROWS = 8
_MOST_EDGES = 4000
_RADIUS = 250.0


def graph_figure(
    neighbours: Mapping[str, Sequence[str]],
    followed: Mapping[str, Mapping[str, int]],
    rows: Mapping[str, int | None],
) -> Markup:
    """An agent that is not in `rows` gave no result. None is for a masked count."""
    names, named = list(neighbours), len(neighbours) <= _MOST_ON_A_CIRCLE
    found = _circle(len(names)) * _RADIUS if named else _spread_out(neighbours) * 1.3 * _RADIUS
    places = dict(zip(names, found, strict=True))
    largest = min(14.0, 70 / len(names) ** 0.5)
    most = max(filter(None, rows.values()), default=1)
    radii = {
        name: largest * (0.45 + 0.55 * ((rows.get(name) or 0) / most) ** 0.5) for name in names
    }
    edges = [(one, other) for one in names for other in neighbours[one] if one < other]
    path = "".join(
        f"M{_xy(places[one])}L{_xy(places[other])}"
        for one, other in edges[:: len(edges) // _MOST_EDGES + 1]
    )
    parts = [tag("path", d=path, class_="edges")]
    for name, counts in followed.items():
        ranked = sorted(filter(counts.__getitem__, counts), key=lambda other: -counts[other])
        for other in ranked if len(names) <= MOST_WITH_ALL_ARROWS else ranked[:1]:
            width = largest / 14 * (1 + 3 * counts[other] / sum(counts.values()))
            shape = _arrow(places[name], places[other], radii[other], width)
            hint = tag("title", f"{name} followed {other} {counts[other]:,} times")
            parts.append(tag("g", hint, *shape, class_="arrow"))
    for name, (x, y) in places.items():
        count = "masked" if rows.get(name) is None else f"{rows[name]:,} rows"
        hint = tag("title", f"{name}: " + (count if name in rows else "no result"))
        kind = "agent" if name in rows else "agent absent"
        parts.append(tag("circle", hint, cx=x, cy=y, r=radii[name], class_=kind))
        if named:
            parts.append(_name(name, x, y, largest + 5, turned=len(names) > 12))
    margin = 115 if 12 < len(names) <= _MOST_ON_A_CIRCLE else 45
    top, bottom = found[:, 1].min() - margin, found[:, 1].max() + margin
    view = f"-390 {top:.0f} 780 {bottom - top:.0f}"
    picture = tag("svg", *parts, viewBox=view, role="img", aria_label="The graph")
    return tag("figure", picture, class_="graph")


def _circle(count: int) -> np.ndarray:
    angles = 2 * np.pi * np.arange(count) / count
    return np.column_stack([np.sin(angles), -np.cos(angles)]) * (count > 1)


def _spread_out(neighbours: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Pivot multidimensional scaling of the hops between agents, within the unit square."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import shortest_path

    position = {name: at for at, name in enumerate(neighbours)}
    ends = np.array([(position[a], position[b]) for a in neighbours for b in neighbours[a]]).T
    count = len(position)
    links = coo_array((np.ones(ends.shape[1]), ends), shape=(count, count)).tocsr()
    pivots = np.linspace(0, count - 1, 50).astype(int)
    squares = np.minimum(shortest_path(links, unweighted=True, indices=pivots), count).T ** 2
    # A star or a complete graph has no shape that two dimensions could show.
    if squares.max() <= 4:
        hubs = np.array([len(each) == count - 1 for each in neighbours.values()])
        return _circle(count) * (~hubs[:, None] if hubs.sum() == 1 else 1)
    centred = squares - squares.mean(axis=0) - squares.mean(axis=1, keepdims=True) + squares.mean()
    vectors, values, _ = np.linalg.svd(centred, full_matrices=False)
    places = vectors[:, :2] * np.sqrt(values[:2])
    # Agents with the same hops to every pivot would hide each other.
    return np.asarray(places / np.abs(places).max() + 0.01 * _circle(count))


def _arrow(start: np.ndarray, goal: np.ndarray, clearance: float, width: float) -> list[Markup]:
    """Bent to the left, so that two agents which follow each other show two arrows."""
    along = goal - start
    bend = (start + goal) / 2 + 0.1 * np.array([along[1], -along[0]])
    heading = (goal - bend) / max(float(np.hypot(*(goal - bend))), 1e-9)
    tip = goal - heading * clearance
    base, side = tip - heading * (4 + 3 * width), np.array([heading[1], -heading[0]]) * (2 + width)
    return [
        tag("path", d=f"M{_xy(start)}Q{_xy(bend)} {_xy(base)}", stroke_width=width),
        tag("polygon", points=f"{_xy(tip)} {_xy(base + side)} {_xy(base - side)}"),
    ]


def _name(name: str, x: float, y: float, gap: float, turned: bool) -> Markup:
    angle = atan2(y, x) if x or y else np.pi / 2
    x, y = x + gap * np.cos(angle), y + gap * np.sin(angle)
    right = np.cos(angle) > -1e-9
    anchor = "start" if right else "end"
    if not turned and abs(np.cos(angle)) < 0.1:
        anchor, y = "middle", y + 6 * np.sin(angle)
    turn = f"rotate({degrees(angle) + 180 * (not right):.1f} {x:.1f} {y:.1f})" if turned else ""
    return tag(
        "text",
        shortened(name, 14),
        x=x,
        y=y,
        dy=4,
        text_anchor=anchor,
        transform=turn or "scale(1)",
    )


def _xy(place: np.ndarray) -> str:
    return f"{place[0]:.1f},{place[1]:.1f}"
