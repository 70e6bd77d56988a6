"""What a release stored opens whole: from kept samples, and as that release writes it today."""

import asyncio
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import peer
from tests.stored import samples
from tests.stored.samples import FILES, NETWORKS, RUNS, agreed, answers, baygo, start

HERE = Path(__file__).parent
# The last commit that wrote each format.
RELEASES = {1: "57b81a4"}
REFERENCES = {
    "linear": lambda rows: smf.ols("level ~ dose + ward", rows).fit(),
    "logistic": lambda rows: smf.logit("ill ~ dose + ward", rows).fit(disp=False),
    "poisson": lambda rows: smf.poisson("visits ~ dose + ward", rows).fit(disp=False),
}
ARCHIVES = sorted(path.name for path in HERE.glob("format-*.tar.gz"))


@pytest.fixture(params=ARCHIVES)
def expected(request, tmp_path, monkeypatch):
    with tarfile.open(HERE / request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_same(found, expected, tolerance=1e-6):
    for part, entries in expected.items():
        assert list(found[part])[: len(entries)] == list(entries)
        for name, values in entries.items():
            close = values if name == "class" else pytest.approx(values, tolerance, nan_ok=True)
            assert found[part][name] == close, name


def assert_pooled(result, model, tables):
    reference = REFERENCES[model](pd.concat(tables))
    for name, estimate in result.estimates.items():
        term = {"intercept": "Intercept"}.get(name, name.replace("=", "[T.") + "]" * ("=" in name))
        assert abs(estimate.mean - reference.params[term]) < 0.01 * reference.bse[term]
        assert np.isclose(estimate.scale, reference.bse[term], rtol=0.005)
    assert len(result.estimates) == len(reference.params)


def check_result(name, expected):
    assert_same(answers(peer.load(f"runs/{name}", "north")), expected[f"runs/{name}"], 1e-5)


async def check_network(model, expected):
    samples.on_free_ports(network := f"networks/{model}")
    async with AsyncExitStack() as stack:
        # Alone, it can have the other sites' records from its checkpoint only.
        agents = await start(stack, network, ["north"])
        assert_same(answers(await agreed(agents, 60)), expected[network], 5e-3)

        agents |= await start(stack, network, ["east", "south"])
        again = await asyncio.to_thread(baygo, "add-rows", network, "later.csv", "--id", "north")
        assert "stored 0 rows" in again
        await agents["north"].add_rows(more := samples.visits(15, 20))
        with pytest.raises(peer.BaygoError, match="withdrawn"):
            await agents["south"].add_rows(more)
        kept = map(pd.read_csv, ("east.csv", "north.csv", "later.csv"))
        assert_pooled(await agreed(agents, 115), model, [*kept, more])


async def check_follower():
    samples.on_free_ports(network := "networks/follower")
    more = samples.visits(15, 20)
    more.to_csv(f"{network}/north.csv", mode="a", header=False, index=False)
    async with AsyncExitStack() as stack:
        result = await agreed(await start(stack, network), 155)
    assert_pooled(result, "linear", [*map(pd.read_csv, (*FILES, "later.csv")), more])


def check_resumed(name, expected):
    before = json.loads(Path("runs", name, "result.json").read_text())
    shutil.rmtree(f"runs/{name}/posteriors")
    command = [sys.executable, "-m", "peer", "run", *FILES, *RUNS[name], "--out", f"runs/{name}"]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    assert done.returncode == 0 and "passes over" not in done.stderr, done.stderr
    for then, now in zip(before["agents"], json.loads(done.stdout)["agents"], strict=True):
        assert now["rows"] == then["rows"] and now["rounds"] >= then["rounds"]
        assert set(now["missing"]) <= set(then["missing"])
    # A network that ran out of rounds before it had heard every site goes on to learn the rest.
    if name != "neural" or not any(agent["missing"] for agent in before["agents"]):
        assert_same(answers(peer.load(f"runs/{name}", "north")), expected[f"runs/{name}"], 5e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_result_answers_as_it_did(name, expected):
    check_result(name, expected)


def test_a_linear_result_holds_enough_to_tell_unfamiliar_rows(expected):
    rows = pd.concat(map(pd.read_csv, FILES))
    new = rows.assign(dose=3 * rows.dose)
    today = peer.fit(rows, "level", features=["dose", "ward"]).predict(new).prediction.novelty
    assert today.min() < 1 < today.max()
    np.testing.assert_allclose(peer.load("runs/linear").predict(new).prediction.novelty, today)


@pytest.mark.parametrize("model", NETWORKS)
async def test_agents_resume_with_their_records_added_rows_and_withdrawals(model, expected):
    await check_network(model, expected)


async def test_a_follower_reads_on_and_counts_each_row_once(expected):
    await check_follower()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_from_its_checkpoints(name, expected):
    check_resumed(name, expected)


@pytest.mark.skipif("BAYGO_TEST_RELEASES" not in os.environ, reason="set BAYGO_TEST_RELEASES=1")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("commit", RELEASES.values())
def test_what_the_release_itself_writes_opens(commit, tmp_path, monkeypatch):
    source = subprocess.run(["git", "archive", commit, "peer"], cwd=HERE.parents[1], stdout=-1)
    if source.returncode:
        pytest.skip(f"this checkout's history lacks {commit}")
    with tarfile.open(fileobj=io.BytesIO(source.stdout)) as archive:
        archive.extractall(tmp_path / "release", filter="data")
    subprocess.run(
        [sys.executable, samples.__file__, tmp_path / "stored"],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "release")},
        check=True,
    )
    monkeypatch.chdir(tmp_path / "stored")
    expected = json.loads(Path("expected.json").read_text())
    for name in RUNS:
        check_result(name, expected)
    for model in NETWORKS:
        asyncio.run(check_network(model, expected))
    asyncio.run(check_follower())
    check_resumed("neural", expected)
