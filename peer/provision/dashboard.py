"""The Grafana dashboard: one row for each question that an operator has."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from peer.provision.alerts import CUT_OFF

_SOURCE = {"type": "prometheus", "uid": "${source}"}
_COLUMNS = 24


@dataclass(frozen=True)
class _Panel:
    kind: str
    width: int
    title: str
    query: str
    legend: str = "{{agent}}"
    unit: str = "short"
    about: str = ""
    alarm: float | None = None  # red from this value up
    logarithmic: bool = False
    empty: str = ""  # in place of "No data", where that is no fault


def _as_edges(query: str) -> str:
    """Arrows from `agent` to `neighbour`, under the names that the node graph looks for.

    The figure becomes a label, since the panel ignores a column that Grafana has renamed.
    """
    for old, new in (("agent", "source"), ("neighbour", "target")):
        query = f'label_replace({query}, "{new}", "$1", "{old}", "(.*)")'
    joined = f'label_join({query}, "id", " follows ", "source", "target")'
    return f'count_values by (id, source, target) ("mainstat", {joined})'


_CHOSEN = "round(increase(baygo_selections_total[1m]))"
_MEANS = "by (coefficient) (baygo_coefficient_mean)"
_SENT = "rate(baygo_sent_bytes_total[1m])"
_PREDICTED = "sum by (agent) (increase(baygo_predicted_rows_total{}[10m]))"
_OF_A_STUDY = "baygo_(coef|kl|missing|model|posterior|predicted|problems|rounds|rows|sel|stream)"
_EDGE = "{{agent}} from {{neighbour}}"

_ROWS: dict[str, tuple[int, list[_Panel]]] = {
    "Is everyone up?": (
        7,
        [
            _Panel("stat", 3, "Agents down", 'sum(1 - up{service="baygo"})', alarm=1),
            _Panel(
                "stat",
                3,
                "Agents cut off",
                CUT_OFF,
                about="Running agents that no working path joins to the largest group.",
                alarm=1,
            ),
            _Panel(
                "stat",
                3,
                "Sites with a problem",
                "sum(baygo_problems > bool 0)",
                about="A stalled stream, or lost rows. `baygo status` says how to mend it.",
                alarm=1,
            ),
            _Panel("stat", 3, "Stalled streams", "sum(baygo_stream_stalled)", alarm=1),
            _Panel("state-timeline", 6, "Up", 'up{service="baygo"}'),
            _Panel(
                "timeseries",
                6,
                "Neighbours without a link",
                'sum by (agent) (baygo_neighbour_state{state="down"})',
            ),
        ],
    ),
    "Have they agreed?": (
        7,
        [
            _Panel(
                "stat",
                3,
                "Different posteriors",
                'count(count_values("checksum", baygo_posterior_checksum))',
                about="1 when all hold the same evidence. More while new rows are spreading.",
            ),
            _Panel("stat", 3, "Members unheard", "max(baygo_missing_members)", alarm=1),
            _Panel(
                "stat",
                3,
                "Sites in conflict",
                'sum(baygo_model_quality{measure="site_conflict"}) or vector(0)',
                about="Sites whose rows conflict with the others'. `baygo status` says how.",
                alarm=1,
            ),
            _Panel(
                "timeseries",
                9,
                "Largest gap between agents",
                f"(max {_MEANS} - min {_MEANS}) / min by (coefficient) (baygo_coefficient_sd) "
                'or label_replace(max(baygo_kl_nats >= 0), "coefficient", "KL, nats", "", "") '
                "unless on () baygo_coefficient_mean",
                "{{coefficient}}",
                about="In posterior standard deviations. For a model without coefficients, "
                "the largest KL divergence between neighbours.",
            ),
            _Panel("timeseries", 6, "Rounds", "rate(baygo_rounds_total[1m])", unit="hertz"),
        ],
    ),
    "How good is the model?": (
        8,
        [
            _Panel(
                "timeseries",
                12,
                "Model quality",
                "quantile by (measure) (0.5, baygo_model_quality{measure=~"
                '"loss|validation_.*|stream_accuracy|noise_sd|dispersion|site_sd"})',
                "{{measure}}",
                about="At the median agent: a neural model's loss and validation scores, or a "
                "regression's noise and spread between sites.",
            ),
            _Panel(
                "timeseries",
                12,
                "Unfamiliar rows",
                _PREDICTED.format('{kind="unfamiliar"}')
                + f" / clamp_min({_PREDICTED.format('')}, 1)",
                unit="percentunit",
                about="Of the rows predicted in the last 10 minutes. Ordinary rows give under 2%.",
            ),
        ],
    ),
    "Who follows whom?": (
        14,
        [
            _Panel(
                "nodeGraph",
                14,
                "Subscriptions in the last minute",
                _as_edges(f"{_CHOSEN} > 0 or {_CHOSEN} unless on () {_CHOSEN} > 0"),
                about="An arrow points at the neighbour followed. At rest, every edge is drawn.",
            ),
            _Panel(
                "timeseries",
                10,
                "KL divergence to neighbours with news",
                "baygo_kl_nats > 0",
                _EDGE,
                about="In nats. The neighbour with the highest is followed.",
                logarithmic=True,
                empty="At rest: no neighbour has news",
            ),
        ],
    ),
    "How uncertain is the model?": (
        8,
        [
            _Panel(
                "timeseries",
                9,
                "Posterior standard deviation",
                "max by (coefficient) (baygo_coefficient_sd) or label_replace("
                'max(baygo_model_quality{measure="weight_sd"}), "coefficient", "weights", "", "")',
                "{{coefficient}}",
                about="At the agent that is least sure.",
                logarithmic=True,
            ),
            _Panel("timeseries", 8, "Posterior mean", f"avg {_MEANS}", "{{coefficient}}"),
            _Panel("timeseries", 7, "Rows at each site", "baygo_rows"),
        ],
    ),
    "What does it cost?": (
        8,
        [
            _Panel("stat", 3, "Sent since start", "sum(baygo_sent_bytes_total)", unit="decbytes"),
            _Panel("timeseries", 6, "Sent by kind", f"sum by (kind) ({_SENT})", "{{kind}}", "Bps"),
            _Panel("timeseries", 5, "Sent by agent", f"sum by (agent) ({_SENT})", unit="Bps"),
            _Panel(
                "timeseries", 5, "Request to payload", "baygo_subscription_seconds >= 0", _EDGE, "s"
            ),
            _Panel("timeseries", 5, "Memory", "process_resident_memory_bytes", unit="bytes"),
        ],
    ),
}


def dashboard() -> dict[str, Any]:
    panels: list[dict[str, Any]] = []
    y = 0
    for question, (height, row) in _ROWS.items():
        place = {"x": 0, "y": y, "w": _COLUMNS, "h": 1}
        panels.append({"type": "row", "title": question, "gridPos": place})
        x = 0
        for panel in row:
            place = {"x": x, "y": y + 1, "w": panel.width, "h": height}
            panels.append({**_described(panel), "gridPos": place})
            x += panel.width
        y += 1 + height
    variables = [
        {"name": "source", "label": "Source", "type": "datasource", "query": "prometheus"},
        {
            "name": "job",
            "label": "Network",
            "type": "query",
            "datasource": _SOURCE,
            "query": 'label_values(up{service="baygo"}, job)',
            "refresh": 2,
        },
        {
            "name": "study",
            "label": "Study",
            "type": "query",
            "datasource": _SOURCE,
            "query": 'label_values(baygo_rows{job="$job"}, study)',
            "refresh": 2,
        },
    ]
    return {
        "uid": "baygo",
        "title": "BayGO",
        "schemaVersion": 39,
        "refresh": "5s",
        "time": {"from": "now-10m", "to": "now"},
        "templating": {"list": variables},
        "panels": [{"id": number, **panel} for number, panel in enumerate(panels, start=1)],
    }


def _described(panel: _Panel) -> dict[str, Any]:
    target: dict[str, Any] = {"refId": "A", "expr": _of_one_network(panel.query)}
    look: dict[str, Any] = {"unit": panel.unit}
    options: dict[str, Any] = {}
    if panel.kind == "nodeGraph":
        target |= {"refId": "edges", "instant": True, "format": "table"}
    elif panel.kind == "stat":
        target |= {"instant": True}
        alarm = [] if panel.alarm is None else [{"color": "red", "value": panel.alarm}]
        steps = [{"color": "green" if alarm else "blue", "value": None}, *alarm]
        look |= {"thresholds": {"mode": "absolute", "steps": steps}}
    else:
        target |= {"legendFormat": panel.legend}
    if panel.kind == "state-timeline":
        states = {"0": {"text": "down", "color": "red"}, "1": {"text": "up", "color": "green"}}
        look |= {"mappings": [{"type": "value", "options": states}], "color": {"mode": "fixed"}}
        options = {"legend": {"showLegend": False}}
    if panel.empty:
        look |= {"noValue": panel.empty}
    if panel.logarithmic:
        look |= {"custom": {"scaleDistribution": {"type": "log", "log": 10}}}
    return {
        "type": panel.kind,
        "title": panel.title,
        "description": panel.about,
        "datasource": _SOURCE,
        "targets": [target],
        "fieldConfig": {"defaults": look, "overrides": []},
        "options": options,
    }


def _of_one_network(query: str) -> str:
    series = r"\b(up|(?:job:)?baygo_[\w:]+|process_\w+)(\{|\b)"

    def selector(found: re.Match[str]) -> str:
        study = ', study="$study"' if re.match(_OF_A_STUDY, found[1]) else ""
        return found[1] + '{job="$job"' + study + (", " if found[2] else "}")

    return re.sub(series, selector, query)
