"""The talk's experiments at their smallest, with made-up files in place of the public data."""

import json
import struct

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from peer.cli.reproduce import command
from peer.errors import BaygoError
from peer.experiments import registry
from peer.experiments.bench import Bench
from peer.experiments.findings import Chart, Claim, Findings, Series


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("BAYGO_DATA_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("weather", "omniglot", "mnist"):
        (tmp_path / name).mkdir()
    return tmp_path


def verdicts(name):
    return [claim["holds"] for claim in registry.reproduce(name, Bench("tiny")).as_json()["claims"]]


@pytest.mark.parametrize("name", ["diffusion", "subspace"])
def test_theory_holds_in_the_small(name):
    assert all(verdicts(name))


def test_smoothness_trades_variance_for_bias():
    """On six agents the closed form itself has the largest eta best, so a moderate one loses."""
    findings = registry.reproduce("smoothness", Bench("tiny"))
    moderate, largest = findings.curves()["smoothness"]["closed form"]["y"]
    assert largest < moderate
    assert [claim.holds for claim in findings.claims] == [True, True, True, False]


def test_a_small_array_matches_the_centralised_one_and_gains_by_learning():
    """Windows of five antennas taper so much that their optimum is 4.3 dB below the exact one."""
    centralised, tapered, exact, gains = verdicts("beamforming")
    assert centralised and tapered and gains and not exact


def test_stations_with_the_same_weather_gain_from_each_other(data):
    random, names = np.random.default_rng(0), list("ABCDEF")
    columns = ["MinTemp", "MaxTemp", "Rainfall", "Humidity9am", "Humidity3pm", "WindSpeed3pm"]
    days = pd.DataFrame(random.normal(size=(2400, 6)), columns=columns)
    days["RainTomorrow"] = np.where(days.Humidity3pm + random.normal(0, 0.3, 2400) > 0, "Yes", "No")
    days["Location"], days["Date"] = names * 400, np.repeat(["2016-05-01", "2018-05-01"], 1200)
    days.to_csv(data / "weather" / "weatherAUS.csv.gz", index=False)
    places = pd.DataFrame({"name": names, "lat": range(6), "lon": 140})
    places.to_csv(data / "weather" / "stations.csv", index=False)
    assert all(verdicts("weather"))


def drawings(random, labels):
    shapes = random.integers(0, 200, (labels.max() + 1, 7, 7)).repeat(4, 1).repeat(4, 2)
    return (shapes[labels] + random.integers(0, 50, (len(labels), 28, 28))).astype(np.uint8)


def test_few_shot_learning_tells_new_shapes_apart(data):
    characters = np.repeat(np.arange(30), 16)
    images, alphabets = drawings(np.random.default_rng(0), characters), characters // 6
    arrays = {"alphabet": alphabets, "character": characters, "is_evaluation": alphabets == 4}
    np.savez(data / "omniglot" / "omniglot28.npz", images=images, **arrays)
    curves = registry.reproduce("few-shot", Bench("tiny")).curves()
    assert min(curves["few-shot-omniglot"]["Dif-MAML"]["y"]) > 50
    errors = curves["few-shot-sine"]["Dif-MAML"]["y"]
    assert errors[-1] < errors[0]


def test_agents_with_one_patch_each_end_right_and_follow_changes(data):
    random = np.random.default_rng(0)
    images = drawings(random, labels := np.arange(1100) % 10)
    images[random.random(1100) < 0.3] = 0
    for part, rows in (("train", slice(900)), ("t10k", slice(900, None))):
        for kind, array in (("images", images[rows]), ("labels", labels[rows].astype(np.uint8))):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            path = data / "mnist" / f"{part}-{kind}-idx{array.ndim}-ubyte"
            path.write_bytes(header + array.tobytes())
    assert all(verdicts("partial-mnist"))


def test_a_missing_data_set_is_named(monkeypatch):
    monkeypatch.delenv("BAYGO_DATA_DIR", raising=False)
    with pytest.raises(BaygoError, match=r"weather/stations\.csv.*BAYGO_DATA_DIR is not set"):
        verdicts("weather")


def test_the_command_prints_claims_and_draws_figures(tmp_path, monkeypatch):
    chart = Chart("curve", "A title", "x", "y", [Series("one", [1, 2], [3, 4])])
    findings = Findings([Claim("c", "s", "o", np.False_)], [chart])
    monkeypatch.setattr(registry, "reproduce", lambda name, bench: findings)
    printed = CliRunner().invoke(command, ["diffusion", "--json", "--out", str(tmp_path)]).stdout
    assert json.loads(printed)["claims"] == [
        {"claim": "c", "source": "s", "ours": "o", "holds": False, "doubt": None}
    ]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
