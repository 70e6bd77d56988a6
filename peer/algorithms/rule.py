"""What the one learner asks of an algorithm.

A round is adapt, publish, select, combine. A `FollowingRule` takes the payload of one neighbour a
round. Any other `Rule` hears all: its summary is all that it has to say, and `combine` gets the
latest summary of every live neighbour.

All methods run on the agent's one compute thread, except `Publication.payload`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Protocol, runtime_checkable

from peer.beliefs.parcel import Parcel
from peer.data.rows import Rows
from peer.membership.members import Roster as Roster
from peer.models.posterior import Estimate, Posterior
from peer.protocol.jobs import GatheringExpired


@dataclass(frozen=True)
class Withdrawal:
    """The site's order to take its rows out of every posterior, for good."""


@dataclass(frozen=True)
class Appended:
    """Rows from the site's file, which grows at its end. Plain `Rows` are a batch."""

    rows: Rows


@dataclass(frozen=True)
class Reload:
    """All the rows that the site has, in place of those given so far."""

    rows: Iterable[Rows | Appended]
    key: bytes | None  # for seals; None where the rows at hand are always the right ones
    whole: bool = True  # False if a file could not be read to its end
    # Makes these rows the record even if it had others, and is set once that has been done.
    replacing: Event | None = None


# What reaches an agent from its own site.
Instruction = Rows | Roster | Withdrawal
# What a rule that keeps evidence takes as well.
StreamInstruction = Instruction | Appended | Reload | GatheringExpired


@dataclass(frozen=True)
class Round:
    """`number` starts at 1. `reachable` holds the neighbours that are up or may yet start."""

    number: int
    reachable: tuple[str, ...]


@dataclass(frozen=True)
class Publication:
    """A snapshot for the neighbours. It must not change when the rule learns on.

    `payload(neighbour, request)` runs on the serving thread, one call at a time, while the compute
    thread may be adapting. It raises InvalidParcel for a bad request. Its answer may be lost.
    """

    summary: Parcel
    payload: Callable[[str, Parcel], Parcel] | None = None
    save_first: bool = False


@dataclass(frozen=True)
class Appraisal:
    """A neighbour's news. The highest `kl * weight` is followed; an unknown KL ranks last."""

    kl: float | None
    weight: float = 1.0


@dataclass(frozen=True)
class Status:
    """Where a rule stands, for reports and metrics. Read every round, so it must be cheap."""

    rows: int  # of this site, in use
    missing: tuple[str, ...]  # members whose data has not reached this agent
    pending: bool = False  # local work remains before the result is final
    agreement: str = ""  # if not empty, equal on agents that hold the same posterior
    left_out: Mapping[str, int] = field(default_factory=dict)  # rows, by reason
    estimates: Mapping[str, Estimate] = field(default_factory=dict)
    classes: tuple[str, ...] = ()  # that the estimates compare, the reference first
    quality: Mapping[str, float] = field(default_factory=dict)  # few, fixed names
    notes: tuple[str, ...] = ()  # sentences for the user
    own_notes: tuple[str, ...] = ()  # those of them that tell of this site's rows alone
    problems: tuple[str, ...] = ()  # why rows of this site do not count, and how to mend that
    written: int = 0  # bytes of the sums of its own rows that it has made since it started
    rows_in_all: int | None = None  # under masks: of all sites, in the last total
    alone: Mapping[str, bool] = field(default_factory=dict)  # whether each masked site passes so
    withdrawn: bool = False  # this site has withdrawn or been removed
    gathering: bool = False  # it waits for first records along a tree, until `GatheringExpired`
    versions: Iterable[int] = ()  # of the records held, in the order of the members
    interim: str = ""  # how the model that answers falls short of the final one, if it is a network
    rounds: int | None = None  # of training, if the rule `counts_rounds` and keeps their limit


class Rule(Protocol):
    def instruct(self, instruction: Instruction) -> None:
        """Takes more rows, a new roster or a withdrawal. Raises BaygoError if it cannot."""

    def adapt(self, round: Round) -> int:
        """The local update. Returns the rows processed, which drive the simulator's clock."""

    def publish(self) -> Publication | None:
        """Called after every `adapt`. None when the neighbours need not be told anything new."""

    def read(self, neighbour: str, parcel: Parcel) -> Any:
        """Checks and decodes one input of `combine`. Raises InvalidParcel, changing nothing."""

    def combine(self, round: Round, heard: Mapping[str, Any]) -> None:
        """Ends a round with what `read` returned, in neighbour order. `heard` may be empty."""

    def has_work(self, round: Round) -> bool:
        """Whether an asynchronous agent should go on to another round without any news."""

    def status(self) -> Status: ...

    def posterior(self) -> Posterior | None:
        """What this agent would answer with now; None while it knows of no rows."""

    def state(self) -> Parcel:
        """What a checkpoint must hold."""

    def restore(self, state: Parcel) -> None:
        """Called before the first round. Raises InvalidParcel, changing nothing."""


@runtime_checkable
class FollowingRule(Rule, Protocol):
    # Whether a neighbour with news is taken after being passed over for 2 x degree rounds.
    fair: bool

    def appraise(self, neighbour: str, summary: Parcel) -> Appraisal | None:
        """None when the neighbour has nothing new. Raises InvalidParcel."""

    def request(self, neighbour: str, summary: Parcel) -> Parcel:
        """What to ask of the chosen neighbour, whose summary was just appraised."""


@runtime_checkable
class ObservingRule(FollowingRule, Protocol):
    """A rule whose view of one neighbour depends on what the others say."""

    def observe(self, round: Round, summaries: Mapping[str, Parcel]) -> None:
        """Called before the appraisals of each selection. A bad summary comes empty."""
