"""The rules, evaluated by promtool on invented histories of a ring of four."""

import json

import networkx as nx
import pytest
import yaml

from peer.provision.dashboard import dashboard
from peer.provision.monitoring import prometheus_files

AGENTS = "abcd"
EDGES = [(one, AGENTS[(n + step) % 4]) for n, one in enumerate(AGENTS) for step in (1, 3)]
MINUTES = 16


def history(broken=(), dead="", edges=EDGES, **changes):
    """One sample a minute. Edges in `broken` and agents in `dead` fail after two minutes."""
    series, agents = {}, sorted({agent for agent, _ in edges})

    def add(name, agent, values, **labels):
        pairs = {"job": "j", "service": "baygo", "agent": agent, **labels}
        values = changes.get(name, {}).get(agent, values)
        if agent in dead:
            values = f"1 1 0x{MINUTES}" if name == "up" else f"{values.split()[0]} stale"
        inner = ",".join(f'{key}="{value}"' for key, value in pairs.items())
        series[f"{name if name == 'up' else 'baygo_' + name}{{{inner}}}"] = values

    def constant(value):
        return f"{value} {value}x{MINUTES}"

    for n, agent in enumerate(agents):
        levels = {"up": 1, "members": len(agents), "pending": 0, "busy": 0}
        levels |= {"start_timestamp_seconds": 1_800_000_000 + n / 1000}
        levels |= {"missing_members": 0, "rounds_total": 5, "failed_saves_total": 0}
        levels |= {"problems": 0, "stream_stalled": 0}
        levels |= {"certificate_expiry_timestamp_seconds": 31 * 86400}
        for name, level in levels.items():
            add(name, agent, constant(level))
    for agent, other in edges:
        fails = {agent + other, other + agent} & set(broken) or other in dead
        for state, level in (("up", 1), ("down", 0)):
            values = f"{level} {level} {1 - level}x{MINUTES}" if fails else constant(level)
            add("neighbour_state", agent, values, neighbour=other, state=state)
        add("rejected_total", agent, constant(0), neighbour=other)
    return [{"series": name, "values": values} for name, values in series.items()]


CASES = {
    "an idle network": (history(), {}),
    "a dead agent": (history(dead="c"), {"AgentDown": 1}),
    "the oldest agent dead": (history(dead="a"), {"AgentDown": 1}),
    "one broken link": (history(["ab"]), {"LinkDown": 2}),
    "two halves": (history(["ab", "cd"]), {"LinkDown": 4, "Partition": 1}),
    "the oldest agent cut off": (history(["ab", "ad"]), {"LinkDown": 4, "Partition": 1}),
    "dead agents between live ones": (history(dead="bd"), {"AgentDown": 2, "Partition": 1}),
    "work without rounds": (history(pending={"b": f"1x{MINUTES}"}), {"LearningStalled": 1}),
    "work with rounds": (
        history(pending={"b": f"1x{MINUTES}"}, rounds_total={"b": f"0+1x{MINUTES}"}),
        {},
    ),
    "rejections": (history(rejected_total={"b": "0x10 1x6"}), {"PayloadsRejected": 2}),
    "old rejections": (history(rejected_total={"b": "0 1x15"}), {}),
    "a full disk": (history(failed_saves_total={"b": "0+1x16"}), {"CheckpointsFailing": 1}),
    "a stalled stream": (
        history(problems={"b": "0x9 1x6"}, stream_stalled={"b": "0x9 1x6"}),
        {"StreamStalled": 1},
    ),
    "a stream that was mended": (
        history(problems={"b": "1x9 0x6"}, stream_stalled={"b": "1x9 0x6"}),
        {},
    ),
    "lost rows": (history(problems={"c": f"1x{MINUTES}"}), {"RowsLost": 1}),
    "an old certificate": (
        history(certificate_expiry_timestamp_seconds={"d": f"{29 * 86400}x{MINUTES}"}),
        {"CertificateExpiring": 1},
    ),
}


@pytest.fixture
def folder(tmp_path):
    for name, file in prometheus_files("j", {'y "$1"': "a:9701"}).items():
        (tmp_path / name).write_text(file.content)
    return tmp_path


def test_prometheus_accepts_its_settings(tool, folder):
    assert "rules found" in tool("promtool", "check", "config", folder / "prometheus.yml")


@pytest.mark.parametrize("case", CASES)
def test_exactly_these_alerts_fire(tool, folder, case):
    series, expected = CASES[case]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "15m",
        "exp_samples": [
            {"labels": f'{{alertname="Baygo{name}"}}', "value": count}
            for name, count in expected.items()
        ],
    }
    evaluate(tool, folder, series, check)


def evaluate(tool, folder, series, *checks):
    test = {"interval": "1m", "input_series": series, "promql_expr_test": list(checks)}
    suite = {"rule_files": ["alerts.yml"], "evaluation_interval": "5s", "tests": [test]}
    (folder / "test.yml").write_text(yaml.safe_dump(suite))
    assert "SUCCESS" in tool("promtool", "test", "rules", folder / "test.yml")


# A ring of seven, and "a", the oldest of all, hanging from it.
TAILED = ["ab", "bc", "cd", "de", "ef", "fg", "gh", "hb"]


@pytest.mark.parametrize(
    ("broken", "dead"), [([], "b"), ([], "a"), (["ab"], ""), (["cd"], ""), (["ab", "cd"], "bf")]
)
def test_agents_cut_off_are_those_outside_the_largest_component(tool, folder, broken, dead):
    graph = nx.Graph([tuple(edge) for edge in TAILED if edge not in broken])
    graph.add_node("a")
    graph.remove_nodes_from(dead)
    outside = len(graph) - max(map(len, nx.connected_components(graph)))
    (panel,) = (each for each in dashboard()["panels"] if each["title"] == "Agents cut off")
    shown = panel["targets"][0]["expr"].replace("$job", "j")
    checks = [
        {"expr": f"max({query})", "eval_time": at, "exp_samples": [{"labels": "{}", "value": n}]}
        for query, at, n in (
            (f"max_over_time({shown}[2m])", "55s", 0),
            (shown, "4m", outside),
            (f"max_over_time({shown}[10m])", "10m", outside),  # never more on the way
        )
    ]
    edges = [pair for edge in TAILED for pair in (edge, edge[::-1])]
    evaluate(tool, folder, history(broken, dead, edges), *checks)


def test_every_dashboard_query_is_valid_and_of_one_network(tool, tmp_path):
    asked = [t["expr"] for panel in dashboard()["panels"] for t in panel.get("targets", ())]
    assert all('job="$job"' in each for each in asked)
    rules = [{"record": f"panel:{n}", "expr": each} for n, each in enumerate(asked)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "g", "rules": rules}]}))
    assert f"{len(asked)} rules" in tool("promtool", "check", "rules", tmp_path / "rules.yml")
