"""Separate agents mask a network's last layer by default, and go on where there is none to mask."""

from functools import partial

import pytest
from torch import nn
from torch.nn import functional

import peer
from peer.algorithms.rule import Withdrawal
from peer.sim.simulator import Faults, Simulation
from peer.study.plan import plan_network
from peer.study.settings import parse
from tests.jobs.test_jobs import at_the_odd_site, points
from tests.networks import linear, same_model
from tests.studies.sites import Sites

SITES = {name: points([0, 1, 2], 30, seed) for seed, name in enumerate("abc")}
QUICK = {"model": "own:factory", "local_steps": 3, "rounds": 4, "learning_rate": 0.3}


def separate(sites=SITES, factory=linear):
    plan = plan_network(parse(QUICK), sites, points([0, 1, 2], seed=9), factory, separate=True)
    assert plan.study.masks_last_layer
    return Simulation(plan, Faults())


def ended(run, privacy, names="abc"):
    outcome = run.run()
    agents = [outcome.agents[name] for name in names]
    assert same_model(each.posterior for each in agents) and agents[0].test["accuracy"] > 0.9
    assert outcome.as_json()["privacy"] == privacy
    assert bool(agents[0].posterior.last_layer) == (privacy == "masked")
    return outcome


def test_a_late_site_is_waited_for_and_rows_come_and_go():
    run = separate()
    run.crash("c", wipe=True)
    run.run_until(100)
    assert "the shared model waits for c" in run.reports()["a"].notes
    run.start("c")
    assert ended(run, "masked").complete
    run.instruct("b", run.plan.sites["b"].rows)
    assert ended(run, "masked").rows_used == 120
    run.instruct("c", Withdrawal())
    outcome = ended(run, "open", "ab")
    assert outcome.rows_used == 90 and not outcome.problems


@pytest.mark.parametrize(
    "factory",
    [
        lambda: nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.5)),
        peer.Job(linear, loss=partial(functional.cross_entropy, reduction="none")),
    ],
)
def test_a_model_with_nothing_to_mask_runs_and_claims_no_masks(factory):
    outcome = ended(separate(factory=factory), "open")
    assert outcome.complete and "masks need" not in " ".join(outcome.notes)


def test_two_sites_go_on_without_sums_when_the_job_of_the_third_raises():
    odd = points([0, 1, 2], 30)
    odd.tensors[0][5:] += 1e4
    odd.tensors[0][:5] += 60
    job = peer.Job(**at_the_odd_site(lambda outputs: 1 / 0))
    (problem,) = ended(separate(SITES | {"c": odd}, job), "open", "ab").problems
    assert problem.startswith("c goes on without its rows") and "ZeroDivisionError" in problem


@pytest.mark.parametrize("holders", ["abc", "ab"])
def test_a_member_without_rows_relays_and_too_few_sites_say_so_before_they_train(holders):
    keys = QUICK | {"members": {name: {} for name in f"{holders}r"}}
    sites, test = {name: SITES[name] for name in holders}, points([0, 1, 2], seed=9)
    run = Simulation(plan_network(parse(keys), sites, test, linear, separate=True), Faults())
    if holders == "ab":
        while not any("masks need 3 sites" in each for each in run.reports()["a"].notes):
            assert run.now < 10
            run.run_until(run.now + 1e-3)
        assert run.reports()["a"].rounds <= 1
    assert ended(run, "open" if holders == "ab" else "masked", f"{holders}r").complete


async def test_a_submitted_network_is_masked_and_goes_on_if_a_site_cannot_take_part(tmp_path):
    sites, small = Sites(tmp_path, "abc"), {"hidden": 2, "local_steps": 1, "rounds": 1}
    sites.tables["c"] = sites.tables["c"].drop(columns="days")
    try:
        await sites.start()
        results = [
            await sites.ask(target, target=target, features="age", model="mlp", **small)
            for target in ("cost", "days")
        ]
    finally:
        await sites.stop()
    every, two = (each.outcome.as_json() for each in results)
    assert every["complete"] and every["privacy"] == "masked"
    assert two["privacy"] == "open" and list(two["absent"]) == ["c"]
    assert "masks need 3 sites" in " ".join(two["notes"])
