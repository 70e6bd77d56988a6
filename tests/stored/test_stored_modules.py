"""Format 1 knew no pretrained modules, and its checkpoints of one resume as they began."""

import json
import sys
import tarfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

import peer
from peer.cli.main import baygo
from peer.cli.options import settings_from
from peer.protocol.settings import NodeSettings
from peer.runtime.checkpoints import Checkpoints
from peer.runtime.staging import stage
from peer.study.files import read_settings
from peer.study.floor import ONE_OWNER
from peer.study.participant import Participant
from peer.study.plan import plan_agent, plan_network
from peer.study.results import SavedPosterior, claim_folders
from tests.stored.modules import NETWORKS, RUNS
from tests.stored.samples import FILES, agreed, answers, on_free_ports, start, visits
from tests.stored.test_stored import assert_same


@pytest.fixture
def expected(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("modules-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield json.loads(Path("expected.json").read_text())
    sys.modules.pop("tuned", None)


def restored(plan, folder):
    """What north serves before it has taken a step."""
    participant = Participant(plan, plan.network.rosters()["north"], NodeSettings())
    checkpoints = Checkpoints(Path(folder, "state/north"), "north", participant.specification())
    assert checkpoints.restore(participant.restore)
    checkpoints.close()
    posterior = participant.learner.rule.posterior()
    return answers(peer.Result(SavedPosterior.of(posterior, plan.study.schema, ())))


def has_last_layer(result):
    return result.predict(visits(4, 0)).prediction.novelty is not None


@pytest.mark.parametrize("name", RUNS)
async def test_a_run_resumes_with_the_same_command(name, expected, tmp_path):
    out = f"runs/{name}"
    code = None if name == "mlp" else RUNS[name][RUNS[name].index("--model") + 1]
    assert_same(answers(peer.load(out, "north", factory=code)), expected[out], 1e-5)

    # What `run` does, with its agents in this process.
    command = baygo.get_command(None, "run")
    options = command.make_context("run", [*FILES, *RUNS[name], "--out", out]).params
    del options["as_json"]
    claim_folders(plan := plan_network(settings_from(options.pop("data"), options)), True)
    (folder := tmp_path / "staged").mkdir()
    staged = stage(plan, folder)
    if name != "half-way":  # whose agents trained on after the result was taken
        own = plan_agent(staged.settings, "north", floor=ONE_OWNER)
        assert_same(restored(own, out), expected[out], 1e-5)
    async with AsyncExitStack() as stack:
        agents = await start(stack, folder)
        await agreed(agents, 120)
        result = await agents["north"].result()
    assert has_last_layer(result) == (name == "half-way")
    if name != "half-way":
        assert_same(answers(result), expected[out], 1e-5)


@pytest.mark.parametrize("name", NETWORKS)
async def test_agents_serve_the_stored_model_until_they_have_trained_another(name, expected):
    on_free_ports(network := f"networks/{name}")

    def served():
        plan = plan_agent(read_settings(network), "north", state=Path(network, "state/north"))
        return restored(plan, network)

    assert_same(served(), expected[network], 1e-5)
    if name == "deep-half-way":
        return  # the run that stopped half-way trains this module on
    async with AsyncExitStack() as stack:
        agents = await start(stack, network)
        await agreed(agents, 120)
        if name == "head":
            assert_same(answers(await agents["north"].result()), expected[network], 1e-5)
            await agents["north"].add_rows(visits(15, 20))
            await agreed(agents, 135)
        result = await agents["north"].result()
    assert has_last_layer(result)
    # The choice outlasts the checkpoints of format 1.
    assert_same(served(), answers(result))


def test_a_new_member_matches_once_the_network_file_says_how_the_others_began(expected):
    def specification(state=None, **keys):
        settings = read_settings("networks/head", keys)
        return plan_agent(settings, "north", state=state).study.specification

    assert specification() != specification(Path("networks/head/state/north"))
    assert specification(pretrained=False) == specification(Path("networks/head/state/north"))
