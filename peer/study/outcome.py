"""How a run ended, and what each agent had by then."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from peer.data.values import first_few
from peer.models.descriptive.summary import SummaryTables
from peer.models.discrete import DiscretePosterior
from peer.models.inference import coefficient_rows, fit_measures, ratio_name, validation_json
from peer.models.posterior import Posterior
from peer.models.site_effects.posterior import with_intercepts
from peer.study.deadline import why_late
from peer.study.plan import Plan
from peer.study.reports import (
    AgentReport,
    Ending,
    coefficients_of,
    contrast_in,
    finite,
    is_complete,
)

# Called now and then during a run with the seconds so far and the latest reports.
Watcher = Callable[[float, Mapping[str, AgentReport]], None]


@dataclass(frozen=True)
class AgentOutcome:
    report: AgentReport
    posterior: Posterior | None
    test: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    ending: Ending
    seconds: float
    bytes: int
    agents: Mapping[str, AgentOutcome]
    absent: Mapping[str, str] = field(default_factory=dict)  # sites that took no part, and why
    silent: tuple[str, ...] = ()  # agents that were called in vain

    @property
    def complete(self) -> bool:
        reports = {name: agent.report for name, agent in self.agents.items()}
        is_whole = not (self.ending.is_early or self.absent)
        return is_whole and is_complete(self.plan.network.members, reports)

    @property
    def missing(self) -> list[str]:
        """Members that gave no result, or whose data has not reached every agent."""
        lacking = {name for agent in self.agents.values() for name in agent.report.missing}
        return [
            name for name in self.plan.network.members if name in lacking or name not in self.agents
        ]

    @property
    def problems(self) -> list[str]:
        told = (each for agent in self.agents.values() for each in agent.report.problems)
        absences = (f"{name} takes no part: {why}" for name, why in self.absent.items())
        return list(dict.fromkeys([*absences, *told]))

    @property
    def is_masked(self) -> bool:
        """Whether some site's counts are unknown to whoever fetched the result."""
        return any(agent.report.is_masked for agent in self.agents.values())

    @property
    def privacy(self) -> str:
        """A network without an exact last layer has had nothing masked."""
        study, best = self.plan.study, self.best_informed
        has_totals = study.is_exact or (best and getattr(best.posterior, "last_layer", None))
        return study.privacy if has_totals else "open"

    @property
    def rows_used(self) -> int:
        if self.is_masked:
            return max(agent.report.rows_in_all or 0 for agent in self.agents.values())
        return sum(agent.report.rows for agent in self.agents.values())

    @property
    def rows_read(self) -> int:
        """An agent may have stored more rows than the plan gave it, or have died with them."""
        if self.is_masked:
            return self.rows_used + sum(
                sum(a.report.left_out.values()) for a in self.agents.values()
            )
        read = {
            n: len(site.rows) + sum(site.left_out.values()) for n, site in self.plan.sites.items()
        }
        for name, agent in self.agents.items():
            read[name] = max(read[name], agent.report.rows + sum(agent.report.left_out.values()))
        return sum(read.values())

    def coverage(self) -> str:
        used = sum(each.report.rows > 0 for each in self.agents.values())
        sites = f"{used:,} of {len({*self.plan.sites, *self.absent}):,} sites"
        without = f" (without {', '.join(self.absent):.200})" if self.absent else ""
        read = "" if self.is_masked else f" of {self.rows_read:,}"
        return f"{self.rows_used:,}{read} rows, {sites}{without}"

    @property
    def best_informed(self) -> AgentOutcome | None:
        informed = (each for each in self.agents.values() if each.posterior)
        return min(informed, key=lambda a: (len(a.report.missing), -a.report.rows), default=None)

    @property
    def notes(self) -> list[str]:
        told = [note for agent in self.agents.values() for note in agent.report.notes]
        scored = [agent.test["rows"] for agent in self.agents.values() if agent.test]
        if self.plan.test and scored and (unscored := len(self.plan.test) - int(min(scored))):
            told.append(f"{unscored:,} test rows have a level that is unknown, and are not scored")
        # Agents repeat what reading all the files has shown already, such as merged spellings.
        topics = {note.partition(": ")[0].casefold() for note in self.plan.notes}
        told = [note for note in told if note.partition(": ")[0].casefold() not in topics]
        return list(dict.fromkeys([*self.plan.notes, *told]))

    def shortfall(self) -> str | None:
        """Why the result is not complete, as a sentence."""
        if self.complete:
            return None
        if self.problems:
            return " ".join(f"{each.removesuffix('.')}." for each in self.problems[:20])
        cause = {
            Ending.TIMEOUT: why_late(self.plan.study, self.plan.run.timeout),
            Ending.UNFINISHED: "This result was taken",
            Ending.STOPPED: "The study was stopped",
            Ending.ROUNDS: "The rounds ran out",
            Ending.ACCURACY: "The accuracy was reached",
        }.get(self.ending, "The run came to rest")
        silence = f" No answer came from {first_few(self.silent)}." if self.silent else ""
        if missing := self.missing:
            why = self.plan.study.algorithm.why_missing
            lack = f"{cause} with {first_few(missing)} missing at some agents."
            return f"{lack}{silence} {why}".strip()
        return f"{cause} before the agents had settled.{silence}"

    def as_json(self) -> dict[str, Any]:
        study, best = self.plan.study, self.best_informed
        posterior = best.posterior if best else None
        sites = with_intercepts(posterior)
        whole = {
            "complete": self.complete,
            "seconds": self.seconds,
            "bytes": self.bytes,
            "ending": self.ending.value,
            "model": study.model.name,
            "algorithm": study.algorithm.name,
            "privacy": self.privacy,
            "rows_read": None if self.is_masked else self.rows_read,
            "rows_used": self.rows_used,
            "contrast": contrast_in(posterior),
            "site_effects": sites.site_effects if sites else "none",
            "site_sd": sites.site_sd if sites else None,
            "pooled_coefficients": coefficients_of(sites.pooled_estimates()) if sites else None,
            "ratio": ratio_name(posterior),
            "coefficients": coefficient_rows(posterior) if posterior else {},
            **fit_measures(posterior),
            "validation": validation_json(posterior),
            "missing": self.missing,
            "absent": dict(self.absent),
            "problems": self.problems,
            "notes": self.notes,
            "missing_values": {
                name: {column: each._asdict() for column, each in site.missing_values.items()}
                for name, site in self.plan.sites.items()
                if site.missing_values
            },
            "agents": [_agent_json(agent) for agent in self.agents.values()],
        }
        if best and isinstance(best.posterior, SummaryTables):
            whole |= best.posterior.content
        return dict(finite(whole))


def _agent_json(agent: AgentOutcome) -> dict[str, Any]:
    report, posterior = agent.report, agent.posterior
    described: dict[str, Any] = {
        "id": report.id,
        "rows": None if report.is_masked else report.rows,
        "rounds": report.rounds,
        "bytes": report.bytes,
        "left_out": report.left_out,
        "missing": report.missing,
        "followed": {name: each.selections for name, each in report.neighbours.items()},
        "coefficients": coefficients_of(posterior.estimates())
        if posterior
        else report.coefficients,
        "contrast": contrast_in(posterior) if posterior else report.contrast,
        "quality": report.quality,
    }
    if (sites := with_intercepts(posterior)) and (own := sites.own_intercept()):
        described["site_intercept"] = {"mean": own.mean, "sd": own.sd}
    if isinstance(posterior, DiscretePosterior):
        described["hypotheses"] = posterior.probabilities
    if decisions := getattr(posterior, "decisions", None):
        described["decisions"] = list(decisions)
    return described | ({"test": agent.test} if agent.test else {})
