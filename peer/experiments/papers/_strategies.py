"""The BayGO paper's algorithm and baselines, and two that it lacks, as settings of a network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from peer.assembly.outcome import Outcome
from peer.data.sites import agent_ids
from peer.experiments.bench import Bench
from peer.experiments.findings import Claim
from peer.graph.topologies import reach
from peer.models.posterior import Posterior

DEFAULT = "our default"
NOT_IN_THE_PAPER = "not tested in the paper"
_CENTRE = "centre"


def settings_of(strategy: str, agents: int, watched: int = 2) -> dict[str, Any]:
    """Agent 1 is the informative one. The first `watched` agents keep every round's posterior."""
    *leaves, hub = names = agent_ids(agents)
    last_at_the_hub: dict[str, Any] = {name: {"neighbours": [hub]} for name in leaves} | {hub: {}}
    particular: dict[str, dict[str, Any]] = {
        "Cen": {"algorithm": "centralised", "snapshots": [_CENTRE]},
        "NoCol": {"algorithm": "alone", "graph": "line"},
        "FulCon": {"algorithm": "uniform"},
        "PosM": {"algorithm": "uniform", "graph": "star"},
        "NegM": {"algorithm": "uniform", "graph": None, "members": last_at_the_hub},
        "BayGO": {"algorithm": "baygo-paper"},
        "random": {"algorithm": "baygo-paper", "selection": "random"},
        DEFAULT: {"algorithm": "baygo"},
    }
    shared = {"agents": agents, "graph": "complete", "lockstep": True, "snapshots": names[:watched]}
    return shared | particular[strategy]


def seeded(bench: Bench, count: int) -> list[Bench]:
    return [replace(bench, seed=bench.seed + offset) for offset in range(count)]


def posteriors_of(outcome: Outcome, agent: str, rounds: int) -> list[Posterior]:
    """After rounds 1, 2 and so on. An agent that finished early keeps its last one."""
    found = outcome.agents.get(agent) or outcome.agents[_CENTRE]
    kept, last = found.snapshots, found.posterior
    assert last is not None
    return [kept[number].posterior if number in kept else last for number in range(1, rounds + 1)]


def stays_connected(outcome: Outcome) -> bool:
    """Whether the links chosen in the second half of a run form a strongly connected graph."""
    followed = {
        name: {
            other
            for number, snapshot in agent.snapshots.items()
            for other in snapshot.heard
            if 2 * number > agent.report.rounds
        }
        for name, agent in outcome.agents.items()
    }
    return all(reach(followed, name) == followed.keys() for name in followed)


def lemma_1(connected: Sequence[bool], graph: str) -> Claim:
    return Claim(
        f"The chosen links stay strongly connected, on a {graph} graph",
        "Lemma 1",
        f"in the second half of {sum(connected)} of {len(connected)} runs",
        all(connected),
    )
