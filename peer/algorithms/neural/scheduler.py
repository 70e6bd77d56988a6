"""When an agent takes its next round, whom it weighs how much, and when it is done."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from peer.beliefs.parcel import InvalidParcel, Parcel

# A relay counts as this share of the largest site behind it. Below one, so that the weight of a
# site that has left dies out in a loop of relays.
_RELAYED = 0.9
_QUORUM = 0.75
_MOST_ROWS = 1e15


@dataclass(frozen=True)
class PeerProgress:
    """What a summary says of its sender. `weights` are those that it gives its own neighbours."""

    version: int
    rows: int
    waited_for: bool  # it has rounds of its own still to come
    weights: Mapping[str, float]

    def pack(self) -> Parcel:
        return Parcel(dict(vars(self)))

    @classmethod
    def unpack(cls, parcel: Parcel) -> PeerProgress:
        version, rows = parcel.fact("version", int), parcel.fact("rows", int)
        weights = parcel.fact("weights", dict)
        for number in (version, rows, *weights.values()):
            if not isinstance(number, int | float) or not 0 <= number <= _MOST_ROWS:
                raise InvalidParcel("its version, rows or weights are out of range")
        return cls(version, rows, parcel.fact("waited_for", bool), weights)


class RoundScheduler:
    """`progress` runs from 0 to 1 and sets the step size. It is pooled along with the weights, so
    a newcomer's rises and the others' falls, which gives them rounds in which to learn its rows.
    """

    def __init__(self, me: str) -> None:
        self.rows = 0
        self.progress = 0.0
        self.version = 0
        self._me = me
        self._peers: dict[str, PeerProgress] = {}
        self._weights: dict[str, float] = {}
        self._met: set[str] = set()
        self._is_starting = False
        self._at_last_round: dict[str, int] = {}  # each neighbour's version then
        self._pooled_version: dict[str, int] = {}  # the version last pooled
        self._pooled_at: dict[str, int] = {}  # the own version when that was
        self._progress_at_contact: dict[str, float] = {}  # the own progress when last in touch

    def announcement(self, waited_for: bool) -> PeerProgress:
        return PeerProgress(self.version, self.rows, waited_for, self._weights)

    def observe(
        self, reachable: Collection[str], heard: Collection[str], peers: dict[str, PeerProgress]
    ) -> None:
        """`peers` has those among `heard` whose summaries are valid."""
        self._met.update(heard)
        # Until the first training, a neighbour that is still starting may be the largest of all.
        self._is_starting = (
            not self._met.issuperset(reachable)
            and not self.version
            and not any(each.version for each in peers.values())
        )
        for name in sorted(peers.keys() - self._peers.keys()):
            # After a partition, half of the progress made apart is repeated, to reconcile the two.
            self.progress = min(
                self.progress, (self.progress + self._progress_at_contact.get(name, 0)) / 2
            )
        self._progress_at_contact |= dict.fromkeys(peers, self.progress)
        self._peers = peers
        self._weights = {
            name: _effective_rows(each.rows, each.weights, {self._me: 0, **peers})
            for name, each in peers.items()
        }

    def resume(self, version: int, progress: float, neighbours: tuple[str, ...]) -> None:
        self.version, self.progress = version, progress
        self._progress_at_contact = dict.fromkeys(neighbours, progress)

    def is_due(self) -> bool:
        """Whether most of the rows around, the own included, have moved on since the last round.

        This quorum bounds staleness: small sites wait for large ones, and a large one for nobody.
        It always holds at the agent whose last round began first, so there is no deadlock.
        """
        waiting = sum(
            self._weights[name]
            for name, each in self._peers.items()
            if each.waited_for and each.version == self._at_last_round.get(name)
        )
        total = self.rows + sum(self._weights.values())
        return waiting <= (1 - _QUORUM) * total and not self._is_starting

    def expects_news(self) -> bool:
        return any(each.waited_for for each in self._peers.values())

    def largest(self) -> int:
        return max((each.rows for each in self._peers.values()), default=0)

    def is_led(self, largest: int, known_rows: int) -> bool:
        """Whether the largest site is a quorum alone. It then has little to drift from."""
        around = self.rows + sum(each.rows for each in self._peers.values())
        return largest >= _QUORUM * max(known_rows, around)

    def has_news(self, name: str) -> bool:
        return self._weights[name] > 0 and self._peers[name].version != self._pooled_version.get(
            name, 0
        )

    def share(self, name: str, pooled: Collection[str] = ()) -> float:
        """The neighbour's weight, n_j / (n_i + n_j), counting what each relays.

        The neighbours already `pooled` in this round count towards n_i.
        """
        theirs = self._weights.get(name, 0)
        if not theirs:
            return 0.0
        known = {name: 0, **self._peers[name].weights}
        ours = _effective_rows(self.rows, self._weights, known)
        return theirs / (theirs + ours + sum(self._weights[each] for each in pooled))

    def age(self, name: str) -> int:
        """Rounds since the neighbour was last followed."""
        return max(1, self.version - self._pooled_at.get(name, 0))

    def record_pooling(self, name: str, version: int, progress: float, share: float) -> None:
        self._pooled_version[name], self._pooled_at[name] = version, self.version
        self.progress += share * (progress - self.progress)

    def advance(self, progress: float) -> None:
        """After a round's training."""
        self.progress, self.version = min(1.0, progress), self.version + 1
        self._at_last_round = {name: each.version for name, each in self._peers.items()}


def _effective_rows(rows: int, weights: Mapping[str, float], known: Mapping[str, object]) -> float:
    """An agent's own rows or, if more, what it relays from a neighbour that is not `known`."""
    behind = max((each for name, each in weights.items() if name not in known), default=0)
    # Its own training dilutes what it relays, wholly once it has a third as many rows.
    return max(rows, _RELAYED * behind - 2 * rows)
