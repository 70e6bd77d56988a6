"""The BayGO paper's algorithm and baselines, and two that it lacks, as settings of a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from peer.algorithms.learner import Snapshot
from peer.data.sites import agent_ids
from peer.experiments.bench import Bench, Recording
from peer.experiments.findings import Claim
from peer.graph.topologies import reach
from peer.models.posterior import Posterior

DEFAULT = "our default"
NOT_IN_THE_PAPER = "not tested in the paper"


def settings_of(strategy: str, agents: int) -> dict[str, Any]:
    """Agent 1 is the informative one."""
    *leaves, hub = agent_ids(agents)
    last_at_the_hub: dict[str, Any] = {name: {"neighbours": [hub]} for name in leaves} | {hub: {}}
    particular: dict[str, dict[str, Any]] = {
        "Cen": {"algorithm": "centralised"},
        "NoCol": {"algorithm": "alone", "graph": "line"},
        "FulCon": {"algorithm": "uniform"},
        "PosM": {"algorithm": "uniform", "graph": "star"},
        "NegM": {"algorithm": "uniform", "graph": None, "members": last_at_the_hub},
        "BayGO": {"algorithm": "baygo-paper"},
        "random": {"algorithm": "baygo-paper", "selection": "random"},
        DEFAULT: {"algorithm": "baygo"},
    }
    shared = {"agents": agents, "graph": "complete", "lockstep": True}
    return shared | particular[strategy]


def seeded(bench: Bench, count: int) -> list[Bench]:
    return [replace(bench, seed=bench.seed + offset) for offset in range(count)]


def first_two(recording: Recording) -> list[list[Posterior]]:
    """The posteriors of agents 1 and 2, by round. Under Cen the one agent stands for both."""
    names = list(recording.histories)[:2]
    return [recording.posteriors(name) for name in (names[0], names[-1])]


def stays_connected(histories: Mapping[str, Mapping[int, Snapshot]]) -> bool:
    """Whether the links chosen in the second half of a run form a strongly connected graph."""
    followed = {
        name: {
            other
            for number, snapshot in history.items()
            for other in snapshot.heard
            if 2 * number > max(history)
        }
        for name, history in histories.items()
    }
    return all(reach(followed, name) == followed.keys() for name in followed)


def lemma_1(connected: Sequence[bool], graph: str) -> Claim:
    return Claim(
        f"The chosen links stay strongly connected, on a {graph} graph",
        "Lemma 1",
        f"in the second half of {sum(connected)} of {len(connected)} runs",
        all(connected),
    )
