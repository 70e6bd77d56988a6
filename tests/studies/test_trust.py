"""What a command believes of an agent, what other sites are told, and studies under a new key."""

import asyncio
import shutil

import pytest

from peer.errors import BaygoError
from peer.membership.credentials import AUTHORITY, OPERATOR, Identity, Role
from peer.membership.documents import Document
from peer.runtime.client import Client
from peer.study.audit import AuditLog
from peer.study.disclosure import what_leaves
from peer.study.files import read_network
from peer.study.policy import ApprovalRule, Policy
from peer.study.register import Decision
from peer.study.submission import draft
from tests.faults.cluster import until
from tests.studies.sites import LINE, assert_pooled, patients
from tests.studies.test_life_of_a_study import run


def test_a_rule_on_columns_does_not_approve_a_study_that_renames_them(sites_of):
    network = read_network(sites_of("ab").folder / "a")
    study = draft(network, "x", LINE | {"names": "age,sex,other,cost,visits,days"})
    on_columns = Policy("rules", (ApprovalRule(columns="age,sex,cost"),))
    assert on_columns.approval(draft(network, "x", LINE), OPERATOR, "patients", ())
    assert not on_columns.approval(study, OPERATOR, "patients", ())
    assert "by position" in " ".join(what_leaves(study))


async def test_a_command_refuses_an_approval_that_an_agent_made_up(sites_of):
    sites = sites_of("ab", silent="b")
    await sites.start("a", approve="manual")
    study = (await sites.operator.submit("costs", **LINE)).partition("@")[2]
    gossip, body = sites["a"].gossip, Decision(approved=True, by="the officer of b").encode()
    gossip._hold(
        Document.signed(gossip.keyring, Identity(Role.AGENT, "b"), "decision", study, body)
    )
    with pytest.raises(BaygoError, match=r"a sent a forgery.* agent b does not bear its signature"):
        await sites.officer("b").show("costs")


async def test_why_rows_wait_is_told_to_their_site_and_to_no_other(sites_of, tmp_path):
    sites = sites_of("ab")
    await sites.start()
    await sites.ask("costs", **LINE)
    patients(9, 1).to_csv(path := tmp_path / "more.csv", index=False)
    await run("add-rows", tmp_path / "hq", path, "--id=a", "--study=costs")
    await until(lambda: "rows wait" in str(sites["a"].report("costs").notes))

    def told():
        views = (sites["a"].host.results.view("costs", Identity(Role.AGENT, n)) for n in "ab")
        return ["rows wait" in view.model_dump_json() for view in views]

    assert told() == [True, False]
    await sites.operator.stop("costs")
    await until(lambda: "costs" not in sites["a"].studies)
    assert told() == [True, False]


async def test_studies_and_stops_under_a_replaced_key_spread_once_renewed(sites_of, tmp_path):
    sites = sites_of("abc")
    await sites.start("ab")
    for name in ("costs", "ended"):
        await sites.operator.submit(name, **LINE)
    await sites.operator.stop("ended")
    await sites.heard_of("ended")
    await run("member", "client", tmp_path / "authority", "operator")
    for file in (tmp_path / "authority" / "credentials").glob("operator.*"):
        shutil.copy(file, tmp_path / "hq" / "credentials")
    await sites.start("c")
    await until(lambda: sites["c"].gossip.member_list.version == 2)
    await asyncio.sleep(0.2)
    assert not sites["c"].host.register.studies
    assert "baygo study renew" in await run("study", "show", tmp_path / "hq", "costs")
    with pytest.raises(BaygoError, match="only operator"):
        await sites.officer("a").renew("costs")

    await run("study", "renew", tmp_path / "hq", "ended", "costs")
    assert_pooled(await sites.operator.result("costs", timeout=120), sites.tables.values())
    await sites.heard_of("ended")
    assert sites["c"].host.register.find("ended").is_stopped
    assert {each["study"] for each in await sites.entries("c")} == {"costs"}
    assert not [each for each in await sites.operator.list() if each["needs_renewal"]]


async def test_a_certificate_that_names_nobody_is_not_the_operators(sites_of, tmp_path):
    await sites_of("ab").start("a")
    client = Client(read_network(tmp_path / "authority"), "a", caller=AUTHORITY)
    with pytest.raises(BaygoError, match="does not allow this call"):
        await client.documents("study")


async def test_a_revoked_key_has_no_say_in_a_result(sites_of, tmp_path):
    await (sites := sites_of("abc")).start()
    await sites.ask("costs", **LINE)
    await until(lambda: sites["a"].host.register.find("costs").state()[0] == "complete")
    await run("member", "revoke", tmp_path / "authority", "c")
    await until(lambda: sites["c"].gossip.member_list.version == 2)
    # The officer's own file still lists the old key.
    result = await sites.officer("a").result("costs", wait=False)
    assert result.outcome.agents["c"].posterior is None and result.complete


async def test_a_rejection_outlasts_a_thiefs_approval_and_the_new_key(sites_of, tmp_path):
    await (sites := sites_of("ab")).start(approve="manual")
    study = (await sites.operator.submit("costs", **LINE)).partition("@")[2]
    await sites.heard_of("costs")
    await sites.officer("b").reject("costs")
    await until(lambda: sites["b"].host.parts[study].has("rejection"))
    b, body = Identity(Role.AGENT, "b"), Decision(approved=True, by="a thief").encode()
    stolen = Document.signed(sites["b"].gossip.keyring, b, "decision", study, body, 9)
    store = sites["b"].membership._store
    await sites.stop("b")
    store._write(stolen)
    await run("member", "add", tmp_path / "authority", "b")
    shutil.copy(tmp_path / "authority" / "network.toml", tmp_path / "b")
    for file in (tmp_path / "authority" / "credentials").glob("agent-b.*"):
        shutil.copy(file, tmp_path / "b" / "credentials")
    await sites.start("b", approve="all")
    gossip = sites["a"].gossip
    # Until a has the new list, a decision under the old key is still current there.
    await until(lambda: gossip.member_list.version == 2)
    await until(lambda: (held := gossip.find("decision", study, b)) and gossip.is_current(held))
    assert not sites["a"].host.register.dossiers[study].decisions["b"].approved
    assert [each["event"] for each in await sites.entries("b")] == ["rejection"]


async def test_the_audit_shows_a_run_of_like_releases_as_one_line(sites_of, tmp_path):
    state = tmp_path / "state"
    for size, rows in ((10, 5), (20, 5), (40, 6)):
        AuditLog(state).append("release", "costs", kind="sums", rows=rows, bytes=size)
    text = await run("audit", sites_of("ab").folder / "a", "--state", state)
    first, second, last = text.splitlines()
    assert "2 times" in first and "30 bytes" in first and "40 bytes" in second
    assert "3 entries" in last
