"""What the user said, in a network file or as options: checked once, and never changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from inspect import get_annotations
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from peer.catalogue import ALGORITHMS, MODELS, algorithm_class, model_class, names_code
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.membership.members import AgentId, Edge, Member
from peer.membership.network import Network
from peer.options import Location, Names, Options, Source, Sources, flag, lower


def _model(model: str) -> str:
    if not names_code(model) and lower(model) not in MODELS:
        raise ValueError(f"use {', '.join(MODELS)} or module:factory, not {model!r}")
    return model if names_code(model) else model.strip().lower()


def _count_or_names(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    text = str(value).strip()
    if text.lstrip("-").isdecimal():
        return int(text)
    if not isinstance(value, str) or text.replace(".", "", 1).isdecimal():
        raise ValueError(f"give a whole number or a list of ids, not {value!r}")
    return [name.strip() for name in text.split(",")]


class Sites(Options):
    title = "Sites"

    data: Sources = ()
    agents: Annotated[int | tuple[AgentId, ...], BeforeValidator(_count_or_names)] | None = Field(
        None, description="How many agents share the rows, or their ids as A,B."
    )
    split: str = Field("iid", description="iid, paper, dirichlet:A or threshold:COL:V.")


class Streams(Options):
    title = "Streams"

    follow: bool = Field(
        False, description="Lasting agents go on reading their files as they grow."
    )
    feed: float = Field(
        0, ge=0, le=1e5, description="Rows a second for lasting agents on demo data."
    )


class Learning(Options):
    title = "Learning"

    model: Annotated[str, AfterValidator(_model)] | None = Field(
        None, description=f"{', '.join(MODELS)} or module:factory. Default: chosen from the target."
    )
    algorithm: Annotated[Literal[*ALGORITHMS], BeforeValidator(lower)] = Field(  # type: ignore[valid-type]
        "baygo", description="How agents learn from each other."
    )
    min_rows: int | None = Field(
        None,
        ge=1,
        description="The fewest rows of a class or level in a sum that others see; 1 turns the "
        "guard off. Default: each agent's own floor, 3; off where one user holds all rows.",
    )
    privacy: Annotated[Literal["auto", "open", "masked"], BeforeValidator(lower)] | None = Field(
        None,
        description="Whether members see each site's sums, or only their total. Default: auto, "
        "which masks fixed data on three or more separate agents.",
    )
    rounds: int | None = Field(None, ge=1, description="Stop each agent after this many rounds.")
    lockstep: bool | None = Field(
        None, description="Wait for neighbours each round. Default: for all algorithms but baygo."
    )
    seed: int = Field(0, description="Decides the split, the graph and every other draw.")


class Run(Options):
    title = "Running"

    test: Source | None = Field(None, description="Rows to score the result on.")
    until_accuracy: float | None = Field(
        None, gt=0, le=1, description="Stop when every agent has had this test accuracy."
    )
    timeout: float | None = Field(
        None,
        gt=0,
        description="Give up after this many seconds. Default: 600, which for a neural model "
        "count from its last progress.",
    )
    out: Location | None = Field(None, description="A folder for results and checkpoints.")
    history: Location | None = Field(
        None, description="A folder in which each agent keeps its posterior of every round."
    )
    history_every: int = Field(1, ge=1, description="Keep only one in this many rounds there.")
    history_of: Names | None = Field(None, description="Keep only these agents' there, as A,B.")


# The groups that every study has. The others come with the models and the algorithms.
COMMON = (Schema, Sites, Learning, Network, Run, Streams)


@dataclass(frozen=True)
class Settings:
    """`keys` holds the checked values of the keys that were given."""

    keys: Mapping[str, Any] = field(default_factory=dict)

    def __or__(self, keys: Mapping[str, Any]) -> Settings:
        return Settings({**self.keys, **keys})

    @cached_property
    def schema(self) -> Schema:
        return Schema.of(self.keys)

    @cached_property
    def sites(self) -> Sites:
        return Sites.of(self.keys)

    @cached_property
    def learning(self) -> Learning:
        return Learning.of(self.keys)

    @cached_property
    def network(self) -> Network:
        return Network.of(self.keys)

    @cached_property
    def run(self) -> Run:
        return Run.of(self.keys)

    @cached_property
    def streams(self) -> Streams:
        return Streams.of(self.keys)

    @property
    def is_streaming(self) -> bool:
        """Whether rows arrive or fade while the study runs."""
        return bool(self.streams.given() or self.keys.get("half_life"))

    def with_network(self, network: Network) -> Settings:
        return self | dict(network)

    def given(self) -> dict[str, Any]:
        """The keys that differ from their defaults, in the order of the help."""
        return {
            key: value
            for group, own in grouped(self.keys)
            for key, value in group.of(own).given().items()
        }


def groups() -> Iterator[tuple[type[Options], list[str]]]:
    """Each group of options with its keys. Models and algorithms are imported as they come up."""
    seen: set[type] = set()
    for leaf in chain(COMMON, map(model_class, MODELS), map(algorithm_class, ALGORITHMS)):
        bases: tuple[Any, ...] = leaf.__mro__
        for group in reversed(bases):
            if "title" in vars(group) and group not in seen:
                seen.add(group)
                own = (name for name in get_annotations(group) if name in group.model_fields)
                yield group, [name for name in own if not group.model_fields[name].exclude]


def grouped(keys: Mapping[str, Any]) -> Iterator[tuple[type[Options], dict[str, Any]]]:
    """`keys` by the group that defines them. Those of no group go to `Options` itself."""
    left, listed = dict(keys), groups()
    while left:
        group, names = next(listed, (Options, list(left)))
        if own := {name: left.pop(name) for name in names if name in left}:
            yield group, own


def parse(keys: Mapping[str, Any], where: str = "", folder: Path | None = Path()) -> Settings:
    """Of options, or of the file `where`. Paths start from `folder`; with None they are refused."""
    checked: dict[str, Any] = {}
    for group, own in grouped(keys):
        try:
            values = group.model_validate(own, context={"folder": folder})
        except ValidationError as invalid:
            raise BaygoError(_complaint(invalid.errors()[-1], where)) from None
        checked |= {key: getattr(values, key) for key in own}
    return Settings(checked)


def with_member(network: Network, name: str, changes: Mapping[str, Any]) -> Network:
    """With that member added or changed. `changes` are checked as options are."""
    known = network.members.get(name, Member()).given()
    try:
        changed = parse({"members": {name: {**known, **changes}}}).network.members
    except BaygoError as error:
        raise BaygoError(str(error).replace("--members", name, 1)) from None
    return network.with_members(network.members | changed)


def _complaint(error: Mapping[str, Any], where: str) -> str:
    place = [str(part) for part in error["loc"] if "[" not in str(part)]
    if error["type"] == "extra_forbidden":
        known = [key for _, keys in groups() for key in keys]
        known += [*Member.model_fields, *Edge.model_fields]
        near = get_close_matches(place[-1].lower(), known, n=1)
        hint = f"; did you mean {near[0]}?" if near else ""
        if near == place[-1:]:
            hint = f"; {near[0]} belongs " + ("above the tables" if place[1:] else "in a table")
        return f"{where}unknown key {'.'.join(place)}{hint}"
    name = ".".join(place) if where else flag("".join(place[:1]))
    message = error["msg"].removeprefix("Value error, ")
    found = f", not {error['input']!r:.100}" if message.startswith("Input should") else ""
    return f"{where}{name + ': ' if place else ''}{message}{found}"
