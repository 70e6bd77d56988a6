"""The tutorial's own commands, run on four agents, against statsmodels on the pooled rows."""

import json
import re
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner

from peer.cli.main import baygo
from tests.faults.fleet import COMMAND
from tests.ports import on_free_ports

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
_MOST_ASKS = 200


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def follow_the_page():
    """What its commands print."""
    subprocess.run([sys.executable, "-c", *blocks("python")], check=True)
    printed = ""
    with ExitStack() as agents:
        for line in "".join(blocks("sh")).replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line)
            assert program == "baygo"
            if arguments[-1] == "&":
                agent = agents.enter_context(subprocess.Popen([*COMMAND, *arguments[:-1]]))
                agents.callback(agent.terminate)
                continue
            for _ in range(_MOST_ASKS if arguments[0] == "status" else 1):
                if not (
                    done := CliRunner().invoke(baygo, arguments, catch_exceptions=False)
                ).exit_code:
                    break
                time.sleep(0.5)
            assert done.exit_code == 0, done.output
            printed += done.output
            if arguments[0] == "init":
                on_free_ports("net/network.toml")
    return printed


def test_the_tutorial_goes_from_four_raw_files_to_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = follow_the_page()
    for line in "".join(blocks("text")).splitlines():
        assert " ".join(line.split()) in " ".join(printed.split())
    dialects = {"east": {"sep": ";", "decimal": ","}}
    frame = pd.concat(
        pd.read_csv(f"{site}.csv", **dialects.get(site, {}))
        .rename(columns=str.lower)
        .assign(site=site)
        for site in ("north", "east", "south", "west")
    )
    patients, adjusted = (
        json.loads(Path(n, "result.json").read_text()) for n in ("patients", "adjusted")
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
