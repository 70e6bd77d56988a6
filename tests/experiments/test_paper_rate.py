import re

import numpy as np
import pytest

from peer.beliefs.categorical import Categorical
from peer.experiments import registry
from peer.experiments.bench import Bench

# Ten rows a round, each worth half its squared feature.
INFORMATION = 5 * np.array([[4, 4, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1], [0, 0, 1]])


@pytest.fixture(scope="module")
def claim():
    claims = registry.reproduce("rate", Bench("tiny")).claims
    return lambda start: next(each for each in claims if each.claim.startswith(start))


def numbers(text):
    return [float(each) for each in re.findall(r"\d+\.\d+", text)]


@pytest.mark.parametrize(("name", "hubs"), [("FulCon", range(6)), ("PosM", [0]), ("NegM", [5])])
def test_fixed_weights_give_the_rates_of_theorem_1(claim, name, hubs):
    links = np.eye(6)
    links[hubs, :] = links[:, hubs] = 1
    centrality = np.linalg.matrix_power(links / links.sum(axis=1, keepdims=True), 200)[0]
    assert numbers(claim(name).source) == pytest.approx(centrality @ INFORMATION, abs=0.006)
    assert numbers(claim(name).ours) == pytest.approx(centrality @ INFORMATION, rel=0.15)


def test_the_bound_of_theorem_2_vanishes_and_so_does_not_pass(claim):
    bound = claim("Eq. 12")
    assert float(re.search(r"ends at (\S+)", bound.ours)[1]) < 1e-20 and not bound.holds


def test_on_a_ring_the_kl_choice_is_reported_as_slower_than_equal_weights(claim):
    ring = claim("On a ring")
    assert numbers(ring.source) == [INFORMATION.mean(axis=0).min()]
    assert 0 < numbers(ring.ours)[0] < INFORMATION.mean(axis=0).min() and not ring.holds


def test_the_default_adds_evidence(claim):
    assert numbers(claim("Our default").ours) == pytest.approx(INFORMATION.sum(axis=0), rel=0.05)


def test_kl_tells_beliefs_apart_after_both_round_to_certainty():
    sure, less_sure = (Categorical.normalised(np.log([1, wrong])) for wrong in (1e-30, 1e-20))
    assert sure.kl(less_sure) == pytest.approx(1e-20, rel=1e-6, abs=0)
    assert less_sure.kl(sure) == pytest.approx(1e-20 * (np.log(1e10) - 1), rel=1e-6, abs=0)
