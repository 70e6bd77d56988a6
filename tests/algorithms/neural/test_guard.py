"""What a member can work out from the last layer's totals and the open statistics, and when."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from peer.algorithms.rule import Withdrawal
from peer.data.rows import concatenate
from peer.errors import Declined
from peer.models.neural.last_layer.stages import LastLayerFit
from peer.sim.simulator import Faults, Simulation
from peer.study.plan import plan_agent, plan_network
from peer.study.settings import parse
from peer.totals.guard import DEFAULT_FLOOR
from tests.networks import curve, neural_plan

PROJECTION = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
NEEDED = 3 * (1 + 6 + 1)  # rows for the intercept, the features and a class


def frozen():
    body = nn.Linear(4, 6, bias=False).requires_grad_(False)
    body.weight.copy_(torch.from_numpy(PROJECTION))
    return nn.Sequential(nn.Flatten(), body, nn.Linear(6, 2))


def images(labels, seed):
    labels = np.arange(labels) % 2 if isinstance(labels, int) else np.array(labels)
    pixels = np.random.default_rng(seed).normal(size=(len(labels), 2, 2)) + labels[:, None, None]
    return {"image": pixels.astype(np.float32), "y": np.array(["no", "yes"])[labels]}


def network(sites, factory=frozen, **options):
    """As separate agents run it, under the floor that they have by default."""
    keys = {"target": "y", "model": "own:factory", "min_rows": DEFAULT_FLOOR, "standardise": False}
    keys |= {"local_steps": 2, "rounds": 2} | options
    tables = {name: images(each, seed) for seed, (name, each) in enumerate(sites.items())}
    return Simulation(plan_network(parse(keys), tables, None, factory, separate=True), Faults())


def rows_of(labels):
    return network({"a": 60, "b": 60, "c": 60, "d": labels}).plan.sites["d"].rows


def restart(run, name, rows):
    run.run_until(run.now + 100)  # for a checkpoint
    run.crash(name)
    sites = run.plan.sites
    run.plan = replace(run.plan, sites=sites | {name: replace(sites[name], rows=rows)})
    run.start(name)


@pytest.fixture
def gradients(monkeypatch):
    """Of each total at zero weights: the sum of the features of "no", less that of "yes"."""
    seen, after = {}, LastLayerFit._after_select

    def watched(self, state, gradient, *parts):
        if not state.arrays["point"].any():
            seen[gradient.tobytes()] = (2 * gradient[1] / state.arrays["scales"])[:-1]
        return after(self, state, gradient, *parts)

    monkeypatch.setattr(LastLayerFit, "_after_select", watched)
    return seen


@pytest.fixture
def gradient_sizes(monkeypatch):
    """By the rows in the total, since a site may finish alone before it hears of another."""
    seen, after = {}, LastLayerFit._after_select

    def watched(self, state, gradient, *parts):
        seen[self.rows] = gradient.size
        return after(self, state, gradient, *parts)

    monkeypatch.setattr(LastLayerFit, "_after_select", watched)
    return seen


def shown(gradients):
    """The pixels that the difference of the first total and the last stands for."""
    totals = list(gradients.values())
    return np.linalg.lstsq(PROJECTION, totals[-1] - totals[0])[0]


def signed_sum(rows):
    return (1 - 2 * rows.target.positions(("no", "yes"))) @ rows.features["image"].reshape(-1, 4)


def told(run, name):
    report = run.reports()[name]
    return " ".join(report.notes + report.problems)


@pytest.mark.parametrize("min_rows", [1, DEFAULT_FLOOR])
def test_an_edited_row_shows_in_the_totals_only_without_the_guard(min_rows, gradients):
    run = network({"a": 200, "b": 200, "c": 200}, min_rows=min_rows)
    assert run.run().complete
    rows = run.plan.sites["c"].rows
    restart(run, "c", rows[:-1])
    outcome = run.run()
    is_recovered = np.allclose(-shown(gradients), signed_sum(rows[-1:]), atol=0.05)
    assert outcome.complete and len(gradients) == 2 and is_recovered == (min_rows == 1)
    if min_rows > 1:
        assert outcome.rows_used == 600 - NEEDED and "leaves out 23 rows" in told(run, "c")
        restart(run, "c", rows[:-1])
        assert run.run().rows_used == 600 - NEEDED and len(gradients) == 2


@pytest.mark.parametrize("privacy", ["masked", "open"])
def test_a_small_batch_waits_until_enough_rows_of_each_class_hide_it(privacy, gradients):
    run = network({"a": 60, "b": 60, "c": 60}, privacy=privacy)
    assert run.run().complete
    batches = [rows_of(labels) for labels in ([1, 0, 0], [0] * 30, [1, 1, 1])]
    for batch, why in zip(batches, ("at least 24 rows", "y has fewer than 3 rows"), strict=False):
        run.instruct("c", batch)
        assert run.run().rows_used == 180 and len(gradients) == 1 and why in told(run, "c")
    restart(run, "c", concatenate([run.plan.sites["c"].rows, *batches[:2]]))
    assert run.run().agents["c"].report.left_out == {"min_rows": 33} and len(gradients) == 1
    run.instruct("c", batches[2])
    assert run.run().rows_used == 216
    assert np.allclose(shown(gradients), signed_sum(concatenate(batches)), atol=0.05)


def test_an_erasure_that_costs_too_much_leaves_the_last_model_standing(gradients):
    run = network({"a": 60, "b": 60, "c": 60})
    run.run()
    restart(run, "c", run.plan.sites["c"].rows[1:])
    run.instruct("a", rows_of(40))
    outcome = run.run()
    assert not outcome.complete and len(gradients) == 1 and outcome.agents["c"].posterior.last_layer
    assert "c keeps its record of 60 rows" in told(run, "c")
    run.instruct("c", rows_of(40))
    assert run.run().complete and len(gradients) == 2


@pytest.mark.parametrize("privacy", ["masked", "open"])
def test_a_tiny_site_that_comes_late_waits_until_it_passes_alone(privacy, gradients):
    members = {name: {} for name in "abcd"}
    run = network({"a": 60, "b": 60, "c": 60}, privacy=privacy, members=members)
    assert run.run().complete
    run.instruct("d", rows_of([1, 0, 0]))
    assert run.run().rows_used == 180 and len(gradients) == 1
    assert "the rows of d wait" in told(run, "d")
    run.instruct("d", rows_of(30))
    outcome = run.run()
    assert outcome.complete and outcome.rows_used == 213


def test_a_tiny_site_counts_under_masks_and_no_total_follows_its_withdrawal(gradients):
    run = network({"a": 60, "b": 60, "c": [0, 1] * 3, "d": [1, 0, 0]})
    assert run.run().rows_used == 129
    run.instruct("d", Withdrawal())
    outcome = run.run()
    assert len(gradients) == 1 and not outcome.agents["a"].posterior.last_layer
    assert "would show the few rows of c, d" in told(run, "a") and outcome.rows_used == 120


def test_no_total_is_made_that_one_site_could_reduce_to_a_few_rows(gradients):
    run = network({"a": 60, "b": [0, 0, 0], "c": [0, 0, 1]})
    assert not run.run().complete and not gradients
    assert "a could take its own rows from the total" in told(run, "b")
    run.instruct("b", rows_of(40))
    assert run.run().complete and gradients


@pytest.mark.parametrize("min_rows", [1, DEFAULT_FLOOR])
def test_an_erased_row_shows_in_the_open_means_only_without_the_guard(min_rows):
    def sums():
        assert run.run().complete
        pooled = run.agents["a"].learner.rule._statistics.pooled
        return pooled.rows * pooled.scaler.centre

    sites = {"a": curve(0, 20, 60), "b": curve(20, 40, 60)}
    run = Simulation(neural_plan(sites, rounds=1, hidden=4, min_rows=min_rows), Faults())
    before, row = sums(), [sites["b"][name][0] for name in ("load", "temp", "y")]
    restart(run, "b", run.plan.sites["b"].rows[1:])
    assert np.allclose(before - sums(), row, atol=0.01) == (min_rows == 1)


@pytest.mark.parametrize(
    ("privacy", "sizes", "fitted"),
    [
        ("open", [60, 60, 4], 108),
        ("open", [60, 60, 10], 0),
        ("masked", [60, 60, 4], 112),
        ("masked", [60, 6, 4], 0),
    ],
)
def test_a_trained_body_gives_no_sums_of_a_few_rows(privacy, sizes, fitted):
    sites = {
        name: curve(0, 20, size, at)
        for at, (name, size) in enumerate(zip("abc", sizes, strict=True))
    }
    run = Simulation(neural_plan(sites, rounds=1, hidden=4, min_rows=3, privacy=privacy))
    assert run.run().complete
    finished = run.agents["c"].learner.rule._models.finished
    assert (finished.scores.trained if finished.adoption.layer else 0) == fitted
    assert ("at least 15 rows" in told(run, "a")) == (fitted < sum(sizes) - 12)  # validation rows


def frozen_curve():
    return nn.Sequential(nn.Linear(2, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 1))


@pytest.mark.parametrize("privacy", ["open", "masked"])
@pytest.mark.parametrize(
    ("factory", "min_rows", "rows", "is_isolated"),
    [
        (None, 1, 60, True),
        (None, 3, 60, False),
        (None, 3, 200, True),  # a site's 20 validation rows pass alone
        (frozen_curve, 1, 200, True),
        (frozen_curve, 3, 200, False),
    ],
)
def test_no_difference_of_totals_is_a_sum_of_a_few_validation_rows(
    privacy, factory, min_rows, rows, is_isolated, monkeypatch
):
    """A gradient is X'X w - X'y, so all give the same X'y if all sums are of the same rows."""
    found, advance = [], LastLayerFit.advance

    def watched(self, state, total):
        if self.rows == 3 * rows and "point" in state.arrays:
            products = state.arrays["products.factor"].astype(float)
            found.append(products @ products.T @ state.arrays["point"][0] - total.high[1:6])
        return advance(self, state, total)

    monkeypatch.setattr(LastLayerFit, "advance", watched)
    keys = {"target": "y", "rounds": 1, "min_rows": min_rows, "privacy": privacy}
    keys |= {"model": "own:factory"} if factory else {"model": "mlp", "hidden": 4}
    sites = {name: curve(0, 20, rows, at) for at, name in enumerate("abc")}
    assert Simulation(plan_network(parse(keys), sites, None, factory)).run().complete
    assert len(found) > 2 and (np.ptp(found, axis=0).max() > 0.01) == is_isolated


@pytest.mark.parametrize(
    ("smallest", "directions"), [(55, 0), (56, 16), (68, 19), (103, 29), (137, 40)]
)
def test_a_trained_body_gives_sums_in_a_third_as_many_directions_as_a_site_trains_on(
    smallest, directions, gradient_sizes
):
    sites = {"a": curve(0, 20, 150), "b": curve(0, 20, smallest)}
    assert Simulation(neural_plan(sites, rounds=1, hidden=40, min_rows=3)).run().complete
    assert gradient_sizes.get(150 + smallest, 1) == 1 + directions


def test_a_site_with_a_stricter_floor_adds_nothing_in_more_directions_than_it_passes(
    gradient_sizes,
):
    plan = neural_plan({"a": curve(0, 20, 130), "b": curve(0, 20, 100)}, rounds=1, hidden=40)
    run = Simulation(plan, Faults())
    run.crash("b", wipe=True)
    run.plan = replace(plan, study=replace(plan.study, min_rows=3))
    run.start("b")
    assert not run.run().complete and 230 not in gradient_sizes
    assert "b adds to no total, though the floor of a allows it" in told(run, "b")


def test_a_second_study_with_a_frozen_body_is_padded_or_declined(tmp_path):
    keys = {"target": "y", "model": "own:factory", "classes": ["no", "yes"], "insecure": True}
    keys |= {"members": {"a": {}, "b": {}}}

    def used(count, seed, state):
        table = {name: each[:count] for name, each in images(600, 0).items()}
        plan = plan_agent(parse(keys | {"seed": seed}), "a", table, frozen, tmp_path / state)
        return len(plan.sites["a"].rows)

    assert used(600, 0, "large") == used(600, 1, "large") == 600
    assert used(597, 2, "large") == 600 - NEEDED
    assert used(100, 0, "small") == 100
    with pytest.raises(Declined, match="differ so little"):
        used(103, 1, "small")
