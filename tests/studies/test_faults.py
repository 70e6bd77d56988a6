"""Submissions and approvals among crashes and partitions, and damaged documents."""

import asyncio
import json
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from random import Random
from threading import Event
from types import SimpleNamespace

import pandas as pd
import pytest
import statsmodels.formula.api as smf

import peer
from peer.beliefs.parcel import InvalidParcel
from peer.errors import BaygoError
from peer.membership.credentials import OPERATOR
from peer.membership.documents import Document
from peer.protocol.events import LinkClosed
from peer.runtime.study_client import StudyClient
from peer.runtime.study_runner import StudyRunner
from peer.runtime.worker import Worker
from peer.study.disclosure import what_leaves
from peer.study.register import KINDS, Register, study_id
from tests.faults.cluster import until
from tests.faults.fuzzing import _FACTS
from tests.studies.sites import LINE, assert_pooled, patients


async def run_schedule(sites, seed):
    """Crashes are stops that lose the last checkpoints, or the whole state."""
    chance, names, apart = Random(seed), list(sites.tables), set()
    wanted = {"open": LINE | {"privacy": "open"}, "masked": LINE}
    acts = [("submit", study) for study in wanted]
    acts += [(site, study) for study in wanted for site in names]

    async def start(name):
        await sites.start(name, approve="manual")
        connections = sites[name]._connections
        send = connections.send

        def send_unless_apart(neighbour, *frame):
            if (name in apart) == (neighbour in apart):
                send(neighbour, *frame)
            else:
                asyncio.get_running_loop().call_soon(cut, name, neighbour)

        connections.send = send_unless_apart

    def cut(name, neighbour):
        if name in sites.live:
            sites[name]._connections.hang_up(neighbour)
            sites[name]._on_link(LinkClosed(neighbour))

    async def attempt(who, study):
        with suppress(BaygoError):
            if who == "submit":
                await sites.operator.submit(study, **wanted[study])
            else:
                await sites.officer(who).approve(study)
            acts.remove((who, study))

    for name in names:
        await start(name)
    for _ in range(25):
        name, draw = chance.choice(names), chance.random()
        if draw < 0.6 and acts:
            await attempt(*chance.choice(acts[:4]))
        elif draw < 0.7:
            apart.symmetric_difference_update({name})
        elif name not in sites.live:
            await start(name)
        elif len(sites.live) > 1:
            await sites.stop(name)
            for folder in (sites.folder / name / "state" / name).glob("studies/*/*/"):
                if chance.random() < 0.3:
                    shutil.rmtree(folder)
        await asyncio.sleep(10 ** chance.uniform(-3, -1))
    apart.clear()
    for name in sorted(set(names) - sites.live.keys()):
        await start(name)
    async with asyncio.timeout(120):
        while acts:
            await attempt(*acts[0])
    for study in wanted:
        result = await sites.operator.result(study, timeout=120)
        assert result.complete, (study, result.outcome.ending, result.outcome.shortfall())
        assert result.outcome.rows_used == 150 * len(names)
        assert_pooled(result, sites.tables.values())
    for name in names:
        events = [each["event"] for each in await sites.entries(name)]
        assert events[0] == "approval" and events.count("approval") == len(wanted)


@pytest.mark.parametrize("seed", range(2))
async def test_submissions_and_approvals_among_faults_end_exact(sites_of, seed):
    await run_schedule(sites_of("abc", graph="line"), seed)


async def test_a_wait_goes_on_if_rows_come_between_the_fetches_from_two_sites(
    sites_of, monkeypatch
):
    sites, view, more = sites_of("ab"), StudyClient.view, [patients(9)]
    await sites.start()
    await sites.ask("costs", privacy="open", **LINE)
    loop, fetched = asyncio.get_running_loop(), set()

    async def add_rows():
        await until(lambda: "b" in fetched)
        await sites.live["a"].study("costs").add_rows(more.pop())
        await until(lambda: sites["a"].report("costs").rows == 300)

    async def view_after_new_rows(client, agent, reference, wait=0, posterior=False):
        if posterior and agent == "a" and more:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(add_rows(), loop))
        answer = await view(client, agent, reference, wait, posterior)
        fetched.update([agent] if posterior else [])
        return answer

    monkeypatch.setattr(StudyClient, "view", view_after_new_rows)
    result = await sites.operator.result("costs", timeout=120)
    assert result.complete, result.outcome.shortfall()
    assert_pooled(result, [*sites.tables.values(), patients(9)])


async def test_a_fetched_posterior_comes_with_its_own_report(sites_of, monkeypatch):
    """Site b's rows reach a just after its posterior is read, while the event loop is busy."""
    sites = sites_of("ab")
    await sites.start("a")
    await sites.operator.submit("costs", privacy="open", **LINE)
    await until(lambda: "costs" in sites["a"].studies and sites["a"].report("costs").rows)
    runner = sites["a"].runner("costs")
    learner = runner.participant.learner

    def hear_of_b():
        learner.status = replace(learner.status, missing=())

    asking = asyncio.create_task(sites.live["a"].study("costs").result())
    await asyncio.sleep(0)
    runner._computer.submit(hear_of_b)
    time.sleep(0.1)
    assert not (await asking).complete


async def test_a_posterior_that_is_read_after_a_change_is_not_called_complete(
    sites_of, monkeypatch, tmp_path
):
    sites = sites_of("ab")
    await sites.start()
    await sites.ask("costs", privacy="open", **LINE)
    learner = sites["a"].runner("costs").participant.learner

    def result_after_news(result=learner.result):
        learner.status = replace(learner.status, pending=True)
        return result()

    monkeypatch.setattr(learner, "result", result_after_news)
    result = await sites.operator.result("costs", wait=False)
    result.save(tmp_path / "saved")
    assert not result.complete and not peer.load(tmp_path / "saved").complete


async def test_a_wait_ends_on_time_and_names_a_site_that_does_not_answer(sites_of, monkeypatch):
    monkeypatch.setattr("peer.runtime.study_client._STRAGGLER_SECONDS", 0.5)
    sites, is_over = sites_of("abc"), Event()
    await sites.start()
    await sites.ask("costs", privacy="open", **LINE)
    await until(lambda: "c" in sites["a"].host.register.find("costs").progress)
    sites["c"].runner("costs")._computer.submit(is_over.wait)
    try:
        await sites.live["a"].study("costs").add_rows(patients(9))
        await until(lambda: len({sites[name].report("costs").agreement for name in "bc"}) == 2)
        result = await sites.operator.result("costs", timeout=1)
    finally:
        is_over.set()
    assert not result.complete and "No answer came from" in result.outcome.shortfall()
    assert "c" in result.outcome.silent


async def test_a_study_that_is_stopped_before_its_totals_says_so(sites_of):
    sites = sites_of("abc")
    await sites.start()

    async def busy(*given):
        raise OSError("not yet")

    sites["c"].add_study = busy
    await sites.operator.submit("costs", **LINE)
    await until(lambda: all("costs" in sites[name].studies for name in "ab"))
    await sites.operator.stop("costs")
    await until(lambda: not any("costs" in sites[name].studies for name in "ab"))
    with pytest.raises(BaygoError, match="no rows were used: The study was stopped with"):
        await sites.operator.result("costs")


async def test_a_masked_study_takes_a_new_level_that_comes_with_a_restart(sites_of, caplog):
    sites = sites_of("abc")
    await sites.start()
    assert (await sites.ask("costs", **LINE)).complete
    await sites.stop()
    for seed, name in enumerate("abc", 10):
        more = patients(seed, 60).assign(sex="x")
        sites.tables[name] = pd.concat([sites.tables[name], more], ignore_index=True)
    await sites.start()
    agents = [sites[name] for name in "abc"]
    await until(
        lambda: all("costs" in a.studies and a.report("costs").rows == 210 for a in agents),
        lambda: caplog.text,
    )
    result = await sites.operator.result("costs", timeout=120)
    expected = smf.ols(LINE["formula"], pd.concat(sites.tables.values())).fit().params
    assert result.complete and "passes over" not in caplog.text, result.outcome.shortfall()
    assert result.estimates["sex=x"].mean == pytest.approx(expected["sex[T.x]"])


def test_a_read_that_its_loop_never_resumes_lets_the_thread_go():
    loop, runner = asyncio.new_event_loop(), SimpleNamespace(_computer=Worker("test"))
    reading = loop.create_task(StudyRunner._read(runner, lambda: 1))
    loop.call_soon(loop.stop)
    loop.run_forever()
    assert runner._computer.submit(lambda: 2).result(60) == 2
    assert loop.run_until_complete(reading) == 1
    loop.close()


def damaged(value, chance):
    if isinstance(value, dict) and value and chance.random() < 0.9:
        key = chance.choice(list(value))
        others = {name: each for name, each in value.items() if name != key}
        return others | ({key: damaged(value[key], chance)} if chance.random() < 0.9 else {})
    if isinstance(value, list) and value and chance.random() < 0.6:
        at = chance.randrange(len(value))
        return [*value[:at], damaged(value[at], chance), *value[at + 1 :]]
    return chance.choice([*_FACTS, "a", "age", "mlp", "social", "~", "~nobody/x", {"a": ["a"]}])


async def test_damaged_documents_are_refused_or_harmless(sites_of, tmp_path, cases=1500):
    sites, chance = sites_of("ab"), Random(0)
    await sites.start()
    await sites.ask("x", target="died", features="age,sex", algorithm="diffusion", rounds=2)
    dossier, offer = sites["a"].host.register.find("x"), sites["a"].host.offer
    async with asyncio.timeout(120):
        while len(dossier.progress) < 2:
            await asyncio.sleep(0.02)
    real = [each for kind in KINDS for each in sites["a"].gossip.documents(kind.name)]
    taken = 0
    for _ in range(cases):
        old = chance.choice([each for each in real if each.origin.agent != "a"])
        body = json.dumps(damaged(json.loads(old.body), chance)).encode()
        name = study_id(OPERATOR, body) if old.kind == "study" else old.name
        register = Register(Document(d.kind, name, d.origin, 1, d.body) for d in real if d != old)
        register.take(dossier.document) if old.kind != "study" else None
        try:
            found = register.take(Document(old.kind, name, old.origin, 1, body))
        except InvalidParcel:
            continue
        taken += 1
        assert register.studies and found.state() and what_leaves(found.submission)
        with suppress(BaygoError):
            agreement = found.agreement()
            # Whatever another site answers, this one reads no column that it did not offer.
            assert {*map(str.casefold, agreement.keys["features"])} <= {"age", "sex"}
            if taken % 5 == 0 and "a" in agreement.sites:
                offer.plan(found.submission, agreement, found.answers["a"].reading, "", tmp_path)
    assert 0.05 * cases < taken < 0.9 * cases
