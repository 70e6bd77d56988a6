"""What an experiment finds: claims against results, and the curves behind them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from peer.study.reports import finite


@dataclass(frozen=True)
class Claim:
    claim: str
    source: str  # who says so, and their figure if they give one
    ours: str
    holds: bool  # computed from this run
    doubt: str | None = None  # why a longer run, or other seeds, may well give the other verdict


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    style: Literal["line", "dashed", "points"] = "line"
    group: str | None = None  # series of one group share a colour


def level(label: str, value: float, span: Sequence[float]) -> Series:
    """A horizontal line."""
    return Series(label, span, [value] * len(span), "dashed")


@dataclass(frozen=True)
class Chart:
    name: str  # of its file
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    x_scale: Literal["linear", "log"] = "linear"
    y_scale: Literal["linear", "log"] = "linear"


@dataclass(frozen=True)
class Findings:
    claims: Sequence[Claim]
    charts: Sequence[Chart] = ()
    method: str = ""  # the sizes and settings of this run, in a sentence or two

    def as_json(self) -> dict[str, Any]:
        claims = [{**vars(claim), "holds": bool(claim.holds)} for claim in self.claims]
        return {"claims": claims, "method": self.method}

    def curves(self) -> dict[str, Any]:
        return {
            chart.name: {
                each.label: finite({"x": _plain(each.x), "y": _plain(each.y)})
                for each in chart.series
            }
            for chart in self.charts
        }


def _plain(values: Sequence[float] | np.ndarray) -> list[float]:
    return [float(value) for value in values]
