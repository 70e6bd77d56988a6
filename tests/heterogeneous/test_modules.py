import numpy as np
import pytest
import torch
from torch import nn

from peer.data.rows import Labels, Rows
from peer.errors import BaygoError
from peer.models.neural.encoding import Minibatch
from peer.models.neural.flat import FlatModule
from peer.models.neural.point.maml import Adaptation
from peer.models.posterior import unpack_posterior
from peer.models.scoring import score
from tests.heterogeneous import cases

META = {"algorithm": "dif-maml", "site": "lab", "task": "sample", "target": "y", "features": "x"}


def normalised(shape, outputs):
    return nn.Sequential(
        nn.Linear(shape[0], 16),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Dropout(0.05),
        nn.Linear(16, outputs),
    )


@pytest.mark.parametrize("second_order", [True, False])
def test_the_meta_gradient_is_the_closed_form(second_order):
    random = np.random.default_rng(0)
    (x, u), (y, v) = (
        random.normal(size=(2, 6, 3)).astype("f"),
        random.normal(size=(2, 6)).astype("f"),
    )
    network = FlatModule(nn.Linear(3, 1, bias=False), (3,))
    network.weights.copy_(torch.tensor(weights := random.normal(size=3)))
    for _ in range(2):
        weights = weights - 0.1 * x.T @ (x @ weights - y) / 6
    expected = u.T @ (u @ weights - v) / 6
    if second_order:
        expected = np.linalg.matrix_power(np.eye(3) - 0.1 * x.T @ x / 6, 2) @ expected
    loss = Adaptation(0.1, 2).loss_after(network, Minibatch(x, y), Minibatch(u, v), second_order)
    assert network.flat_gradient(loss).numpy() == pytest.approx(expected, abs=1e-5)


def test_diffusion_teaches_agents_classes_that_they_never_saw():
    random = np.random.default_rng(1)
    rows = cases.machines(600, random)
    rows[["hum", "warmth", "current"]] += 3 * (
        rows.state.to_numpy()[:, None] == ["idle", "busy", "worn"]
    )
    tables = {state: rows[rows.state != state] for state in ("idle", "busy", "worn")}
    options = {"target": "state", "model": "mlp", "rounds": 25, "local_steps": 4, "step": 0.02}
    outcome = cases.simulation(tables, None, normalised, algorithm="diffusion", **options).run()
    saved = unpack_posterior(outcome.agents["idle"].posterior.pack()).with_factory(normalised)
    assert score(saved, outcome.plan.sites["busy"].rows)["accuracy"] > 0.95


def test_survivors_of_dif_maml_agree_on_a_launch_model_that_adapts():
    random = np.random.default_rng(2)
    options = {"model": "mlp", "hidden": 16, "rounds": 80, "tasks": 2, "learning_rate": 0.02}
    simulated = cases.simulation([cases.lines(random)], **META, **options)
    cases.run_to(simulated, "l0", 5)
    simulated.crash("l2")
    first, second = (agent.posterior for agent in simulated.run().agents.values())
    assert first.values == pytest.approx(second.values, abs=1e-6)
    x = random.normal(size=50)
    task = Rows({"x": x}, -1.5 * x)
    errors = [
        score(each, task)["rmse"]
        for each in (first, first.adapted(task[:8]), first.adapted(task[:8], 50))
    ]
    assert errors[1] < 0.75 * errors[0] and errors[2] < 0.2 * errors[0]


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "dif-maml", "model": "linear", "inner_step": 1e-6, "tasks": 1},
        {"algorithm": "diffusion", "model": "mlp", "hidden": (), "local_steps": 1},
    ],
    ids=["dif-maml", "diffusion"],
)
def test_a_site_with_large_gradients_counts_as_much_as_the_others(options):
    """With next to no adaptation the optimum is the mean slope. Adam alone ends near the median."""
    x = np.random.default_rng(0).choice([-1.0, 1.0], 40)
    tables = {name: {"x": x, "y": slope * x} for name, slope in {"a": 0, "b": 0, "c": 9}.items()}
    simulated = cases.simulation(tables, target="y", rounds=80, step=0.1, **options)
    learned = simulated.run().agents["a"].posterior
    ends = learned.predict(Rows({"x": np.array([0.0, 1.0])})).mean
    assert ends[1] - ends[0] == pytest.approx(3, abs=0.3)


def test_a_launch_model_takes_new_classes_and_predicts_each_row_by_itself():
    random = np.random.default_rng(3)

    def blobs(count):
        codes = np.repeat(np.arange(count), 8)
        return 3 * random.normal(size=(count, 6))[codes] + random.normal(
            size=(len(codes), 6)
        ), codes

    x, codes = blobs(30)
    options = {"algorithm": "dif-maml", "model": "mlp", "ways": 3, "shots": 3, "rounds": 20}
    tables = {"a": {"x": x, "y": codes.astype(str)}}
    simulated = cases.simulation(tables, None, normalised, target="y", categorical="y", **options)
    launch = simulated.run().agents["a"].posterior
    x, codes = blobs(4)
    task = Rows({"x": x}, Labels(codes, ("cat", "dog", "elk", "fox")))
    adapted = launch.adapted(task[:16:3], 5)
    assert adapted.classes == ("cat", "dog") and score(adapted, task[:16])["accuracy"] > 0.9
    together = adapted.predict(task).probabilities
    assert adapted.predict(task[:1]).probabilities == pytest.approx(together[:1], abs=1e-5)
    with pytest.raises(BaygoError, match="2 to 3 classes, but the examples have 4"):
        launch.adapted(task)


def test_tasks_that_are_too_small_are_reported_or_refused():
    rows = cases.lines(np.random.default_rng(4)).iloc[5:]
    outcome = cases.simulation([rows], **META, rounds=2).run()
    assert outcome.agents["l0"].report.left_out == {"too few in a task or class": 7}
    with pytest.raises(BaygoError, match="no site has a task with 7 rows"):
        cases.plan([rows], **META, shots=7)


def test_a_result_keeps_frozen_weights_that_its_factory_would_not_make_again():
    draws = np.random.default_rng(5)

    def frozen(shape, outputs):
        module = normalised(shape, outputs)
        module[0].requires_grad_(False).weight.copy_(torch.tensor(draws.normal(size=(16, 3))))
        return module

    options = {"algorithm": "diffusion", "model": "mlp", "target": "state", "rounds": 1}
    outcome = cases.simulation([cases.machines(20, draws)], None, frozen, **options).run()
    parcel, rows = outcome.agents["a1"].posterior.pack(), outcome.plan.sites["a1"].rows
    first, second = (unpack_posterior(parcel).with_factory(frozen).predict(rows) for _ in "12")
    assert (first.probabilities == second.probabilities).all()


def test_a_launch_model_for_new_classes_takes_no_test_rows(tmp_path):
    cases.machines(60, np.random.default_rng(6)).to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.raises(BaygoError, match="no classes to --test on"):
        cases.plan([path], algorithm="dif-maml", target="state", ways=2, test=str(path))


def test_a_module_that_fails_on_one_example_is_named_as_the_cause():
    rows, options = cases.lines(np.random.default_rng(7)), {"model": "mlp", "shots": 1, "rounds": 3}
    outcome = cases.simulation([rows], None, normalised, **META, **options).run()
    assert not outcome.complete and "more than 1 value" in outcome.shortfall()
