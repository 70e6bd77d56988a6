"""An agent that the launcher has started: its reports, and at the end its result."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.errors import BaygoError
from peer.limits import exhausted
from peer.protocol.settings import NodeSettings
from peer.runtime.agent import Agent
from peer.runtime.launcher import ALIVE_SECONDS, ERROR, REPORT, RESULT
from peer.runtime.process import serve, state_folder
from peer.runtime.staging import Staged
from peer.study.floor import ONE_OWNER
from peer.study.plan import Plan, plan_agent
from peer.study.reports import finite
from peer.wire.parcels import encode_parcel

_REPORT_SECONDS = 0.05
_STARTING_AT_ONCE = 8
# All members are known to be starting, which takes hundreds of them a while on one machine.
_TIMING = NodeSettings(gather_seconds=NodeSettings.join_seconds)


def run_for_launcher(staged: Staged, id: str, pipe: Connection) -> None:
    """The launcher reads reports and, at the end, asks for the result."""
    if sys.platform == "linux":
        # Agents outnumber the cores, and one that ran at every message would find cold caches.
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    logging.basicConfig(format="%(message)s")
    try:
        plan = _without_early_dials(plan_agent(staged.settings, id, floor=ONE_OWNER), id)
        state = state_folder(staged.settings, staged.file, id)
        serve(
            lambda: Agent(
                plan,
                id,
                state,
                timing=_TIMING,
                rows_are_fixed=True,
                certificates=staged.certificates,
            ),
            lambda agent: _report(agent, pipe),
            (signal.SIGTERM,),
        )
    except Exception as error:
        limit = exhausted(error)
        if not limit and not isinstance(error, BaygoError):
            raise
        problem = str(error) if isinstance(error, BaygoError) else f"{id} has stopped: {limit}"
        with suppress(OSError):  # the launcher may have heard it from another, and gone
            pipe.send_bytes(ERROR + problem.encode())
        sys.exit(1)


def _without_early_dials(plan: Plan, id: str) -> Plan:
    """Members start in their order. One that starts much later is left to dial this agent."""
    members = dict(plan.network.members)
    if members[id].address:
        later = list(members)[list(members).index(id) + _STARTING_AT_ONCE :]
        for name in set(members[id].neighbours or ()).intersection(later):
            members[name] = members[name].model_copy(update={"address": None})
    return replace(plan, network=plan.network.with_members(members))


async def _report(agent: Agent, pipe: Connection) -> None:
    """Ends when the launcher does, however it dies."""
    loop, last, sent_at = asyncio.get_running_loop(), "", 0.0

    is_asked = False

    def wake() -> None:
        nonlocal is_asked
        is_asked = True
        loop.remove_reader(pipe.fileno())
        agent.changed.set()

    def listen() -> None:
        loop.add_reader(pipe.fileno(), wake)
        os.set_blocking(pipe.fileno(), True)  # uvloop has changed it

    listen()
    try:
        while True:
            agent.changed.clear()
            report = agent.report()
            if last != (last := report.to_json()) or loop.time() > sent_at + ALIVE_SECONDS:
                pipe.send_bytes(REPORT + last.encode())
                sent_at = loop.time()
            if is_asked:
                is_asked = False
                pipe.recv_bytes()
                scoring = asyncio.create_task(_result(agent))
                while not (await asyncio.wait([scoring], timeout=ALIVE_SECONDS))[0]:
                    pipe.send_bytes(REPORT + last.encode())
                last, result = scoring.result()
                pipe.send_bytes(REPORT + last.encode())
                await asyncio.to_thread(pipe.send_bytes, RESULT + result)
                listen()
            await _next_change(agent)
    except (EOFError, OSError):
        return
    finally:
        loop.remove_reader(pipe.fileno())


async def _next_change(agent: Agent) -> None:
    """It waits longer while the agent has work left, since the run cannot end before that."""
    await asyncio.sleep(_REPORT_SECONDS)
    with suppress(TimeoutError):
        async with asyncio.timeout(ALIVE_SECONDS):
            await agent.changed.wait()
    learner = agent.participant.learner
    pause = min(_REPORT_SECONDS * (5 + len(learner.status.missing) / 5), ALIVE_SECONDS / 2)
    with suppress(TimeoutError):
        async with asyncio.timeout(pause):
            while learner.passed is None and (learner.status.pending or learner.status.missing):
                agent.changed.clear()
                await asyncio.sleep(_REPORT_SECONDS)
                await agent.changed.wait()


async def _result(agent: Agent) -> tuple[str, bytes]:
    """With the report that describes it."""
    (posterior, test), report = await agent.result(), agent.report().to_json()
    packed = posterior.pack().under("posterior") if posterior else Parcel()
    try:
        return report, encode_parcel(packed | Parcel({"test": finite(test)}))
    except InvalidParcel:
        return report, encode_parcel(Parcel({"test": {}}))  # it has diverged, as its report says
