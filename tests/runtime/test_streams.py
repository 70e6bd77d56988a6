"""Batches, followed files and lost state: each row counts once, or its loss is reported."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import pandas as pd
import pytest

import peer
from peer.algorithms import seals
from peer.algorithms.seals import AT_LEAST, EXACTLY, RowLog, Seal
from peer.data.fingerprints import Fingerprint
from peer.data.rows import Labels, Rows
from peer.membership.credentials import Credentials, Identity, Role
from peer.runtime import client, row_store
from peer.runtime.health import examine
from peer.runtime.row_store import Entry, RowStore
from peer.runtime.transport import open_channel
from peer.study.files import read_network
from peer.wire import baygo_pb2 as messages
from peer.wire.baygo_pb2_grpc import SiteStub
from peer.wire.parcels import encode_parcel
from peer.wire.rows import pack_rows
from tests.faults.cluster import assert_least_squares, rows_of, until
from tests.ports import on_free_ports
from tests.problems import regression_sites

FRAME = regression_sites([500])["s0"]
OTHER, FIRST = FRAME[:20], FRAME[20:60]
NETWORK, STATE = "net/network.toml", Path("net/state/a")
# For tests that bring a few rows at a time.
unguarded = partial(peer.serve, min_rows=1)


@pytest.fixture
def ask(command):
    async def run(verb, *arguments):
        return await asyncio.to_thread(command, verb, NETWORK, *arguments, "--id", "a")

    return run


@pytest.fixture
def initialise(command):
    def run(*options):
        command(
            "init", "net", saved(FIRST, "a.csv"), saved(OTHER, "b.csv"), "--target", "y", *options
        )
        on_free_ports(NETWORK)

    return run


def saved(frame, path="more.csv", append=False):
    frame.to_csv(path, index=False, mode="a" if append else "w", header=not append)
    return path


async def reach(agents, *frames):
    """Until both hold exactly the fit of those rows of a, and all of b's."""
    rows = pd.concat([OTHER, *frames])

    def agreed():
        reports = [agent.report() for agent in agents]
        settled = not any(each.pending or each.missing or each.problems for each in reports)
        same = len({each.agreement for each in reports}) == 1
        return settled and same and sum(each.rows for each in reports) == len(rows)

    await until(agreed, lambda: [agent.report() for agent in agents], 60)
    for agent in agents:
        assert_least_squares(agent.report().coefficients, rows)


async def problem(agent):
    return " ".join(await until(lambda: agent.report().problems, agent.report, 60))


async def test_a_batch_is_all_or_nothing(initialise, ask, monkeypatch):
    initialise()
    # Each part passes the guard alone, so none waits if the agent takes them one by one.
    monkeypatch.setattr(client, "_BATCH_NUMBERS", 60)
    monkeypatch.setattr(row_store, "PART_ROWS", 20)
    more = FRAME[60:160]
    bad = more.assign(y=np.where(np.arange(100) == 95, 1e50, more.y))
    network = read_network(NETWORK)
    operator = Credentials.load(network.credentials, Identity(Role.OPERATOR))
    part = messages.BatchPart(table=messages.Table(csv=more.to_csv(index=False)), batch="cut")
    async with (
        peer.serve(NETWORK, "a") as a,
        peer.serve(NETWORK, "b") as b,
        open_channel(network.members["a"].address, "a", operator) as channel,
    ):
        for adding in (ask("add-rows", saved(bad)), a.add_rows(bad)):
            with pytest.raises(peer.BaygoError, match="beyond"):
                await adding
        with pytest.raises(grpc.aio.AioRpcError, match="before its last part"):
            await SiteStub(channel).AddBatch(iter([part]))
        await (broken := SiteStub(channel).AddBatch()).write(part)
        broken.cancel()
        with monkeypatch.context() as patch:
            limit = "PRAGMA max_page_count = 6"
            connect = sqlite3.connect
            patch.setattr(sqlite3, "connect", lambda path: connect(path).execute(limit).connection)
            with pytest.raises(peer.BaygoError, match="disk is full"):
                await a.add_rows(FRAME[60:])
        assert "stored 100 rows" in (await ask("add-rows", saved(more), "--batch", "cut")).stdout
        assert await a.add_rows(more, "cut") == 0
        await reach([a, b], FIRST, more)
    async with peer.serve(NETWORK, "a") as a, peer.serve(NETWORK, "b") as b:
        await reach([a, b], FIRST, more)


KILLED_WHILE_STORING = """
import os, sys, numpy as np
from pathlib import Path
from peer.data.rows import Rows
from peer.runtime.row_store import Entry, RowStore

store = RowStore(Path(sys.argv[1]), Rows({}, np.zeros(0)))
for count in (5, 1_000_000):
    with store.transaction() as transaction:
        transaction.append(Entry(Rows({}, np.random.default_rng(0).random(count)), {}))
        if count > 5:
            os.kill(os.getpid(), 9)
"""


def test_an_agent_that_is_killed_while_it_stores_keeps_none_of_the_batch(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_STORING, tmp_path]).returncode == -9
    assert (tmp_path / "rows.sqlite").stat().st_size > 1 << 20
    store = RowStore(tmp_path, Rows({}, np.zeros(0)))
    store.load()
    assert [len(entry.rows) for entry in store.entries()] == [5] and not store.was_changed


async def test_batches_in_the_parts_of_format_1_count_as_sent(initialise, ask, monkeypatch):
    initialise()
    monkeypatch.setattr(client, "_BATCH_NUMBERS", 30)
    STATE.mkdir(parents=True)
    with closing(sqlite3.connect(STATE / "rows.sqlite")) as database, database:
        database.execute("CREATE TABLE batches (name TEXT UNIQUE, rows BLOB, left_out TEXT)")
        for name, start in (("whole/0", 60), ("whole/1", 70), ("half/0", 80)):
            body = encode_parcel(pack_rows(rows_of(FRAME[start : start + 10])))
            database.execute("INSERT INTO batches VALUES (?, ?, '{}')", (name, body))
    async with unguarded(NETWORK, "a") as a, unguarded(NETWORK, "b") as b:
        for name, start, stored in (("whole", 60, 0), ("half", 80, 10), ("half", 80, 0)):
            done = await ask("add-rows", saved(FRAME[start : start + 20]), "--batch", name)
            assert f"stored {stored} rows" in done.stdout
        with pytest.raises(peer.BaygoError, match="other rows were added under"):
            await a.add_rows(FRAME[100:120], "whole")
        await reach([a, b], FRAME[20:100])


async def test_a_follower_outlasts_rotation_deletion_and_a_wipe(initialise):
    initialise("--follow")
    async with unguarded(NETWORK, "b") as b:
        async with unguarded(NETWORK, "a") as a:
            await reach([a, b], FIRST)
        shutil.rmtree(STATE)
        saved(FRAME[60:70], "a.csv", append=True)
        async with unguarded(NETWORK, "a") as a:
            await reach([a, b], FRAME[20:70])
        os.rename(saved(FRAME[70:80], "a.csv", append=True), "a.csv.1")
        async with unguarded(NETWORK, "a") as a:
            await reach([a, b], FRAME[20:80])
            saved(FRAME[80:90], "a.csv", append=True)
            await reach([a, b], FRAME[20:90])


async def test_a_follower_keeps_the_columns_that_its_first_file_showed(command):
    command("init", "net", "--agents", "a,b", "--target", "y", "--follow")
    on_free_ports(NETWORK)
    text = Path(NETWORK).read_text().replace("[members.a]", '[members.a]\ndata = "../a.csv"')
    Path(NETWORK).write_text(text)
    saved(FIRST, "a.csv")
    async with unguarded(NETWORK, "b", OTHER) as b:
        async with unguarded(NETWORK, "a") as a:
            await reach([a, b], FIRST)
        os.unlink("a.csv")
        async with unguarded(NETWORK, "a") as a:
            saved(FRAME[60:70], "a.csv", append=True)
            await reach([a, b], FRAME[20:70])


@pytest.mark.parametrize("given", [(), ("a.csv",)])
async def test_corrections_to_a_followed_file_need_the_command(initialise, ask, given):
    initialise("--follow")
    corrected = FRAME[20:70].drop(index=30)
    async with unguarded(NETWORK, "b") as b:
        async with unguarded(NETWORK, "a") as a:
            await reach([a, b], FIRST)
        saved(corrected, "a.csv")
        async with unguarded(NETWORK, "a") as a:
            assert "a.csv has changed" in await problem(a) and a.report().stalled
            assert "now has 49 rows" in (await ask("replace-rows", *given, "--yes")).stdout
            saved(FRAME[70:80], "a.csv", append=True)
            await reach([a, b], corrected, FRAME[70:80])
        async with unguarded(NETWORK, "a") as a:
            await reach([a, b], corrected, FRAME[70:80])


async def test_a_lost_store_is_not_made_up_for_by_other_rows(initialise):
    initialise()
    async with peer.serve(NETWORK, "b") as b:
        async with peer.serve(NETWORK, "a") as a:
            await a.add_rows(FRAME[60:100])
            await reach([a, b], FRAME[20:100])
        os.rename(STATE / "rows.sqlite", "backup")
        async with peer.serve(NETWORK, "a") as a:
            await a.add_rows(FRAME[100:300], "later")
            await until(lambda: "the 240 at hand" in str(a.report().problems))
            assert a.report().rows == 80 and not (await a.settled()).complete
            # Under a running agent, and over the only copy of the later batch.
            os.rename("backup", STATE / "rows.sqlite")
            await until(lambda: "the 80 at hand" in str(a.report().problems))
            await a.add_rows(FRAME[100:300], "later")
            await reach([a, b], FRAME[20:300])


async def test_a_problem_is_told_to_whoever_sends_rows_and_to_the_other_sites(initialise, ask):
    initialise("--follow")

    async def seen_from_b():
        async def status():
            return {"b": await client.Client(read_network(NETWORK), "b").status()}

        return " ".join((await examine(status, ["a", "b"], patience=0)).reasons)

    async with peer.serve(NETWORK, "b") as b, peer.serve(NETWORK, "a") as a:
        await reach([a, b], FIRST)
        whole = Path("a.csv").read_text()
        saved(FRAME[60:61].assign(y="secret"), "a.csv", append=True)
        await problem(a)
        told = await ask("add-rows", saved(FRAME[100:200]))
        assert "stored 100 rows" in told.stdout and "not complete: a takes no more" in told.stderr
        for _ in range(600):
            if "a reports a problem" in (reasons := await seen_from_b()):
                break
            await asyncio.sleep(0.1)
        assert "a reports a problem" in reasons and "secret" not in reasons
        Path("a.csv").write_text(whole)
        for _ in range(600):
            if not (reasons := await seen_from_b()):
                break
            await asyncio.sleep(0.1)
        assert not reasons


async def test_a_data_file_may_grow_but_is_replaced_only_by_command(initialise, ask):
    initialise()
    async with unguarded(NETWORK, "b") as b:
        for end in (60, 90):
            saved(FRAME[20:end], "a.csv")
            async with unguarded(NETWORK, "a") as a:
                await a.add_rows(FRAME[400:410], "sent")
                await reach([a, b], FRAME[20:end], FRAME[400:410])
        shutil.rmtree(STATE)
        saved(FRAME[100:300], "a.csv")
        async with unguarded(NETWORK, "a") as a:
            assert "record of 80 rows stands" in await problem(a)
            with pytest.raises(peer.BaygoError, match="no usable rows"):
                await ask("replace-rows", saved(FRAME[:0]), "--yes")
            assert await a.replace_rows(FRAME[300:310]) == 10
            await reach([a, b], FRAME[300:310])
        # The old file and the new one each count only for what has been appended.
        for frame in (pd.concat([FRAME[100:300], FRAME[310:320]]), FRAME[300:320]):
            async with unguarded(NETWORK, "a", frame) as a:
                await reach([a, b], FRAME[300:320])
        async with unguarded(NETWORK, "a", FRAME[305:310]) as a:
            assert "is not used" in await problem(a)
            assert await a.replace_rows() == 5
            await reach([a, b], FRAME[305:310])


async def test_a_member_that_does_not_listen_replaces_its_rows_after_a_wipe(initialise, ask):
    initialise()
    text = Path(NETWORK).read_text()
    Path(NETWORK).write_text(
        text.replace(f'address = "{read_network(NETWORK).members["a"].address}"', "")
    )
    async with unguarded(NETWORK, "b") as b:
        async with unguarded(NETWORK, "a") as a:
            await reach([a, b], FIRST)
            await ask("replace-rows", saved(FRAME[60:90]), "--yes")
            await reach([a, b], FRAME[60:90])
        shutil.rmtree(STATE)
        await ask("replace-rows", "--state", STATE, "--yes")
        async with unguarded(NETWORK, "a", FRAME[:5]) as a:
            await reach([a, b], FRAME[:5])
            await until(lambda: not RowStore(STATE, None).load()["replacing"])
        # The order was for once.
        async with unguarded(NETWORK, "a", FRAME[:4]) as a:
            assert "has lost rows" in await problem(a)


async def test_rows_sent_after_a_withdrawal_and_a_wipe_are_refused_or_reported(initialise, ask):
    initialise()
    async with peer.serve(NETWORK, "a") as a, peer.serve(NETWORK, "b") as b:
        await reach([a, b], FIRST)
        await a.withdraw()
        await reach([a, b])
    shutil.rmtree(STATE)
    async with peer.serve(NETWORK, "a") as a:
        assert await a.add_rows(FRAME[60:70]) == 10
        async with peer.serve(NETWORK, "b") as b:
            assert "the 10 rows sent to a will never be used" in await problem(a)
            with pytest.raises(peer.BaygoError, match="has withdrawn"):
                await ask("add-rows", saved(FRAME[70:80]))
            await a.withdraw()
            await reach([a, b])


@pytest.mark.parametrize("options", [[], ["--follow"]])
async def test_the_sites_own_file_sent_as_a_batch_counts_once(initialise, ask, options):
    initialise(*options)
    async with peer.serve(NETWORK, "b") as b, peer.serve(NETWORK, "a") as a:
        assert "stored 0 rows" in (await ask("add-rows", "a.csv")).stdout
        await ask("add-rows", "a.csv", "--batch", "again")
        await reach([a, b], FIRST, FIRST)


def test_a_damaged_store_is_refused_with_advice(tmp_path):
    (tmp_path / "rows.sqlite").write_bytes(b"no database" * 100)
    with pytest.raises(peer.BaygoError, match="Restore it, or move it away"):
        RowStore(tmp_path, rows_of(FIRST)).load()


def test_a_long_lived_follower_has_few_entries_to_read(tmp_path):
    rows = rows_of(FRAME)
    store = RowStore(tmp_path, rows[:0])
    with store.transaction() as transaction:
        for at in range(len(rows)):
            transaction.append(Entry(rows[at : at + 1], {"missing x0": 1}, 1))
            transaction.compact(1)
    entries = list(store.entries())
    assert len(entries) < 64 and sum(each.left_out["missing x0"] for each in entries) == len(rows)
    assert np.concatenate([each.rows.target for each in entries]).tolist() == FRAME.y.tolist()


def log_of(key, file, *batches):
    log = RowLog(key)
    log.append(rows_of(FRAME[:file]))
    for start in batches:
        log.add_batch(rows_of(FRAME[start : start + 5]))
    return log


def test_a_seal_is_met_by_its_rows_in_any_order_and_tells_nothing_without_the_key():
    public = log_of(b"key", 10, 100, 200, 300).public_seal()
    for log, covers in (
        (log_of(b"key", 30, 400, 300, 410, 100, 420, 200, 430), True),
        (log_of(b"key", 30, 400, 300, 410, 420, 200, 430), False),
        (log_of(b"key", 9, 100, 200, 300, 400), False),
        (guess := log_of(b"other", 10, 100, 200, 300), False),
    ):
        assert log.covers(log.opened(public, 25)) == covers
    assert not {25, *guess.public_seal()} & set(public)


def test_a_record_without_a_seal_is_met_by_its_count():
    log = log_of(b"", 10, 100, 200)
    assert [log.covers(Seal(rows, AT_LEAST)) for rows in (19, 20, 21)] == [True, True, False]
    assert [log.covers(Seal(rows, EXACTLY)) for rows in (15, 19, 20)] == [True, False, True]


def test_a_long_file_keeps_the_hashes_that_a_checkpoint_asks_for(monkeypatch):
    monkeypatch.setattr(seals, "_RECENT_FILE_ROWS", 10)
    kept, dropped = (log_of(b"", rows).local_seal() for rows in (33, 34))
    log = log_of(b"", 500)
    log.trim([kept])
    assert log.covers(kept) and not log.covers(dropped)


def test_fingerprints_are_as_stored_state_has_them():
    rows = Rows({"x": np.array([-0.0, 1.5])}, Labels(np.array([1, 0]), ("Ltd.", "plc")))
    respelt = Rows({"X": np.array([1.5, 0])}, Labels(np.array([1, 0]), ("PLC", "ltd")))
    assert Fingerprint.of(rows) == Fingerprint.of(respelt)
    # Were this to change, every site would report its rows as lost after an upgrade.
    assert Fingerprint.of(rows) == (2, 3213716264686661128)
