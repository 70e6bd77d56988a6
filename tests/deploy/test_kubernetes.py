import os
import subprocess
from base64 import b64decode
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import yaml

from peer.data.shards import read_site
from peer.membership.credentials import Credentials, Identity, Role
from peer.provision.deployment import safe_name
from peer.study.files import read_network


def manifests(folder):
    """From the files that `kubectl apply --filename FOLDER` reads, hidden ones among them."""
    paths = [path for path in folder.iterdir() if path.suffix in (".json", ".yaml", ".yml")]
    found = [each for path in paths for each in yaml.safe_load_all(path.read_text())]
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def pod_of(found, agent):
    return found["StatefulSet", safe_name(agent)]["spec"]["template"]


def upload(folder, tmp_path):
    """With a kubectl that runs the script's command here, in a folder for each pod."""
    (fake := tmp_path / "kubectl").write_text(
        f'#!/bin/sh\npod={tmp_path}/$5; shift 8; mkdir -p "$pod/state"\n'
        'exec "$1" "$2" "$3" "$4" "$pod$5" "$6"\n'
    )
    fake.chmod(0o755)
    found_first = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([folder / "upload-rows.sh"], env=found_first, check=True, timeout=20)


@pytest.fixture
def large(tmp_path, init, deploy):
    """One site's rows are too many for a secret."""
    values = np.random.default_rng(0).normal(size=(60_000, 3))
    pd.DataFrame(values, columns=["a", "b", "y"]).to_csv(tmp_path / "large.csv", index=False)
    data = [str(tmp_path / "large.csv")]
    return deploy("kubernetes", init(data=data, target="y", agents=2, split="paper"))


def test_manifests_fit_the_schema(large):
    schema = pytest.importorskip("kubernetes_validate")
    found = manifests(large)
    assert len(found) == 2 + 2 * 4
    for manifest in found.values():
        schema.validate(manifest, "1.33", strict=True)
    pod_of(found, "a1")["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(schema.ValidationError):
        schema.validate(found["StatefulSet", "a1"], "1.33", strict=True)


def test_policies_admit_neighbours_alone(init, deploy):
    path = init(data=["demo"], agents=6, graph="ring")
    members, found = read_network(path).members, manifests(deploy("kubernetes", path))

    def allows(agent, direction, end, other):
        labels = pod_of(found, other)["metadata"]["labels"].items()
        return any(
            end not in rule
            or any(peer["podSelector"]["matchLabels"].items() <= labels for peer in rule[end])
            for rule in found["NetworkPolicy", agent]["spec"][direction]
            if any(port["port"] == 7701 for port in rule["ports"])
        )

    for one, other in permutations(members, 2):
        linked = other in members[one].neighbours
        assert allows(one, "ingress", "from", other) == allows(one, "egress", "to", other) == linked


def test_a_pod_mounts_its_own_key_and_rows(tmp_path, table, init, deploy, awkward_ids):
    path = init(data=[str(tmp_path / "table.csv")], target="y", agents=awkward_ids)
    folder = deploy("kubernetes", path)
    found, held = manifests(folder), []
    assert (folder / "secrets.yaml").stat().st_mode & 0o077 == 0
    for agent in awkward_ids:
        (mount := tmp_path / safe_name(agent)).mkdir()
        [source] = [v["secret"] for v in pod_of(found, agent)["spec"]["volumes"] if "secret" in v]
        secret = found["Secret", source["secretName"]]["data"]
        for item in source["items"]:
            (mount / item["path"]).write_bytes(b64decode(secret[item["key"]]))
        Credentials.load(mount, Identity(Role.AGENT, agent))
        assert len(secret) == 4
        held += list(read_site(mount / "rows.safetensors").rows.target)
    assert sorted(held) == pytest.approx(sorted(table["y"]))


def test_rows_too_many_for_a_secret_are_uploaded_to_their_own_pod(tmp_path, large):
    found = manifests(large)
    assert "rows.safetensors" not in found["Secret", "a1"]["data"]
    assert "initContainers" in pod_of(found, "a1")["spec"]
    assert "--data=/state/rows.safetensors" in pod_of(found, "a1")["spec"]["containers"][0]["args"]
    upload(large, tmp_path)
    assert len(read_site(tmp_path / "a1-0/state/rows.safetensors").rows) == 48_000
    assert not (tmp_path / "a2-0").exists()
