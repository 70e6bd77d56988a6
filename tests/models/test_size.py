"""The limit on coefficients holds for the sites together."""

import numpy as np
import pandas as pd
import pytest

import peer
from peer.algorithms.rule import Withdrawal
from peer.models import size
from peer.sim.simulator import Simulation
from tests.problems import plan_for


def site(name, levels, model="linear"):
    random = np.random.default_rng(levels)
    codes = [f"{name}{level}" for level in range(levels)] * 8
    target = random.normal(size=len(codes))
    return pd.DataFrame({"code": codes, "y": target if model == "linear" else target > 0})


def test_sites_that_are_too_large_together_are_refused_at_once():
    sites = {name: site(name, 600) for name in "ab"}
    with pytest.raises(peer.BaygoError, match="1,201 coefficients, with 1,200 levels of code"):
        plan_for(sites, categorical=["code"])


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_separate_agents_name_the_problem_until_the_site_withdraws(model, monkeypatch):
    sites = {name: site(name, levels, model) for name, levels in (("a", 3), ("b", 4), ("c", 8))}
    plan = plan_for(sites, model=model, graph="line")
    monkeypatch.setattr(size, "MOST_COEFFICIENTS", 10)
    simulation = Simulation(plan)
    outcome = simulation.run()
    assert not outcome.complete
    for agent in outcome.agents.values():
        (problem,) = agent.report.problems
        assert "15 levels of code; the limit is 10. 64 rows" in problem
        assert len(agent.posterior.estimates()) == 7

    simulation.instruct("c", Withdrawal())
    outcome = simulation.run()
    rest = Simulation(plan_for({name: sites[name] for name in "ab"}, model=model)).run()
    assert outcome.complete
    for name, each in rest.agents["a"].posterior.estimates().items():
        found = outcome.agents["b"].posterior.estimates()[name]
        assert found.mean == pytest.approx(each.mean, abs=0.01 * each.sd)
