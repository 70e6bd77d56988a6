"""One agent's row of combination weights, over the neighbours that it heard this round.

The agent keeps the rest for itself, so a row sums to one whoever is missing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

# From the agent's own degree and its neighbours' degrees, all counting live links only.
Weighting = Callable[[int, Mapping[str, int]], dict[str, float]]


def metropolis(degree: int, heard: Mapping[str, int]) -> dict[str, float]:
    """Both ends of an edge give it the same weight, so every agent counts the same."""
    return {name: 1 / (1 + max(degree, len(heard), theirs)) for name, theirs in heard.items()}


def uniform(degree: int, heard: Mapping[str, int]) -> dict[str, float]:
    """An agent then counts in proportion to its degree plus one."""
    return dict.fromkeys(heard, 1 / (1 + len(heard)))


def given(row: Mapping[str, float]) -> Weighting:
    return lambda degree, heard: {name: row.get(name, 0.0) for name in heard}
