"""What the report needs to know of a run's course, in memory that does not grow with it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from statistics import median

from peer.report.learning import measures_of
from peer.study.reports import AgentReport

_MOST_MOMENTS = 200
MOST_TRACED_AGENTS = 24
_MOST_TRACED_COEFFICIENTS = 64


@dataclass(frozen=True)
class Moment:
    seconds: float
    bytes: int
    agents: int  # that had reported
    lacking: int  # pairs of such an agent and a member whose data it lacked
    rounds: int  # of the agent that had done fewest
    kl: float | None  # the median over the edges
    means: dict[str, dict[str, float | None]]  # by agent and coefficient, for some of each
    measures: dict[str, float]  # loss and validation scores


@dataclass
class History:
    """Moments of a run, thinned evenly."""

    moments: list[Moment] = field(default_factory=list)
    _gap: float = 0.0
    _traced: set[str] = field(default_factory=set)

    def record(
        self, seconds: float, reports: Mapping[str, AgentReport], last: bool = False
    ) -> None:
        if not reports or (
            self.moments and seconds < self.moments[-1].seconds + self._gap * (not last)
        ):
            return
        for name in list(reports)[:: len(reports) // MOST_TRACED_AGENTS + 1]:
            if len(self._traced) < MOST_TRACED_AGENTS:
                self._traced.add(name)
        everyone = reports.values()
        kls = [edge.kl for each in everyone for edge in each.neighbours.values() if edge.kl]
        self.moments.append(
            Moment(
                seconds,
                sum(each.bytes for each in everyone),
                len(reports),
                sum(len(each.missing) for each in everyone),
                min(each.rounds for each in everyone),
                median(kls) if kls else None,
                {name: _means(reports[name]) for name in self._traced & reports.keys()},
                measures_of(everyone),
            )
        )
        if len(self.moments) > _MOST_MOMENTS and not last:
            del self.moments[1::2]
            self._gap = (seconds - self.moments[0].seconds) / len(self.moments)


def _means(report: AgentReport) -> dict[str, float | None]:
    some = islice(report.coefficients.items(), _MOST_TRACED_COEFFICIENTS)
    return {name: each["mean"] for name, each in some}
