"""Whether a running network is healthy, and if it is not, why.

Agents that share a live stream never hold the same records at one moment. So they are asked
again: all is well once each one's version vector covers what any had when first asked.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from peer.data.values import first_few
from peer.graph.topologies import reach
from peer.study.reports import AgentReport, is_complete

CATCH_UP_SECONDS = 10.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 1.0

Reports = Mapping[str, AgentReport]


@dataclass(frozen=True)
class Health:
    reports: Reports
    down: Mapping[str, str]  # members that were called in vain, and why
    reasons: tuple[str, ...]  # none if it is healthy
    streaming: bool = False  # the newest rows are still spreading


async def examine(
    ask: Callable[[], Awaitable[Mapping[str, AgentReport | str]]],
    members: Collection[str],
    patience: float = CATCH_UP_SECONDS,
    list_version: int = 0,
    revoked: Collection[str] = (),
    least_version: int = 0,
) -> Health:
    """`ask` calls some or all of `members`. The others are judged by what those say of them.

    A member of which nobody has heard is taken to have the list of `least_version`.
    """
    holders = dict.fromkeys((name for name in members if name not in revoked), least_version)
    first: Reports = {}
    deadline, pause = 0.0, _FIRST_PAUSE_SECONDS
    while True:
        answers = await ask()
        now = {name: each for name, each in answers.items() if isinstance(each, AgentReport)}
        down = {name: each for name, each in answers.items() if isinstance(each, str)}
        unaware = tuple(_unaware(now, holders, list_version))
        if faults := (*(f"Down: {why}" for why in down.values()), *_faults(now, members, down)):
            return Health(now, down, tuple(dict.fromkeys((*unaware, *faults))))
        if not first:
            first, deadline = now, time.monotonic() + patience
        if unaware:
            if time.monotonic() >= deadline:
                return Health(now, down, unaware)
            await asyncio.sleep(_LONGEST_PAUSE_SECONDS / 4)
            continue
        if is_complete(now, now) and (len(now) == len(members) or _are_idle(first, now)):
            return Health(now, down, ())
        streaming = _is_streaming(first, now)
        reasons = tuple(_lags(first, now, streaming))
        if streaming and not reasons:
            return Health(now, down, (), streaming)
        # Without a version vector there is no stream, and training takes longer than one waits.
        if time.monotonic() >= deadline or not all(each.versions for each in now.values()):
            return Health(now, down, reasons or ("The agents have yet to agree.",))
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def versions_of(reports: Reports) -> dict[str, tuple[str, int]]:
    """Each member's software and list, as it says itself or else as others last heard."""
    heard = [(n, (each[0], each[1])) for one in reports.values() for n, each in one.heard.items()]
    told = dict(sorted(heard, key=lambda pair: pair[1][1]))
    return told | {name: (each.software, each.list_version) for name, each in reports.items()}


def _unaware(reports: Reports, assumed: Mapping[str, int], newest: int) -> Iterator[str]:
    versions = {name: version for name, (_, version) in versions_of(reports).items()}
    newest = max([newest, *versions.values()])
    behind = [name for name, least in assumed.items() if versions.get(name, least) < newest]
    if reports and behind:
        yield (
            f"Version {newest} of the list of members is not known to have reached "
            f"{first_few(behind)}, where a removed device or a revoked key may still be served."
        )


def _faults(reports: Reports, members: Collection[str], down: Collection[str]) -> Iterator[str]:
    """The problems that do not pass by waiting, such as broken links and lost rows."""
    yield from _other_lists(reports, members)
    links: dict[str, set[str]] = {name: set() for name in reports}
    for name, report in reports.items():
        yield from (f"{problem.removesuffix('.')}." for problem in report.problems)
        for other in report.troubled:
            if other in members and other not in reports and other not in down:
                yield f"{other} reports a problem, such as lost rows: ask `baygo status` there."
        awaited = [other for other, seen in report.neighbours.items() if seen.state == "awaited"]
        if awaited and report.missing and report.phase == "idle":
            yield f"{name} is giving {first_few(awaited)} time to start."
        if others := [each for each in report.missing if each != name]:
            yield f"{name} lacks the data of {first_few(others)}."
        if name in report.missing:
            yield f"The model that {name} answers with has yet to include its own rows."
        for other in (other for other, seen in report.neighbours.items() if seen.state == "up"):
            links[name].add(other)
            links.setdefault(other, set()).add(name)
    for name, report in reports.items():
        for other, seen in report.neighbours.items():
            if other not in links and other not in down:
                yield seen.problem or f"{name} has no link to {other}."
            elif other not in reports and seen.stalls and not seen.considered:
                yield f"{name} asks {other} for its news, and gets no answer."
    # Where most members cannot be called, a path through them cannot be seen.
    if links.keys() >= set(members) - set(down) and (apart := _cut_off(links)):
        yield f"No working path joins {first_few(apart)} to the others."


def _other_lists(reports: Reports, members: Collection[str]) -> Iterator[str]:
    holders: dict[tuple[str, ...], list[str]] = {}
    for name, report in reports.items():
        holders.setdefault(report.members, []).append(name)
    for theirs, names in holders.items():
        gaps = {"lacks": set(members) - set(theirs), "also has": set(theirs) - set(members)}
        if told := " and ".join(
            f"{how} {first_few(sorted(ids))}" for how, ids in gaps.items() if ids
        ):
            yield (
                f"The list of members at {first_few(names)} {told}, unlike this one: "
                "`baygo member sync` hands out the authority's."
            )


def _cut_off(links: Mapping[str, set[str]]) -> list[str]:
    """Those outside the largest connected component."""
    left, largest = set(links), set[str]()
    while len(left) > len(largest):
        left -= (component := reach(links, min(left)))
        largest = max(largest, component, key=len)
    return sorted(links.keys() - largest)


def _are_idle(first: Reports, now: Reports) -> bool:
    """Whether none is stuck in fetching news from a member that cannot be asked."""
    return all(
        each.phase in ("idle", "gathering", "finished") or each.rounds > first[name].rounds
        for name, each in now.items()
    )


def _is_streaming(first: Reports, now: Reports) -> bool:
    """Whether a site has more rows since `first`, or one that is not asked has a newer record."""
    return any(
        each.rows > first[name].rows
        or any(
            new > old and origin not in now
            for origin, old, new in zip(
                each.members, first[name].versions, each.versions, strict=False
            )
        )
        for name, each in now.items()
    )


def _lags(first: Reports, now: Reports, streaming: bool) -> Iterator[str]:
    newest = [max(each) for each in zip(*(one.versions for one in first.values()), strict=False)]
    for name, each in now.items():
        held = zip(each.members, each.versions, newest, strict=False)
        if behind := [origin for origin, version, wanted in held if version < wanted]:
            yield f"{name} has not received the newest rows of {first_few(behind)}."
        elif each.interim or (
            each.pending and not (streaming and each.rounds > first[name].rounds)
        ):
            yield f"{name} is still learning, in round {each.rounds:,}."
