"""How long a node waits for a payload, on a virtual clock."""

from peer.protocol import effects, events
from peer.protocol.jobs import Published, Select, Selected, Stepped
from peer.protocol.messages import Payload, Subscribe, Summary, Unsubscribe
from peer.protocol.node import Node, Phase
from peer.protocol.settings import NodeSettings


class Follower:
    """A node whose one neighbour always has news, and is heard from twice a second."""

    def __init__(self):
        self.node, self.now, self.sent, self.taken = Node(["b"], NodeSettings()), 0.0, [], []
        self.waited = 0.0
        for event in (events.Started(), events.ChannelOpened("b")):
            self.handle(event)
        self.hear(Summary(1, 1, 0, b"news"))

    def hear(self, message):
        self.handle(events.Received("b", message))

    def handle(self, event):
        for effect in self.node.handle(event, self.now):
            match effect:
                case effects.Send(_, Subscribe() | Payload() as message):
                    self.sent.append(message)
                case effects.Compute(Select(summaries=summaries)):
                    self.handle(events.Computed(Selected("b" if summaries else None)))
                case effects.Compute(step):
                    self.taken += step.heard.values()
                    self.handle(events.Computed(Stepped(Published(b"own", lambda *_: b"all"))))
                case effects.Save():
                    self.handle(events.Saved())

    def wait(self, seconds):
        for _ in range(round(2 * seconds)):
            self.waited += 0.5 * (self.node.phase is Phase.SUBSCRIBED)
            self.now += 0.5
            self.handle(events.TimerFired())
            self.handle(events.Heard("b"))


def test_a_neighbour_that_never_answers_takes_little_of_the_time():
    follower = Follower()
    follower.wait(600)
    assert len(follower.sent) > 10 and follower.waited < 60


def test_news_that_was_not_delivered_keeps_the_network_from_looking_at_rest():
    follower = Follower()
    follower.now += 2
    follower.handle(events.TimerFired())
    assert follower.node.phase is Phase.IDLE
    assert follower.node.channels.neighbours["b"].channel.considered == 0


def test_a_late_answer_earns_the_time_that_a_slow_build_needs():
    follower = Follower()
    follower.wait(9)
    follower.hear(Payload(1, b""))
    # Each build takes as long, and the payload then comes in quick pieces.
    for _ in range(5):
        follower.wait(9)
        follower.hear(None)
        follower.hear(Payload(follower.sent[-1].subscription, b"slow"))
    assert follower.taken == [b"slow"] * 5


def test_a_neighbour_with_nothing_to_give_is_asked_again_only_when_its_summary_changes():
    follower = Follower()
    follower.hear(Payload(1, b""))
    follower.wait(60)
    assert len(follower.sent) == 1 and follower.taken == []
    follower.hear(Summary(2, 1, 0, b"better"))
    assert len(follower.sent) == 2


def test_a_build_that_ends_after_the_subscriber_gave_up_is_announced():
    follower = Follower()
    follower.hear(Subscribe(5, 1, b""))
    follower.hear(Unsubscribe(5))
    follower.handle(events.Served("b", b"all"))
    assert follower.sent[-1] == Payload(5, b"")


def test_an_old_summary_never_replaces_a_newer_one():
    follower = Follower()
    for sequence in (3, 2, 3):
        follower.hear(Summary(sequence, 1, 0, b"%d" % sequence))
    assert [each.body for each in follower.node.channels.neighbours["b"].channel.summaries] == [
        b"3"
    ]
