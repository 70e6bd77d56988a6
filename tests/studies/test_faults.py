"""Submissions and approvals among crashes and partitions, and damaged documents."""

import asyncio
import json
import shutil
from contextlib import suppress
from random import Random

import pytest

from peer.beliefs.parcel import InvalidParcel
from peer.errors import BaygoError
from peer.membership.credentials import OPERATOR
from peer.membership.documents import Document
from peer.protocol.events import LinkClosed
from peer.study.disclosure import what_leaves
from peer.study.register import KINDS, Register, study_id
from tests.faults.fuzzing import _FACTS
from tests.studies.sites import LINE, assert_pooled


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
            for folder in (sites.folder / name / "state" / name).glob("studies/*/*"):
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
        assert result.complete and result.outcome.rows_used == 150 * len(names), result
        assert_pooled(result, sites.tables.values())
    for name in names:
        events = [each["event"] for each in await sites.entries(name)]
        assert events[0] == "approval" and events.count("approval") == len(wanted)


@pytest.mark.parametrize("seed", range(2))
async def test_submissions_and_approvals_among_faults_end_exact(sites_of, seed):
    await run_schedule(sites_of("abc", graph="line"), seed)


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
