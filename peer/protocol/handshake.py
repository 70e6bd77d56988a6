"""Who may open a link, and which of two links between the same agents stays."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass

PROTOCOL = 2

# What settles a difference, by the first word of its key.
_REMEDIES = {
    "model": "--model",
    "target": "--model or --categorical",
    "column": "--features or --categorical",
    "values": "--categorical if the sites are not to code it alike",
    "kind": "sample DATA that has every spelling",
}


@dataclass(frozen=True, slots=True)
class Hello:
    protocol: int
    sender: str
    receiver: str
    incarnation: int
    specification: str
    uptime_seconds: float = 0.0


def objection(theirs: Hello, ours: Hello, neighbours: Collection[str]) -> str | None:
    """Why a link with the sender of `theirs` must be refused, in words for both ends."""
    problem = _objection(theirs, ours, neighbours)
    return problem and "".join(each if each.isprintable() else "?" for each in problem)


def _objection(theirs: Hello, ours: Hello, neighbours: Collection[str]) -> str | None:
    them, us = theirs.sender[:100], ours.sender
    if theirs.protocol != ours.protocol:
        return f"{them} speaks protocol {theirs.protocol} and {us} protocol {ours.protocol}"
    if theirs.receiver != us:
        return f"{them} expected {theirs.receiver[:100]} at this address, and found {us}"
    if them not in neighbours:
        return f"{them} is not a neighbour of {us} in the network file of {us}"
    if theirs.specification != ours.specification and (differences := _differences(theirs, ours)):
        return f"{them} and {us} are set up differently: {differences}"
    return None


def _differences(theirs: Hello, ours: Hello) -> str:
    own = json.loads(ours.specification)
    try:
        other = dict(json.loads(theirs.specification))
        # A site says how it codes a column only where its rows show it.
        own_codings, codings = own.pop("codings", {}), dict(other.pop("codings", {}))
    except (ValueError, TypeError, RecursionError):
        return "the specification cannot be read"
    for key in own_codings.keys() & codings.keys():
        own[key], other[key] = own_codings[key], codings[key]
    keys = sorted(key for key in {*own, *map(str, other)} if other.get(key) != own.get(key))
    found = "; ".join(
        f"{key:.100} is {other.get(key)!r:.200} at {theirs.sender} but {own.get(key)!r:.200} at "
        f"{ours.sender}"
        for key in keys
    )[:600]
    remedies = dict.fromkeys(_REMEDIES.get(key.partition(" ")[0]) for key in keys)
    advice = ", and ".join(filter(None, remedies))
    return found + (f". To settle it, give `init` {advice}" if advice else "")


def replaces(new: Hello, new_dialler: str, old: Hello, old_dialler: str) -> bool:
    """Whether a new link replaces the open one. Both ends reach the same answer.

    When neighbours dial each other at once, the link dialled by the lower id stays.
    """
    return new.incarnation != old.incarnation or new_dialler <= old_dialler
