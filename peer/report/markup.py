"""HTML and SVG in which all text is escaped unless this module made it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from peer.report.terminal import printable


class Markup(str):
    pass


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """`class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>{''.join(map(_text, children))}</{name}>")


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)
) -> Markup:
    def line(kind: str, cells: Sequence[object]) -> Markup:
        sides = ({"class_": "left"} if at in left else {} for at in range(len(cells)))
        return tag(
            "tr", *(tag(kind, cell, **side) for cell, side in zip(cells, sides, strict=True))
        )

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", header)), body), class_="scroll")


def shortened(name: str, most: int) -> str:
    return name if len(name) <= most else name[: most - 1] + "…"


def _text(value: object) -> str:
    if isinstance(value, Markup):
        return value
    return f"{value:.1f}" if isinstance(value, float) else escape(printable(str(value)))
