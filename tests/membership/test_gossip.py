from collections import deque

import pytest

from peer.beliefs.parcel import InvalidParcel
from peer.membership.authority import Authority, issue_network
from peer.membership.credentials import AUTHORITY, OPERATOR, Credentials, Identity, Role
from peer.membership.documents import Document, Kind
from peer.membership.gossip import PIECE_BYTES, Gossip
from peer.membership.member_list import MemberList
from peer.membership.network import Network
from peer.membership.signing import Keyring, Revoked
from peer.protocol.events import ControlReceived, LinkOpened
from peer.protocol.messages import Piece

A = Identity(Role.AGENT, "a")
NOTE = Kind("note", [Role.AGENT], most_bytes=4 * PIECE_BYTES, most_per_origin=600)


class Agents(dict):
    def __init__(self, folder):
        issue_network(folder, "abc")
        self.folder, self.queue, self.rejected = folder, deque(), []
        for name in "abc":
            self.start(name)

    def keyring(self, holder):
        return Keyring("net", Credentials.load(self.folder, holder))

    def start(self, name):
        self[name] = Gossip(
            name,
            self.keyring(Identity(Role.AGENT, name)),
            lambda other, message: self.queue.append((name, other, message)),
            lambda *rejected: self.rejected.append(rejected),
            lambda document: None,
        )
        self[name].register(NOTE)

    def link(self, one, other):
        self[one].handle(LinkOpened(other))
        self[other].handle(LinkOpened(one))

    def deliver(self):
        while self.queue:
            sender, receiver, message = self.queue.popleft()
            self[receiver].handle(ControlReceived(sender, message))

    def listed(self, version, certificates):
        members = MemberList.of(Network().linked(0, "abc"), certificates)
        return members.signed(self.keyring(AUTHORITY), version)


@pytest.fixture
def agents(tmp_path):
    yield (agents := Agents(tmp_path))
    assert not agents.rejected


def test_a_new_link_brings_all_that_either_end_lacks_and_later_versions_follow(agents):
    for number in range(600):
        agents["a"].publish("note", str(number), b"first")
    agents["c"].publish("note", "long", bytes(range(256)) * (NOTE.most_bytes // 256))
    agents.link("a", "b")
    agents.link("b", "c")
    agents.deliver()
    agents["a"].publish("note", "7", b"second")
    agents.deliver()
    assert agents["a"].documents("note") == agents["c"].documents("note")
    assert len(agents["c"].documents("note")) == 601
    assert agents["c"].find("note", "7", A).body == b"second"
    with pytest.raises(InvalidParcel, match="600 note documents already"):
        agents["a"].publish("note", "one too many", b"")


def test_a_neighbour_that_does_not_read_is_sent_one_piece(agents):
    agents.link("a", "b")
    for number in range(20):
        agents["a"].publish("note", str(number), bytes(PIECE_BYTES))
    assert [type(message) for *_, message in agents.queue] == [Piece]


def test_only_a_kinds_own_roles_may_sign_it_and_within_its_size(agents):
    operator = agents.keyring(OPERATOR)
    for document, words in [
        (Document.signed(operator, OPERATOR, "note", "", b""), "may not sign"),
        (Document.signed(operator, OPERATOR, "members", "", b"{}"), "may not sign"),
        (Document.signed(operator, A, "note", "", b""), "does not bear"),
        (Document.signed(agents["a"].keyring, A, "note", "", bytes(1 << 20)), "is over"),
    ]:
        with pytest.raises(InvalidParcel, match=words):
            agents["b"].submit(document)


def test_an_older_list_never_comes_back(agents):
    assert agents["b"].submit(agents.listed(2, {A: b""}))
    assert not agents["b"].submit(agents.listed(1, {}))
    assert agents["b"].keyring.is_revoked("a")


def test_what_a_stolen_key_signed_spreads_no_further_and_gives_way_to_the_new_key(agents):
    stolen = Document.signed(agents["a"].keyring, A, "note", "", b"thief", version=2**62)
    agents["b"].submit(stolen)
    agents["c"].submit(stolen)
    listed = agents.listed(1, {A: Authority(agents.folder).issue(A)})
    agents.start("a")
    agents["a"].submit(listed)
    agents["b"].submit(listed)
    agents.link("a", "b")
    agents.deliver()
    assert agents["a"].documents("note") == [] and agents["b"].documents("note") == [stolen]
    with pytest.raises(Revoked):
        agents["b"].submit(stolen)
    agents["a"].publish("note", "", b"owner")
    agents.deliver()
    agents.link("b", "c")
    agents.deliver()
    assert agents["c"].find("note", "", A).body == b"owner"
