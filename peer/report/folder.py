"""What `--out` holds when a run has ended."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from peer.assembly.outcome import Outcome
from peer.assembly.reports import AgentReport
from peer.assembly.results import save_outcome

_MOST_MOMENTS = 200


@dataclass
class History:
    """Moments of a run, thinned evenly so that a long one takes no more memory."""

    moments: list[tuple[float, dict[str, AgentReport]]] = field(default_factory=list)
    _gap: float = 0.0

    def record(self, seconds: float, reports: Mapping[str, AgentReport]) -> None:
        if self.moments and seconds < self.moments[-1][0] + self._gap:
            return
        self.moments.append((seconds, dict(reports)))
        if len(self.moments) > _MOST_MOMENTS:
            del self.moments[1::2]
            self._gap = (seconds - self.moments[0][0]) / len(self.moments)


def save_run(outcome: Outcome, history: History, folder: Path) -> None:
    save_outcome(outcome, folder)
