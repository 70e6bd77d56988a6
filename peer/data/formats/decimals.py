"""The decimal mark that a sample of cells shows. It decides whether 1.234 is over a thousand."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from peer.data.values import parse_number

# A mark needs a lead of two cells, and of one for every so many ambiguous cells.
_STRAY = 20
# The common case, with no parsing: a point can group thousands only before three digits.
_PLAIN = re.compile(r"-?\d{1,20}\.(?:\d{4,}|\d\d?)", re.ASCII)


def decimal_mark(texts: Iterable[str], point_is_usual: bool = True) -> str | None:
    """None if the evidence is too thin. A number with two readings is then refused."""
    shown: Counter[str] = Counter()
    ambiguous: Counter[str] = Counter()
    for text, count in Counter(texts).items():
        if _PLAIN.fullmatch(text):
            shown["."] += count
        elif "." in text or "," in text:
            marks = [mark for mark in ".," if parse_number(text, mark) is not None]
            if len(marks) == 2:
                ambiguous["." if "." in text else ","] += count
            else:
                shown.update(dict.fromkeys(marks, count))
    points = shown["."] + ambiguous["."]
    if point_is_usual and points >= max(1, shown[","]) and not ambiguous[","]:
        return "."
    lead = shown["."] - shown[","]
    if abs(lead) < max(2, ambiguous.total() / _STRAY):
        return None
    return "." if lead > 0 else ","
