"""A neural model as ONNX, and as a `state_dict` for the user's own module."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import peer
from tests.export.runtime import assert_predicts_alike, run
from tests.export.test_regressions import awkward_rows, visits
from tests.models.neural.test_pretrained import with_frozen_backbone

TABLE = {"site": "clinic", "features": ["age", "dose", "stamp", "ward"], "rounds": 4}


def small_cnn(shape, outputs):
    layers = nn.Conv2d(1, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4 * 3 * 4, outputs))


def stripes(count, seed):
    """Grey images of 8 x 10, whose class is the brighter column."""
    random = np.random.default_rng(seed)
    images, labels = random.integers(0, 200, (count, 8, 10), np.uint8), random.integers(0, 3, count)
    images[np.arange(count), :, 3 * labels] += 55
    return {"image": images, "label": np.array([*"abc"])[labels]}


def metadata(path):
    with safe_open(path, "pt") as file:
        return {key: json.loads(text) for key, text in file.metadata().items() if key != "format"}


@pytest.mark.parametrize(
    "options",
    [
        {"target": "grade"},
        {"target": "level", "algorithm": "baygo-paper"},  # which draws the outputs
        {"target": "ill", "algorithm": "diffusion"},  # which has no uncertainty
    ],
)
def test_onnx_takes_a_tables_own_columns(options, tmp_path):
    result = peer.fit(visits(600, 0), model="mlp", hidden=128, **TABLE, **options)
    result.export(tmp_path / "model.onnx")
    assert_predicts_alike(result, tmp_path / "model.onnx", awkward_rows(), 1e-4)


def test_onnx_takes_images_as_they_are_stored(tmp_path):
    result = peer.fit(
        [stripes(200, 0), stripes(200, 1)], target="label", factory=small_cnn, rounds=4
    )
    result.export(tmp_path / "model.onnx")
    found = assert_predicts_alike(result, tmp_path / "model.onnx", new := stripes(2000, 2))
    assert (found["class"] == new["label"]).mean() > 0.8


def test_onnx_takes_the_pixels_of_a_folders_images(tmp_path):
    made = stripes(90, 0)
    for at, (pixels, label) in enumerate(zip(*made.values(), strict=True)):
        (folder := tmp_path / "site" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{at:02}.png")
    result = peer.fit([tmp_path / "site"], factory=small_cnn, rounds=4)
    result.export(tmp_path / "model.onnx")
    in_order = made["image"][np.argsort(made["label"], kind="stable"), :, :, None]
    found = run(tmp_path / "model.onnx", {"image": in_order})
    assert (found["class"] == result.predict(tmp_path / "site").columns()["class"]).all()
    assert len(set(found["class"])) == 3


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 8), nn.Linear(8, 2)

    def forward(self, tokens, mask):
        return self.head((self.words(tokens) * mask[..., None]).sum(1))


def padded(items):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(each) for each, _ in items], batch_first=True)
    return {"tokens": tokens, "mask": tokens > 0, "label": [label for _, label in items]}


def test_named_inputs_may_have_any_length_once_an_example_has_shown_them(tmp_path):
    def sentences(longest):
        random = np.random.default_rng(longest)
        words = [random.integers(1, 10, random.integers(2, longest)) for _ in range(100)]
        return [(each.tolist(), int(3 in each)) for each in words]

    # With a loss of its own, predictions average over draws of the weights.
    job = peer.Job(module=Bag, collate=padded, loss=nn.CrossEntropyLoss(reduction="none"))
    result = peer.fit({"a": sentences(6)}, factory=job, rounds=4, batch=16)
    with pytest.raises(peer.BaygoError, match="--example"):
        result.export(tmp_path / "model.onnx")
    result.export(tmp_path / "model.onnx", example=sentences(6))
    found = run(tmp_path / "model.onnx", padded(sentences(12)))
    expected = result.saved.posterior.predict(
        result.saved.posterior.open(sentences(12), None).rows()
    )
    np.testing.assert_allclose(found["probabilities"], expected.probabilities, atol=1e-5)


def test_a_state_dict_loads_strictly_and_its_metadata_says_how_to_scale(tmp_path):
    def network():
        module = nn.Sequential(*with_frozen_backbone()[:3], nn.Linear(16, 16), nn.Linear(16, 2))
        module[3].weight = module[1].weight
        return module

    result = peer.fit(
        visits(600, 0), target="level,cost", factory=network, standardise=True, **TABLE
    )
    result.export(path := tmp_path / "weights.safetensors")
    (module := network().eval()).load_state_dict(load_file(path), strict=True)
    facts, new = metadata(path), visits(100, 1)
    terms = pd.get_dummies(new, columns=["ward"], prefix_sep="=")[facts["inputs"]].to_numpy(float)
    outputs = module(torch.tensor((terms - facts["input_centre"]) / facts["input_scale"]).float())
    found = outputs.detach().numpy() * facts["target_scale"] + facts["target_centre"]
    np.testing.assert_allclose(found, result.predict(new).prediction.mean, 1e-4, 1e-4)
    assert facts["target"] == ["level", "cost"]


def test_a_module_that_cannot_be_traced_is_named_as_the_cause(tmp_path):
    class Moody(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    result = peer.fit(visits(200, 0), target="ill", factory=lambda: Moody(6, 2), **TABLE)
    with pytest.raises(peer.BaygoError, match="torch cannot turn this module into ONNX"):
        result.export(tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["linear", "multinomial", "multitask", "neural"])
def test_results_of_format_1_export(name, tmp_path, command):
    with tarfile.open(Path(__file__).parents[1] / "stored/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    command("export", tmp_path / "runs" / name, tmp_path / "model.onnx")
    table = pd.read_csv(tmp_path / "north.csv")
    assert_predicts_alike(peer.load(tmp_path / "runs" / name), tmp_path / "model.onnx", table)
