from collections import Counter
from dataclasses import FrozenInstanceError

import pytest

from peer.errors import BaygoError
from peer.study.files import read_settings, write_settings
from peer.study.plan import plan_agent, plan_network
from peer.study.settings import groups, parse
from tests.problems import plan_for, regression_sites

SITES = regression_sites([30, 30, 30])


def test_each_key_has_one_owner():
    assert max(Counter(key for _, keys in groups() for key in keys).values()) == 1


def test_planning_changes_no_setting_and_the_study_is_frozen():
    settings = parse({"target": "y", "algorithm": "diffusion"})
    plan = plan_network(settings, SITES)
    assert plan.settings.keys == {"target": "y", "algorithm": "diffusion"}
    assert (plan.study.model.name, plan.study.rounds) == ("linear", 1000)
    with pytest.raises(FrozenInstanceError):
        plan.study.rounds = 1


@pytest.mark.parametrize("algorithm", ["baygo", "baygo-paper", "multitask"])
def test_a_lone_agent_makes_the_same_study_from_the_written_file(algorithm, tmp_path):
    plan = plan_for(SITES, algorithm=algorithm)
    write_settings(plan.spelt_out(), tmp_path / "network.toml")
    alone = plan_agent(read_settings(tmp_path), "s1", SITES["s1"])
    assert alone.study.digest == plan.study.digest


def test_the_hash_follows_the_analysis_and_not_the_network():
    digest = plan_for(SITES).study.digest
    assert plan_for(SITES, graph="line", name="other").study.digest == digest
    others = ({"noise": 2}, {"features": "x0"}, {"algorithm": "uniform"}, {"half_life": 50})
    assert len({digest, *(plan_for(SITES, **each).study.digest for each in others)}) == 5


def test_an_option_of_another_model_or_algorithm_is_refused_or_noted():
    with pytest.raises(BaygoError, match="--eta is for multitask, not baygo"):
        plan_for(SITES, eta=1)
    with pytest.raises(BaygoError, match="--hypotheses is for discrete, not linear"):
        plan_for(SITES, model="linear", hypotheses="lines.csv")
    assert "--hidden has no effect on this linear model" in plan_for(SITES, hidden=3).notes[-1]
