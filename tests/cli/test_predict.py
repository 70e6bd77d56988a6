import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from peer import BaygoError
from tests.problems import design, pooled, regression_sites
from tests.regressions import table

FRAME = pooled(regression_sites([20, 20]))


def read(text):
    return pd.read_csv(io.StringIO(text))


@pytest.fixture
def learned(command):
    FRAME.to_csv("table.csv", index=False)
    command("simulate", "table.csv", "--target", "y", "--agents", 3, "--out", "out")


def test_intervals_are_those_of_least_squares_in_the_rows_order(command, learned):
    new = FRAME[["x1", "x0"]][::-1].rename(columns=str.upper).assign(note="other")
    new.iloc[[0, 7, -1], 0] = np.nan
    new.to_csv("new.csv", index=False)
    expected = sm.OLS(FRAME.y, design(FRAME)).fit().get_prediction(design(FRAME)[::-1])
    expected = expected.summary_frame(alpha=0.2)[["mean", "obs_ci_lower", "obs_ci_upper"]]
    expected.iloc[[0, 7, -1]] = np.nan
    for result in ("out", "out/result.json", "out/posteriors/a2.safetensors"):
        done = command("predict", result, "new.csv", "--level", 0.8)
        found = read(done.stdout)
        assert found.row.tolist() == list(range(1, 41))
        np.testing.assert_allclose(found[["mean", "lower", "upper"]], expected, rtol=1e-6)
        assert done.stderr == "No prediction for 3 rows (1, 8, 40): a value is missing.\n"
    entries = json.loads(command("predict", "out", "new.csv", "--json").stdout)["predictions"]
    assert entries[0]["mean"] is None
    assert entries[1]["mean"] == pytest.approx(found["mean"][1])


def test_an_empty_cell_in_a_table_of_one_column_is_a_row(command):
    FRAME.to_csv("table.csv", index=False)
    command("simulate", "table.csv", "--target", "y", "--features", "x0", "--out", "out")
    Path("new.csv").write_text('x0\n1\n""\n2\n\n3\n')
    found = read(command("predict", "out", "new.csv").stdout)
    assert found["mean"].isna().tolist() == [False, True, False, True, False]


def test_classes_unknown_levels_and_formulas(command):
    frame = table("multinomial", 200, 1, 0.3)
    frame["y"] = frame.y.map({"c0": "=1+1", "c1": "@cmd", "c2": "-x", "c3": "plain"})
    frame.to_csv("table.csv", index=False)
    command("simulate", "table.csv", "--target", "y", "--out", "out")
    frame.loc[3, "kind"] = "unheard of"
    frame.to_csv("new.csv", index=False)
    done = command("predict", "out", "new.csv")
    found = read(done.stdout)
    assert set(found["class"].dropna()) <= {"'=1+1", "'@cmd", "'-x", "plain"}
    assert found["class"].nunique() > 1
    assert found["class"].isna().tolist() == [at == 3 for at in range(200)]
    np.testing.assert_allclose(found.drop(3).filter(like="p(").sum(axis=1), 1)
    assert "'kind' is 'unheard of'" in done.stderr


def test_it_says_whose_data_is_lacking(command):
    FRAME.to_csv("table.csv", index=False)
    options = "--agents", 6, "--graph", "line", "--rounds", 1, "--out", "out"
    command("simulate", "table.csv", "--target", "y", *options)
    assert (
        "lacks the data of a3, a4, a5, a6"
        in command("predict", "out", "table.csv", "--id", "a1").stderr
    )


def test_an_algorithm_without_uncertainty_leaves_the_intervals_blank(command):
    FRAME.to_csv("table.csv", index=False)
    options = "--agents=3", "--graph=line", "--algorithm=diffusion", "--rounds", 5, "--out", "out"
    command("simulate", "table.csv", "--target", "y", *options)
    done = command("predict", "out", "table.csv")
    assert read(done.stdout).isna().all().tolist() == [False, False] + [True] * 5
    assert "--id chooses another" in done.stderr


def test_refusals_name_their_cause_and_overwrite_nothing(command, learned):
    Path("lacking.csv").write_text("x0\n1\n")
    Path("word.csv").write_text("x0,x1\n1,2\n3,many\n")
    Path("other.json").write_text("[1]")
    Path("out/posteriors/a3.safetensors").write_bytes(b"damaged")
    before = Path("table.csv").read_bytes()
    for arguments, cause in [
        ("out lacking.csv", "x1"),
        ("out word.csv", "row 2, column 'x1': 'many'"),
        ("out table.csv --id nobody", "has no agent nobody"),
        ("out table.csv --id a3", "damaged"),
        ("out table.csv --model my:net", "takes no --model"),
        ("out table.csv --level nan", "between 0 and 1"),
        ("nowhere table.csv", "cannot read nowhere"),
        ("other.json table.csv", "not a result"),
        ("table.csv out", "not a saved posterior"),
        ("out table.csv --out word.csv", "exists already"),
        ("out table.csv --out table.csv --force", "would replace"),
    ]:
        with pytest.raises(BaygoError, match=cause):
            command("predict", *arguments.split())
    assert Path("table.csv").read_bytes() == before
    command("predict", "out", "table.csv", "--id", "a1", "--out", "word.csv", "--force")
    assert len(pd.read_csv("word.csv")) == 40
