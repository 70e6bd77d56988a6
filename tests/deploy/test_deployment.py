import json
import re
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from peer.errors import BaygoError
from peer.membership.authority import Authority
from peer.membership.credentials import Credentials, Identity, Role
from peer.membership.member_list import list_in, trusting
from peer.membership.network import Network
from peer.membership.signing import Keyring
from peer.provision.deployment import prepare, safe_name
from peer.provision.folder import add_member, remove_member
from peer.provision.keys import holders, issue_missing
from peer.provision.yaml_text import yaml_file
from peer.sim.simulator import Simulation
from peer.study.files import read_settings
from peer.study.floor import ONE_OWNER
from peer.study.plan import plan_agent, plan_network
from tests.heterogeneous import cases
from tests.problems import with_data

KINDS = ["compose", "systemd", "kubernetes"]


@given(st.lists(st.text(min_size=1, max_size=64) | st.text("axX-1_ ", min_size=1), unique=True))
def test_safe_names_are_distinct_host_names(ids):
    names = [safe_name(each) for each in ids]
    assert len(set(names)) == len(ids)
    assert all(re.fullmatch(r"(?!x-)[a-z]([a-z0-9-]{0,22}[a-z0-9])?", name) for name in names)


@given(st.text(st.characters(exclude_categories=["C", "Zl", "Zp"])))
def test_any_text_stays_text_in_yaml(text):
    assert yaml.safe_load(yaml_file({text: [text]}).content) == {text: [text]}


def test_words_that_other_yaml_readers_convert_are_quoted():
    assert yaml_file({"a": ["y", "1e3"]}).content.endswith("- 'y'\n  - '1e3'\n")


@pytest.mark.parametrize(
    "options",
    [
        {"agents": 3, "split": "paper"},
        {"agents": 3, "algorithm": "baygo-paper"},
        {"agents": 3, "algorithm": "diffusion"},
        {"agents": 3, "algorithm": "multitask", "eta": 1},
        {"agents": 3, "algorithm": "subspace", "subspace": {"a1": [1], "a2": [1], "a3": [1]}},
        {"agents": 3, "algorithm": "dif-maml"},
    ],
)
def test_an_agent_plans_the_same_without_the_table(tmp_path, table, init, deploy, options):
    path = init(data=[str(tmp_path / "table.csv")], target="y", **options)
    whole = plan_network(read_settings(path))
    folder = deploy("compose", path) / "deploy"
    (tmp_path / "table.csv").unlink()
    assert str(tmp_path) not in (folder / "network/network.toml").read_text()
    for agent, site in whole.sites.items():
        own = {"data": str(folder / "rows" / agent / "rows.safetensors")}
        settings = with_data(read_settings(folder / "network"), agent, own["data"])
        plan = plan_agent(settings, agent, floor=ONE_OWNER)
        np.testing.assert_array_equal(plan.sites[agent].rows.target, site.rows.target)
        assert plan.network.members[agent].neighbours == whole.network.members[agent].neighbours
    assert (folder / "rows").stat().st_mode & 0o077 == 0


def test_a_followed_file_is_mounted_for_its_own_agent_alone(tmp_path, table, deploy):
    for start, name in enumerate("ab"):
        table[start::2].to_csv(tmp_path / f"{name} $1.csv", index=False)
    members = 'members.a.data = "a $1.csv"\nmembers.b.data = "b $1.csv"'
    (tmp_path / "n.toml").write_text(f'target = "y"\nfollow = true\n{members}')
    folder = deploy("compose", tmp_path / "n.toml")
    service = yaml.safe_load((folder / "docker-compose.yml").read_text())["services"]["b"]
    [mount] = [each for each in service["volumes"] if isinstance(each, dict)]
    assert mount["source"] == str(tmp_path / "b $$1.csv")
    assert f"--data={mount['target']}" in service["command"]
    assert (
        read_settings(folder / "deploy/network").streams.follow
        and not (folder / "deploy/rows").exists()
    )


def test_a_social_agent_gets_its_own_observations_and_no_others(tmp_path, init, deploy):
    random = np.random.default_rng(0)
    live = cases.machines(0, random, [1] * 20 + [2] * 20)
    live.loc[3, "hum"] = np.nan
    tables = cases.sensors(random)
    for name, each in {**tables, "live": live}.items():
        each.to_csv(tmp_path / f"{name}.csv", index=False)
    options = {"target": "state", "algorithm": "social", "stream": tmp_path / "live.csv"}
    path = init(data=[str(tmp_path / f"{name}.csv") for name in tables], **options)
    folder = deploy("compose", path) / "deploy"
    assert [each.name for each in (folder / "network").iterdir()] == ["network.toml"]

    plans = {}
    for name in tables:
        own = {"data": str(folder / f"rows/{name}/rows.safetensors")}
        plans[name] = plan_agent(
            with_data(read_settings(folder / "network"), name, own["data"]), name
        )
    assert live.hum[9].tobytes() in (held := plans["sound"].sites["sound"].stream)
    assert live.warmth[9].tobytes() not in held
    together = replace(plans["sound"], sites={name: plans[name].sites[name] for name in tables})
    deployed, direct = Simulation(together).run(), cases.simulation(tables, **options).run()
    for name in tables:
        assert deployed.agents[name].posterior.decisions == direct.agents[name].posterior.decisions


def test_a_side_table_travels_though_no_data_is_at_hand(tmp_path, deploy):
    (tmp_path / "guesses.csv").write_text("name,mean\nlow,0\nhigh,1\n")
    (tmp_path / "n.toml").write_text('hypotheses = "guesses.csv"\nmembers.a.data = "/d/a.csv"')
    settings = deploy("systemd", tmp_path / "n.toml") / "a/settings"
    assert read_settings(settings).keys["hypotheses"] == settings / "hypotheses.csv"
    assert (settings / "hypotheses.csv").read_text() == (tmp_path / "guesses.csv").read_text()


def test_no_observations_travel_when_the_sites_own_columns_are_unknown(tmp_path):
    (tmp_path / "live.csv").write_text("hum,warmth\n1,2\n")
    (tmp_path / "n.toml").write_text(
        'algorithm = "social"\ntarget = "y"\nstream = "live.csv"\nmembers.a.data = "/d/a.csv"'
    )
    deployment = prepare(read_settings(tmp_path / "n.toml"))
    assert deployment.attachments == {"stream.csv": b""}
    assert "stream.csv is left empty" in " ".join(deployment.notes)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("agents = 3", "a1 has no data"),
        ('data = "demo"\nmembers.a.data = "gone.csv"', "gone.csv, the data of a, does not exist"),
        ('data = "table.csv"\ntarget = "y"\nagents = 2\nfollow = true', "its own `data`"),
        ('data = "table.csv"\ntarget = "y"\nagents = 2\nfeed = 1', "demo"),
        ('members.a.data = "gone.csv"', "not a file on this machine"),
    ],
)
def test_what_could_not_start_is_refused(tmp_path, table, deploy, text, problem):
    (tmp_path / "n.toml").write_text(text)
    with pytest.raises(BaygoError, match=problem):
        deploy("compose", tmp_path / "n.toml")
    assert not (tmp_path / "compose").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_only_its_own_files_are_overwritten(init, deploy, kind):
    path = init(data=["demo"], agents=2)
    folder = deploy(kind, path)
    first = {each: each.read_bytes() for each in folder.rglob("*.y*ml")}
    deploy(kind, path)
    assert first == {each: each.read_bytes() for each in first}
    for each in first:
        each.write_text("mine")
    with pytest.raises(BaygoError, match="is not the work of this command"):
        deploy(kind, path)
    assert {each.read_text() for each in first} == {"mine"}


def test_keys_are_issued_once_and_renewed_near_their_end(tmp_path):
    a, b, c = (Identity(Role.AGENT, name) for name in "abc")
    assert issue_missing(Network().linked(0, "ab"), tmp_path) == [Identity(Role.OPERATOR), a, b]
    assert issue_missing(Network().linked(0, "ab"), tmp_path) == []
    Authority(tmp_path / "authority").issue(b, days=10)
    for path in b.files(tmp_path / "authority"):
        path.replace(tmp_path / "2" / path.name)
    grown = Network().linked(0, "abc")
    assert issue_missing(grown, tmp_path) == [b, c]
    held = {Credentials.load(tmp_path / n, each).authority for n, each in holders("abc").items()}
    assert len(held) == 1
    for name, holder in holders("abc").items():
        own = Keyring(grown.name, Credentials.load(tmp_path / name, holder))
        listed = list_in(grown.model_copy(update={"credentials": tmp_path / name}), own)
        assert listed.version == 2 and trusting(own, listed).certificates[holder] == own.certificate
    assert all(len(list(folder.glob("*.key"))) == 1 for folder in tmp_path.iterdir())


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_of_a_removed_member_stays(tmp_path, table, init, deploy, monkeypatch, kind):
    monkeypatch.setattr("peer.provision.kubernetes._MOST_INLINE_BYTES", 6000)
    table.loc[table.index.repeat(30)].to_csv(tmp_path / "table.csv", index=False)
    path = init(data=[str(tmp_path / "table.csv")], target="y", agents=["kept", "gone", "other"])
    folder = deploy(kind, path)
    assert any(folder.rglob("gone*"))
    (folder / "notes.txt").write_text("mine")
    remove_member(path, "gone")
    deploy(kind, path)
    assert not any(folder.rglob("*gone*")) and "gone" in deploy.said
    assert any(folder.rglob("kept*")) and (folder / "notes.txt").read_text() == "mine"


def test_deploy_deletes_nothing_that_it_did_not_write(tmp_path, init, deploy):
    path = init(data=["demo"], agents=3)
    folder, outside = deploy("systemd", path), tmp_path / "outside"
    for each in (outside, folder / "a3/own.whl"):
        each.touch()
    [listing] = folder.glob(".*-files")
    strays = dict.fromkeys(["../outside", str(outside)], sha256().hexdigest())
    listing.write_text(json.dumps(json.loads(listing.read_text()) | strays))
    remove_member(path, "a3")
    deploy("systemd", path)
    assert outside.exists() and [each.name for each in (folder / "a3").iterdir()] == ["own.whl"]


def test_an_outdated_file_that_the_user_has_changed_is_kept(init, deploy):
    path = init(data=["demo"], agents=3)
    folder = deploy("systemd", path)
    (folder / "a3/install.sh").write_text("mine")
    remove_member(path, "a3")
    deploy("systemd", path)
    assert [each.read_text() for each in (folder / "a3").iterdir()] == ["mine"]
    assert "kept: a3/install.sh" in deploy.said


def test_a_new_members_bundle_does_not_replace_the_users_files(init, deploy):
    path = init(data=["demo"], agents=2)
    folder = deploy("systemd", path)
    (folder / "lab").mkdir()
    (folder / "lab/requirements.txt").write_text("mine")
    add_member(path, "lab", {"neighbours": ("a1",)}, days=1)
    with pytest.raises(BaygoError, match=r"lab/requirements\.txt exists"):
        deploy("systemd", path)
    assert (folder / "lab/requirements.txt").read_text() == "mine"
