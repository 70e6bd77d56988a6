from math import exp

import numpy as np
import pytest

from peer.algorithms.heterogeneous.schooling import consistency_bound
from peer.errors import BaygoError
from peer.sim.simulator import Faults
from tests.heterogeneous import cases

STATES = ("idle", "busy", "worn")


@pytest.fixture
def watch(tmp_path):
    def start(states, tables=None, faults=None, edit=lambda stream: stream, **options):
        random = np.random.default_rng(0)
        edit(cases.machines(0, random, states)).to_csv(path := tmp_path / "live.csv", index=False)
        options = {"target": "state", "stream": str(path), "training_rounds": 8, **options}
        return cases.simulation(
            tables or cases.sensors(random), faults, algorithm="social", **options
        )

    return start


def decisions(outcome):
    return np.array([agent["decisions"] for agent in outcome.as_json()["agents"]])


def test_together_agents_tell_apart_states_that_none_can_alone(watch):
    outcome = watch(np.repeat([0, 1, 2], 40), episode=40, graph="line").run()
    assert outcome.complete
    assert (decisions(outcome)[:, 39::40] == STATES).all()


def test_only_with_forgetting_does_the_decision_follow_a_change(watch):
    states = [0] * 150 + [2] * 30
    assert (decisions(watch(states).run())[:, -1] == "idle").all()
    assert (decisions(watch(states, forgetting=0.1).run())[:, -1] == "worn").all()


def test_a_class_that_was_rare_in_training_is_not_held_against_the_stream(watch):
    tables = cases.sensors(np.random.default_rng(1), 900)
    tables = {n: t[(t.state != "worn") | (t.index % 8 == 0)] for n, t in tables.items()}
    assert (decisions(watch([2] * 80, tables).run())[:, -1] == "worn").all()


def test_gaps_in_the_stream_cost_an_agent_only_those_observations(watch):
    def edit(stream):
        return stream.assign(hum=stream.hum.where(stream.index % 2 == 0)).drop(columns="state")

    found = decisions(outcome := watch([1] * 60, edit=edit).run())
    assert "sound skips 30 observations that lack a value" in outcome.notes
    assert found.shape == (3, 60) and (found[:, -1] == "busy").all()


def test_a_class_that_no_site_has_is_reported_and_not_scored(watch):
    outcome = watch([0, 0, 1], edit=lambda stream: stream.replace("idle", "broken")).run()
    assert "2 observations have no known class, and are not scored" in outcome.notes


def test_survivors_decide_as_they_would_have_without_the_lost_agent(watch):
    states, tables = np.repeat([0, 1, 2, 1], 20), cases.sensors(np.random.default_rng(1))
    simulated = watch(states, tables, episode=20)
    cases.run_to(simulated, "sound", 5)
    simulated.crash("power")
    del tables["power"]
    found, expected = decisions(simulated.run()), decisions(watch(states, tables, episode=20).run())
    assert (found[:, 20:] == expected[:, 20:]).all() and (found[:, -1] == "busy").all()


def test_a_restarted_agent_keeps_its_decisions(watch):
    simulated = watch([1] * 400, faults=Faults(delay_seconds=0.02))
    simulated.run_until(3)
    simulated.crash("heat")
    simulated.run_until(3.2)
    simulated.start("heat")
    agent = simulated.run().agents["heat"]
    found = agent.posterior.decisions
    assert agent.report.quality["stream_accuracy"] == found.count("busy") / 400
    assert found[50] == found[-1] == "busy" and None in found


def test_views_give_agents_their_own_columns_and_models(watch, tmp_path):
    (path := tmp_path / "views.csv").write_text(
        'Agent,Features,Model,Hidden\na1,"hum, Warmth",,\na2,current,mlp,8;4\n'
    )
    rows = [cases.machines(400, np.random.default_rng(2))]
    outcome = watch([2] * 50, rows, agents=2, views=str(path), training_rounds=12).run()
    first, second = (agent.posterior for agent in outcome.agents.values())
    assert first.features == ("hum", "warmth") and "worn: hum" in first.estimates()
    assert second.classifier.architecture.factory.hidden == (8, 4)
    assert (decisions(outcome)[:, -1] == "worn").all()
    with pytest.raises(BaygoError, match=r"site a1.*no feature 'smell'"):
        watch([2], rows, views={"a1": {"features": "smell"}})


def test_the_consistency_bound():
    assert consistency_bound(1000, 2, 5, 0.3, 0.1) == pytest.approx(1 - 2 * exp(-3.2))
    assert consistency_bound(10, 2, 5, 0.3, 0.1) == consistency_bound(1000, 2, 5, 0.1, 0.3) == 0


def test_an_unread_end_of_the_stream_and_an_agent_with_one_class_are_reported(watch):
    tables = cases.sensors(np.random.default_rng(1))
    tables["power"] = tables["power"].query("state == 'idle'")
    notes = " ".join(watch([1] * 9, tables, rounds=4).run().notes)
    assert "ended at observation 4 of 9" in notes and "power has no rows of two classes" in notes
