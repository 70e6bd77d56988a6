"""Agents that each see their own file alone, as after `init` without DATA, in one process."""

from peer.api.result import Result
from peer.errors import BaygoError
from peer.protocol.handshake import PROTOCOL, Hello, objection
from peer.protocol.settings import NodeSettings
from peer.provision.folder import settle
from peer.sim.simulator import Simulation
from peer.study.floor import ONE_OWNER
from peer.study.participant import Participant
from peer.study.plan import plan_agent
from peer.study.results import SavedPosterior
from peer.study.settings import parse
from tests.problems import with_data


class Separate(Simulation):
    def __init__(self, plans):
        self._plans = plans
        super().__init__(next(iter(plans.values())))

    def start(self, name):
        self.plan = self._plans[name]
        super().start(name)


def plans_of(files, **options):
    settings, _ = settle(parse({"target": "y", "agents": list(files), **options}))
    return {
        name: plan_agent(with_data(settings, name, path), name, floor=ONE_OWNER)
        for name, path in files.items()
    }


def separately(files, **options):
    """Each agent's result. Raises BaygoError where an agent would stop."""
    plans, hellos = plans_of(files, **options), {}
    roster = next(iter(plans.values())).network.rosters()
    for name, plan in plans.items():
        hellos[name] = Participant(plan, roster[name], NodeSettings()).specification()
    for name in plans:
        for other in roster[name].neighbours:
            theirs = Hello(PROTOCOL, other, name, 0, hellos[other])
            if problem := objection(theirs, Hello(PROTOCOL, name, "", 0, hellos[name]), [other]):
                raise BaygoError(problem)
    agents = Separate(plans).run().agents
    for problem in (problem for each in agents.values() for problem in each.report.problems):
        raise BaygoError(problem)
    assert not any(each.report.missing or each.report.pending for each in agents.values())
    return [
        Result(SavedPosterior.of(agents[name].posterior, plan.study.schema, ()))
        for name, plan in plans.items()
    ]
