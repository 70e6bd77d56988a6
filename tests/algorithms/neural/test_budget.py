"""How long a round is."""

import pytest
from torch import nn

from peer.algorithms.neural.budget import Budget
from peer.models.neural.cost import exchange_in_steps
from peer.models.neural.flat import FlatModule

ROWS = 30_000


def test_a_convolution_exchanges_more_often_than_a_linear_layer_of_as_many_weights():
    convolution = FlatModule(nn.Conv2d(8, 16, 3, padding=1), (8, 20, 20))
    linear = FlatModule(nn.Linear(8 * 9, 16), (8 * 9,))
    assert len(convolution.weights) == len(linear.weights)
    often, seldom = (
        Budget(128, exchange=exchange_in_steps(each, False, 128)).steps_of(ROWS, ROWS)
        for each in (convolution, linear)
    )
    assert 4 * often < seldom


@pytest.mark.parametrize("exchange", [0, 2, 5, 1000])
def test_shorter_rounds_leave_the_steps_in_all_as_they_are(exchange):
    def steps(budget):
        return budget.steps_of(ROWS, ROWS) * budget.length(ROWS, 12, 2)

    assert steps(Budget(128, exchange=exchange)) == pytest.approx(steps(Budget(128)))


def test_the_users_steps_or_rounds_are_not_shortened():
    assert Budget(128, steps=100, exchange=1).steps_of(ROWS, ROWS) == 100
    assert Budget(128, rounds=10, exchange=1).steps_of(ROWS, ROWS) == 79  # a third of a pass
