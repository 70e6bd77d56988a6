"""Where an experiment runs: at what size, in the simulator or over gRPC, and on which files."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from peer.assembly.outcome import Outcome
from peer.assembly.plan import Plan, plan_network
from peer.assembly.reports import Ending
from peer.config.files import from_options
from peer.errors import BaygoError
from peer.sim.simulator import Simulation

T = TypeVar("T")

_TIMEOUT_SECONDS = 6 * 3600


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
        network = from_options({"seed": self.seed, "timeout": _TIMEOUT_SECONDS, **options})
        return plan_network(network, tables, test)

    def run(self, plan: Plan) -> Outcome:
        if self.network:
            from peer.runtime.launcher import launch

            outcome = launch(plan)
        else:
            outcome = Simulation(plan).run()
        if outcome.ending is Ending.TIMEOUT or len(outcome.agents) < len(plan.network.members):
            raise BaygoError(f"a run of the experiment did not finish. {outcome.shortfall()}")
        return outcome


def data_file(name: str, origin: str) -> Path:
    """A public data set under $BAYGO_DATA_DIR. `origin` tells the user where to get it."""
    folder = os.environ.get("BAYGO_DATA_DIR")
    if folder and (path := Path(folder).expanduser() / name).exists():
        return path
    where = f"{folder} (BAYGO_DATA_DIR) lacks it" if folder else "BAYGO_DATA_DIR is not set"
    raise BaygoError(
        f"this experiment reads {name} in the folder BAYGO_DATA_DIR, but {where}. It is {origin}."
    )
