"""Variances and predictions against closed forms and plain Monte Carlo."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special, stats

from peer.beliefs.meanfield import MeanField
from peer.data.rows import Rows
from peer.models.neural.adam import Adam
from peer.models.neural.encoding import Minibatch
from peer.models.neural.flat import FlatModule
from peer.models.neural.objective import Objective
from peer.models.neural.predictive import OutputDraws
from peer.models.neural.variational import Variational, VariationalOptions
from peer.models.scoring import reaches, score
from peer.sim.simulator import Simulation
from tests.networks import blobs, neural_plan

NOISE = 0.5
LINEAR = {"model": "tests.networks:linear", "noise": NOISE}


def line(rows, seed=0):
    random = np.random.default_rng(seed)
    u, v = random.normal(size=(2, rows))
    return {"u": u, "v": v, "y": 1 + 2 * u - v + NOISE * random.normal(size=rows)}


def exact_linear(table, prior_variance):
    """The mean-field optimum for the standardised problem: exact means, diagonal precisions."""
    u, v, y = ((table[name] - table[name].mean()) / table[name].std() for name in "uvy")
    matrix, noise = np.column_stack([u, v, np.ones(len(y))]), (NOISE / table["y"].std()) ** 2
    precision = matrix.T @ matrix / noise + np.eye(3) / prior_variance
    return np.linalg.solve(precision, matrix.T @ y / noise), precision.diagonal()


def learn(sites, test=None, **options):
    return next(iter(Simulation(neural_plan(sites, test, **options)).run().agents.values()))


@pytest.mark.parametrize(
    ("rows", "options"),
    [(300, {"seed": 1}), (300, {"seed": 2, "batch": 32}), (3000, {"seed": 1, "rounds": 80})],
)
def test_untempered_variances_of_a_linear_model_are_the_analytic_ones(rows, options):
    """Whatever the start, batch and rounds; so they fall tenfold with ten times the rows."""
    table = line(rows)
    halves = {f"s{at}": {name: each[at::2] for name, each in table.items()} for at in (0, 1)}
    belief = learn(halves, tempering=1, local_steps=12, **LINEAR, **options).posterior.belief
    mean, precision = exact_linear(table, 0.07)
    np.testing.assert_allclose(belief.precision**-0.5, precision**-0.5, rtol=0.3)
    assert (np.abs(belief.mean - mean) * precision**0.5 < 2).all()


def test_one_update_of_the_papers_finds_the_mean_field_posterior():
    table = line(200)
    plan = neural_plan({"s": table}, algorithm="baygo-paper", **LINEAR)
    site, options = plan.sites["s"], VariationalOptions(0.004, 200, 1.0, 1.0, 1500, NOISE)
    model = Variational(
        plan.study.model.architecture(plan.study.schema, plan.study.seed), options, site.rows, "s"
    )
    once = model.update(model.prior(), 1)
    mean, precision = exact_linear(table, 1.0)
    np.testing.assert_allclose(once.precision**-0.5, precision**-0.5, rtol=0.2)
    assert (np.abs(once.mean - mean) * precision**0.5 < 1).all()
    # Its prior is the last posterior, so the same rows count again.
    np.testing.assert_allclose(model.update(once, 2).precision, 2 * precision, rtol=0.4)


def test_weights_that_no_row_touches_keep_the_prior_and_busy_ones_do_not():
    table = blobs(3000)
    table["y"][::5] = "c0"  # rows that stay surprising keep the Fisher information up
    plan = neural_plan({"s": table})
    belief = Simulation(plan).run().agents["s"].posterior.belief
    initial = (
        plan.study.model.architecture(plan.study.schema, plan.study.seed).build().weights.numpy()
    )
    dead, busy = slice(0, 48, 3), slice(1, 48, 3)
    np.testing.assert_allclose(belief.precision[dead], 1200 / 0.4, rtol=1e-6)
    assert np.array_equal(belief.mean[dead], initial[dead])
    assert np.median(belief.precision[busy]) > 2 * belief.precision[dead].max()


@pytest.mark.parametrize(("rows", "width"), [(60, 10), (1000, 1)])
def test_intervals_cover_new_rows_even_where_the_network_could_learn_the_noise(rows, width):
    def wave(rows, seed):
        random = np.random.default_rng(seed)
        inputs = random.normal(size=(width, rows))
        target = 50 + 10 * np.sin(2 * inputs[0]) + random.normal(size=rows)
        return {f"x{at}": each for at, each in enumerate(inputs)} | {"y": target}

    defaults = {"hidden": 128, "local_steps": None, "learning_rate": None}
    found = learn({"s0": wave(rows, 0), "s1": wave(rows, 1)}, wave(2000, 2), **defaults).test
    assert 0.88 < found["coverage"] < 0.995
    if rows > 100:
        assert found["rmse"] < 2  # the noise's sd is 1, and the wave's 7


def test_class_probabilities_are_the_networks_not_one_sites():
    """The features say nothing here, so the answer is the share of the class among all rows."""
    random = np.random.default_rng(0)
    sites = {
        name: {"u": random.normal(size=1000), "y": np.repeat(["no", "yes"], [1000 - yes, yes])}
        for name, yes in (("s0", 20), ("s1", 380))
    }
    prediction = learn(sites).posterior.predict(Rows({"u": random.normal(size=100)}))
    assert prediction.probabilities[:, 1].mean() == pytest.approx(0.2, abs=0.03)


def test_sites_that_differ_in_their_inputs_do_not_bias_the_probabilities():
    random = np.random.default_rng(0)
    u = random.normal(size=4000)
    y = np.where(random.random(4000) < special.expit(2 * u), "yes", "no")
    sites = {name: {"u": u[held], "y": y[held]} for name, held in (("s0", u < 0), ("s1", u >= 0))}
    grid = np.linspace(-1.5, 1.5, 13)
    found = learn(sites).posterior.predict(Rows({"u": grid})).probabilities[:, 1]
    np.testing.assert_allclose(found, special.expit(2 * grid), atol=0.08)


@pytest.mark.parametrize("factored", [True, False])
def test_output_draws_have_the_moments_of_weight_draws(factored):
    random, (inputs, hidden, outputs) = np.random.default_rng(0), (100, 128, 3)
    sizes = [hidden * inputs, hidden, outputs * hidden, outputs]
    mean, precision = random.normal(0, 0.1, sum(sizes)), random.uniform(50, 500, sum(sizes))
    if factored:
        factors = (np.exp(random.uniform(-3, 3, size)) for size in (hidden, inputs))
        precision[: sizes[0]] = 50 + 50 * np.outer(*factors).ravel()
    rows, draws = random.normal(size=(4, inputs)), []
    for _ in range(1500):
        weights = mean + random.standard_normal(len(mean)) / precision**0.5
        first, bias, second, last = np.split(weights, np.cumsum(sizes)[:-1])
        units = np.maximum(rows @ first.reshape(hidden, -1).T + bias, 0)
        draws.append(units @ second.reshape(outputs, -1).T + last)
    belief = MeanField(np.float32(mean), np.float32(precision))
    found = OutputDraws(belief, inputs, hidden, outputs).outputs([np.float32(rows)]).numpy()
    sd = np.std(draws, axis=0)
    assert (np.abs(found.mean(0) - np.mean(draws, axis=0)) < 0.1 * sd).all()
    np.testing.assert_allclose(found.std(0), sd, rtol=0.08)


@pytest.mark.parametrize("hidden", [16, 128])
def test_predictions_average_draws_and_do_not_depend_on_other_rows(hidden):
    plan = neural_plan({"s": blobs(200)}, blobs(700, seed=1), hidden=hidden, rounds=5)
    posterior = replace(Simulation(plan).run().agents["s"].posterior, last_layer=None)
    whole = posterior.predict(plan.test).probabilities
    np.testing.assert_allclose(
        posterior.predict(plan.test[650:]).probabilities, whole[650:], atol=1e-5
    )
    wide = replace(posterior.belief, precision=np.full_like(posterior.belief.precision, 3))
    unsure = replace(posterior, expand=lambda: wide).predict(plan.test).probabilities
    assert unsure.max(1).mean() < whole.max(1).mean() - 0.1
    exact = score(posterior, plan.test)
    assert reaches(posterior, plan.test, exact["accuracy"] - 0.02) == pytest.approx(exact, abs=1e-5)
    assert reaches(posterior, plan.test, exact["accuracy"] + 1e-3) is None


def test_adam_is_torchs():
    ours, theirs = torch.ones(5), torch.ones(5, requires_grad=True)
    adam, reference = Adam([ours], 0.1, (0.6, 0.99)), torch.optim.Adam([theirs], 0.1, (0.6, 0.99))
    for gradient in torch.randn(6, 5, generator=torch.Generator().manual_seed(0)):
        theirs.grad = gradient
        reference.step()
        adam.step([gradient])
    torch.testing.assert_close(ours, theirs.detach())


def test_mnist_reaches_97_percent_in_a_few_megabytes(data_dir):
    options = {"target": None, "hidden": 1024, "local_steps": None, "learning_rate": None}
    options |= {"data": str(data_dir / "mnist"), "agents": 6, "split": "paper", "graph": "complete"}
    outcome = Simulation(neural_plan(None, until_accuracy=0.97, **options)).run()
    assert all(agent.test["accuracy"] >= 0.97 for agent in outcome.agents.values())
    assert outcome.bytes < 7e6
    sd = outcome.agents["a2"].posterior.belief.precision ** -0.5
    corner, busiest = sd[: 784 * 1024 : 784], np.quantile(sd, 0.01)
    assert corner.min() > 3 * busiest


def test_each_rows_loss_is_its_negative_log_likelihood():
    random = np.random.default_rng(0)
    inputs, model = np.float32(random.normal(size=(5, 3))), FlatModule(torch.nn.Linear(3, 3), (3,))
    model.weights.zero_()[:9] = torch.eye(3).ravel()
    classes, numbers = random.integers(3, size=5), np.float32(random.normal(size=5))
    adjustment = np.float32([0.5, -1, 0])
    found = Objective(model, 1, torch.tensor(adjustment)).row_losses(Minibatch(inputs, classes))
    expected = -special.log_softmax(inputs + adjustment, axis=1)[range(5), classes]
    np.testing.assert_allclose(found.detach(), expected, atol=1e-5)
    found = Objective(model, noise=4).row_losses(Minibatch(inputs, numbers))
    expected = stats.norm.logpdf(0, 0, 2) - stats.norm.logpdf(numbers, inputs[:, 0], 2)
    np.testing.assert_allclose(found.detach(), expected, atol=1e-5)


def test_tempering_scales_the_variances_and_changes_nothing_that_is_sent_or_learned():
    def run(tempering):
        sites = {"s0": blobs(100), "s1": blobs(100, seed=1)}
        outcome = Simulation(neural_plan(sites, rounds=4, tempering=tempering)).run()
        return outcome.agents["s0"].posterior.belief

    cold, warm, body = run(1200), run(12), slice(64)
    assert np.array_equal(cold.mean, warm.mean)
    np.testing.assert_allclose(cold.precision[body], 100 * warm.precision[body], rtol=1e-5)
