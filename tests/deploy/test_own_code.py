"""A job's code, and what each site offers to studies, reach the agents that they are for."""

import os
import re
import shlex
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

import pytest
import yaml

from peer.cli import agent
from peer.errors import BaygoError
from peer.study.files import read_settings
from peer.study.plan import plan_agent
from tests.deploy.test_kubernetes import manifests, pod_of, upload
from tests.jobs.folders import write_bars
from tests.problems import with_data

KINDS = ["compose", "systemd", "kubernetes"]
CONTEXTS = {"compose": "deploy/image", "systemd": "a", "kubernetes": "image"}
RULES = '[[approve]]\nsubmitters = ["operator"]\n'
PROJECT = {
    "lab/__init__.py": "",
    "lab/jobs.py": "import helpers\nfrom .layers import width\nmake = width + helpers.weight\n",
    "lab/layers.py": "width = 40\n",
    "lab/patients.csv": "private\n",
    "helpers.py": "from pathlib import Path\n"
    "weight = int((Path(__file__).parent / 'weights/w.txt').read_text())\n",
    "unrelated.py": "",
    "weights/w.txt": "2",
    "requirements.txt": "\ufeffbaygo[neural]\r\npeft==0.22.0  # LoRA\r\n",
    "rules.toml": RULES,
    "a.csv": "x,y\n1,2\n",
    "b.csv": "x,y\n3,4\n",
    "scans/cat/1.png": "",
    "n.toml": """
        [members]
        b.data = "b.csv"
        [members.a]
        data = "a.csv"
        data_sets = { scans = "scans" }
        approve = "rules.toml"
        allow_modules = ["lab.jobs:make"]
    """,
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, newline="")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_package_travels_with_what_it_imports_and_requires(deploy, kind):
    context = deploy(kind, "n.toml", "--include", "weights") / CONTEXTS[kind]
    held = {str(p.relative_to(context / "job")) for p in context.glob("job/**/*") if p.is_file()}
    assert held == {
        "lab/__init__.py",
        "lab/jobs.py",
        "lab/layers.py",
        "helpers.py",
        "weights/w.txt",
    }
    program = [sys.executable, "-Bc", "import lab.jobs; print(lab.jobs.make)"]
    assert subprocess.check_output(program, cwd="/", env={"PYTHONPATH": context / "job"}) == b"42\n"
    assert (context / "job-requirements.txt").read_text() == "peft==0.22.0  # LoRA\n"
    recipe = (context / ("install.sh" if kind == "systemd" else "Dockerfile")).read_text()
    assert "-r job-requirements.txt" in recipe


def test_other_code_gets_another_image(deploy):
    first = pod_of(manifests(deploy("kubernetes", "n.toml")), "a")["spec"]["containers"][0]["image"]
    Path("lab/layers.py").write_text("width = 41\n")
    deploy("kubernetes", "n.toml")
    assert "-neural-" in first and first not in deploy.said


def started(kind, folder, name, tmp_path):
    """The agent's options, and a function from its paths to those that hold the same here."""
    if kind == "compose":
        service = yaml.safe_load((folder / "docker-compose.yml").read_text())["services"][name]
        mounts = dict(
            (v["target"], v["source"]) if isinstance(v, dict) else v.split(":")[1::-1]
            for v in service["volumes"]
        )
        words = service["command"][1:]
    elif kind == "systemd":
        line = re.search("ExecStart=(.*)", next(folder.glob(f"{name}/*.service")).read_text())[1]
        words = shlex.split(line)[2:]
        mounts = {words[0]: folder / name / "settings", str(tmp_path): tmp_path}
    else:
        found = manifests(folder)
        upload(folder, tmp_path)
        (secret := tmp_path / f"secret of {name}").mkdir()
        for key, content in found["Secret", name]["data"].items():
            (secret / key).write_bytes(b64decode(content))
        words = pod_of(found, name)["spec"]["containers"][0]["args"][1:]
        mounts = {"/state": tmp_path / f"{name}-0/state", "/credentials": secret}

    def here(path):
        [target] = [each for each in mounts if Path(path).is_relative_to(each)]
        return folder / mounts[target] / os.path.relpath(path, target)

    return agent.command.make_context("agent", words).params, here


@pytest.mark.parametrize("kind", KINDS)
def test_a_site_is_started_with_its_own_data_sets_rules_and_modules(deploy, kind, tmp_path):
    folder = deploy(kind, "n.toml")
    options, here = started(kind, folder, "a", tmp_path)
    table, scans = options["files"]
    assert here(table).read_text() == PROJECT["a.csv"]
    assert (here(scans.removeprefix("scans=")) / "cat/1.png").exists()
    assert here(options["approve"]).read_text() == RULES
    assert options["modules"] == ("lab.jobs:make",)

    other, _ = started(kind, folder, "b", tmp_path)
    assert (len(other["files"]), other["approve"], other["modules"]) == (1, "manual", ())
    shared = [*folder.rglob("network.toml"), *folder.glob("agents.yaml")]
    assert shared and not any(str(tmp_path) in each.read_text() for each in shared)


@pytest.mark.parametrize("kind", KINDS)
def test_each_site_gets_its_own_folder_of_images(deploy, init, kind, tmp_path):
    write_bars("north", {"across": 4, "down": 4})
    write_bars("south", {"down": 4, "rising": 4})
    folder = deploy(kind, init(data=["north", "south"], model="mlp", hidden=4))
    options, here = started(kind, folder, "south", tmp_path)
    [images] = map(here, options["files"])
    assert sorted(each.name for each in images.iterdir()) == ["down", "rising"]
    assert not list(folder.rglob("rows.safetensors"))
    for shared in list(folder.rglob("network.toml"))[:1]:
        plan = plan_agent(with_data(read_settings(shared), "south", str(images)), "south")
        assert plan.study.schema.classes == ("across", "down", "rising")
        assert len(plan.sites["south"].rows) == 8

    Path("one.toml").write_text('data = "north"\nagents = 2\nmodel = "mlp"')
    with pytest.raises(BaygoError, match="give each its own `data`"):
        deploy(kind, "one.toml")


@pytest.mark.parametrize(
    ("name", "text", "options", "cause"),
    [
        ("rules.toml", "[[approve]]\nwho = 1", (), "rules.toml: approve.0.who"),
        ("requirements.txt", "-e ../mine", (), "agents cannot reach"),
        ("helpers.py", "def", (), "helpers.py is not valid Python"),
        ("n.toml", 'members.a.data_sets.default = "a.csv"', (), "another name"),
        ("x", "", ("--include", "."), "would hand the data of"),
        ("x", "", ("--include", "scans/cat"), "would hand the data of a"),
        ("x", "", ("--include", ".."), "within the current one"),
    ],
)
def test_what_would_fail_or_leak_is_refused(deploy, name, text, options, cause):
    Path(name).write_text(text)
    with pytest.raises(BaygoError, match=cause):
        deploy("compose", "n.toml", *options)
