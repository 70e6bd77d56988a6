import json
import re
from pathlib import Path

import pytest
import yaml

from peer.provision.deployment import safe_name
from tests.deploy.engine.stack import docker

DOCKERFILE = (Path(__file__).parents[3] / "deploy/Dockerfile").read_text()

# A container has no systemd, so this does the unit's part: its folder, its user, its command.
ON_THE_DEVICE = """
set -e
cp -r /bundle /root/bundle
printf '#!/bin/sh\\n' >/usr/local/bin/systemctl && chmod +x /usr/local/bin/systemctl
mkdir -p /etc/systemd/system
PIP_NO_COMPILE=0 sh /root/bundle/install.sh >&2
unit=$(ls /etc/systemd/system/baygo-*.service)
install -d -o baygo -m 700 /var/lib/$(sed -n 's/^StateDirectory=//p' $unit)
cd $(sed -n 's/^WorkingDirectory=//p' $unit)
setpriv --reuid baygo --regid baygo --clear-groups sh -c "$(sed -n 's/^ExecStart=//p' $unit)" >&2 &
for _ in $(seq 30); do /opt/baygo/*/bin/baygo status . --json >/tmp/status && break; sleep 1; done
cat /tmp/status
"""


@pytest.mark.timeout(900)
def test_a_bundle_installs_on_a_bare_system_and_its_agent_learns(tmp_path, table, init, deploy):
    folder = deploy("systemd", init(data=[str(tmp_path / "table.csv")], target="y", agents=1))
    base = re.search(r"^FROM (\S+)", DOCKERFILE, re.MULTILINE)[1]
    mount = f"{folder / 'a1'}:/bundle:ro"
    status = json.loads(docker("run", "--rm", "-v", mount, base, "sh", "-c", ON_THE_DEVICE))
    assert status["complete"] and status["agents"][0]["rows"] == len(table)


def test_compose_expands_nothing_in_an_id(init, deploy, awkward_ids):
    folder = deploy("compose", init(data=["demo"], agents=awkward_ids))
    services = yaml.safe_load(docker("compose", "config", folder=folder))["services"]
    for agent in awkward_ids:
        # What Compose prints is again a Compose file, in which the sign is doubled.
        assert services[safe_name(agent)]["command"][2].replace("$$", "$") == f"--id={agent}"
