"""How the sites come to read their tables alike, from what each found in its own.

Every agent works the agreement out for itself. It depends only on the signed answers, and never
gives a site a column or a model that the site did not find itself.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field, field_validator

from peer.catalogue import MODELS
from peer.data.schema import Schema
from peer.data.spelling import merge_levels
from peer.data.values import key
from peer.errors import BaygoError
from peer.study.submission import Body, Submission
from peer.totals.masking.sites import FEWEST_SITES

# The keys of a schema that may differ between sites. Any other must be equal.
_MERGED = ("target", "features", "categorical", "yes_no", "levels", "classes")
# A difference is spread over at least so many sites, so that each one's share is small.
_SHARERS = 5


class Reading(Body):
    """What a site's table settled that the options had left open."""

    found: dict[str, Any]  # keys of `Schema`
    model: Literal[*MODELS] | None = None  # type: ignore[valid-type]
    binary: tuple[str, ...] = ()  # numeric columns of only 0 and 1
    codings: dict[str, str] = Field(default_factory=dict)
    # Under masks: whether its rows pass the guard alone, and what `UsedRows.closeness` gives.
    alone: bool = True
    close: dict[str, bool] = Field(default_factory=dict)

    @field_validator("found")
    @classmethod
    def _is_a_schema(cls, found: dict[str, Any]) -> dict[str, Any]:
        checked = Schema.model_validate(found).model_dump(mode="json")
        return {name: checked[name] for name in found}


@dataclass(frozen=True)
class Agreement:
    keys: Mapping[str, Any]  # to add to the study's options
    sites: tuple[str, ...]
    links: Mapping[str, tuple[str, ...]]  # among the sites and their relays
    notes: tuple[str, ...]
    # By an earlier study's digest, the sites that together hide this one's difference from it.
    sharers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def agree(
    submission: Submission, readings: Mapping[str, Reading], sites: Sequence[str]
) -> Agreement:
    """Among `sites`, which have not declined. Raises BaygoError, with the remedy."""
    if not sites or not readings:
        raise BaygoError("no site takes part")
    if submission.is_masked and len(sites) < FEWEST_SITES:
        raise BaygoError(
            f"masks need {FEWEST_SITES} sites, and there are only {' and '.join(sites)}: submit "
            "it with --privacy open"
        )
    readings = dict(sorted(readings.items()))
    asked, vertical = submission.settings.schema, submission.algorithm.vertical
    schemas = {name: asked.knowing(**each.found) for name, each in readings.items()}
    features, notes = _shared_features(schemas)
    if conflict := next(_conflicts(readings, schemas, () if vertical else features), None):
        raise BaygoError(conflict)
    first, every = next(iter(readings.values())), schemas.values()
    used = {*map(key, features)}
    dropped = set() if vertical else {key(n) for s in every for n in s.features or ()} - used

    def union(lists: list[Any]) -> list[str]:
        names = {key(name): name for names in reversed(lists) for name in names or ()}
        return [names[each] for each in sorted(names.keys() - dropped)]

    spellings = {key(name): name for name in features}
    levels: dict[str, list[Sequence[str]]] = {}
    for name, found in (item for each in every for item in each.levels.items()):
        if key(name) not in dropped:
            levels.setdefault(spellings.setdefault(key(name), name), []).append(found)
    keys = first.found | {
        "categorical": union([each.categorical for each in every]),
        "yes_no": union([each.yes_no for each in every]),
        "levels": {name: merge_levels(lists) for name, lists in levels.items()},
        "classes": asked.classes or merge_levels([each.classes or () for each in every]) or None,
    }
    # In a vertical partition each site keeps its own.
    keys = {k: v for k, v in keys.items() if k != "features"} if vertical else keys
    keys |= {} if vertical else {"features": features}
    if first.model:
        keys["model"] = first.model
        notes.append(
            f"The model is {first.model}, as every site's rows suggest. --model overrides."
        )
    links = _connected(submission, sites)
    if relays := sorted(links.keys() - set(sites)):
        notes.append(f"Only relaying, with none of their rows: {', '.join(relays)}.")
    sharers = dict(_sharers(readings)) if submission.is_masked else {}
    return Agreement(keys, tuple(sites), links, () if vertical else tuple(notes), sharers)


def _sharers(readings: Mapping[str, Reading]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """By earlier study, the sites that pad together. One that declines later still counts."""
    for study in {
        name for each in readings.values() for name, close in each.close.items() if close
    }:
        close = {site: each.close[study] for site, each in readings.items() if study in each.close}
        if len(close) >= FEWEST_SITES:
            # A small site may be unable to bring a share, so it is asked only for want of others.
            able = [site for site in close if close[site] or readings[site].alone]
            asked = able if len(able) >= FEWEST_SITES else list(close)
            ranked = sorted(asked, key=lambda site: (not close[site], site))
            yield study, tuple(ranked[: max(sum(close.values()), _SHARERS)])


def _shared_features(schemas: Mapping[str, Schema]) -> tuple[list[str], list[str]]:
    """Those that every site has, and a note on each of the others."""
    held = {site: set(map(key, each.features or ())) for site, each in schemas.items()}
    features, notes, seen = [], [], set()
    for name in (name for each in schemas.values() for name in each.features or ()):
        if key(name) in seen:
            continue
        seen.add(key(name))
        if lacking := [site for site, own in held.items() if key(name) not in own]:
            notes.append(f"The column {name!r} is left out: it is not at {', '.join(lacking)}.")
        else:
            features.append(name)
    return features, notes


def _conflicts(
    readings: Mapping[str, Reading], schemas: Mapping[str, Schema], features: Collection[str]
) -> Iterator[str]:
    def differ(what: str, values: Mapping[str, object], remedy: str) -> Iterator[str]:
        holders = {str(value): site for site, value in reversed(list(values.items()))}
        if len(holders) > 1:
            told = " but ".join(
                f"{value:.200} at {site}" for value, site in list(holders.items())[:2]
            )
            yield f"{what} is {told}. Submit it again with {remedy}"

    yield from differ("the model", {n: each.model for n, each in readings.items()}, "--model")
    targets = {site: key(each.target or "") for site, each in schemas.items()}
    yield from differ("the target", targets, "--target")
    yes_no = {key(name) for each in schemas.values() for name in each.yes_no}
    for name in filter(None, (next(iter(schemas.values())).target, *features)):
        kinds = {
            site: "categorical" if each.is_categorical(name) else "numeric"
            for site, each in schemas.items()
            if key(name) not in yes_no & set(map(key, readings[site].binary))
        }
        yield from differ(f"the column {name!r}", kinds, "--categorical, or without that column")
    for name in sorted({name for each in readings.values() for name in each.codings}):
        codings = {n: each.codings[name] for n, each in readings.items() if name in each.codings}
        remedy = "--categorical, if the sites are not to code it alike"
        yield from differ(f"what was found as the {name}", codings, remedy)
    for name in sorted({n for each in readings.values() for n in each.found} - set(_MERGED)):
        found = {site: each.found.get(name) for site, each in readings.items()}
        yield from differ(f"`{name}`", found, "options that leave this to no site's table")


def _connected(submission: Submission, sites: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The links among the sites, and among the members on the paths that join them."""
    links, members, parents = submission.links, set(sites), {sites[0]: sites[0]}
    # A breadth-first search in which a site costs nothing, so that a path has the fewest relays.
    queue = deque([sites[0]])
    while queue:
        for other in links[name := queue.popleft()]:
            if other not in parents and (other in members or submission.algorithm.asynchronous):
                parents[other] = name
                queue.appendleft(other) if other in members else queue.append(other)
    if apart := sorted(members - parents.keys()):
        raise BaygoError(f"no links among the sites that take part join {apart[0]} to {sites[0]}")
    for name in sites:
        while (name := parents[name]) not in members:
            members.add(name)
    return {n: tuple(o for o in links[n] if o in members) for n in links if n in members}
