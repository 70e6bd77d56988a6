"""How many rounds each strategy needs to reach one level, and the paper's claims about that."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf

import numpy as np

from peer.experiments.findings import Claim, Series

# What the paper's word "comparable" is taken to allow, in rounds.
_COMPARABLE = 1.5


@dataclass(frozen=True)
class Race:
    """For each strategy, whether it was at the level: shape (seeds, rounds)."""

    there: Mapping[str, np.ndarray]

    def by_seed(self, strategy: str) -> np.ndarray:
        """The first round at the level; infinite for a run that never was."""
        there = self.there[strategy]
        return np.where(there.any(axis=1), there.argmax(axis=1) + 1, inf)

    def rounds(self, strategy: str) -> float:
        return float(np.median(self.by_seed(strategy)))

    def told(self, strategy: str) -> str:
        """The median over seeds, and the range."""
        each, limit = self.by_seed(strategy), self.there[strategy].shape[1]
        median, least, most = (
            f"{value:g}" if value < inf else f"over {limit}"
            for value in (self.rounds(strategy), each.min(), each.max())
        )
        if least == most:
            return f"{strategy} {median}"
        return f"{strategy} {median} ({least} to {most})"

    def faster(self, rival: str, source: str) -> Claim:
        return self._claim(f"BayGO needs fewer rounds than {rival}", source, rival, operator.lt)

    def comparable(self, rival: str, source: str) -> Claim:
        claim = f"BayGO is comparable to {rival}: at most {_COMPARABLE} times its rounds"
        return self._claim(claim, source, rival, lambda ours, theirs: ours <= _COMPARABLE * theirs)

    def _claim(
        self, claim: str, source: str, rival: str, wins: Callable[[float, float], bool]
    ) -> Claim:
        """It is judged on the medians, and doubted unless every pair of runs says the same."""
        matches = product(self.by_seed("BayGO"), self.by_seed(rival))
        verdicts = {ours < inf and wins(ours, theirs) for ours, theirs in matches}
        median = self.rounds("BayGO")
        return Claim(
            claim,
            source,
            f"rounds: {self.told('BayGO')}, {self.told(rival)}",
            median < inf and wins(median, self.rounds(rival)),
            "it depends on the seed" if len(verdicts) > 1 else None,
        )


def at_every_line(
    races: Mapping[float, Race], judge: Callable[[Race, str, str], Claim], rival: str, source: str
) -> Claim:
    """It must hold at each accuracy that either side reaches, and fails if there is none."""
    reached = {
        line: race for line, race in races.items() if min(map(race.rounds, ("BayGO", rival))) < inf
    }
    claims = {line: judge(race, rival, source) for line, race in (reached or races).items()}
    each = list(claims.values())
    is_lost = any(not claim.holds and not claim.doubt for claim in each)
    return replace(
        each[0],
        ours="; ".join(f"to {line:.0%}, {claim.ours}" for line, claim in claims.items()),
        holds=all(claim.holds for claim in each),
        doubt=None if is_lost else next((claim.doubt for claim in each if claim.doubt), None),
    )


def for_good(there: np.ndarray) -> np.ndarray:
    """True from the round after which it is never false again."""
    return np.logical_and.accumulate(there[:, ::-1], axis=1)[:, ::-1]


def pairs(curves: Mapping[str, np.ndarray], strategies: Sequence[str]) -> list[Series]:
    """Means over seeds of curves with shape (seeds, rounds, 2), for agents 1 and 2."""
    series = []
    for strategy in strategies:
        first, second = curves[strategy].mean(axis=0).T
        rounds = np.arange(1, len(first) + 1)
        if np.allclose(first, second):
            series.append(Series(strategy, rounds, first))
        else:
            series.append(Series(f"{strategy}, agent 1", rounds, first, "line", strategy))
            series.append(Series(f"{strategy}, agent 2", rounds, second, "dashed", strategy))
    return series
