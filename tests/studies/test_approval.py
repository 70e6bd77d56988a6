"""What may leave a site, who may say so, and the log of it."""

import errno
import json
import sys

import pytest

from peer.errors import BaygoError
from peer.membership.credentials import OPERATOR, Identity, Role
from peer.membership.documents import Document
from peer.protocol.messages import Accept, Offer, Payload, Summary
from peer.runtime import study_host
from peer.study import audit
from peer.study.files import read_network
from peer.study.policy import Policy
from peer.study.register import Decision, study_id
from peer.study.submission import draft
from tests.faults.cluster import until
from tests.studies.sites import LINE, assert_pooled


def record_frames(agent):
    sent, send = [], agent._connections.send

    def recording(neighbour, study, message, *channel):
        sent.append((study, message))
        send(neighbour, study, message, *channel)

    agent._connections.send = recording
    return sent


async def pass_on(agent, document):
    """As a member that checks nothing."""
    await until(lambda: agent.gossip._links)
    agent.gossip._hold(document)
    for name in agent.network.members[agent.id].neighbours:
        agent.gossip._links[name].have[document.key] = None
    agent.gossip._flush()


async def test_an_unapproved_site_sends_nothing_and_counts_once_it_approves(sites_of, monkeypatch):
    monkeypatch.setattr(study_host, "GRACE_SECONDS", 0.05)
    sites = sites_of("abc", silent="c")
    await sites.start("ab")
    await sites.start("c", approve="manual")
    sent = record_frames(sites["c"])
    await sites.operator.submit("costs", privacy="open", **LINE)
    await until(lambda: all("costs" in sites[name].studies for name in "ab"))
    await until(lambda: sites["a"].report("costs").missing == ("c",))
    await sites.heard_of("costs")
    partial = await sites.operator.result("costs", wait=False)
    assert not partial.complete and partial.outcome.missing == ["c"]
    assert_pooled(partial, [sites.tables[name] for name in "ab"])

    assert not [each for study, each in sent if study or isinstance(each, Offer | Accept)]
    signed = [each for kind in study_host.KINDS for each in sites["c"].gossip.documents(kind.name)]
    assert signed and not [each for each in signed if each.origin.agent == "c"]
    assert await sites.entries("c") == []
    with pytest.raises(BaygoError, match="only a site decides for itself"):
        await sites.operator.approve("costs")

    # Its agent does not listen, so its officer signs here and hands that to a neighbour.
    assert "unmasked" in " ".join((await sites.officer("c").show("costs"))["leaves"])
    await sites.officer("c").approve("costs")
    result = await sites.officer("c").result("costs", timeout=120)
    assert result.complete and result.outcome.rows_used == 450
    assert_pooled(result, sites.tables.values())
    approval, columns, sums, *_ = await sites.entries("c")
    assert (approval["event"], approval["by"]) == ("approval", "the officer of c")
    assert columns["kind"] == "names and kinds of columns"
    assert (sums["kind"], sums["rows"], sums["columns"]) == ("sums", 150, ["cost", "age", "sex"])
    assert sums["bytes"] >= 8 * 10  # the cross-products of four columns


async def test_nothing_leaves_while_its_entry_cannot_be_written(sites_of):
    sites = sites_of("ab")
    await sites.start()
    sent, log, full = record_frames(sites["b"]), sites["b"].host.audit, [True]
    append = log.append

    def append_unless_full(event, study, **facts):
        if full and facts.get("kind") == "sums":
            raise OSError(errno.ENOSPC, "No space left on device")
        append(event, study, **facts)

    log.append = append_unless_full
    await sites.operator.submit("costs", **LINE)
    await until(lambda: "costs" in sites["b"].studies and sites["b"].report("costs").problems)
    assert "No space left" in sites["b"].report("costs").problems[0]
    assert not [each for _, each in sent if isinstance(each, Summary | Payload)]
    full.clear()
    await until(lambda: not sites["b"].report("costs").problems)
    assert_pooled(await sites.operator.result("costs", timeout=120), sites.tables.values())


async def test_a_forged_study_or_approval_is_dropped_and_its_sender_named(sites_of, caplog):
    sites = sites_of("ab")
    await sites.start(approve="manual")
    await sites.operator.submit("costs", **LINE)
    await sites.heard_of("costs")
    dossier, keyring = sites["a"].host.register.find("costs"), sites["b"].keyring
    body = dossier.submission.model_copy(update={"name": "forged"}).encode()
    approval = Decision(approved=True, by="b").encode()
    forgeries = [
        Document.signed(keyring, OPERATOR, "study", study_id(OPERATOR, body), body),
        Document.signed(keyring, Identity(Role.AGENT, "a"), "decision", dossier.id, approval),
        # The submitter itself cannot change what an officer has been shown.
        Document.signed(keyring, Identity(Role.AGENT, "b"), "study", dossier.id, body, 2),
    ]
    for count, forgery in enumerate(forgeries, 1):
        await pass_on(sites["b"], forgery)
        await until(lambda n=count: sites["a"].report().neighbours["b"].rejected == n)
    assert any("from b" in each and "signature" in each for each in caplog.messages)
    assert [each.submission.name for each in sites["a"].host.register.studies] == ["costs"]
    assert not dossier.decisions and await sites.entries("a") == []
    with pytest.raises(BaygoError, match="only the operator"):
        await sites.officer("b").stop("costs")
    sites["b"].gossip.publish("stop", dossier.id, b"{}")
    await until(lambda: dossier.stoppers)
    assert not dossier.is_stopped


async def test_a_study_names_no_path_and_imports_only_what_the_site_allows(
    sites_of, tmp_path, monkeypatch
):
    (tmp_path / "their_code.py").write_text("def make(): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    sites = sites_of("ab")
    await sites.start(allow_modules=["their_code:other"])
    secret, me = str(tmp_path / "a" / "rows.csv"), Identity(Role.AGENT, "b")
    honest = draft(sites["b"].network, "x", LINE)
    paths = [{key: secret} for key in ("hypotheses", "test", "out", "history", "graph", "data")]
    paths += [{"algorithm": "diffusion", key: secret} for key in ("weights", "coordinates")]
    changes = [{"options": honest.options | each} for each in paths]
    changes += [{"data_set": secret}, {"options": {"members": {"a": {"data": secret}}}}]
    changes += [{"options": {"algorithm": "social"}, "tables": {"stream": secret}}]
    for count, change in enumerate(changes, 1):
        body = json.dumps(json.loads(honest.encode()) | change).encode()
        study = Document.signed(sites["b"].keyring, me, "study", study_id(me, body), body)
        await pass_on(sites["b"], study)
        await until(lambda n=count: sites["a"].report().neighbours["b"].rejected == n)
    assert not sites["a"].host.register.studies
    with pytest.raises(BaygoError, match="names a data set, and never a path"):
        await sites.operator.submit("x", data_set=secret, **LINE)

    views = {name: {"model": "their_code:make"} for name in "ab"}
    social = {"algorithm": "social", "views": views, "stream": "patients"}
    for name, options in {"own": {"model": "their_code:make"}, "views": social}.items():
        with pytest.raises(BaygoError, match="does not allow the code their_code:make"):
            await sites.ask(name, target="died", **options)
    assert "their_code" not in sys.modules


async def test_a_policy_approves_only_what_meets_a_whole_rule(sites_of, tmp_path):
    (path := tmp_path / "rules.toml").write_text(
        '[[approve]]\nsubmitters = ["operator"]\ndata_sets = ["patients"]\n'
        'columns = ["Age", "sex", "cost"]\nmodels = ["linear", "describe"]\n'
    )

    network, policy = read_network(sites_of("ab").folder / "a"), Policy.named(str(path))

    def approval(submitter=OPERATOR, data_set="patients", header=("age", "cost", "days"), **keys):
        options = {key: value for key, value in (LINE | keys).items() if value}
        return policy.approval(draft(network, "x", options), submitter, data_set, header)

    assert approval() == "rule 1 of rules.toml"
    assert approval(formula="cost ~ .", header=("age", "cost"))
    describe = {"model": "describe", "site_effects": None}
    assert approval(**describe)
    refused = [
        {"submitter": Identity(Role.AGENT, "operator")},
        {"data_set": "staff"},
        {"formula": "cost ~ age + log(days)"},
        {"formula": "cost ~ ."},
        {"where": "days > 3"},
        {"row_weights": "days"},
        {"model": None},
        {"model": "poisson"},
        describe | {"by": "died"},
    ]
    assert [keys for keys in refused if approval(**keys)] == []
    path.write_text('[[approve]]\ncolums = ["age"]\n')
    with pytest.raises(BaygoError, match=r"colums.*may have submitters"):
        Policy.named(str(path))


def test_any_change_to_the_log_shows_and_half_a_line_does_not(tmp_path):
    log, path = audit.AuditLog(tmp_path), tmp_path / audit.LOG
    for rows in range(4):
        log.append("release", "x", rows=rows, columns=["c" * 3000] * rows)
    with path.open("ab") as file:
        file.write(b'{"number": 5, "ti')
    audit.AuditLog(tmp_path).append("release", "x", rows=4)
    entries, problem = audit.verified(audit.lines_in(tmp_path))
    assert [each["rows"] for each in entries] == [0, 1, 2, 3, 4] and problem is None
    lines = path.read_bytes().splitlines(keepends=True)
    changed = [lines[0].replace(b'"rows": 0', b'"rows": 9'), *lines[1:]]
    swapped = [lines[1], lines[0], *lines[2:]]
    for damaged in (changed, swapped, lines[1:], lines[:-1], [], [*lines[:2], b"[]\n", *lines[3:]]):
        path.write_bytes(b"".join(damaged))
        assert audit.verified(audit.lines_in(tmp_path))[1]
    path.write_bytes(b"".join(lines[:-1]))
    log.append("release", "x", rows=5)
    assert audit.verified(audit.lines_in(tmp_path))[1]


async def test_the_founding_study_is_logged_and_has_a_result_under_one_sites_key(sites_of):
    sites = sites_of("abc", **LINE)
    for name in "abc":
        await sites.start(name, data=sites.tables[name])
    result = await sites.officer("b").result(timeout=120)
    assert result.complete and result.outcome.rows_used == 450
    assert_pooled(result, sites.tables.values())
    entries, problem = await sites.officer("a").audit()
    sums = [each for each in entries if each["kind"] == "masked sums"]
    assert problem is None and {each["study"] for each in sums} == {"default"}
    assert sum(each["bytes"] for each in sums) > 8 * 10
