"""A relay passes on a stage's total, or a masked result, only as a site has signed it."""

from dataclasses import replace

import numpy as np
import pytest

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.authority import issue_network
from peer.membership.credentials import Credentials, Identity, Role
from peer.membership.members import Roster
from peer.membership.signing import Forged, Keyring
from peer.totals.masking.stages import MaskedStages
from peer.totals.provenance import signed_total
from peer.totals.stages import Stage, Stages
from tests.faults.watching import watching_masks
from tests.totals.test_stages import Powers, about_to_deliver, assert_ends_at, gossip

MEMBERS = tuple("abcr")


@pytest.fixture
def rosters(tmp_path):
    issue_network(tmp_path, MEMBERS)
    keys = {name: Credentials.load(tmp_path, Identity(Role.AGENT, name)) for name in MEMBERS}
    return {name: Roster(name, (), MEMBERS, keyring=Keyring("", keys[name])) for name in MEMBERS}


def open_site(roster, number):
    powers = Powers(number)
    stages = Stages(roster, lambda *_: None, lambda headers: powers)
    stages.renew(*(("rows", np.ones(1)) if number else ()))
    return stages


@pytest.fixture
def line(rosters):
    numbers = {"a": 0.5, "r": 0, "b": 0.25, "c": 0.5}
    return [open_site(rosters[name], number) for name, number in numbers.items()]


def offered(giver, stage, total):
    parts = stage.heading() | total.under("total")
    return giver._table.pack({}) | parts.under("stage")


def test_a_relay_cannot_make_up_change_or_replay_a_total(line):
    gossip(line, 10)
    taker, relay = line[:2]
    genuine, version = relay.pack().part("stage.total"), taker.version
    state = Parcel({"product": 7.0, "done": 30, "final": True})
    made_up = Stage(relay.whole, 30, state)
    replayed = replace(relay.stage, number=30)
    assert 0 < relay.stage.number < 30
    for stage, total in [
        (made_up, relay._to_sign(made_up)),
        (made_up, signed_total(relay._to_sign(made_up), relay.roster)),
        (made_up, genuine | relay._to_sign(made_up)),
        (replayed, genuine),
        (replayed, genuine | relay._to_sign(replayed)),
    ]:
        with pytest.raises(InvalidParcel):
            taker.read(offered(relay, stage, total))
    assert taker.version == version
    assert_ends_at(line, 1.25)


def test_a_relay_cannot_make_up_change_or_replay_a_partial_sum(line):
    line = line[:3]  # so that it lies between the root and a site
    for each in line:
        each.set_roster(replace(each.roster, members=tuple("abr")))
    taker, relay, offer = about_to_deliver(line, "r")
    genuine, version = offer.part("stage.sum0"), taker.version
    other = Parcel(arrays={"values": genuine.arrays["values"] * 2})
    unsigned = Parcel(genuine.facts, other.arrays)
    for bad in (
        genuine | other,
        genuine | Parcel({"of": ["3"]}),
        signed_total(unsigned, relay.roster),
    ):
        with pytest.raises(InvalidParcel):
            taker.read(offer | bad.under("stage.sum0"))
    assert taker.version == version
    gossip(line, 10)
    with pytest.raises(InvalidParcel):
        taker.read(offer | taker.stage.heading().under("stage"))
    assert_ends_at(line, 0.75)


def test_a_relay_takes_the_total_again_when_its_signer_is_revoked(line):
    assert_ends_at(line, 1.25)
    relay = line[1]
    signer, stale = relay.pack().facts["stage.total.signer"], relay.pack()
    others = [each for each in line if each.roster.me != signer]
    for each in others:
        keyring = replace(each.roster.keyring, certificates={Identity(Role.AGENT, signer): b""})
        each.set_roster(replace(each.roster, keyring=keyring))
    relay.merge(relay.read(stale))
    assert not relay.stage.number
    assert_ends_at(others, 1.25)


class Count:
    def shape(self, state):
        return 1, 1

    def addend(self, state, masks):
        return np.array([[5]])

    def advance(self, state, total):
        return Parcel({"final": True, "count": int(total[0, 0])})

    def check(self, state):
        state.fact("count", int)


def test_a_site_that_enters_a_stage_again_adds_under_new_masks(rosters):
    line = [MaskedStages(rosters[name], "", lambda cohort: Count()) for name in "abcr"]
    for each in line:
        each.renew(*each.announcement(1, True, bytes(32)))
    for each in line[1:]:
        line[0].merge(line[0].read(each.pack()))
    with watching_masks() as sent:
        line[0].contribute()
        line[0]._enter(line[0].stage)
        line[0].contribute()
    assert len(sent) == 1 and line[0].must_announce


def test_a_relay_cannot_make_up_or_change_a_masked_result(rosters):
    line = [MaskedStages(rosters[name], "", lambda cohort: Count()) for name in "arbc"]
    for each in line:
        each.renew(*(each.announcement(1, True, bytes(32)) if each.roster.me != "r" else ()))
    gossip(line)
    taker, relay = line[:2]
    assert [each.result.facts["state.count"] for each in line] == [15] * 4
    changed = relay.result | Parcel({"state.count": 99, "order": 10**6})
    with pytest.raises(Forged):
        taker.read(relay.pack() | changed.under("result"))
    own = signed_total(changed | Parcel({"sites": ["r"]}), relay.roster)
    taker.merge(taker.read(relay.pack() | own.under("result")))
    assert taker.result.facts["state.count"] == 15
