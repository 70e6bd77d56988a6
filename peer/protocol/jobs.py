"""The work that a node hands to its learner, one job at a time, and what comes back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Step:
    """Ends round `ended` by combining `heard`, then adapts for round `begins` and publishes.

    `ended` is None for the first step, and `begins` for the last.
    """

    ended: int | None
    begins: int | None
    reachable: tuple[str, ...]
    heard: Mapping[str, bytes]
    instructions: tuple[object, ...]


@dataclass(frozen=True, slots=True)
class Select:
    round: int
    reachable: tuple[str, ...]
    summaries: Mapping[str, bytes]


@dataclass(frozen=True, slots=True)
class Published:
    """`serve(neighbour, request)` gives a payload, or None if the request was bad."""

    summary: bytes
    serve: Callable[[str, bytes], bytes | None]
    save_first: bool = False


@dataclass(frozen=True, slots=True)
class Stepped:
    published: Published | None
    has_work: bool = False
    rows_processed: int = 0
    gathering: bool = False  # the learner puts off some news, which it may do only for a while


@dataclass(frozen=True, slots=True)
class GatheringExpired:
    """The node's own instruction, when that while is over."""


@dataclass(frozen=True, slots=True)
class Selected:
    neighbour: str | None
    request: bytes = b""
    has_work: bool = False
    divergences: Mapping[str, float] = field(default_factory=dict)


Job = Step | Select
Outcome = Stepped | Selected
