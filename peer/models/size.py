"""The limit on a regression's size, which holds for all the sites' levels and classes together."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from peer.data.rows import Labels, Rows
from peer.data.spelling import merge_levels
from peer.models.design import Layout, used_levels
from peer.models.evidence import Totals

# A record grows with the square of this: at the limit 8 MB, or 16 with an expansion.
MOST_COEFFICIENTS = 1000


class Shape(NamedTuple):
    layout: Layout
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, rows: Rows) -> Shape:
        classes = used_levels(rows.target) if isinstance(rows.target, Labels) else ()
        return cls(Layout.of(rows), classes)

    @property
    def size(self) -> int:
        """Every level counts, since records hold them all."""
        return (self.layout.width + 1) * max(len(self.classes) - 1, 1)


def too_large(shapes: Sequence[Shape]) -> str | None:
    """Why no model can be made for these sites together, if none can."""
    layout = shapes[0].layout.widened([each.layout for each in shapes])
    whole = Shape(layout, merge_levels([each.classes for each in shapes]))
    if whole.size <= MOST_COEFFICIENTS:
        return None
    counts = [(len(each), f"levels of {name}") for name, each in layout.features if each]
    numbers = sum(levels is None for _, levels in layout.features)
    counts += [(len(whole.classes), "classes"), (numbers, "numeric features")]
    count, cause = max(counts)
    return (
        f"the model would have {whole.size:,} coefficients, with {count:,} {cause}; the limit is "
        f"{MOST_COEFFICIENTS:,}"
    )


def within_limit(totals: Totals, shape: Callable[[str], Shape]) -> tuple[Totals, tuple[str, ...]]:
    """The totals of as many headers as fit, the smallest first, and the problem if not all do."""
    if len(totals) == 1 or not (reason := too_large([shape(header) for header in totals])):
        return totals, ()
    headers = sorted(totals, key=lambda header: (shape(header).size, header))
    count = bisect_left(
        range(len(headers)), True, key=lambda at: bool(too_large([*map(shape, headers[: at + 1])]))
    )
    rows = sum(int(totals[header].high[0]) for header in headers[count:])
    problem = (
        f"over all sites {reason}. {rows:,} rows of the sites with the most levels are left out, "
        "until those sites merge levels or withdraw"
    )
    return {header: totals[header] for header in headers[:count]}, (problem,)
