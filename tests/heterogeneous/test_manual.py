"""The manual's commands, over real gRPC, give what the simulator gives."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from peer.cli.main import baygo
from peer.errors import BaygoError
from peer.study.results import load_posterior
from tests.heterogeneous import cases

MANUAL = (Path(__file__).parents[2] / "docs" / "heterogeneous.md").read_text()
COMMANDS = [shlex.split(line) for line in re.findall(r"^baygo (.*)$", MANUAL, re.MULTILINE)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    tables = {
        "plants": pd.concat([each.assign(plant=name) for name, each in cases.plants().items()]),
        "places": pd.DataFrame({"site": cases.PLANTS, "lat": [9, 5, 1, 5], "lon": [5, 9, 5, 1]}),
        "curves": cases.lines(random, labs=2),
        "examples": pd.DataFrame({"x": [-1, 0.5, 1, 2], "y": [-2, 1, 2, 4]}),
        "new": pd.DataFrame({"x": [-1, 1]}),
        "live": cases.machines(0, random, [1] * 30),
        **cases.sensors(random),
    }
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    Path("basis.csv").write_text(re.search(r"```csv\n(site,constant.*?)```", MANUAL, re.DOTALL)[1])


def inline(*arguments):
    return (
        CliRunner().invoke(baygo, arguments, catch_exceptions=False, standalone_mode=False).stdout
    )


@pytest.mark.parametrize("algorithm", ["diffusion", "multitask", "subspace", "dif-maml", "social"])
def test_the_simulator_equals_grpc(algorithm):
    (options,) = [words[1:] for words in COMMANDS if algorithm in words and words[0] == "run"]
    options += ["--rounds", "30", "--json"]
    command = [sys.executable, "-m", "peer", "run", *options, "--out", "real"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    real, simulated = (
        json.loads(done.stdout),
        json.loads(inline("simulate", *options, "--out", "sim")),
    )
    assert real["complete"] and simulated["complete"]
    for agent in real["agents"]:
        one, other = (
            load_posterior(Path(at), agent["id"]).posterior.pack() for at in ("real", "sim")
        )
        assert one.facts == other.facts
        for name, array in one.arrays.items():
            np.testing.assert_allclose(array, other.arrays[name], rtol=1e-9, err_msg=name)


def test_a_launch_model_is_adapted_and_then_predicts():
    run, adapt, predict = [
        words for words in COMMANDS if {"launch", "task.safetensors"} & set(words)
    ]
    inline("simulate", *run[1:], "--rounds", "60", "--tasks", "2", "--step", "0.01")
    assert "4 examples" in inline(*adapt, "--steps", "20")
    means = [float(line.split(",")[1]) for line in inline(*predict).splitlines()[1:]]
    assert means == pytest.approx([-2, 2], abs=0.4)
    with pytest.raises(BaygoError, match="exists already"):
        inline(*adapt)
    with pytest.raises(BaygoError, match="holds no launch model"):
        inline("adapt", "task.safetensors", "examples.csv")
