"""Numbers as text, with the digits that mean something."""

from __future__ import annotations

from math import floor, isfinite, isnan, log10


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def figure(value: float | None, scale: float = 0.0) -> str:
    """With four digits, or as many as an uncertainty of `scale` makes meaningful."""
    if value is None or isnan(value):
        return "-"
    if isfinite(value) and 0 < scale < abs(value) / 100:
        return f"{value:.{min(floor(log10(abs(value) / scale)) + 3, 10)}g}"
    return f"{value:.4g}"


def ratio_figure(value: float, log_scale: float) -> str:
    """With three digits, or more if the sd of its logarithm is small."""
    digits = min(max(1 - floor(log10(log_scale * 3 + 1e-12)), 3), 10)
    return f"{value:#.{digits}g}".removesuffix(".")


def p_figure(value: float) -> str:
    return "-" if isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"
