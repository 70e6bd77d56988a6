"""A spanning tree that every agent can work out from the graph alone."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from peer.graph.topologies import Graph


@dataclass(frozen=True)
class Branch:
    """One agent's place in the tree."""

    is_root: bool
    children: frozenset[str]


def spanning_tree(graph: Graph) -> dict[str, Branch]:
    """That of a greedy telephone broadcast: each agent that is reached calls one more in its turn.

    An agent takes one payload a round, so it should have few children: on a complete graph this
    is the binomial tree. Each connected part has a root, which is its first of the highest degree.
    """
    children: dict[str, list[str]] = {}
    roots = set()
    for root in sorted(graph, key=lambda name: (-len(graph[name]), name)):
        if root in children:
            continue
        roots.add(root)
        children[root], callers = [], deque([(root, iter(graph[root]))])
        while callers:
            caller, others = turn = callers.popleft()
            if (
                called := next((name for name in others if name not in children), None)
            ) is not None:
                children[caller].append(called)
                children[called] = []
                callers += turn, (called, iter(graph.get(called, ())))
    return {name: Branch(name in roots, frozenset(each)) for name, each in children.items()}
