from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from peer.sim import simulator
from peer.study.deadline import Deadline
from peer.study.reports import AgentReport, Ending
from tests.networks import blobs, neural_plan
from tests.problems import plan_for, regression_sites

SITES = {f"s{at}": blobs(40, [0, 1], at) for at in range(2)}


@pytest.mark.parametrize(("timeout", "ending"), [(None, Ending.ROUNDS), (600, Ending.TIMEOUT)])
def test_slow_training_goes_on_unless_a_timeout_was_given(timeout, ending, monkeypatch):
    clock = count(0, 20)
    monkeypatch.setattr(simulator, "time", SimpleNamespace(monotonic=clock.__next__))
    outcome = simulator.Simulation(neural_plan(SITES, rounds=20, timeout=timeout)).run()
    assert outcome.ending is ending and next(clock) > 600


def test_only_new_rounds_and_stages_of_a_network_on_fixed_data_put_the_deadline_off():
    def has_passed(study, rounds, agreements="aaa"):
        deadline = Deadline(None, 0)
        for now, number, agreement in zip((0, 400, 800), rounds, agreements, strict=True):
            report = replace(AgentReport.idle("s0"), rounds=number, agreement=agreement)
            deadline.note(study, {"s0": report}, now)
        return deadline.has_passed(1100)

    neural = neural_plan(SITES).study
    assert not has_passed(neural, [1, 2, 3]) and not has_passed(neural, [1, 1, 1], "abc")
    assert has_passed(neural, [1, 2, 2]) and has_passed(neural, [1, 2, 1])
    assert has_passed(replace(neural, is_stream=True), [1, 2, 3])
    assert has_passed(plan_for(regression_sites([30, 30])).study, [1, 2, 3], "abc")
