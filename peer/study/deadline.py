"""When to stop waiting for a study."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from peer.study.reports import AgentReport
from peer.study.study import Study

DEFAULT_SECONDS = 600.0


@dataclass
class Deadline:
    """A `timeout` is a hard limit. Without one, a neural model's progress extends it.

    Its rounds and stages are finite, whereas another model's fit may oscillate for ever.
    """

    timeout: float | None
    since: float
    _reached: set[tuple[str, int, str]] = field(default_factory=set)

    def note(self, study: Study, reports: Mapping[str, AgentReport], now: float) -> None:
        if waits_for_progress(study, self.timeout):
            # `agreement` changes with each stage. What a restarted agent repeats is no progress.
            reached = {(each.id, each.rounds, each.agreement) for each in reports.values()}
            if not reached <= self._reached:
                self._reached |= reached
                self.since = now

    def has_passed(self, now: float) -> bool:
        return self.left(now) < 0

    def left(self, now: float) -> float:
        return self.since + (self.timeout or DEFAULT_SECONDS) - now


def waits_for_progress(study: Study, timeout: float | None) -> bool:
    return timeout is None and study.model.needs_torch and not study.is_stream


def why_late(study: Study, timeout: float | None) -> str:
    lack = " without progress" if waits_for_progress(study, timeout) else ""
    return f"The run timed out after {timeout or DEFAULT_SECONDS:g} s{lack}"
