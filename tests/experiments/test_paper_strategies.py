import numpy as np
import pytest

from peer.algorithms.learner import Snapshot
from peer.experiments.bench import Bench
from peer.experiments.paper.race import Race, at_every_line, for_good
from peer.experiments.paper.strategies import settings_of, stays_connected

RANDOM = np.random.default_rng(1)
TABLES = {
    f"a{number}": {"x": RANDOM.normal(size=rows), "y": RANDOM.normal(size=rows)}
    for number, rows in enumerate((40, 5, 6), 1)
}
WEIGHTS = {
    "NoCol": np.eye(3),
    "FulCon": np.full((3, 3), 1 / 3),
    "PosM": np.array([[2, 2, 2], [3, 3, 0], [3, 0, 3]]) / 6,
    "NegM": np.array([[3, 0, 3], [0, 3, 3], [2, 2, 2]]) / 6,
}


def run(strategy, network=False):
    bench, options = Bench(network=network), settings_of(strategy, 3) | {"agents": None}
    return bench.record(bench.plan(TABLES, target="y", rounds=4, noise=1, **options))


def slopes(recording, agent):
    return [each.estimates()["x"].mean for each in recording.posteriors(agent)]


@pytest.mark.parametrize("strategy", WEIGHTS)
def test_each_round_of_a_baseline_is_eq_18_with_its_weights(strategy):
    columns = [np.array([np.ones(len(each["x"])), *each.values()]) for each in TABLES.values()]
    # A precision matrix with the shift as a third column.
    evidence = np.array([each[:2] @ each.T for each in columns])
    natural, expected = 2 * np.eye(2, 3), []
    for _ in range(4):
        natural = np.tensordot(WEIGHTS[strategy], natural + evidence, 1)
        expected.append(np.linalg.solve(natural[..., :2], natural[..., 2:])[:, 1, 0])
    recording = run(strategy)
    assert np.allclose([slopes(recording, agent) for agent in TABLES], np.transpose(expected))


def test_real_agents_give_the_simulators_curves_and_choices():
    simulated, real = run("BayGO"), run("BayGO", network=True)
    for agent in TABLES:
        assert slopes(real, agent) == slopes(simulated, agent)
        heard = [[s.heard for s in o.histories[agent].values()] for o in (real, simulated)]
        assert heard[0] == heard[1] and [len(each) for each in heard[0]] == [1] * 4


@pytest.mark.parametrize(
    ("followed", "connected"),
    [
        ({"a": "bbbb", "b": "aacc", "c": "aaaa"}, True),
        ({"a": "bbbc", "b": "aaaa", "c": "aaaa"}, True),
        ({"a": "bcbb", "b": "acaa", "c": "abab"}, False),
    ],
)
def test_connection_is_judged_on_the_second_half(followed, connected):
    histories = {
        name: {number: Snapshot(None, (other,), ()) for number, other in enumerate(others, 1)}
        for name, others in followed.items()
    }
    assert stays_connected(histories) is connected


def test_a_race_counts_only_what_lasts_and_never_rewards_not_arriving():
    there = for_good(np.array([[1, 0, 1, 1], [0, 1, 1, 1], [1, 1, 1, 0]], bool))
    never = np.zeros((3, 4), bool)
    assert Race({"BayGO": there}).told("BayGO") == "BayGO 3 (2 to over 4)"
    assert Race({"BayGO": there, "NegM": never}).faster("NegM", "").holds
    stuck = Race({"BayGO": never, "NegM": never})
    assert not stuck.faster("NegM", "").holds and not stuck.comparable("NegM", "").holds


def test_a_verdict_is_doubted_where_the_seeds_overlap():
    def arriving(*rounds):
        return np.arange(1, 11) >= np.array(rounds)[:, None]

    race = Race({"BayGO": arriving(2, 5), "near": arriving(4, 6), "far": arriving(6, 99)})
    near, far = (race.faster(rival, "") for rival in ("near", "far"))
    assert near.holds and near.doubt
    assert far.holds and not far.doubt


def test_a_race_must_be_won_at_every_line_that_either_side_reaches():
    def holds(ours, theirs):
        curves = {"BayGO": np.array([ours]), "NegM": np.array([theirs])}
        races = {n: Race({name: each >= n for name, each in curves.items()}) for n in (1, 2, 3)}
        return at_every_line(races, Race.faster, "NegM", "").holds

    assert holds([1, 2, 2], [0, 1, 2])
    assert not holds([1, 2, 2], [0, 1, 3]) and not holds([0, 2, 2], [1, 1, 2])
    assert not holds([0, 0, 0], [0, 0, 0])
