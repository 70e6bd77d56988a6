"""The guides' own commands, run on real agents, against statsmodels on the pooled rows."""

import json
import re
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner

from peer.cli.main import baygo
from tests.faults.fleet import COMMAND
from tests.ports import on_free_ports

DOCS = Path(__file__).parents[1] / "docs"
_MOST_ASKS = 200


def blocks(page, language):
    pattern = rf"^```{language}\n(.*?)^```"
    return "".join(re.findall(pattern, (DOCS / page).read_text(), re.DOTALL | re.MULTILINE))


def run(*arguments):
    """`status` is asked until the network is healthy, as the guides say."""
    for _ in range(_MOST_ASKS if arguments[0] == "status" else 1):
        if not (done := CliRunner().invoke(baygo, arguments, catch_exceptions=False)).exit_code:
            break
        time.sleep(0.5)
    assert done.exit_code == 0, done.output
    return done.stdout


@contextmanager
def following(page):
    """Runs the page's commands, checks the lines that it quotes, and leaves its agents up."""
    subprocess.run([sys.executable, "-c", blocks(page, "python")], check=True)
    printed = ""
    with ExitStack() as agents:
        for line in blocks(page, "sh").replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line)
            assert program == "baygo"
            if arguments[-1] == "&":
                agent = agents.enter_context(subprocess.Popen([*COMMAND, *arguments[:-1]]))
                agents.callback(agent.terminate)
                continue
            printed += run(*arguments)
            if arguments[0] == "init":
                on_free_ports(f"{arguments[1]}/network.toml")
        for line in blocks(page, "text").splitlines():
            assert " ".join(line.split()) in " ".join(printed.split())
        yield


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_first_run_predicts_as_least_squares_and_marks_the_far_row():
    with following("first-run.md"):
        found = pd.read_csv(StringIO(run("predict", "result", "new.csv")))
    pooled = smf.ols("power ~ flow + pressure", pd.read_csv("pumps.csv")).fit()
    assert list(found["mean"]) == pytest.approx(list(pooled.predict(pd.read_csv("new.csv"))))
    assert list(found.unfamiliar) == [0, 1]


def test_a_fleet_learns_from_its_logs_and_from_rows_that_are_sent():
    with following("fleet.md"):
        run("status", "plant")
        found = pd.read_csv(StringIO(run("predict", "plant", "later.csv", "--id", "port")))
    logs = [pd.read_csv(f"{name}.csv") for name in ("hill", "town", "port", "later")]
    pooled = smf.ols("power ~ flow + pressure", pd.concat(logs)).fit()
    assert list(found["mean"]) == pytest.approx(list(pooled.predict(logs[-1])))


def test_the_tutorial_goes_from_four_raw_files_to_a_report():
    with following("tutorial.md"):
        patients, adjusted = (
            json.loads(Path(name, "result.json").read_text()) for name in ("patients", "adjusted")
        )
    dialects = {"east": {"sep": ";", "decimal": ","}}
    frame = pd.concat(
        pd.read_csv(f"{site}.csv", **dialects.get(site, {}))
        .rename(columns=str.lower)
        .assign(site=site)
        for site in ("north", "east", "south", "west")
    )
    crp = patients["description"]["overall"]["columns"]["crp"]
    assert (crp["mean"], crp["missing"]) == (
        pytest.approx(frame.crp.mean()),
        frame.crp.isna().sum(),
    )
    used = (
        frame.dropna()
        .assign(
            y=lambda each: (each.readmitted == "yes") * 1, log_crp=lambda each: np.log(each.crp)
        )
        .reset_index()
    )
    # With hundreds of rows a site, random intercepts are all but fixed ones.
    pooled = smf.logit("y ~ treated + age + smoking + log_crp + site", used).fit(disp=False)
    effect, term = adjusted["coefficients"]["treated=yes"], "treated[T.yes]"
    assert effect["mean"] == pytest.approx(pooled.params[term], abs=0.2 * pooled.bse[term])
    assert effect["ratio_lower"] < 0.6 < effect["ratio_upper"] < 1
    assert (adjusted["privacy"], adjusted["rows_used"]) == ("masked", len(used))
    report = Path("adjusted/report.html").read_text()
    for told in ("Masked", "its own intercept", f"{len(used):,} of {len(frame):,} rows", "AUC"):
        assert told in report
