"""Learning goes on: late sites, more rows, restarts and withdrawals, and when training stops."""

import asyncio
import shutil
from contextlib import AsyncExitStack
from dataclasses import replace
from threading import Event

import pandas as pd
import pytest

import peer
from peer.algorithms.rule import Reload, Withdrawal
from peer.beliefs.parcel import Parcel
from peer.cli.main import baygo
from peer.cli.options import live_network
from peer.data.rows import Rows
from peer.errors import BaygoError, Declined
from peer.runtime.client import Client
from peer.sim.simulator import Faults, Simulation
from peer.study.floor import Floor
from peer.study.plan import plan_network
from peer.study.results import load_posterior, save_outcome
from peer.study.settings import parse
from tests.networks import blobs, curve, disjoint_sites, neural_plan, same_model
from tests.ports import on_free_ports

WIDE = {"hidden": 1024, "rounds": 20, "learning_rate": None}
TEST = blobs(500, seed=99)


def answering(run, name):
    return run.agents[name].learner.rule.posterior()


def test_a_late_site_ends_as_if_it_had_always_been_there_and_the_last_model_answers_meanwhile():
    sites = {f"s{at}": curve(20 * at, 20 * at + 20, 400) for at in range(3)}
    run = Simulation(neural_plan(sites, curve(0, 60, 2000), **WIDE), Faults())
    run.crash("s2", wipe=True)
    run.run_until(100)
    first = answering(run, "s0")
    assert first.last_layer and run.reports()["s0"].missing == ("s2",)
    run.start("s2")
    while not 0.3 < run.reports()["s0"].quality["progress"] < 1:
        run.run_until(run.now + 0.01)
    run.run_until(run.now + 0.01)
    run.crash("s0")
    run.start("s0")
    assert same_model([first, answering(run, "s0")])
    assert run.reports()["s1"].pending and run.reports()["s1"].missing == ("s2",)
    outcome = run.run()
    assert outcome.complete and same_model(each.posterior for each in outcome.agents.values())
    assert outcome.agents["s0"].test["rmse"] < 0.56


def test_after_a_withdrawal_the_old_model_is_gone_even_from_a_restart():
    run = Simulation(neural_plan(disjoint_sites([200, 200]), TEST, rounds=5), Faults())
    assert run.run().agents["s0"].test["accuracy"] > 0.97
    run.instruct("s1", Withdrawal())
    told = run.reports()["s0"].published
    while run.reports()["s0"].published == told:
        run.run_until(run.now + 1e-4)
    run.crash("s0")
    run.start("s0")
    assert not any(getattr(answering(run, name), "last_layer", None) for name in run.agents)
    assert all(each.test["accuracy"] < 0.55 for each in run.run().agents.values())


def test_rows_that_never_stop_coming_do_not_keep_a_model_from_being_finished():
    plan = neural_plan({"s0": blobs(300), "s1": blobs(2000, seed=1)})
    rows = plan.sites["s1"].rows
    run = Simulation(
        replace(plan, sites=plan.sites | {"s1": replace(plan.sites["s1"], rows=rows[:300])})
    )
    sent = 300
    while not getattr(answering(run, "s0"), "last_layer", None):
        assert sent < len(rows)
        run.instruct("s1", rows[sent : (sent := sent + 5)])
        run.run_until(run.now + 0.02)
    outcome = run.run()
    assert outcome.complete and outcome.agents["s1"].report.rows == sent


def test_a_model_of_format_1_answers_until_its_successor_is_finished():
    run = Simulation(neural_plan({"s": blobs(200)}, TEST, rounds=12), Faults())
    while run.reports()["s"].rounds < 8:
        run.run_until(run.now + 0.005)
    rule = run.agents["s"].learner.rule
    rule.restore(rule.state() | Parcel({"format_1": True, "progress": 1.0, "round": 12}))
    before = rule.posterior().predict(run.plan.test).probabilities
    run.instruct("s", Reload([run.plan.sites["s"].rows[:100]], None, replacing=Event()))
    while rule.status().rows != 100:
        run.run_until(run.now + 0.005)
    rule.restore(rule.state())
    after = rule.posterior().predict(run.plan.test).probabilities
    assert "last finished" in rule.status().interim and abs(after - before).max() < 0.05


def test_no_site_shares_the_scores_of_fewer_rows_than_its_guard_allows():
    # A tenth of the second site would be a single row.
    sites = {"s0": curve(0, 20, 100), "s1": curve(0, 20, 12)}
    run = Simulation(neural_plan(sites, rounds=3, min_rows=3))
    assert run.run().complete
    rule = run.agents["s0"].learner.rule
    assert rule._validation.total().held_out == rule._models.finished.scores.held_out == 10


def test_training_goes_on_while_the_validation_loss_falls():
    def rounds(rate):
        outcome = Simulation(
            neural_plan({"s": blobs(1000)}, learning_rate=rate, local_steps=2)
        ).run()
        assert outcome.complete
        return outcome.agents["s"].report.rounds

    assert rounds(0.005) > 1.4 * rounds(0.2)


@pytest.mark.parametrize("accuracy", [None, 0.6])
def test_a_result_says_if_its_agents_differ_or_had_not_finished(accuracy, tmp_path):
    plan = neural_plan(disjoint_sites([100, 100, 50]), TEST, rounds=9, until_accuracy=accuracy)
    save_outcome(Simulation(plan).run(), tmp_path)
    saved = load_posterior(tmp_path)
    assert bool(saved.notes) == bool(saved.problems) == bool(accuracy)


def test_a_logistic_fit_that_the_accuracy_cut_short_says_so_too(tmp_path):
    plan = plan_network(
        parse({"target": "y", "features": "u,v", "until_accuracy": 0.6}),
        {"s0": blobs(300, [0]), "s1": blobs(300, [1], 1)},
        blobs(100, [0, 1], 2),
    )
    save_outcome(outcome := Simulation(plan).run(), tmp_path)
    saved = load_posterior(tmp_path)
    assert not (outcome.complete or saved.missing) and "stopped before" in saved.problems[0]


def test_a_complete_result_is_not_the_model_that_first_had_the_accuracy():
    plan = neural_plan(disjoint_sites([100, 100, 50]), TEST, rounds=9, until_accuracy=0.3)
    run = Simulation(plan)
    run.run_until(100)  # as if the last agent had had it only in the end
    outcome = run.run()
    assert outcome.complete and same_model([each.posterior for each in outcome.agents.values()])


def test_a_site_that_demands_masks_takes_no_part_as_weights_are_open():
    plan = neural_plan(disjoint_sites([50, 50, 50]), privacy="masked")
    with pytest.raises(Declined, match="weights are shared"):
        Floor(1, "masked").require_privacy(plan.study, "s0", plan.network.members["s0"])


@pytest.mark.parametrize("is_wiped", [False, True])
async def test_mended_labels_are_learned_though_no_statistic_changes(is_wiped, tmp_path):
    right = pd.DataFrame(blobs(80, [0, 1])).sort_values("y").groupby("y").head(20)
    right.assign(y=right.y.to_numpy()[::-1]).to_csv(file := tmp_path / "a.csv", index=False)
    pd.DataFrame(blobs(40, [2, 3])).to_csv(other := tmp_path / "b.csv", index=False)
    options = "--target y --model mlp --hidden 16 --local-steps 2 --learning-rate 0.1"
    arguments = ["init", folder := tmp_path / "network", file, other, *options.split()]
    baygo(list(map(str, arguments)), standalone_mode=False)
    on_free_ports(folder / "network.toml")
    rows = Rows({name: right[name].to_numpy() for name in ("dead", "u", "v")})

    async def accuracy(agent):
        async with asyncio.timeout(200):
            await agent.settled()
            while agent.report().agreement != b.report().agreement:
                await asyncio.sleep(0.02)
            result = await agent.settled()
        assert result.complete
        return (result.predict(right).columns()["class"] == right.y).mean()

    async with peer.serve(folder, "b") as b:
        async with peer.serve(folder, "a", state=tmp_path / "state") as a:
            assert await accuracy(a) < 0.1
        right.to_csv(file, index=False)
        if is_wiped:
            shutil.rmtree(tmp_path / "state")
        async with peer.serve(folder, "a", state=tmp_path / "state") as a:
            assert await accuracy(a) > 0.9
        # The next model cannot be finished without a.
        await b.add_rows(pd.DataFrame(blobs(40, [2, 3], 1)))
        while b.report().rows < 80:
            await asyncio.sleep(0.02)
        answer = await Client(live_network(str(folder), None), "b").predict(rows)
        assert "last finished model" in answer.problems[0] and not (await b.result()).complete


async def test_separate_agents_take_sent_and_followed_rows_a_restart_and_a_withdrawal(tmp_path):
    files = {name: tmp_path / f"{name}.csv" for name in ("a", "b")}
    for at, file in enumerate(files.values()):
        pd.DataFrame(blobs(150, [at], at)).to_csv(file, index=False)
    options = "--target y --model mlp --hidden 16 --local-steps 3 --learning-rate 0.05 --follow"
    folder, test = tmp_path / "network", pd.DataFrame(TEST)
    arguments = ["init", folder, *files.values(), *options.split()]
    baygo(list(map(str, arguments)), standalone_mode=False)
    on_free_ports(keys := folder / "network.toml")
    keys.write_text(keys.read_text().replace('"c1"', '"c1", "c2", "c3"'))

    async def predicted(agent):
        return pd.DataFrame((await agent.result()).predict(test).columns())

    async def known(agents, rows):
        """The classes that all predict, once they have finished with so many rows."""
        async with asyncio.timeout(200):
            while True:
                reports = [each.report() for each in agents]
                is_done = not any(each.pending or each.missing for each in reports)
                agree = len({each.agreement for each in reports}) == 1
                if is_done and agree and [each.rows for each in reports] == rows:
                    break
                await asyncio.sleep(0.05)
        one, other = [await predicted(each) for each in agents]
        assert one.equals(other)
        right = one["class"] == test.y
        return [name for name, share in right.groupby(test.y).mean().items() if share > 0.9]

    async def started(stack):
        return [await stack.enter_async_context(peer.serve(folder, name)) for name in files]

    async with AsyncExitStack() as stack:
        agents = await started(stack)
        assert await known(agents, [150, 150]) == ["c0", "c1"]
        with pytest.raises(BaygoError, match="u holds a number beyond"):
            await agents[0].add_rows(pd.DataFrame(blobs(100, [2], 2)).assign(u=1e200))
        await agents[0].add_rows(pd.DataFrame(blobs(100, [2], 2)))
        pd.DataFrame(blobs(100, [3], 3)).to_csv(files["b"], mode="a", header=False, index=False)
        assert await known(agents, [250, 250]) == ["c0", "c1", "c2", "c3"]
        before = await predicted(agents[0])
    async with AsyncExitStack() as stack:
        agents = await started(stack)
        await known(agents, [250, 250])
        assert before.equals(await predicted(agents[0]))
        await agents[1].withdraw()
        assert await known(agents, [250, 0]) == ["c0", "c2"]
