"""State on a disk that is cut off, damaged, full or wiped."""

import asyncio
import errno
import os
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from cryptography import x509

from peer import storage
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.errors import BaygoError
from peer.runtime.checkpoints import Checkpoints

# A child is killed before each line, in turn, that the third save runs in these two modules.
KILLED_WHILE_SAVING = """
import itertools, os, signal, sys
from pathlib import Path
import numpy as np, safetensors.numpy
from peer.beliefs.parcel import Parcel
from peer.runtime.checkpoints import Checkpoints

def save_and_die(line):
    checkpoints, lines = Checkpoints(Path(sys.argv[1], str(line)), "a", "{}"), itertools.count()
    def trace(frame, event, argument):
        if frame.f_code.co_filename.endswith(("storage.py", "checkpoints.py")):
            if next(lines) == line:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace
    for number in (1, 2, 3):
        sys.settrace(trace if number == 3 else None)
        checkpoints.save(Parcel({"number": number}, {"values": np.full(5000, number)}))
    os._exit(0)

for line in range(1000):
    if (child := os.fork()) == 0:
        save_and_die(line)
    if os.waitpid(child, 0)[1] == 0:
        break
"""


def state(number):
    return Parcel({"number": number}, {"values": np.full(20, number)})


def restored(folder, agent="a", specification="{}"):
    checkpoints, found = Checkpoints(folder, agent, specification), []
    try:
        checkpoints.restore(found.append)
    finally:
        checkpoints.close()
    assert all((each.arrays["values"] == each.facts["number"]).all() for each in found)
    return found[0].facts["number"] if found else None


def saved(folder, *numbers):
    checkpoints = Checkpoints(folder, "a", "{}")
    checkpoints.restore(lambda parcel: None)
    for number in numbers:
        checkpoints.save(state(number))
    checkpoints.close()
    return sorted(folder.iterdir())


def test_kill_at_any_line_of_a_save_leaves_the_old_state_or_the_new(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path], check=True)
    folders = sorted(tmp_path.iterdir(), key=lambda folder: int(folder.name))
    found = [restored(folder) for folder in folders]
    assert len(found) > 30 and found == sorted(found) and set(found) == {2, 3}
    for folder in folders:
        assert len(saved(folder, 4)) == 2 and restored(folder) == 4


def test_any_truncation_or_flipped_byte_falls_back_to_the_checkpoint_before(tmp_path):
    newest = saved(tmp_path, 1, 2, 3)[-1]
    whole = newest.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]):
            newest.write_bytes(damaged)
            assert restored(tmp_path) == 2


def test_a_damaged_checkpoint_never_displaces_the_last_whole_one(tmp_path):
    saved(tmp_path, 1, 2)[-1].write_bytes(b"")
    saved(tmp_path, 3)[-1].write_bytes(b"")
    assert restored(tmp_path) == 1


def test_the_newest_is_found_by_its_number_whatever_the_clock_said(tmp_path):
    for path in saved(tmp_path, *range(1, 11)):
        moment = 0 if "10" in path.name else 4e9
        os.utime(path, (moment, moment))
    assert restored(tmp_path) == 10


def test_a_later_releases_checkpoint_is_refused_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "FORMAT", 3)
    paths = saved(tmp_path, 1)
    monkeypatch.undo()
    with pytest.raises(BaygoError, match="it has format 3, and this release reads 1 to 2"):
        restored(tmp_path)
    assert paths[0].exists()


@pytest.mark.parametrize(("agent", "specification"), [("b", "{}"), ("a", '{"model": "other"}')])
def test_the_state_of_another_agent_or_model_is_refused(tmp_path, agent, specification):
    saved(tmp_path, 1)
    with pytest.raises(BaygoError, match="holds the state of an agent with another"):
        restored(tmp_path, agent, specification)


def test_two_agents_cannot_share_a_folder_even_after_it_was_deleted(tmp_path):
    first = Checkpoints(tmp_path / "state", "a", "{}")
    shutil.rmtree(tmp_path / "state")
    first.save(state(1))
    with pytest.raises(BaygoError, match="a is running already"):
        restored(tmp_path / "state")
    first.close()


def test_a_pickle_is_not_opened(tmp_path):
    (tmp_path / "pickled").write_bytes(
        b"\x80\x04\x95\x05\x00\x00\x00\x00\x00\x00\x00\x8c\x01a\x94."
    )
    with pytest.raises(InvalidParcel, match="damaged"):
        storage.read_parcel(tmp_path / "pickled")


def disk_full(*arguments, **keywords):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


async def test_a_full_disk_stops_nobody_and_the_save_is_made_once_there_is_room(
    cluster_of, monkeypatch
):
    cluster = cluster_of([9, 9])
    agents = cluster.agents.values()
    for owner, name in ((Path, "mkdir"), (os, "fsync")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, disk_full)
            await cluster.start()
            await cluster.settled()
            await cluster.until(
                lambda: all("No space left" in str(a.report().notes) for a in agents)
            )
        await cluster.until(lambda: not any(agent.report().notes for agent in agents))
        await cluster.stop()
        assert not list(cluster.folder.rglob("*.part"))
    await cluster.start("s0")
    await cluster.settled()


async def test_an_agent_returns_from_a_truncated_checkpoint_and_counts_no_row_twice(cluster_of):
    cluster = cluster_of()
    await cluster.start()
    for _ in range(3):
        await cluster.add_rows("s1")
        await cluster.settled()
        await cluster.stop("s1")
        newest = max((cluster.folder / "s1").glob("checkpoint-*"), key=lambda p: (len(p.name), p))
        os.truncate(newest, newest.stat().st_size // 2)
        await cluster.start("s1")
        await cluster.settled()


async def test_a_wiped_agent_keeps_the_networks_record_of_rows_that_it_lost(cluster_of):
    cluster = cluster_of()
    await cluster.start()
    await cluster.add_rows("s1")
    await cluster.settled()
    await cluster.stop("s1")
    shutil.rmtree(cluster.folder / "s1")
    await cluster.start("s1")
    await cluster.settled()
    (problem,) = cluster["s1"].report().problems
    assert "the 12 at hand" in problem and "record of 17 rows stands" in problem


async def test_a_wiped_agent_with_corrected_rows_replaces_its_record_when_told(cluster_of):
    cluster = cluster_of(site_effects="none")  # the corrections shift one site
    await cluster.start()
    await cluster.settled()
    for shift in (1, 2, 3):
        await cluster.stop("s1")
        shutil.rmtree(cluster.folder / "s1")
        cluster.sites["s1"] = cluster.sites["s1"].assign(y=lambda rows, shift=shift: rows.y + shift)
        await cluster.start("s1", sites=cluster.sites)
        await cluster.until(lambda: cluster["s1"].report().problems)
        assert await asyncio.to_thread(cluster["s1"].intake.replace, None) == 12
        await cluster.settled()


def test_a_device_that_wakes_in_1970_has_valid_certificates(cluster_of):
    credentials = cluster_of().credentials("s0")
    for pem in (credentials.authority, credentials.certificate):
        valid_from = x509.load_pem_x509_certificate(pem).not_valid_before_utc
        assert valid_from <= datetime.fromtimestamp(0, UTC)
