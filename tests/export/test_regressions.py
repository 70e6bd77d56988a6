"""ONNX Runtime, on a table's own columns, gives what `predict` gives."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import peer
from tests.export.runtime import assert_predicts_alike, run


def visits(count, seed, apart=0.0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "clinic": random.choice(["east", "north", "south", "west"], count),
            "age": random.uniform(20, 80, count),
            "dose": random.gamma(4, 0.5, count),
            "stamp": 1.7e9 + random.uniform(0, 1e4, count),
            "ward": random.choice(["Acute", "day care", "ICU"], count),
            "smokes": random.choice(["Y", "N"], count),
            "stage": random.integers(1, 4, count),
            "days": random.uniform(1, 5, count),
        }
    )
    risk = (table.age - 50) / 30 + 0.4 * (table.ward == "ICU") - 0.2 * table.dose
    risk += apart * table.clinic.map({"east": -1, "north": 0, "south": 1, "west": 0.5})
    return table.assign(
        level=risk + random.normal(size=count),
        ill=np.where(risk + random.logistic(size=count) > 0, "ill", "well"),
        grade=pd.cut(risk + random.logistic(size=count), [-99, -1, 1, 99], labels=[*"abc"]),
        calls=random.poisson(table.days * np.exp(risk)),
        cost=random.gamma(3, np.exp(risk)),
        time=random.exponential(np.exp(-risk)),
        died=random.integers(0, 2, count),
    )


def exported(tmp_path, table, **options):
    result = peer.fit(table, site="clinic", **options)
    result.export(path := tmp_path / "model.onnx")
    return result, path


def awkward_rows():
    """With gaps, other spellings, an unknown level, and values beyond a spline's knots."""
    table = visits(1000, 1).astype({"ward": object, "smokes": object})
    table.loc[:4, "ward"] = ["icu", "ACUTE", None, "day care", "garden"]
    table.loc[5:9, "smokes"] = ["yes", "false", "n", None, "1"]
    table.loc[10:13, "age"] = [np.nan, 5, 110, 50]
    table.loc[14, "dose"] = np.nan
    return table


PLAIN = {"features": ["age", "dose", "stamp", "ward", "smokes"]}
FUNCTIONS = (
    "log(dose) + log2(age) + log10(days) + log1p(dose * days) + exp(-dose) + sqrt(age) "
    "+ abs(age - 50) + floor(dose) + ceiling(days) + round(age / 7) + sin(age) + cos(age) "
    "+ pmin(age, 40) + pmax(dose, 2) + I(dose^2) + I((age - 50) %% 7) + I(smokes * days)"
)
COMPARISONS = (
    "I(age >= 50 & dose < 2) + I(age <= 30 | !(dose > 1)) + I(ward in ['icu', 'acute']) "
    "+ I(smokes != 'yes') + I(stage == 2) + ifelse(is.na(dose), 0, dose) + C(floor(days))"
)
MODELS = {
    "linear": {"target": "level", **PLAIN},
    "logistic": {"target": "ill", **PLAIN},
    "classes": {"target": "grade", **PLAIN},
    "event": {"target": "grade", "event": "b", **PLAIN},
    "gamma": {"target": "cost", "model": "gamma", **PLAIN},
    "offset": {"formula": "calls ~ age + ward + offset(log(days))", "model": "poisson"},
    "cox": {"formula": "Surv(time, died) ~ age + ward", "model": "cox"},
    "interactions": {"formula": "level ~ age * C(ward, ref='ICU') * smokes + C(stage):dose"},
    "splines": {"formula": "level ~ ns(age, 4) * smokes + ns(log(dose), knots=[-1, 0.5, 1, 2])"},
    "functions": {"formula": f"level ~ {FUNCTIONS}"},
    "comparisons": {"formula": f"level ~ {COMPARISONS}"},
    "point": {"target": "ill", "algorithm": "diffusion", "rounds": 20, **PLAIN},
}


@pytest.mark.parametrize("name", MODELS)
def test_the_file_predicts_as_baygo_does(name, tmp_path):
    result, path = exported(tmp_path, visits(600, 0), **MODELS[name])
    found = assert_predicts_alike(result, path, awkward_rows(), 1e-7)
    blank = found["class"] == "" if "class" in found else np.isnan(found["mean"])
    assert blank[10] and not blank[15:].any()
    assert all(len(each) == 0 for each in run(path, awkward_rows()[:0]).values())


def test_its_means_are_those_of_statsmodels(tmp_path):
    formula, new = "level ~ age * ward + smokes + I(dose > 2)", visits(100, 1)
    _, path = exported(tmp_path, table := visits(600, 0), formula=formula)
    expected = smf.ols(formula, table).fit().predict(new)
    np.testing.assert_allclose(run(path, new)["mean"], expected, atol=1e-5)


def test_an_unsure_logistic_prediction_is_averaged_over_the_coefficients(tmp_path):
    result, path = exported(tmp_path, visits(40, 0), target="ill", features=["age", "dose"])
    far = visits(200, 1).assign(dose=np.linspace(-20, 20, 200))
    expected = result.saved.posterior.predict(peer.data.rows.Rows({**far[["age", "dose"]]}))
    np.testing.assert_allclose(run(path, far)["probabilities"], expected.probabilities, atol=1e-6)


def test_marks_of_missing_values_and_the_level_unknown(tmp_path):
    table = visits(600, 0).astype({"ward": object})
    table.loc[:50, "ward"], table.loc[51:70, "age"] = None, -999
    options = {"unknown": "ward", "missing": "age=-999"}
    result, path = exported(tmp_path, table, formula="level ~ age + ward", **options)
    found = assert_predicts_alike(result, path, table)
    assert np.isnan(found["mean"]).nonzero()[0].tolist() == list(range(51, 71))
    levels = json.loads({p.key: p.value for p in onnx.load(path).metadata_props}["levels"])
    assert levels == {"ward": ["Acute", "day care", "ICU", "unknown"]}


@pytest.mark.parametrize("target", ["level", "ill"])
def test_the_site_column_chooses_the_intercept(target, tmp_path):
    options = {"target": target, "features": ["age", "ward"], "site_effects": "random"}
    result, path = exported(tmp_path, visits(600, 0, apart=1), **options)
    new = visits(300, 1).replace({"clinic": {"west": "elsewhere"}})
    anywhere = assert_predicts_alike(result, path, new, 1e-7)
    result.at("east").export(path)
    east = assert_predicts_alike(result.at("east"), path, new.drop(columns="clinic"), 1e-7)
    numbers = list(east)[1]
    same = np.isclose(east[numbers], anywhere[numbers], 1e-7).reshape(len(new), -1).all(axis=1)
    assert (same == (new.clinic == "east")).all()


@pytest.mark.parametrize(
    ("options", "name", "cause"),
    [
        ({"model": "describe"}, "m.onnx", "only a regression or a neural model"),
        ({"formula": "level ~ age"}, "m.safetensors", "no state_dict"),
        ({"formula": "level ~ age"}, "m.pt", r"name the file \*.onnx"),
        ({"formula": "level ~ 1"}, "m.onnx", "no features"),
        ({"formula": "level ~ age + I(ward == smokes)"}, "m.onnx", "column of its own"),
        ({"formula": "level ~ age"}, "absent/m.onnx", "cannot write"),
    ],
)
def test_what_cannot_be_exported_says_why(options, name, cause, tmp_path):
    result = peer.fit(
        visits(200, 0)[["clinic", "age", "ward", "smokes", "level"]], site="clinic", **options
    )
    with pytest.raises(peer.BaygoError, match=cause):
        result.export(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_the_command_needs_no_torch_and_replaces_nothing_unasked(tmp_path):
    result = peer.fit(visits(200, 0), site="clinic", formula="ill ~ age + ward")
    result.save(tmp_path / "result")
    program = "import sys; sys.modules['torch'] = None; from peer.cli.main import main; main()"
    command = [sys.executable, "-c", program, "export", tmp_path / "result", tmp_path / "m.onnx"]
    first, second = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert "It takes age, ward, and gives class, probabilities." in first.stderr
    assert_predicts_alike(result, tmp_path / "m.onnx", visits(100, 1))
    assert second.returncode == 1 and "--force" in second.stderr
    result.save(saved := tmp_path / "posterior.safetensors")
    with pytest.raises(peer.BaygoError, match="is a saved posterior"):
        result.export(saved)
