"""Membership on real sockets. Each device has a folder of its own, and no file reaches it later."""

import asyncio
import json
import shutil
import tarfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest
from click.testing import CliRunner

import peer
from peer.cli.main import baygo
from peer.errors import BaygoError
from peer.membership.credentials import AUTHORITY, OPERATOR, Credentials, Identity, Role
from peer.membership.documents import Batch
from peer.membership.member_list import MemberList
from peer.membership.signing import Keyring
from peer.protocol.messages import Payload, Piece, Subscribe
from peer.runtime.agent import Agent
from peer.runtime.client import Client
from peer.runtime.ports import free_addresses
from peer.runtime.transport import open_channel
from peer.study.files import read_network, read_settings
from peer.study.floor import ONE_OWNER
from peer.study.plan import plan_agent
from peer.study.settings import with_member
from peer.totals.ledger import alike
from peer.totals.provenance import signed
from peer.totals.table import TOMBSTONE
from peer.wire import baygo_pb2 as messages
from peer.wire.baygo_pb2_grpc import SiteStub
from peer.wire.parcels import encode_parcel
from tests.faults.cluster import BRISK, assert_least_squares, dial, rows_of, until
from tests.ports import on_free_ports
from tests.problems import pooled, regression_sites


async def run(*arguments, status=0):
    done = await asyncio.to_thread(CliRunner().invoke, baygo, list(map(str, arguments)))
    assert done.exit_code == status, (done.output, done.exception)
    return done.output + str(done.exception or "")


class Sites:
    """s0 - s1 - s2 in a line. The operator's folder is `hq`."""

    def __init__(self, folder):
        self.folder, self.hq, self.free = folder, folder / "hq", free_addresses()
        self.rows, self.agents, self._exits = regression_sites([12] * 4), {}, {}

    def __getitem__(self, name):
        return self.agents[name]

    async def init(self, silent=()):
        names = ["s0", "s1", "s2"]
        places = [f"--address={n}={'' if n in silent else next(self.free)}" for n in names]
        study = "--target=y --features=x0,x1 --model=linear --privacy=open --site-effects=none"
        await run("init", self.hq, "--graph=line", *study.split(), *places)
        for name in names:
            self.install(name)

    def install(self, name, device=None):
        (keys := self.folder / (device or name) / "credentials").mkdir(parents=True, exist_ok=True)
        shutil.copy(self.hq / "network.toml", keys.parent)
        for pattern in ("authority.crt", f"agent-{name}.*"):
            for path in (self.hq / "credentials").glob(pattern):
                shutil.copy(path, keys)
        self.rows[name].to_csv(keys.parent / "rows.csv", index=False)

    async def start(self, *names, device=None):
        for name in names:
            home = self.folder / (device or name)
            settings = read_settings(home)
            own = {"data": str(home / "rows.csv"), "metrics": None}
            settings = settings.with_network(with_member(settings.network, name, own))
            plan = plan_agent(settings, name, floor=ONE_OWNER)
            self._exits[name] = exits = AsyncExitStack()
            agent = Agent(plan, name, home / "state", timing=BRISK)
            self.agents[name] = await exits.enter_async_context(agent)

    async def stop(self, *names):
        for name in names:
            del self.agents[name]
            await self._exits.pop(name).aclose()

    async def member(self, verb, *arguments):
        return await run("member", verb, self.hq, *arguments)

    async def status(self, folder="hq", status=0):
        return json.loads(
            (await run("status", self.folder / folder, "--json", status=status)).splitlines()[0]
        )

    async def until(self, condition):
        await until(condition, lambda: {n: each.report() for n, each in self.agents.items()})

    async def exact(self, *names, at=()):
        """Until the agents have the operator's list, and the fit of just these sites' rows."""

        def agreed():
            reports = [self[name].report() for name in at or names]
            lists = {
                self[name].membership.network.members.keys() == set(names) for name in at or names
            }
            calm = not any(each.missing or each.pending or each.problems for each in reports)
            return lists == {True} and calm and len({each.agreement for each in reports}) == 1

        await self.until(agreed)
        for name in at or names:
            rows = pooled({each: self.rows[each] for each in names})
            assert_least_squares(self[name].report().coefficients, rows)

    def link(self, name, other):
        return self[name].report().neighbours[other]

    def keyring(self, holder, folder="hq"):
        network = read_network(self.folder / folder)
        return Keyring(network.name, Credentials.load(network.credentials, holder))


@pytest.fixture
async def sites(tmp_path):
    yield (sites := Sites(tmp_path))
    await sites.stop(*list(sites.agents))


async def test_a_device_joins_with_its_own_key_and_its_own_list_while_nobody_else_is_told(sites):
    await sites.init(silent=["s2"])
    await run("join", sites.folder / "s3", "--id", "s3")
    request = sites.folder / "s3/s3.request"
    adding = "--request", request, "--neighbours=s2", "--address", next(sites.free)
    assert "not of agent s4" in await run("member", "add", sites.hq, "s4", *adding, status=1)
    assert "No agent has taken version 2" in await sites.member("add", "s3", *adding)
    assert not (sites.hq / "credentials/agent-s3.key").exists()
    sites.install("s3")
    await sites.start("s0", "s1", "s2", "s3")
    await sites.exact("s0", "s1", "s2", "s3")
    # A site's old file does not hide the newcomer from its status.
    told = await sites.status("s0")
    assert {name: each["list"] for name, each in told["versions"].items()} == dict.fromkeys(
        sites.rows, 2
    )
    assert all(each["software"] for each in told["versions"].values())


async def test_a_removal_reaches_an_agent_that_was_offline_and_cannot_listen(sites):
    await sites.init(silent=["s2"])
    await sites.start("s0", "s1", "s2")
    await sites.exact("s0", "s1", "s2")
    await sites.stop("s1", "s2")
    assert "Version 2 of the list is at s0" in await sites.member("remove", "s1")
    await sites.until(lambda: "s1" not in sites["s0"].network.members)
    assert "not known to have reached s2" in (await sites.status(status=1))["reasons"][0]

    # The removed device goes on, and s2 starts with no other neighbour.
    await sites.start("s1", "s2")
    await sites.exact("s0", "s2")
    # Word of its new list reaches s0 apart from its records.
    s0 = sites["s0"]
    await sites.until(lambda: s0.membership.describe(s0.report()).heard["s2"][1] == 2)
    await sites.status()
    more = regression_sites([9], seed=5)["s0"]
    await Client(read_network(sites.hq), "s0").add_rows(rows_of(more), "more")
    await sites.until(lambda: sites["s0"].report().rows == 21)
    held = sites["s1"].report().agreement
    sites.rows["s0"] = pooled({"old": sites.rows["s0"], "new": more})
    await sites.exact("s0", "s2")
    assert sites["s1"].report().agreement == held and sites["s1"].membership.version == 1
    assert {each.state for each in sites["s1"].report().neighbours.values()} != {"up"}
    await sites.stop("s0", "s1")
    await sites.start("s0")
    assert sites["s0"].membership.version == 2


async def test_no_member_removes_another_by_its_own_file(sites, caplog):
    await sites.init()
    await sites.start("s0", "s1", "s2")
    said = await run("member", "remove", sites.folder / "s1", "s2", status=1)
    assert "only the holder of authority.key" in said
    settings = read_settings(sites.folder / "s1")
    members = {name: settings.network.members[name] for name in ("s0", "s1")}
    members["s1"] = members["s1"].model_copy(update={"neighbours": ("s0",)})
    sites["s1"].update(settings | {"members": members, "removed": ("s2",)})
    assert "s1 ignores what its file says of s2" in caplog.text
    await sites.exact("s0", "s1", "s2")


async def test_a_revoked_key_loses_its_links_and_the_site_keeps_its_id_and_rows(sites):
    await sites.init()
    await sites.start("s0", "s1", "s2")
    more = rows_of(added := regression_sites([9], seed=5)["s0"])
    sites.install("s2", device="spare")
    await Client(read_network(sites.hq), "s2").add_rows(more, "more")
    sites.rows["s2"] = pooled({"old": sites.rows["s2"], "new": added})
    await sites.until(lambda: sites["s2"].report().rows == 21)
    await sites.exact("s0", "s1", "s2")

    await sites.member("revoke", "s2")
    await sites.until(lambda: sites.link("s1", "s2").state != "up")
    assert "is revoked" in sites.link("s1", "s2").problem
    (reason,) = (await sites.status(status=1))["reasons"]
    assert "the key of s2 is revoked" in reason
    await sites.exact("s0", "s1", "s2", at=["s0", "s1"])
    with pytest.raises(grpc.aio.AioRpcError, match="revoked or replaced"):
        async with dial(read_network(sites.folder / "s2"), "s2", "s1", "{}"):
            pass

    # A spare device has the file and a new key, and finds out that a batch is missing.
    await run("join", sites.folder / "spare", "--id", "s2")
    await sites.member("add", "s2", "--request", sites.folder / "spare/s2.request")
    with pytest.raises(BaygoError, match="not the listed one"):
        await Client(read_network(sites.hq), "s2").status()
    await sites.stop("s2")
    shutil.copy(sites.hq / "credentials/agent-s2.crt", sites.folder / "spare/credentials")
    await sites.start("s2", device="spare")
    await sites.until(lambda: "has lost rows" in str(sites["s2"].report().problems))
    await sites.exact("s0", "s1", "s2", at=["s0", "s1"])
    await Client(read_network(sites.folder / "spare"), "s2").add_rows(more, "more")
    await sites.exact("s0", "s1", "s2")
    await sites.status()


async def test_a_replaced_key_of_the_operator_loses_the_call_that_it_has_open(sites):
    await sites.init()
    await sites.start("s0")
    old, network = sites.keyring(OPERATOR).credentials, read_network(sites.hq)
    async with open_channel(network.members["s0"].address, "s0", old) as channel:
        call = SiteStub(channel).AddBatch()
        await call.write(messages.BatchPart(batch="unfinished"))
        await SiteStub(channel).Status(messages.StatusRequest())
        await sites.member("client", "operator")
        for refused in (call, SiteStub(channel).Status(messages.StatusRequest())):
            with pytest.raises(grpc.aio.AioRpcError, match="revoked or replaced"):
                await asyncio.wait_for(refused, 120)
    assert (await Client(read_network(sites.hq), "s0").status()).list_version == 2


async def test_an_old_copy_of_the_operators_file_undoes_no_revocation(sites):
    await sites.init()
    await sites.start("s0")
    before = (sites.hq / "network.toml").read_text()
    await sites.member("revoke", "predictor")
    (sites.hq / "network.toml").write_text(before)
    assert "took version 2" in await sites.member("remove", "s2")
    assert sites["s0"].membership.version == 3
    assert sites["s0"].keyring.certificates[Identity(Role.PREDICTOR)] == b""


@pytest.mark.parametrize("forgery", ["list", "record", "withdrawal", "removal"])
async def test_a_forgery_is_dropped_and_its_sender_named(sites, forgery):
    await sites.init()
    await sites.start("s0", "s1", "s2")
    await sites.exact("s0", "s1", "s2")
    relay, network = sites["s1"], read_network(sites.hq)
    ledger, keyring = relay.participant.learner.rule._ledger, relay.runner().roster.keyring
    await sites.stop("s1", "s2")
    before = sites["s0"].report().coefficients
    async with dial(network, "s1", "s0", sites["s0"].participant.specification()) as mock:
        if forgery == "list":
            listed = MemberList.of(network.model_copy(update={"edges": ()}), {})
            await mock.send(Piece(Batch((listed.signed(relay.keyring, 9),)).encode(), True))
        else:
            own, counter = ledger.own, 2**40 if forgery == "record" else TOMBSTONE
            record = alike(["s2"], counter, *[own.header, own.values] * (forgery == "record"))
            record = record if forgery == "removal" else signed(record, keyring)
            ahead = {"counters": np.array([0, 0, counter])}
            digest = replace(ledger.digest(), arrays=ahead)
            await mock.publish(encode_parcel(replace(digest, facts={**digest.facts, "whole": ""})))
            asked = await mock.next(Subscribe)
            await mock.send(
                Payload(asked.subscription, encode_parcel(record.pack(record.by_schema)))
            )
        await sites.until(lambda: sites.link("s0", "s1").rejected)
        problem = sites.link("s0", "s1").problem
    assert "from s1" in problem and "does not bear its signature" in problem
    assert sites["s0"].report().coefficients == before and sites["s0"].membership.version == 1


async def test_a_list_of_another_authority_is_refused_when_it_is_handed_over(sites, tmp_path):
    await sites.init()
    await sites.start("s0")
    await run("init", tmp_path / "other", "--agents=s0")
    stranger = replace(sites.keyring(AUTHORITY, "other"), network=sites["s0"].network.name)
    forged = MemberList.of(sites["s0"].network, {}).signed(stranger, 9)
    with pytest.raises(BaygoError, match="does not bear its signature"):
        await Client(read_network(sites.hq), "s0").publish(forged)
    assert sites["s0"].membership.version == 1


async def test_a_released_network_gets_its_list_with_its_own_authority_and_certificates(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    on_free_ports((devices := tmp_path / "networks/linear") / "network.toml")
    shutil.copytree(devices, hq := tmp_path / "networks/hq")
    keys = {path.name: path.read_bytes() for path in (hq / "credentials").iterdir()}
    async with AsyncExitStack() as stack:
        for name in read_network(devices).members:
            await stack.enter_async_context(peer.serve(devices / "network.toml", name))
        assert "Version 1 of the list is at" in await run("member", "sync", hq)
        await run("member", "revoke", hq, "operator")
        assert "revoked or replaced" in await run("status", devices, status=1)
    assert keys == {path.name: path.read_bytes() for path in (hq / "credentials").iterdir()}
