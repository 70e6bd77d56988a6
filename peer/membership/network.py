"""A network: members, links and credentials. What it learns is a study."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from peer.data.side_tables import read_text_table
from peer.errors import BaygoError
from peer.graph.topologies import NAMES, Graph, from_edges, is_named, named_graph
from peer.graph.trees import spanning_tree
from peer.membership.members import MOST_MEMBERS, AgentId, Edge, Member, Roster, check_id
from peer.options import Location, Options, locate


def _graph(graph: str, info: ValidationInfo) -> str:
    return graph.lower() if is_named(graph) else str(locate(graph, info))


class Network(Options):
    title = "Network"

    format: Literal[1] = 1
    name: str = "baygo"
    graph: Annotated[str, AfterValidator(_graph)] | None = Field(
        None, description=f"{NAMES} or a table of edges. Default: degree 4."
    )
    insecure: bool = Field(False, description="Plaintext: anyone who reaches an agent can join.")
    max_message_mb: int | None = Field(
        None, ge=1, le=2000, description="Default: 64, or 1024 if neural or masked."
    )
    credentials: Location | None = None
    removed: tuple[AgentId, ...] = ()
    members: dict[AgentId, Member] = Field(default_factory=dict)
    edges: tuple[Edge, ...] = ()
    signed_list: str | None = Field(None, repr=False)  # as `baygo member` last wrote it

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if both := sorted(self.members.keys() & set(self.removed)):
            raise ValueError(f"{both[0]} was removed for good, and can only return under a new id")
        for edge in self.edges:
            if strangers := sorted(set(edge.between) - self.members.keys()):
                raise ValueError(f"an entry of edges names {strangers[0]}, which is not a member")
        return self

    @property
    def neighbours(self) -> Graph:
        """Of a network that has been `linked`, in order of id."""
        return {name: self.members[name].neighbours or () for name in sorted(self.members)}

    def rosters(self) -> dict[str, Roster]:
        members, removed = tuple(sorted(self.members)), tuple(sorted(self.removed))
        tree = spanning_tree(self.neighbours)
        return {
            name: Roster(name, member.neighbours or (), members, removed, branch=tree[name])
            for name, member in self.members.items()
        }

    def roster(self, me: str, sites: Collection[str] | None = None) -> Roster:
        """For a study among `sites`, or among all members: it uses the edges between them."""

        def among(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(name for name in names if sites is None or name in sites)

        members, removed = among(sorted(self.members)), among(sorted(self.removed))
        graph = {name: among(self.members[name].neighbours or ()) for name in {me, *members}}
        return Roster(me, graph[me], members, removed, branch=spanning_tree(graph)[me])

    def with_members(self, members: Mapping[str, Member]) -> Self:
        return self.model_copy(update={"members": dict(members)})

    def linked(self, seed: int, ids: Sequence[str] = (), graph: Graph | None = None) -> Self:
        """With a member for each of `ids`, if any are given, and all neighbours spelt out."""
        ids = list(ids or self.members)
        if not 0 < len(ids) <= MOST_MEMBERS:
            raise BaygoError(f"a network has from 1 to {MOST_MEMBERS:,} members, not {len(ids):,}")
        try:
            members = {check_id(name): self.members.get(name) or Member() for name in ids}
        except ValueError as error:
            raise BaygoError(str(error)) from None
        graph = self._graph_of(members, seed) if graph is None else graph
        members = {
            n: each
            if each.neighbours == graph[n]
            else each.model_copy(update={"neighbours": graph[n]})
            for n, each in members.items()
        }
        return self.model_copy(update={"members": members, "graph": None})

    def _graph_of(self, members: Mapping[str, Member], seed: int) -> Graph:
        ids, listed = list(members), {name: each.neighbours for name, each in members.items()}
        if self.graph is None and any(others is not None for others in listed.values()):
            return from_edges(ids, ((name, other) for name in ids for other in listed[name] or ()))
        if self.graph is None or is_named(self.graph):
            return named_graph(self.graph, ids, seed)
        if not os.path.isfile(self.graph):
            raise BaygoError(f"the graph {self.graph} is not a file, nor one of {NAMES}")
        spellings = {name.casefold(): name for name in ids}

        def member(text: str) -> str:
            return spellings.get(text.casefold(), text)

        rows = read_text_table(self.graph, expected=("source", "target"))
        return from_edges(ids, ((member(row["source"]), member(row["target"])) for row in rows))
