"""Channels and liveness of two multiplexers on one link, on a virtual clock."""

from collections import Counter, deque
from random import Random

import pytest

from peer.protocol import effects, events
from peer.protocol.jobs import Published, Select, Selected, Stepped
from peer.protocol.messages import Control, Heartbeat, Offer, Subscribe, Summary
from peer.protocol.multiplexer import Multiplexer
from peer.protocol.node import Node
from peer.protocol.settings import NodeSettings

OTHER = {"a": "b", "b": "a"}


class Pair:
    """Each node publishes one summary that is unique to it. With `follow`, a asks b for more."""

    def __init__(self, follow=False):
        self.now, self.follow, self.sent, self.bodies = 0.0, follow, [], {}
        self.ends = {name: Multiplexer(name, NodeSettings(), "first") for name in OTHER}
        self.nodes, self.pipes = {}, {name: deque() for name in OTHER}
        for name in OTHER:
            self.add(name, "first")
        for name in OTHER:
            self.tell(name, events.LinkOpened(OTHER[name]))

    def add(self, name, study, specification="{}"):
        self.nodes[name, study] = node = Node([OTHER[name]], NodeSettings())
        self.bodies[name, study] = b"%d" % len(self.sent) + name.encode() + study.encode()
        self.perform(name, self.ends[name].add(study, node, specification, self.now))

    def remove(self, name, study):
        del self.nodes[name, study]
        self.perform(name, self.ends[name].remove(study, self.now))

    def tell(self, name, event):
        self.perform(name, self.ends[name].handle(event, self.now))

    def perform(self, name, todo):
        for study, effect in todo:
            match effect:
                case effects.Send(_, message):
                    self.sent.append(message)
                    self.pipes[name].append(effect)
                    continue
                case effects.Compute(Select(summaries=summaries)):
                    chosen = self.follow and "b" in summaries
                    done = events.Computed(Selected("b" if chosen else None))
                case effects.Compute():
                    done = events.Computed(Stepped(Published(self.bodies[name, study], print)))
                case effects.Save():
                    done = events.Saved()
                case _:
                    continue
            self.perform(name, self.ends[name].handle_for(study, done, self.now))

    def deliver(self, sender):
        sent = self.pipes[sender].popleft()
        if isinstance(sent.message, Control):
            self.tell(OTHER[sender], events.ControlReceived(sender, sent.message))
        else:
            self.tell(OTHER[sender], events.Received(sender, sent.message, sent.channel))

    def drain(self, senders=OTHER):
        while busy := [name for name in senders if self.pipes[name]]:
            self.deliver(busy[0])

    def wait(self, seconds, awake=OTHER):
        """Returns how often a timer rang."""
        end, rings = self.now + seconds, 0
        while (due := min((self.ends[name].deadline(), name) for name in awake))[0] <= end:
            self.now, rings = max(self.now, due[0]), rings + 1
            self.tell(due[1], events.TimerFired())
            if awake == OTHER:
                self.drain()
        self.now = end
        return rings

    def heard(self, name, study):
        channel = self.nodes[name, study].channels.neighbours[OTHER[name]].channel
        return channel and [summary.body for summary in channel.summaries]


@pytest.mark.parametrize("seed", range(4))
def test_however_additions_and_removals_cross_a_study_is_open_just_if_both_hold_it(seed):
    chance = Random(seed)
    for _ in range(150):
        pair = Pair()
        for _ in range(chance.randint(1, 60)):
            name, study = chance.choice("ab"), chance.choice(["first", "second"])
            if chance.random() < 0.35:
                (pair.remove if (name, study) in pair.nodes else pair.add)(name, study)
            elif pair.pipes[name]:
                pair.deliver(name)
        pair.drain()
        for name, study in pair.nodes:
            far = OTHER[name], study
            assert pair.heard(name, study) == ([pair.bodies[far]] if far in pair.nodes else None)


def test_a_study_follows_its_own_neighbours_and_leaves_the_others_alone():
    pair = Pair()
    for name in OTHER:
        pair.add(name, "second")
    for neighbours in ((), ("b",)):
        changed = events.NeighboursChanged(neighbours)
        pair.perform("a", pair.ends["a"].handle_for("second", changed, 0))
        pair.drain()
        assert bool(pair.heard("b", "second")) == bool(neighbours) and pair.heard("b", "first")


def test_an_agent_without_the_study_says_nothing_and_is_not_told_its_specification():
    pair = Pair()
    pair.drain()
    pair.sent.clear()
    pair.add("a", "second", '{"column secret": "numeric"}')
    pair.drain()
    assert pair.sent == [Offer("second", 1)]
    assert pair.ends["a"].problem("second", "b") == "b does not hold the study second"


def test_a_study_that_is_set_up_differently_stays_shut_and_both_ends_say_why():
    pair = Pair()
    pair.add("a", "second", '{"model": "linear"}')
    pair.add("b", "second", '{"model": "poisson"}')
    pair.drain()
    for name, other in OTHER.items():
        assert pair.heard(name, "second") is None and pair.heard(name, "first")
        assert "'poisson' at b" in pair.ends[name].problem("second", other)


def test_idle_traffic_and_timers_do_not_grow_with_the_studies():
    def idle(count):
        pair = Pair()
        for number in range(count):
            for name in OTHER:
                pair.add(name, f"study {number}")
        pair.wait(60)
        assert all(pair.heard(name, study) for name, study in pair.nodes)
        pair.sent.clear()
        for node in pair.nodes.values():
            node.handle = None
        return pair.wait(100), Counter(pair.sent)

    assert idle(50) == idle(0) == (100, {Heartbeat(): 100})


def test_silence_takes_every_study_down_and_a_frozen_neighbour_is_asked_only_once():
    pair = Pair(follow=True)
    for name in OTHER:
        pair.add(name, "second")
    while not (pair.heard("a", "first") and pair.heard("a", "second")):
        pair.deliver("b" if pair.pipes["b"] else "a")
    pair.wait(11, awake="a")
    assert sum(isinstance(message, Subscribe) for message in pair.sent) == 2
    assert [pair.nodes["a", study].channels.reachable() for study in ("first", "second")] == [
        ()
    ] * 2


def test_a_frame_of_any_study_shows_that_a_stalled_neighbour_is_worth_asking_again():
    pair = Pair(follow=True)
    pair.drain("b")
    pair.wait(5, awake="a")
    assert sum(isinstance(message, Subscribe) for message in pair.sent) == 1
    pair.tell("a", events.Received("b", Summary(1, 1, 0, b""), channel=9))
    assert isinstance(pair.sent[-1], Subscribe)
