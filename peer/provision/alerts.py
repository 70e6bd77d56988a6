"""Prometheus rules. One job is one network, so several networks can share a Prometheus."""

from __future__ import annotations

from typing import Any

from peer.runtime.credentials import REMINDER_DAYS

SCRAPE_SECONDS = 5

REACHED = "agent:baygo_reached:timestamp_seconds"
# PromQL cannot search a graph, but a rule can read its own last result. So the present time
# spreads from the oldest agent, by one working link an evaluation, and where it stops arriving the
# graph is cut. Comparing posteriors would not do: they differ for as long as rows keep coming.
_FLOOD = f"""max by (job, agent) (
    bottomk by (job) (1, baygo_start_timestamp_seconds) * 0 + time()
    or (baygo_neighbour_state{{state="up"}} == 1)
       * on (job, neighbour) group_left ()
       label_replace({REACHED}, "neighbour", "$1", "agent", "(.*)")
    or {REACHED}
    or on (job, agent) baygo_members * 0 + time()
) and on (job, agent) baygo_members"""
# No path is longer than the number of members.
CUT_OFF = f"time() - {REACHED} > on (job, agent) (baygo_members * {SCRAPE_SECONDS} + 10)"

_AGENT, _NEIGHBOUR = "{{ $labels.agent }}", "{{ $labels.neighbour }}"


def _alert(
    name: str, severity: str, hold: str, condition: str, summary: str, advice: str
) -> dict[str, Any]:
    return {
        "alert": name,
        "expr": condition,
        "for": hold,
        "labels": {"severity": severity},
        "annotations": {"summary": summary, "description": advice},
    }


def rule_groups() -> list[dict[str, Any]]:
    rules = [
        {"record": REACHED, "expr": " ".join(_FLOOD.split())},
        _alert(
            "BaygoAgentDown",
            "critical",
            "1m",
            'max by (job, agent) (up{service="baygo"}) == 0',
            f"{_AGENT} is down.",
            "The others go on with the evidence that they last had from it.",
        ),
        _alert(
            "BaygoPartition",
            "critical",
            "30s",
            f"count by (job) ({CUT_OFF})",
            "No working path joins {{ $value }} of the running agents to the others.",
            "Each part learns alone until a link returns. `baygo status` names the broken links.",
        ),
        _alert(
            "BaygoLinkDown",
            "warning",
            "2m",
            'max by (job, agent, neighbour) (baygo_neighbour_state{state="down"}) == 1 and on '
            '(job, neighbour) label_replace(baygo_members, "neighbour", "$1", "agent", "(.*)")',
            f"{_AGENT} has no link to {_NEIGHBOUR}, though both run.",
            "`baygo status` gives the reason.",
        ),
        _alert(
            "BaygoLearningStalled",
            "warning",
            "10m",
            "max by (job, agent) (baygo_pending + baygo_busy + baygo_missing_members) > 0 "
            "and on (job, agent) increase(baygo_rounds_total[2m]) == 0",
            f"{_AGENT} has work left or lacks a member's data, and completes no round.",
            "`baygo status` says what it lacks or waits for.",
        ),
        _alert(
            "BaygoPayloadsRejected",
            "warning",
            "0s",
            "sum by (job, agent, neighbour) (increase(baygo_rejected_total[10m])) > 0",
            f"{_AGENT} has rejected messages from {_NEIGHBOUR}.",
            "They changed nothing. The receiver's log and `baygo status` say what was wrong.",
        ),
        _alert(
            "BaygoCertificateExpiring",
            "warning",
            "5m",
            "min by (job, agent) (baygo_certificate_expiry_timestamp_seconds) - time() "
            f"< {REMINDER_DAYS} * 86400",
            f"The certificate of {_AGENT} has under {REMINDER_DAYS} days left.",
            "Renew it with `baygo member add` and deploy again. Under Compose, run down and up.",
        ),
        _alert(
            "BaygoCheckpointsFailing",
            "warning",
            "0s",
            "sum by (job, agent) (increase(baygo_failed_saves_total[10m])) > 0",
            f"{_AGENT} cannot write its checkpoints.",
            "Its disk may be full or read-only.",
        ),
    ]
    return [{"name": "baygo", "interval": f"{SCRAPE_SECONDS}s", "rules": rules}]
