import json
import os
import re
import sys

import pytest

from peer.membership.credentials import Credentials, Identity, Role
from peer.provision.deployment import safe_name


def runnable_here(bundle, folder):
    """The unit, with a program that this machine has."""
    [unit] = bundle.glob("*.service")
    text = re.sub(r"(?<=ExecStart=)\S+", sys.executable, unit.read_text())
    (folder / unit.name).write_text(text)
    return folder / unit.name


def test_a_bundle_holds_one_key_and_is_private(init, deploy, awkward_ids):
    folder = deploy("systemd", init(data=["demo"], agents=awkward_ids))
    assert "loopback address" in deploy.said
    for agent in awkward_ids:
        bundle = folder / safe_name(agent)
        Credentials.load(bundle / "settings/credentials", Identity(Role.AGENT, agent))
        assert len(list(bundle.rglob("*.key"))) == 1
        assert bundle.stat().st_mode & 0o077 == 0


def test_systemd_accepts_the_units_and_reads_ids_as_given(
    tmp_path, init, deploy, tool, awkward_ids
):
    folder = deploy("systemd", init(data=["demo"], agents=awkward_ids))
    units = [runnable_here(folder / safe_name(agent), tmp_path) for agent in awkward_ids]
    assert "baygo" not in tool("systemd-analyze", "verify", *units)
    dump = tool(
        "systemd-analyze", "verify", *units, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    )
    assert r'"--id=a\"b\\c%n"' in dump and r'"--id=-x \$\$HOME"' in dump


def test_the_unit_is_hardened(tmp_path, init, deploy, tool):
    unit = runnable_here(deploy("systemd", init(data=["demo"], agents=2)) / "a1", tmp_path)
    found = tool("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)
    assert "Overall exposure level" in found


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_files_on_the_devices_are_read_there(tmp_path, deploy, model):
    members = {
        name: f'{{address = "{name}.test:7701", metrics = "0.0.0.0:9701", data = "/d/{name}.csv"}}'
        for name in ("north", "south")
    }
    lines = [f"model = {json.dumps(model)}", *(f"members.{n} = {m}" for n, m in members.items())]
    (tmp_path / "n.toml").write_text("\n".join(lines))
    folder = deploy("systemd", tmp_path / "n.toml")
    assert '"--data=/d/south.csv"' in next(folder.glob("south/*.service")).read_text()
    assert ("[neural]" in (folder / "south/requirements.txt").read_text()) == (model == "mlp")
    assert (folder / "south/install-torch.sh").exists() == (model == "mlp")
    assert "south.test:9701" in (folder / "prometheus/prometheus.yml").read_text()
    assert "loopback" not in deploy.said
