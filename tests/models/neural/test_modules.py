"""Modules of the user's own, saved results, and what is refused."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.limits import usable_cores
from peer.models.neural.device import choose_device
from peer.models.posterior import unpack_posterior
from peer.sim.simulator import Simulation
from peer.storage import read_parcel, write_parcel
from tests.networks import CLASSES, blobs, neural_plan

AWKWARD = "tests.networks:Awkward"
SKEWED = {"s0": blobs(300, [0, 0, 0, 1, 2, 3]), "s1": blobs(300, [0, 1, 2, 2, 2, 3, 3], 1)}


@pytest.fixture(scope="module")
def awkward():
    plan = neural_plan(SKEWED, blobs(300, seed=9), model=AWKWARD, rounds=20)
    run = Simulation(plan)
    return plan, run, run.run().agents["s0"]


def saved(posterior, folder):
    write_parcel(folder / "posterior", posterior.pack())
    return unpack_posterior(read_parcel(folder / "posterior"))


def test_each_kind_of_parameter_follows_its_policy(awkward):
    plan, _, agent = awkward
    assert agent.test["accuracy"] > 0.97
    fresh, belief = (
        plan.study.model.architecture(plan.study.schema, plan.study.seed).build(),
        agent.posterior.belief,
    )
    # gain, norm, first, second's bias, head, unused: the tied weight once, the frozen layer never.
    assert len(belief.mean) == 1 + 24 + 156 + 12 + 13 * CLASSES + 26
    assert np.array_equal(belief.mean[-26:], fresh.weights[-26:])
    np.testing.assert_allclose(belief.precision[-26:], 1200 / 0.07, rtol=1e-6)
    fresh.weights.zero_()
    assert not fresh.module.second.weight.any()
    constants = agent.posterior.constants
    assert np.array_equal(constants["frozen.weight"], fresh.module.frozen.weight)
    running_variance = belief.statistics[12:24]
    assert (running_variance > 0).all() and not np.allclose(running_variance, 1)


def test_buffers_keep_their_types_through_a_result_and_a_checkpoint(awkward, tmp_path):
    plan, run, agent = awkward
    restored = plan.study.algorithm.rule(plan.study, plan.sites["s0"], plan.network.rosters()["s0"])
    write_parcel(tmp_path / "state", run.agents["s0"].learner.rule.state())
    restored.restore(read_parcel(tmp_path / "state"))
    expected = agent.posterior.predict(plan.test).probabilities
    for posterior in (saved(agent.posterior, tmp_path).with_factory(AWKWARD), restored.posterior()):
        counter, flags = (
            posterior.constants["norm.num_batches_tracked"],
            posterior.constants["open"],
        )
        assert (counter.shape, counter.dtype, counter, flags.dtype) == ((), np.int64, 100, bool)
        assert np.array_equal(posterior.predict(plan.test).probabilities, expected)


def test_a_result_never_imports_the_code_that_it_names(awkward, tmp_path, monkeypatch):
    plan, _, agent = awkward
    (tmp_path / "planted.py").write_text("def factory(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    posterior = unpack_posterior(agent.posterior.pack() | Parcel({"model": "planted:factory"}))
    with pytest.raises(BaygoError, match="--model"):
        posterior.predict(plan.test)
    assert "planted" not in sys.modules
    with pytest.raises(BaygoError, match="not those"):
        posterior.with_factory("tests.networks:linear").predict(plan.test)


def test_a_saved_mlp_needs_no_code_and_is_checked(tmp_path):
    plan = neural_plan(SKEWED, blobs(50), hidden="8,8", rounds=2)
    posterior = Simulation(plan).run().agents["s0"].posterior
    found, expected = (each.predict(plan.test) for each in (saved(posterior, tmp_path), posterior))
    assert np.array_equal(found.probabilities, expected.probabilities)
    assert posterior.predict(plan.test[:0]).probabilities.shape == (0, CLASSES)
    with pytest.raises(InvalidParcel, match="layers"):
        unpack_posterior(posterior.pack() | Parcel({"hidden": [10**9]}))


def test_neighbours_can_tell_another_layout_or_start_of_the_same_size():
    def described(factory, **options):
        return neural_plan(SKEWED, None, factory, model="given:here", **options).study.specification

    def stack(*widths):
        return lambda: nn.Sequential(*map(nn.Linear, (3, *widths), (*widths, CLASSES)))

    assert described(stack(5, 7)) == described(stack(5, 7))
    one, other = stack(1, 6), stack(5, 2)
    assert len({sum(map(torch.numel, each().parameters())) for each in (one, other)}) == 1
    assert described(one)["parameter layout"] != described(other)["parameter layout"]
    assert described(stack(5))["initial weights"] != described(stack(5), seed=1)["initial weights"]


def images(rows, seed):
    random = np.random.default_rng(seed)
    labels, pixels = random.integers(2, size=rows), random.integers(80, size=(rows, 6, 6))
    pixels[np.arange(rows), 4 * labels] = 255
    return {"image": pixels.astype(np.uint8), "y": np.array(["top", "low"])[labels]}


@pytest.mark.parametrize("algorithm", ["baygo", "baygo-paper"])
def test_a_bfloat16_convolution_takes_grey_images(algorithm):
    def factory():
        return nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten(), nn.Linear(48, 2)).bfloat16()

    sites = {"s0": images(50, 0), "s1": images(50, 1)}
    plan = neural_plan(
        sites, images(50, 2), factory, model="given:here", rounds=4, algorithm=algorithm
    )
    agent = Simulation(plan).run().agents["s0"]
    assert agent.test["accuracy"] == 1
    with pytest.raises(BaygoError, match=r"shape \(6, 6\), not shape \(5, 5\)"):
        agent.posterior.predict(Rows({"image": np.zeros((1, 5, 5))}))


def test_an_embedding_takes_token_numbers():
    tokens = np.random.default_rng(0).integers(20, size=(200, 3))
    table = {"x": tokens, "y": np.where(tokens[:, 1] < 10, "low", "high")}

    def factory():
        return nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Flatten(), nn.Linear(12, 2))

    plan = neural_plan(
        {"s": table}, table, factory, model="given:here", standardise=False, rounds=30
    )
    assert Simulation(plan).run().agents["s"].test["accuracy"] > 0.95


def test_a_site_that_diverges_publishes_nothing_bad_and_says_so():
    class Explodes(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) * (torch.inf if self.training else 1)

    plan = neural_plan(SKEWED, None, lambda: Explodes(3, CLASSES), model="given:here", rounds=2)
    outcome = Simulation(plan).run()
    assert not outcome.complete and "training diverges at s0" in outcome.notes[0]
    assert np.isfinite(outcome.agents["s1"].posterior.belief.mean).all()


@pytest.mark.parametrize(
    ("factory", "complaint"),
    [
        (None, "cannot be imported: ModuleNotFoundError"),
        (lambda: 3, "gave int, not a torch module"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: nn.Linear(3, 9), r"into 4 outputs each, but .* \(3, 9\)"),
        (lambda: nn.Linear(7, 4), "cannot be multiplied"),
        (lambda: nn.Linear(3, 4).requires_grad_(False), "trainable"),
    ],
)
def test_an_unusable_model_is_refused_with_the_cause(factory, complaint):
    with pytest.raises(BaygoError, match=complaint):
        Simulation(neural_plan(SKEWED, None, factory, model="no_such_module:factory"))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"classes": "c0,c1"}, "y holds 'c"),
        ({"noise": 1}, "no --noise"),
        ({"prior_variance": 1e-30}, "prior-variance"),
        ({"hidden": "60000,60000"}, "the limit is"),
        ({"hidden": "0"}, "hidden"),
    ],
)
def test_unusable_settings_are_refused(options, complaint):
    with pytest.raises(BaygoError, match=complaint):
        neural_plan(SKEWED, **options)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_threads_stay_within_a_containers_quota(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(BaygoError, match="CUDA devices"):
        choose_device("cuda:99")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("algorithm", ["baygo", "baygo-paper"])
@pytest.mark.parametrize("model", [{"model": AWKWARD}, {"hidden": "128,128"}])
def test_learning_on_a_gpu(algorithm, model):
    plan = neural_plan(SKEWED, blobs(300), device="cuda", algorithm=algorithm, rounds=20, **model)
    assert Simulation(plan).run().agents["s0"].test["accuracy"] > 0.95


@pytest.mark.parametrize("algorithm", ["baygo", "baygo-paper"])
def test_a_module_that_fails_only_in_training_gets_a_message(algorithm):
    options = {"model": "tests.networks:Awkward", "batch": 1, "rounds": 2, "algorithm": algorithm}
    (problem,) = Simulation(neural_plan({"a": blobs(20)}, **options)).run().problems
    assert problem.startswith("a goes on without its rows: the module failed: ValueError")
