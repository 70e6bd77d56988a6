"""Where an experiment runs: at what size, in the simulator or over gRPC, and on which files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, TypeVar

from peer.algorithms.learner import Snapshot
from peer.errors import BaygoError
from peer.models.posterior import Posterior
from peer.sim.simulator import Simulation
from peer.study.history import read_history
from peer.study.outcome import Outcome
from peer.study.plan import Plan, plan_network
from peer.study.reports import Ending
from peer.study.settings import parse

T = TypeVar("T")

_TIMEOUT_SECONDS = 6 * 3600


@dataclass(frozen=True)
class Recording:
    outcome: Outcome
    histories: Mapping[str, Mapping[int, Snapshot]]  # by agent, then by round

    def posteriors(self, agent: str) -> list[Posterior]:
        """After each round that was to be kept. One that changed nothing repeats the last."""
        plan, history = self.outcome.plan, self.histories[agent]
        assert plan.study.rounds is not None
        every = plan.run.history_every
        found: list[Posterior] = []
        for number in range(every, plan.study.rounds + 1, every):
            found.append(history[number].posterior if number in history else found[-1])
        return found


@dataclass(frozen=True)
class Bench:
    """`tiny` takes seconds and is for tests; `quick` takes under two minutes."""

    size: Literal["tiny", "quick", "full"] = "quick"
    network: bool = False
    seed: int = 0
    say: Callable[[str], None] = lambda progress: None

    def pick(self, tiny: T, quick: T, full: T) -> T:
        return {"tiny": tiny, "quick": quick, "full": full}[self.size]

    def plan(self, tables: Any = None, test: Any = None, **options: Any) -> Plan:
        """`options` are the keys of a network file; `tables` and `test` stand in for files."""
        settings = parse({"seed": self.seed, "timeout": _TIMEOUT_SECONDS, **options})
        return plan_network(settings, tables, test)

    def run(self, plan: Plan) -> Outcome:
        if self.network:
            from peer.runtime.launcher import launch

            outcome = launch(plan)
        else:
            outcome = Simulation(plan).run()
        if outcome.ending is Ending.TIMEOUT or len(outcome.agents) < len(plan.network.members):
            raise BaygoError(f"a run of the experiment did not finish. {outcome.shortfall()}")
        return outcome

    def record(self, plan: Plan, first: int | None = None, every: int = 1) -> Recording:
        """A run with the history of its `first` agents, or of all, at every so many rounds."""
        agents = tuple(plan.network.members)[:first]
        with TemporaryDirectory(prefix="baygo-history-") as name:
            folder = Path(name)
            kept = {"history": folder, "history_of": agents, "history_every": every}
            outcome = self.run(replace(plan, settings=plan.settings | kept))
            return Recording(outcome, {agent: read_history(folder, agent) for agent in agents})


def data_file(name: str, origin: str) -> Path:
    """A public data set under $BAYGO_DATA_DIR. `origin` tells the user where to get it."""
    folder = os.environ.get("BAYGO_DATA_DIR")
    if folder and (path := Path(folder).expanduser() / name).exists():
        return path
    where = f"{folder} (BAYGO_DATA_DIR) lacks it" if folder else "BAYGO_DATA_DIR is not set"
    raise BaygoError(
        f"this experiment reads {name} in the folder BAYGO_DATA_DIR, but {where}. It is {origin}."
    )
