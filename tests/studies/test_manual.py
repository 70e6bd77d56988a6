"""The commands of docs/studies.md, as they are written there."""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pandas as pd
import pytest
import statsmodels.formula.api as smf

import peer
from tests.faults.cluster import until
from tests.ports import on_free_ports
from tests.studies.sites import assert_pooled, patients
from tests.studies.test_life_of_a_study import run

PAGE = (Path(__file__).parents[2] / "docs/studies.md").read_text()
SITES = "north", "south", "east", "west"


def commands_of(block):
    """What the shell would run, which spares starting Python thirty times."""
    script = f'baygo() {{ echo "$(printf "%q " "$@")"; }}\n{block}\nwait'
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=True)
    return [shlex.split(line) for line in done.stdout.splitlines()]


async def test_four_sites_answer_three_questions_and_only_approve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = {name: patients(number, 200) for number, name in enumerate(SITES)}
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    set_up, start, *rest = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    init, hand_out = set_up.split("\n", 1)
    await run(*commands_of(init)[0])
    on_free_ports("hq/network.toml")
    commands_of(hand_out)
    assert [each.name for each in Path("east/credentials").glob("*.key")] == ["agent-east.key"]

    async with AsyncExitStack() as exits:
        for arguments in commands_of(start):
            log = exits.enter_context(Path(f"{arguments[1]}.log").open("w"))  # noqa: SIM115
            agent = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "peer", *arguments, stderr=log, env=os.environ
            )
            exits.push_async_callback(agent.wait)
            exits.callback(agent.terminate)
        await until(lambda: all(logs_hold("offers patients to studies")))
        submissions, *others = map(commands_of, rest)
        for arguments in submissions:
            await run(*arguments)
        await until(lambda: all(logs_hold("the study survival waits for `baygo study approve`")))
        said = [await run(*arguments) for block in others for arguments in block]
    assert "under masks" in said[1] and "The log is intact" in said[-1]

    pooled = pd.concat(tables.values(), ignore_index=True)
    assert_pooled(peer.load("cost"), tables.values())
    risk = smf.logit("died ~ age + sex", pooled).fit(disp=0)
    assert peer.load("deaths").estimates["age"].mean == pytest.approx(risk.params["age"], rel=0.02)
    strata = pooled.index.to_numpy() // 200
    cox = smf.phreg("days ~ age + sex", pooled, status=pooled.died, strata=strata, ties="efron")
    hazard = cox.fit().params[cox.exog_names.index("age")]
    assert peer.load("survival").estimates["age"].mean == pytest.approx(hazard, rel=0.02)
    for study in ("cost", "deaths", "survival"):
        result = json.loads((tmp_path / study / "result.json").read_text())
        assert (result["complete"], result["privacy"], result["rows_used"]) == (True, "masked", 800)
        assert (tmp_path / study / "report.html").exists()


def logs_hold(text):
    return (text in Path(f"{name}.log").read_text() for name in SITES)
