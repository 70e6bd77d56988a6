"""Who may open a link, and which of two links between the same agents stays."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass

PROTOCOL = 2
UPGRADE = "Upgrade BayGO to one version at every site; state folders and credentials stay valid"
_UNLIKE = "are set up differently"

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
    return _printable(_objection(theirs, ours, neighbours))


def mismatch(them: str, theirs: str, us: str, ours: str) -> str | None:
    """How the specifications of two agents differ, if they do."""
    if theirs != ours and (differences := _differences(them, theirs, us, ours)):
        return _printable(f"{them} and {us} {_UNLIKE}: {differences}")
    return None


def is_refusal(problem: str) -> bool:
    """Whether no waiting will open the link. A refusal reaches the other end as words alone."""
    return _UNLIKE in problem or UPGRADE in problem


def with_remedy(refusal: str) -> str:
    """An agent of protocol 1 refuses a later one without saying what to do."""
    return f"{refusal}. {UPGRADE}" if refusal.endswith(" protocol 1") else refusal


def _printable(text: str | None) -> str | None:
    return text and "".join(each if each.isprintable() else "?" for each in text)


def _objection(theirs: Hello, ours: Hello, neighbours: Collection[str]) -> str | None:
    them, us = theirs.sender[:100], ours.sender
    if theirs.protocol != ours.protocol:
        versions = f"{them} speaks protocol {theirs.protocol} and {us} protocol {ours.protocol}"
        return f"{versions}. {UPGRADE}"
    if theirs.receiver != us:
        return f"{them} expected {theirs.receiver[:100]} at this address, and found {us}"
    if them not in neighbours:
        return f"{them} is not a neighbour of {us} in the network file of {us}"
    return mismatch(them, theirs.specification, us, ours.specification)


def _differences(them: str, theirs: str, us: str, ours: str) -> str:
    own = json.loads(ours)
    try:
        other = dict(json.loads(theirs))
        # A site says how it codes a column only where its rows show it.
        own_codings, codings = own.pop("codings", {}), dict(other.pop("codings", {}))
    except (ValueError, TypeError, RecursionError):
        return "the specification cannot be read"
    for key in own_codings.keys() & codings.keys():
        own[key], other[key] = own_codings[key], codings[key]
    keys = sorted(key for key in {*own, *map(str, other)} if other.get(key) != own.get(key))
    found = "; ".join(
        f"{key:.100} is {other.get(key)!r:.200} at {them} but {own.get(key)!r:.200} at {us}"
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
