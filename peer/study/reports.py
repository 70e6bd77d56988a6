"""What agents say about themselves, and what a run's end is judged from."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import isfinite
from typing import TYPE_CHECKING, Any

from peer.models.posterior import Estimate, Posterior

if TYPE_CHECKING:
    from peer.study.plan import Plan


@dataclass
class NeighbourReport:
    state: str
    kl: float | None  # when it last had news
    selections: int
    stalls: int
    considered: int  # the newest of its summaries that has been weighed
    rejected: int
    problem: str | None
    bytes: int = 0  # sent to it


@dataclass
class AgentReport:
    id: str
    rows: int
    rounds: int
    phase: str
    following: str | None
    published: int  # summaries so far
    missing: tuple[str, ...]
    pending: bool
    agreement: str
    passed: bool  # has had the accuracy asked for
    left_out: dict[str, int]
    coefficients: dict[str, dict[str, float | None]]
    quality: dict[str, float]
    notes: tuple[str, ...]
    neighbours: dict[str, NeighbourReport] = field(default_factory=dict)
    metrics: str | None = None  # where they are served
    problems: tuple[str, ...] = ()  # why rows of this site do not count, and how to mend that
    stalled: bool = False  # its stream cannot be read further, as `problems` explains
    contrast: dict[str, Any] | None = None  # the classes that the coefficients compare
    rows_in_all: int | None = None  # under masks: of all sites
    is_masked: bool = False  # `rows` says only whether there are any
    interim: str = ""  # as in `Status`
    # Only in the answer to `Status`, since most grow with the network.
    members: tuple[str, ...] = ()  # on its list, sorted
    versions: tuple[int, ...] = ()  # of the members' records that it holds: its version vector
    troubled: tuple[str, ...] = ()  # members that last told the network of a problem
    software: str = ""  # its version of BayGO
    list_version: int = 0  # of its signed list of members, or 0 if it has none
    heard: dict[str, list[Any]] = field(default_factory=dict)  # others' software and list

    @classmethod
    def idle(cls, id: str) -> AgentReport:
        """Of an agent that does not run the study."""
        return cls(id, 0, 0, "idle", None, 0, (), False, "", False, {}, {}, {}, ())

    @property
    def bytes(self) -> int:
        return sum(neighbour.bytes for neighbour in self.neighbours.values())

    @property
    def shortfalls(self) -> tuple[str, ...]:
        """Why this agent's answers are not complete, other than for `missing` members."""
        return (*self.problems, self.interim) if self.interim else self.problems

    @property
    def rows_text(self) -> str:
        return "masked" if self.is_masked else f"{self.rows:,}"

    def for_members(self) -> AgentReport:
        """Under masks, without the site's own counts."""
        if self.rows_in_all is None:
            return self
        return replace(self, rows=min(self.rows, 1), left_out={}, is_masked=True)

    def to_json(self) -> str:
        neighbours = {name: vars(each) for name, each in self.neighbours.items()}
        keys = {**vars(self), "neighbours": neighbours}
        try:
            return json.dumps(keys, allow_nan=False)
        except ValueError:  # NaN is rare, and searching for it first takes ten times as long
            return json.dumps(finite(keys))

    @classmethod
    def from_json(cls, text: str) -> AgentReport:
        keys = json.loads(text)
        neighbours = {name: NeighbourReport(**each) for name, each in keys["neighbours"].items()}
        lists = {key: tuple(each) for key, each in keys.items() if isinstance(each, list)}
        return cls(**{**keys, **lists, "neighbours": neighbours})


def finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, Mapping):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not isfinite(value) else value


def coefficients_of(estimates: Mapping[str, Estimate]) -> dict[str, dict[str, float | None]]:
    return {name: {"mean": each.mean, "sd": each.sd} for name, each in estimates.items()}


def contrast_in(posterior: Posterior | None) -> dict[str, Any] | None:
    has_coefficients = posterior and hasattr(posterior, "classes") and posterior.estimates()
    return contrast_of(getattr(posterior, "classes", ())) if has_coefficients else None


def contrast_of(classes: Sequence[str]) -> dict[str, Any] | None:
    """Whose log-odds a logistic model's coefficients give. The first class is the reference."""
    return {"modelled": list(classes[1:]), "reference": classes[0]} if len(classes) > 1 else None


class Ending(StrEnum):
    CONVERGED = "converged"
    ROUNDS = "rounds"
    ACCURACY = "accuracy"
    STUCK = "stuck"  # nothing more will happen, and something is missing
    TIMEOUT = "timeout"
    UNFINISHED = "unfinished"  # a network's study, fetched as it stood
    STOPPED = "stopped"  # by `study stop`, before its end

    @property
    def is_early(self) -> bool:
        return self in (Ending.TIMEOUT, Ending.UNFINISHED, Ending.STOPPED)


def is_complete(members: Collection[str], reports: Mapping[str, AgentReport]) -> bool:
    """Whether the agents have agreed, and none has a problem with its own rows."""
    return _have_agreed(members, reports) and not any(each.problems for each in reports.values())


def _have_agreed(members: Collection[str], reports: Mapping[str, AgentReport]) -> bool:
    """Whether every member's evidence has reached every agent, and no refresh is pending."""
    return (
        len(reports) == len(members)
        and not any(each.missing or each.pending for each in reports.values())
        and len({report.agreement for report in reports.values()}) == 1
    )


def judge(
    plan: Plan, reports: Mapping[str, AgentReport], gone: Collection[str] = ()
) -> Ending | None:
    """Why a run is over, or None while it is not. Agents in `gone` will not come back."""
    network, study = plan.network, plan.study
    if len(reports) + len(gone) < len(network.members):
        return None
    everyone = reports.values()
    if plan.run.until_accuracy is not None and not gone and all(each.passed for each in everyone):
        return Ending.ACCURACY
    paused = (each.pending and not each.neighbours.keys().isdisjoint(gone) for each in everyone)
    if study.algorithm.needs_all and any(paused):
        return Ending.STUCK
    complete = is_complete(network.members, reports)
    # Agents in lockstep never rest, so without a limit on rounds they are done once they agree.
    ends_so = study.is_exact or (study.lockstep and study.rounds is None)
    if ends_so and _have_agreed(network.members, reports):
        return Ending.CONVERGED if complete else Ending.STUCK
    if not all(_rests(report, reports) for report in everyone):
        return None
    if not gone and any(report.phase == "finished" for report in everyone):
        return Ending.ROUNDS
    return Ending.CONVERGED if complete else Ending.STUCK


def _rests(report: AgentReport, reports: Mapping[str, AgentReport]) -> bool:
    """Whether it is quiescent: idle, and up to date with all its neighbours' summaries."""
    if report.phase != "idle":
        return report.phase == "finished"
    return all(
        neighbour.state == "up" and neighbour.considered == reports[name].published
        if name in reports
        else neighbour.state == "down"
        for name, neighbour in report.neighbours.items()
    )
