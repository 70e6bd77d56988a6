"""Pretrained and frozen parts of a module, under the default settings."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

import peer
from peer.beliefs.parcel import Parcel
from peer.models.neural.architecture import Architecture
from peer.models.neural.encoding import RowEncoding
from peer.models.neural.flat import FlatModule
from peer.models.neural.pretrained import Pretrained
from peer.models.posterior import unpack_posterior


def body():
    layers = nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.ReLU(), nn.Linear(32, 16)
    return nn.Sequential(*layers)


with torch.random.fork_rng():
    torch.manual_seed(0)
    WEIGHTS = {
        name: each + torch.rand(each.shape) / 50 for name, each in body().state_dict().items()
    }


def backbone(frozen=False):
    (module := body()).load_state_dict(WEIGHTS)
    return module.requires_grad_(not frozen)


def tuned(frozen=False):
    return nn.Sequential(backbone(frozen), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))


def with_frozen_backbone():
    return tuned(frozen=True)


def sites(rows=200):
    values = np.random.default_rng(0).normal(3, 2, (2 * rows, 6))
    table = {
        **dict(zip("abcdef", values.T, strict=True)),
        "y": np.where(values[:, 0] > 3, "p", "q"),
    }
    return [{name: column[start::2] for name, column in table.items()} for start in (0, 1)]


def seeded_by_itself():
    torch.manual_seed(1)
    layer = nn.Linear(32, 2)
    nn.init.normal_(layer.weight, generator=torch.Generator().manual_seed(2))
    return nn.Sequential(nn.Linear(6, 32), layer)


def without_randomness():
    first, norm = nn.Linear(6, 6), nn.LayerNorm(6)
    nn.init.eye_(first.weight)
    norm.weight.data = torch.linspace(1, 2, 6)
    return nn.Sequential(first, norm, nn.LazyLinear(2))


def behind_a_new_layer():
    return nn.Sequential(nn.Linear(6, 6), backbone(), nn.Linear(16, 2))


@pytest.mark.parametrize(
    ("factory", "prefix", "reads_inputs"),
    [
        (tuned, "0.", True),
        (behind_a_new_layer, "1.", False),
        (seeded_by_itself, None, False),
        (without_randomness, None, False),
    ],
)
def test_a_parameter_is_pretrained_if_no_draw_decides_it(factory, prefix, reads_inputs):
    encoding = RowEncoding(peer.models.design.Layout(()), {"x": (6,)}, ("p", "q"))
    found = Pretrained.of(Architecture("", factory, encoding, 0).build, False)
    names = {prefix + name for name, _ in body().named_parameters()} if prefix else set()
    assert (set(found.scales), found.reads_inputs) == (names, reads_inputs)


def test_pretrained_weights_stay_near_while_a_new_head_learns():
    def moved(**options):
        result = peer.fit(sites(), target="y", factory=tuned, **options)
        change = (
            torch.tensor(result.saved.posterior.belief.mean[:192]) - WEIGHTS["0.weight"].ravel()
        )
        assert (result.predict(sites()[0]).columns()["class"] == sites()[0]["y"]).mean() > 0.9
        return result, float(change.norm() / WEIGHTS["0.weight"].norm())

    (default, little), (fresh, much) = moved(), moved(prior_centre="zero", rounds=8)
    assert 0 < little < much / 2
    assert "6 of the module's tensors are pretrained" in " ".join(default.notes)
    scalers = default.saved.posterior.scaler, fresh.saved.posterior.scaler
    assert not scalers[0].centre.any() and (scalers[0].scale == 1).all()
    np.testing.assert_allclose(scalers[1].centre[:-1], 3, atol=0.3)


class Wrapped(nn.Module):
    """Its backbone takes a keyword, and gives a dict."""

    class Backbone(nn.Module):
        def __init__(self, mixing):
            super().__init__()
            self.inner, self.mixing = backbone(frozen=True), mixing

        def forward(self, x, gain):
            return {"features": self.inner(gain * (x - self.mixing * x.mean(0)))}

    def __init__(self, mixing=0, first=nn.Identity):
        super().__init__()
        self.first, self.backbone = first(6, 6), self.Backbone(mixing)
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(16, 2))

    def forward(self, x):
        return self.head(self.backbone(self.first(x), gain=2.0)["features"])


@pytest.mark.parametrize(
    ("factory", "is_cached"),
    [
        (with_frozen_backbone, True),
        (lambda: nn.Sequential(*backbone(frozen=True), nn.Linear(16, 2)), True),
        (Wrapped, True),
        (lambda: Wrapped(mixing=1), False),
        (lambda: Wrapped(first=nn.Linear), False),
    ],
)
def test_a_frozen_backbone_is_in_evaluation_mode_and_sees_a_row_once(factory, is_cached):
    reference, seen = copy.deepcopy(module := factory()).eval(), []
    [norm] = [each for each in module.modules() if isinstance(each, nn.BatchNorm1d)]
    norm.register_forward_hook(lambda _, given, found: seen.append(len(found)))
    model, random = FlatModule(module, (6,)), np.random.default_rng(0)
    rows = random.normal(size=(20, 6)).astype(np.float32)
    model.set_training(True)
    batches = [rows[random.choice(20, 16)] for _ in range(10)]
    for batch in (*batches, rows, rows + 1):  # the last as if augmented
        torch.testing.assert_close(model.outputs(batch), reference(torch.tensor(batch)))
    model.set_training(False)
    model.outputs(rows)
    # One row is run again, alone, to see that rows do not affect each other.
    assert (sum(seen) == 41) if is_cached else (sum(seen) >= 200)
    assert not len(model.statistics())


@pytest.fixture(scope="module")
def result():
    return peer.fit(sites(), target="y", factory=with_frozen_backbone, rounds=4)


def test_a_result_holds_frozen_weights_once(result, tmp_path):
    def without_weights():
        return nn.Sequential(body().requires_grad_(False), *tuned()[1:])

    def predicts(path, factory):
        found = peer.load(path, factory=factory).predict(sites()[0]).columns()["p(p)"]
        np.testing.assert_allclose(found, result.predict(sites()[0]).columns()["p(p)"], atol=1e-6)

    result.save(folder := tmp_path / "result")
    holders = []
    for path in folder.rglob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            holders += [path.name for name in file.keys() if name.endswith("0.1.running_var")]  # noqa: SIM118
    assert holders == ["frozen.safetensors"]
    predicts(folder, without_weights)
    result.save(tmp_path / "one.safetensors")
    predicts(tmp_path / "one.safetensors", without_weights)

    (folder / "frozen.safetensors").unlink()
    predicts(folder, with_frozen_backbone)
    with pytest.raises(peer.BaygoError, match=r"frozen 0\.0\.weight is not the one"):
        predicts(folder, without_weights)
    assert json.loads((folder / "result.json").read_text())["complete"]


def test_format_1_had_the_moments_of_frozen_parts_among_the_statistics(result):
    parcel = result.saved.posterior.pack()
    arrays = {name: each for name, each in parcel.arrays.items() if "running" not in name}
    arrays["statistics"] = np.append(np.repeat([0.5, 2.0], 32), arrays["statistics"])
    old = unpack_posterior(Parcel(parcel.facts, arrays)).with_factory(with_frozen_backbone)
    moments = {"0.1.running_mean": np.full(32, 0.5, "f"), "0.1.running_var": np.full(32, 2, "f")}
    now = replace(result.saved.posterior, constants={**result.saved.posterior.constants, **moments})
    rows = result.outcome.plan.sites["a1"].rows
    for posterior in (old, old.without_frozen()):
        found = posterior.predict(rows).probabilities
        np.testing.assert_array_equal(found, now.predict(rows).probabilities)
    assert not np.allclose(found, result.saved.posterior.predict(rows).probabilities)
