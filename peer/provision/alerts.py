"""Prometheus rules. One job is one network, so several networks can share a Prometheus."""

from __future__ import annotations

from typing import Any

from peer.membership.credentials import REMINDER_DAYS

SCRAPE_SECONDS = 5

ROUTE, CUT_OFF = "agent:baygo_leader:route", "job:baygo_cut_off:agents"
# PromQL cannot search a graph, but a rule can read its own last result. So the rules elect a leader
# in each connected component, by distance vector. A route is the leader's number, which comes from
# its start time, times _HOPS, plus the hops to it. One longer than the members is a loop, and ends.
_HOPS = 2**15
_LINKED = '(baygo_neighbour_state{state="up"} == 1)'
_LEADER = f"floor({ROUTE} / {_HOPS})"


def _at_neighbour(series: str) -> str:
    relabelled = f'label_replace({series}, "neighbour", "$1", "agent", "(.*)")'
    return f"on (job, neighbour) group_left () {relabelled}"


_ONWARD = f"{ROUTE} + 1 and {ROUTE} % {_HOPS} < on (job, agent) baygo_members"
_SHORTEST = f"""min by (job, agent) (
    round(baygo_start_timestamp_seconds * 1e6) % 1e11 * {_HOPS}
    or {_LINKED} * {_at_neighbour(_ONWARD)}
)"""
_SIZES = f'count_values by (job) ("leader", {_LEADER})'
_ELECTING = f"{_LINKED} * on (job, agent) group_left () {_LEADER} != {_at_neighbour(_LEADER)}"
# Those outside the largest component. While linked agents differ in leader, the last count stands.
_OUTSIDE = f"""(sum by (job) ({_SIZES}) - max by (job) ({_SIZES})) unless on (job) ({_ELECTING})
    or (max by (job) ({CUT_OFF}) or 0 * count by (job) ({ROUTE})) and on (job) {ROUTE}"""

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
        {"record": ROUTE, "expr": " ".join(_SHORTEST.split())},
        {"record": CUT_OFF, "expr": " ".join(_OUTSIDE.split())},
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
            "1m",
            f"{CUT_OFF} > 0",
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
            "max by (job, agent, study) (baygo_pending + baygo_busy + baygo_missing_members) > 0 "
            "and on (job, agent, study) increase(baygo_rounds_total[2m]) == 0",
            f"{_AGENT} has work left or lacks a member's data, and completes no round.",
            "`baygo status` says what it lacks or waits for.",
        ),
        _alert(
            "BaygoStreamStalled",
            "critical",
            "1m",
            "max by (job, agent) (baygo_stream_stalled) == 1",
            f"{_AGENT} cannot read its file further, so its new rows do not count.",
            "`baygo status` names the line, and how to mend it.",
        ),
        _alert(
            "BaygoRowsLost",
            "critical",
            "1m",
            "max by (job, agent) (baygo_problems - baygo_stream_stalled) > 0",
            f"Rows of {_AGENT} are lost, or cannot be used.",
            "`baygo status` says which, and how to mend that.",
        ),
        _alert(
            "BaygoSiteConflict",
            "warning",
            "1m",
            'max by (job, agent) (baygo_model_quality{measure="site_conflict"}) == 1',
            f"The rows of {_AGENT} conflict with the rest of the network.",
            "`baygo status` says how. Check its units, coding and instruments.",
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
