"""Seeded joins, removals and revocations amid crashes and partitions, with real keys.

The network is simulated. A revoked device runs on in a thief's hands, who adds rows or withdraws,
until the site is given a new key. In the end all must hold the fit of the members' true rows.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from random import Random

from peer.algorithms.rule import Withdrawal
from peer.membership.authority import Authority, issue_network
from peer.membership.credentials import AUTHORITY, Credentials, Identity, Role, issued_certificate
from peer.membership.member_list import KIND, MemberList
from peer.membership.network import Network
from peer.membership.signing import Keyring
from peer.protocol import events
from peer.sim.simulator import Faults, Simulation
from peer.study.reports import is_complete
from peer.study.study import FOUNDING
from tests.faults.cluster import assert_least_squares
from tests.problems import plan_for, pooled, regression_sites


def agent(name):
    return Identity(Role.AGENT, name)


class Fleet(Simulation):
    """Links open, and lists are exchanged without one, by the rules of the runtime."""

    def __init__(self, plan, faults, folder, members):
        issue_network(folder, plan.sites)
        self.folder, self.members, self.removed, self.version = folder, members, [], 0
        self.certificates = {agent(n): issued_certificate(folder, agent(n)) for n in plan.sites}
        self.installed = {}  # each device's credentials, and the list that came with them
        self.sign()
        for name in members:
            self.install(name)
        super().__init__(plan, faults)
        self.at(0, self._exchange_lists)

    def sign(self):
        network = Network(graph="ring", removed=self.removed).linked(0, self.members)
        self.version += 1
        authority = Keyring("", Credentials.load(self.folder, AUTHORITY))
        self.newest = MemberList.of(network, self.certificates).signed(authority, self.version)

    def install(self, name):
        self.installed[name] = Credentials.load(self.folder, agent(name)), self.newest

    def start(self, name):
        if name in self.installed:
            super().start(name)

    def _open_gossip(self, name):
        credentials, listed = self.installed[name]
        self._rosters[name] = replace(self._rosters[name], keyring=Keyring("", credentials))
        gossip = super()._open_gossip(name)
        if not gossip.member_list or gossip.member_list.rank < listed.rank:
            gossip.restore(listed)
        self._set_roster(name, gossip)
        gossip.register(KIND, lambda _: self.at(self.now, partial(self._follow, name, gossip)))
        return gossip

    def _set_roster(self, name, gossip):
        network = MemberList.read(gossip.member_list).over(Network(), None)
        if name in network.members:
            self._rosters[name] = replace(network.roster(name), keyring=gossip.keyring)

    def _follow(self, name, gossip):
        if name not in self.agents or self.gossip(name) is not gossip:
            return
        self._set_roster(name, gossip)
        process, roster = self._processes[name], self._rosters[name]
        self._tell(
            process, FOUNDING, self.agents[name], events.NeighboursChanged(roster.neighbours)
        )
        self.instruct(name, roster)
        for other in list(self.agents):
            if not self._admits(name, other):
                self._hang_up(name, other)
            self._dial(name, other)

    def _trusts(self, name, other):
        return self.gossip(name).keyring.lists(agent(other), self.gossip(other).keyring.certificate)

    def _admits(self, name, other):
        return other in self._rosters[name].neighbours and self._trusts(name, other)

    def _dial(self, one, other):
        both_run = {one, other} <= self.agents.keys()
        if both_run and self._admits(one, other) and self._admits(other, one):
            super()._dial(one, other)

    def _exchange_lists(self):
        for name in self.agents:
            apart = [other for other in self.agents if (name, other) not in self._links]
            other = self._random.choice(apart)
            if self._joined(name, other) and self._trusts(name, other):
                self.gossip(other).submit(self.gossip(name).member_list)
        self.at(self.now + 2, self._exchange_lists)

    def crash(self, name, wipe=False):
        super().crash(name, wipe)
        for other in self.agents:
            self._hang_up(name, other)


def run_schedule(seed, folder, **options):
    """Returns what happened. Raises AssertionError unless the network ends exact."""
    chance, happened = Random(seed), Counter()
    sites = regression_sites([chance.randint(10, 20) for _ in range(7)], seed=seed)
    plan = plan_for(sites, seed=seed, site_effects="none", **options)
    faults = Faults(chance.uniform(0, 0.2), chance.uniform(0, 0.2), 10 ** chance.uniform(-3, -0.5))
    waiting, stolen = ["s4", "s5", "s6"], set()
    fleet = Fleet(plan, faults, folder, ["s0", "s1", "s2", "s3"])

    def hand_out():
        fleet.sign()
        if running := [name for name in fleet.members if name in fleet.agents.keys() - stolen]:
            fleet.gossip(chance.choice(running)).submit(fleet.newest)

    def renew(name):
        fleet.certificates[agent(name)] = Authority(folder).issue(agent(name))
        wipe = name in stolen or chance.random() < 0.3
        if name not in fleet.agents:
            fleet.start(name)
        fleet.crash(name, wipe)
        stolen.discard(name)
        hand_out()
        fleet.install(name)
        fleet.start(name)

    for _ in range(14):
        fleet.run_until(fleet.now + chance.choice([0.001, 0.05, 1, 4]))
        name = chance.choice(fleet.members)
        event = chance.choice(["join", "remove", "revoke", "renew", "crash", "crash", "partition"])
        if event == "join" and waiting:
            fleet.members.insert(chance.randrange(len(fleet.members)), name := waiting.pop())
            hand_out()
            fleet.install(name)
            fleet.start(name)
        elif event == "remove" and len(fleet.members) > 3:
            fleet.members.remove(name)
            fleet.removed.append(name)
            stolen.discard(name)
            hand_out()
        elif event == "revoke" and name in fleet.agents:
            fleet.instruct(name, chance.choice([Withdrawal(), plan.sites["s0"].rows]))
            fleet.run_until(fleet.now + chance.choice([0, 0.01, 1]))
            fleet.certificates[agent(name)] = b""
            stolen.add(name)
            hand_out()
        elif event == "renew":
            renew(name)
        elif event == "crash" and name in fleet.agents:
            fleet.crash(name, wipe=chance.random() < 0.3)
        elif event == "crash":
            fleet.start(name)
        elif event == "partition":
            fleet.partition(chance.sample(list(sites), chance.choice([0, 2, 3])))
        else:
            continue
        happened[event] += 1

    fleet.partition(())
    for name in sorted(stolen):
        renew(name)
    for name in fleet.members:
        if name not in fleet.agents:
            fleet.start(name)
    hand_out()

    def has_settled():
        reports = {name: fleet.agents[name].report() for name in fleet.members}
        lists = {fleet.gossip(name).member_list.version for name in fleet.members}
        return lists == {fleet.version} and is_complete(fleet.members, reports)

    deadline, calm = fleet.now + 300, 0
    while calm < 3:
        assert fleet.now < deadline, {name: fleet.agents[name].report() for name in fleet.members}
        fleet.run_until(fleet.now + 1)
        calm = calm + 1 if has_settled() else 0
    for name in fleet.members:
        report = fleet.agents[name].report()
        assert_least_squares(report.coefficients, pooled({n: sites[n] for n in fleet.members}))
        assert not any(each.rejected for each in report.neighbours.values()), report
    assert not [pair for pair in fleet._links if len(set(pair) & set(fleet.removed)) == 1]
    return happened
