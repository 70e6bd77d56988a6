"""The example in the docs: a pretrained language model with LoRA."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_state

TOPICS = {"food": ("soup", "bread", "cheese", "pasta"), "weather": ("rain", "snow", "wind", "fog")}


def test_the_example_in_the_docs_trains_and_sends_the_adapters_alone(command, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "jobs.md").read_text()
    code, commands = re.findall(r"```(?:python|sh)\n(.*?)```", page, re.DOTALL)[2:4]
    assert len(code.splitlines()) < 30
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(re.search('NAME = "(.*)"', code)[1], "model.safetensors")
    except OSError as error:
        pytest.skip(f"the pretrained model cannot be fetched: {error}")
    Path("topics.py").write_text(code)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, some in {"north": slice(2), "south": slice(1, 3), "held-out": slice(3, 4)}.items():
        rows = [f"{word},{topic}\n" for topic, words in TOPICS.items() for word in words[some]]
        Path(f"{name}.csv").write_text("text,label\n" + "".join(rows))
    learn, export = (shlex.split(line)[1:] for line in commands.splitlines())
    command(*learn, "--batch", "4", "--local-steps", "2", "--rounds", "3")
    result = json.loads(Path("topics/result.json").read_text())
    assert result["complete"] and all(each["test"]["accuracy"] == 1 for each in result["agents"])
    adapters, classifier = 6 * 2 * 2 * 8 * 384, 2 * 385
    posterior = Path("topics/posteriors/north.safetensors")
    assert len(load_file(posterior)["posterior.mean"]) == adapters + classifier
    assert posterior.stat().st_size < Path("topics/frozen.safetensors").stat().st_size / 40

    command(*export)
    module = sys.modules.pop("topics").network((), 2)
    module.load_state_dict(weights := load_state("topics.safetensors"), strict=True)
    assert all(each.any() for name, each in weights.items() if "lora_B" in name)
