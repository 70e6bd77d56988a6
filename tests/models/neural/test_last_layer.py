"""The exact last layer, against central fits by scipy and statsmodels."""

from types import SimpleNamespace

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import fft, optimize, special
from torch import nn

from peer.data.rows import Rows, concatenate
from peer.models.neural.flat import FlatModule
from peer.models.neural.last_layer import features, low_rank
from peer.models.neural.last_layer.features import LinearLayer
from peer.models.neural.validation import is_held_out
from peer.models.posterior import unpack_posterior
from peer.models.predictions import answer
from peer.protocol.messages import Payload
from peer.sim.simulator import Simulation
from peer.wire.parcels import decode_parcel, encode_parcel
from tests.networks import blobs, curve, disjoint_sites, neural_plan, same_model

WIDTH = low_rank.RANK + 20  # so that the cross-products are not whole


def backbone(shape, outputs):
    body = nn.Linear(shape[0], WIDTH).requires_grad_(False)
    return nn.Sequential(body, nn.Tanh(), nn.Linear(WIDTH, outputs))


def overlapping(rows, seed=0):
    random = np.random.default_rng(seed)
    u, v = random.normal(size=(2, rows))
    noisy = np.column_stack([u * v, u, v**2 - 1]) + 0.5 * random.gumbel(size=(rows, 3))
    return {"u": u, "v": v, "y": np.array(["a", "b", "c"])[noisy.argmax(1)]}


def shared_out(table, site_of_row):
    return {
        f"s{site}": {name: each[site_of_row == site] for name, each in table.items()}
        for site in np.unique(site_of_row)
    }


def learned(sites, test=None, factory=None, tap=None, **options):
    run = Simulation(neural_plan(sites, test, factory, **options))
    run.tap = tap
    outcome = run.run()
    assert outcome.complete and same_model(each.posterior for each in outcome.agents.values())
    return next(iter(outcome.agents.values())), run.plan


def test_a_frozen_backbone_gets_the_central_fit_with_no_round_of_training(monkeypatch):
    monkeypatch.setattr(features, "_MEMORY_BYTES", 1000)  # so the features go to a file
    table, seen = overlapping(600), []

    def counting(shape, outputs):
        module = backbone(shape, outputs)
        module[0].register_forward_hook(lambda _, given, output: seen.append(len(output)))
        return module

    sites = shared_out(table, table["y"])
    agent, plan = learned(sites, factory=counting, model="own:factory", prior_variance=0.5)
    assert sum(rows for rows in seen if rows > 3) == 600  # the others are probes
    module = agent.posterior.trained().module
    inputs = agent.posterior.scaler.inputs(Rows({"u": table["u"], "v": table["v"]}))
    matrix = sm.add_constant(module[:2](torch.from_numpy(inputs)).double().numpy(), prepend=False)
    truth = np.equal.outer(table["y"], plan.study.schema.classes)
    precisions = np.append(np.full(WIDTH, 1 / 0.5), 0.01)

    def objective(flat):
        logs = special.log_softmax(matrix @ (weights := flat.reshape(3, -1)).T, axis=1)
        gradient = (np.exp(logs) - truth).T @ matrix + precisions * weights
        return (precisions * weights**2).sum() / 2 - logs[truth].sum(), gradient.ravel()

    best = optimize.minimize(objective, np.zeros(3 * WIDTH + 3), jac=True, method="L-BFGS-B", tol=0)
    expected = special.softmax(matrix @ best.x.reshape(3, -1).T, axis=1)
    found = agent.posterior.predict(Rows({"u": table["u"], "v": table["v"]})).probabilities
    np.testing.assert_allclose(found, expected, atol=3e-3)


def test_a_frozen_backbones_learned_prior_does_not_depend_on_the_split_or_on_masks():
    table, test, sums = overlapping(900), overlapping(2000, 1), set()

    def tap(sender, receiver, message):
        if isinstance(message, Payload) and message.body:
            arrays = decode_parcel(message.body, 1 << 30).arrays
            sums.update(each.dtype.name for name, each in arrays.items() if "values" in name)

    options = {"test": test, "factory": backbone, "model": "own:factory"}
    central, plan = learned({"s": table}, **options)
    apart, _ = learned(shared_out(table, table["y"]), tap=tap, privacy="masked", **options)
    one, other = (each.posterior.predict(plan.test).probabilities for each in (central, apart))
    assert np.mean(one.argmax(1) != other.argmax(1)) <= 0.002 and central.test["ece"] < 0.04
    assert "uint16" in sums and "float32" not in sums  # words of the ring, and no open sum


@pytest.mark.parametrize("width", [100, 512, 2048])
def test_a_guarded_frozen_body_holds_no_row_out_and_still_tells_foreign_rows_from_new_ones(width):
    def wide(shape, outputs):
        body = nn.Linear(shape[0], width).requires_grad_(False)
        return nn.Sequential(body, nn.ReLU(), nn.Linear(width, outputs))

    def table(rows, seed, blank=slice(30)):
        x = np.random.default_rng(seed).normal(size=(rows, 60)).astype(np.float32)
        x[:, blank] = 0
        return {"x": x, "y": x[:, -5:].sum(1)}

    options = {"factory": wide, "model": "own:factory", "min_rows": 3, "standardise": False}
    agent, plan = learned({"a": table(500, 0), "b": table(500, 1)}, table(3000, 2), **options)
    assert "validation_loss" not in agent.report.quality
    foreign = Rows({"x": table(300, 3, slice(30, None))["x"]})
    layer = agent.posterior.last_layer  # the columns' ranges would mark these rows by themselves
    layer.novelty.ranges[:] = [[-100], [100]]
    ordinary, foreign = (agent.posterior.predict(rows).novelty > 1 for rows in (plan.test, foreign))
    assert ordinary.mean() < 0.06 and foreign.mean() > 0.95


def test_a_linear_module_predicts_several_targets_as_least_squares_does():
    random = np.random.default_rng(0)
    u, v = random.normal(size=(2, 200))
    table = {"u": u, "v": v, "y": 3 + 2 * u - v, "z": 1000 * (u + v)}
    table |= {
        name: table[name] + sd * random.normal(size=200) for name, sd in (("y", 0.5), ("z", 9))
    }
    options = {"model": "tests.networks:linear", "target": "y,z"}
    agent, _ = learned(shared_out(table, (u > 0).astype(int)), **options)
    new = {"u": np.array([0.0, 2, 20]), "v": np.array([0.0, -1, 0])}
    found = agent.posterior.predict(Rows(new))
    for at, name in enumerate("yz"):
        fit = sm.OLS(table[name], np.column_stack([np.ones(200), u, v])).fit()
        expected = fit.get_prediction(np.column_stack([np.ones(3), *new.values()]))
        assert (np.abs(found.mean[:, at] - expected.predicted_mean) < 0.3 * expected.se_mean).all()
        np.testing.assert_allclose(found.sd[:, at], expected.se_obs, rtol=0.02)


def test_sites_that_see_a_quarter_of_a_curve_each_learn_it_all_and_know_where_it_ends():
    sites = {f"s{at}": curve(15 * at, 15 * at + 15, 500) for at in range(4)}
    agent, plan = learned(sites, curve(0, 60, 3000), hidden=1024, rounds=20, learning_rate=None)
    assert agent.test["rmse"] < 0.55 and 0.93 < agent.test["coverage"] < 0.97
    assert agent.report.quality["validation_rmse"] == pytest.approx(0.5, abs=0.08)
    stored = unpack_posterior(decode_parcel(encode_parcel(agent.posterior.pack()), 1 << 30))
    far = curve(100, 120, 200)
    near, far = (
        answer(stored, Rows({name: rows[name] for name in ("temp", "load")}), 0.95, ()).columns()
        for rows in (plan.test.features, far)
    )
    assert near["unfamiliar"].mean() <= 0.02 and far["unfamiliar"].all()
    assert far["sd"].min() > 3 * np.median(near["sd"])


@pytest.mark.parametrize(("privacy", "directions"), [("open", 29), ("masked", 59)])
def test_small_sites_fit_a_ridge_regression_in_the_directions_that_the_guard_passes(
    privacy, directions
):
    sites = {f"s{at}": curve(20 * at, 20 * at + 20, 101) for at in range(3)}
    options = {"hidden": WIDTH, "rounds": 4, "noise": 0.5, "min_rows": 3, "privacy": privacy}
    run = Simulation(neural_plan(sites, **options))
    agent, models = run.run().agents["s2"], run.agents["s2"].learner.rule._models
    assert f"fitted in {directions} directions of its {WIDTH} inputs" in agent.report.notes[0]
    stored = unpack_posterior(decode_parcel(encode_parcel(agent.posterior.pack()), 1 << 30))
    fitted = ~is_held_out(101, 303, 3)  # ten validation rows cannot pass alone
    rows = concatenate([each.rows[fitted] for each in run.plan.sites.values()])
    scaler = stored.scaler
    hidden = stored.trained().module[:-1](torch.from_numpy(scaler.inputs(rows))).numpy(force=True)
    trained = (
        sm.add_constant(hidden, prepend=False) @ models._computation(models.adoption).centre[0]
    )
    cosines = sm.add_constant(fft.dct(hidden, norm="ortho")[:, 1 : 1 + directions], prepend=False)
    matrix, noise = cosines * stored.last_layer.scales, (0.5 / scaler.target_scale) ** 2
    prior = np.diag(np.append(np.full(directions, stored.last_layer.precision[0]), 0.01))
    residuals = scaler.targets(rows).ravel() - trained
    change = np.linalg.solve(matrix.T @ matrix + noise * prior, matrix.T @ residuals)
    expected = (trained + matrix @ change) * scaler.target_scale + scaler.target_centre
    found = stored.predict(rows)
    assert np.sqrt(np.mean((found.mean - expected) ** 2)) < 0.05  # a tenth of the noise
    assert np.std(rows.target - found.mean) < 0.6 * residuals.std() * scaler.target_scale
    far = Rows({name: curve(100, 120, 50)[name] for name in ("temp", "load")})
    assert np.mean(found.novelty > 1) < 0.03 and stored.predict(far).novelty.min() > 1


def test_a_row_that_overflows_the_network_is_blank_and_the_others_are_answered():
    agent, _ = learned({"s": curve(0, 20, 100)}, rounds=2)
    rows = Rows({"temp": np.array([5, 1e300, 15]), "load": np.full(3, 0.5)})
    found, expected = answer(agent.posterior, rows, 0.95), agent.posterior.predict(rows[::2])
    np.testing.assert_array_equal(found.prediction.mean, np.insert(expected.mean, 1, np.nan))
    assert len(found.notes) == 1 and "No prediction for 1 row" in found.notes[0]


def test_images_of_another_kind_are_unfamiliar_and_get_no_confident_answer():
    random = np.random.default_rng(0)

    def bars(rows):
        """One bright line across a dim image, whose place is the class."""
        images, places = random.normal(0, 0.1, (rows, 6, 6)), random.integers(3, size=rows)
        images[np.arange(rows), places] += random.uniform(0.5, 1.5, (rows, 1))
        return {"image": images, "y": np.array(["a", "b", "c"])[places]}

    table = bars(1500)
    agent, plan = learned(shared_out(table, table["y"]), bars(2000), hidden=64, rounds=8)
    noise = Rows({"image": random.normal(0, 0.5, (300, 6, 6))})
    known, strange = (answer(agent.posterior, rows, 0.95, ()) for rows in (plan.test, noise))
    assert agent.test["accuracy"] > 0.99 and known.columns()["unfamiliar"].mean() <= 0.02
    assert strange.columns()["unfamiliar"].mean() >= 0.95
    assert strange.prediction.probabilities.max(1).mean() < 0.5


class Ending(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.finish, self.last, self.first = finish, nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, inputs):
        return self.finish(self, self.first(inputs).relu())


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (lambda self, hidden: self.last(hidden), ["last"]),
        (lambda self, hidden: SimpleNamespace(logits=self.last(hidden[:, None])[:, 0]), ["last"]),
        (lambda self, hidden: self.last(hidden).log_softmax(1), ["last"]),
        (lambda self, hidden: self.last(hidden).log_softmax(0), []),
        (lambda self, hidden: self.last(hidden).softmax(1), []),
        (lambda self, hidden: self.last(hidden).relu_(), []),
        (lambda self, hidden: self.last(hidden) + hidden.sum() + 1, []),
        (lambda self, hidden: self.last(self.last(hidden)), []),
        (lambda self, hidden: self.last(hidden @ self.last.weight), []),
    ],
)
def test_the_last_layer_is_the_one_whose_output_is_the_modules(finish, expected):
    layers = LinearLayer.all_of(FlatModule(Ending(finish), (4,)), 4)
    inputs = np.ones((2, 4), np.float32)
    assert [each.name for each in layers if each.is_last(inputs, has_classes=True)] == expected


def test_a_log_softmax_after_the_last_layer_changes_no_prediction():
    def logs(shape, outputs):
        return nn.Sequential(*backbone(shape, outputs), nn.LogSoftmax(1))

    def predicted(factory):
        agent, plan = learned({"s": overlapping(200)}, overlapping(50, 1), factory, model="own:f")
        return agent.posterior.predict(plan.test)

    plain, found = predicted(backbone), predicted(logs)
    np.testing.assert_allclose(found.probabilities, plain.probabilities, atol=1e-5)
    np.testing.assert_array_equal(found.novelty, plain.novelty)


def test_a_module_without_one_still_learns_and_all_sites_hold_the_same():
    def factory(shape, outputs):
        layers = nn.Linear(shape[0], 16), nn.ReLU(), nn.Linear(16, outputs)
        return nn.Sequential(*layers, nn.LeakyReLU())

    agent, plan = learned(
        disjoint_sites([300, 200]), blobs(500, seed=9), factory, model="own:factory"
    )
    assert agent.test["accuracy"] > 0.97 and agent.posterior.predict(plan.test).novelty is None
    assert agent.report.quality["validation_accuracy"] > 0.9
    assert "no row is marked unfamiliar" in agent.report.notes[0]


def test_a_model_without_one_is_scored_as_it_was_adopted():
    """Each site's own model is far better on its rows than the one that all end with."""
    sites = {f"s{at}": curve(20 * at, 20 * at + 20, 40) for at in range(3)}
    run = Simulation(neural_plan(sites, hidden=WIDTH, rounds=2, min_rows=3, privacy="open"))
    agent = run.run().agents["s1"]
    held = (each.learner.rule._statistics for each in run.agents.values())
    rows = concatenate([each.rows[each.held_out] for each in held])
    inputs, scaler = torch.from_numpy(agent.posterior.scaler.inputs(rows)), agent.posterior.scaler
    outputs = agent.posterior.trained().module(inputs).numpy(force=True).ravel()
    errors = outputs * scaler.target_scale + scaler.target_centre - rows.target
    assert len(rows) == 12 and agent.posterior.last_layer is None
    expected = np.sqrt(np.mean(errors**2))
    assert agent.report.quality["validation_rmse"] == pytest.approx(expected, rel=1e-4)


def test_few_directions_and_a_diagonal_stand_for_the_cross_products():
    random = np.random.default_rng(0)
    rows = np.float32(random.normal(size=(2000, 20)) @ random.normal(size=(20, WIDTH)))
    total = low_rank.sketch(rows[:700]) + low_rank.sketch(rows[700:])
    inverse = low_rank.LowRank.of(total).inverse(0.5, 30.0)
    expected = np.linalg.inv(0.5 * rows.T.astype(float) @ rows + 30 * np.eye(WIDTH))
    new = random.normal(size=(5, WIDTH))
    np.testing.assert_allclose(inverse.times(new), new @ expected, atol=2e-3)
    np.testing.assert_allclose(inverse.diagonal(), expected.diagonal(), rtol=0.02)
    np.testing.assert_allclose(inverse.leverage(new), (new @ expected * new).sum(1), rtol=0.02)
