"""Every output counts the rows and sites, names the modelled class, and owns up to problems."""

import json
from dataclasses import replace
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import peer
from peer.study.reports import Ending, judge


@pytest.fixture
def rows(command):
    random = np.random.default_rng(0)
    x = random.normal(size=300)
    y = np.where(random.logistic(size=300) < 2 * x, "up", "down")
    x[:7] = x[200:] = np.nan
    made = pd.DataFrame({"site": np.repeat(list("abc"), 100), "x": x, "y": y})
    made.to_csv("rows.csv", index=False)
    return made


def test_all_outputs_count_rows_and_sites_and_name_the_class(command, rows):
    options = "rows.csv", "--site", "site", "--target", "y", "--features", "x"
    printed = command("simulate", *options, "--out", "out").stdout
    result = peer.fit(rows, target="y", site="site", features=["x"])
    assert result.estimates["x"].mean > 1  # so they are indeed the odds of "up"
    for text in (printed, unescape(Path("out/report.html").read_text()), repr(result)):
        assert "193 of 300 rows, 2 of 3 sites" in text
        assert 'y = "up", against the reference "down"' in text
    assert 'y = "up"' in repr(peer.load("out"))
    whole = json.loads(command("simulate", *options, "--json").stdout)
    assert (whole["rows_read"], whole["rows_used"]) == (300, 193)
    assert whole["contrast"] == {"modelled": ["up"], "reference": "down"}


def test_a_run_with_a_problem_ends_incomplete_and_says_why(command, rows):
    result = peer.fit(rows[:200], target="y", site="site", features=["x"])
    outcome, agents = result.outcome, dict(result.outcome.agents)
    agents["a"] = replace(agents["a"], report=replace(agents["a"].report, problems=("a lost 9",)))
    outcome = replace(outcome, agents=agents)
    assert judge(outcome.plan, {n: a.report for n, a in agents.items()}) is Ending.STUCK
    assert not outcome.complete and outcome.shortfall() == "a lost 9."
    replace(result, outcome=outcome).save("out")
    assert not peer.load("out").complete
    answer = json.loads(command("predict", "out", "rows.csv", "--json").stdout)
    assert not answer["complete"] and "a lost 9" in answer["notes"]
