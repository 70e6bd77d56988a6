"""Commands under the system's limits, with long ids, and with the wrong file."""

import json
import resource
import sqlite3
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from safetensors.numpy import save_file

import peer
from peer.beliefs.parcel import Parcel
from peer.storage import file_name, read_parcel, write_atomically, write_parcel
from tests.ports import on_free_ports


def limited(kind, soft, hard=None):
    hard = hard or resource.getrlimit(kind)[1]
    return {"preexec_fn": lambda: resource.setrlimit(kind, (soft, hard)), "timeout": 200}


def test_run_raises_the_soft_limit_on_open_files_and_refuses_under_a_hard_one(baygo):
    run = "run", "demo", "--agents", 8
    assert "8 of 8 sites" in baygo(*run, **limited(resource.RLIMIT_NOFILE, 24)).stdout
    refused = baygo(*run, status=1, **limited(resource.RLIMIT_NOFILE, 40, 40))
    assert "8 agents needs 56 open files, and the system allows 40" in refused.stderr


def test_an_agent_with_many_neighbours_refuses_and_status_asks_fewer_at_once(baygo, command):
    command("init", "net", "demo", "--agents", 40, "--graph", "star")
    on_free_ports("net/network.toml")
    few = limited(resource.RLIMIT_NOFILE, 40, 40)
    assert "39 neighbours, needs" in baygo("agent", "net", "--id", "a1", status=1, **few).stderr
    down = json.loads(baygo("status", "net", "--json", status=1, **few).stdout)["down"]
    assert len(down) == 40 and all("nothing is listening" in why for why in down.values())


@pytest.mark.parametrize("megabytes", [64, 200])
def test_a_cap_on_memory_is_named(baygo, megabytes):
    done = baygo(
        "run", "demo", "--agents", 2, status=1, **limited(resource.RLIMIT_AS, megabytes << 20)
    )
    assert "ulimit -v" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("arguments", [["run", "demo", "--agents", 2], ["status", "net"]])
def test_threads_that_cannot_start_are_named(baygo, command, arguments):
    def limit():  # a thread's stack is as large as the limit on stacks
        resource.setrlimit(resource.RLIMIT_STACK, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))

    command("init", "net", "--agents", 2)
    done = baygo(*arguments, status=1, preexec_fn=limit, timeout=200)
    assert "no more threads can start" in done.stderr.splitlines()[-1]


def test_the_longest_ids_work_in_any_script(baygo, command, table, tmp_path):
    ids = ["ж" * 63 + "щ", "ж" * 63 + "я", "𠮷" * 64]
    options = "--target", "y", "--agents", ",".join(ids)
    baygo("run", "table.csv", *options, "--out", "out", "--history", "history")
    for each in ids:
        assert peer.load(tmp_path / "out", each).complete
    assert len([*(tmp_path / "out/state").iterdir(), *(tmp_path / "history").glob("*/")]) == 6
    command("init", "net", "table.csv", *options)
    for kind in ("compose", "systemd", "kubernetes"):
        command("deploy", kind, "net")


@pytest.mark.parametrize("pattern", ["{}", "agent-{}.crt", "{}.safetensors"])
def test_a_name_is_shortened_only_where_the_plain_one_cannot_be_made(tmp_path, pattern):
    def make(name):
        (tmp_path / name).mkdir() if pattern == "{}" else write_atomically(tmp_path / name, b"")

    for agent in ("ж" * 38 + "a" * more for more in range(30)):
        plain = pattern.format(quote(agent))
        try:
            make(plain)
        except OSError:
            make(file_name(agent, pattern))
        else:
            assert file_name(agent, pattern) == plain


def test_parcels_fail_with_the_real_cause(tmp_path):
    with pytest.raises(IsADirectoryError):
        read_parcel(tmp_path)
    (loop := tmp_path / "loop").symlink_to(loop)
    with pytest.raises(OSError, match="symbolic links"):
        read_parcel(loop)
    with pytest.raises(OSError, match="cannot hold"):
        write_parcel(tmp_path / "large", Parcel({"names": "x" * 100_000_001}))


def test_predict_says_what_a_wrong_file_is(command, table):
    command("init", "net", "table.csv", "--target", "y", "--agents", 2)
    Path("state/a1").mkdir(parents=True)
    write_parcel(Path("state/a1/checkpoint-1.safetensors"), Parcel({"owner": {}}))
    save_file({"weight": np.ones(2)}, "weights.safetensors")
    sqlite3.connect("rows.sqlite").execute("create table t (x)").connection.close()
    for path, kind in {
        "state/a1/checkpoint-1.safetensors": "a checkpoint.*network file and --id",
        "state": "a folder of checkpoints",
        "weights.safetensors": "another program",
        "rows.sqlite": "a database",
        "net/credentials": "a folder with no result.json",
        "net/credentials/authority.crt": "a certificate",
        "table.csv": "The result comes first",
    }.items():
        with pytest.raises(peer.BaygoError, match=f"{kind}.*Give the folder that --out named"):
            command("predict", path, "table.csv")
