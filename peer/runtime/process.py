"""An agent as a process: its state folder, signals, and a network file that changes."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import uvloop

from peer.data.formats.opening import is_path
from peer.errors import BaygoError
from peer.options import NAMED_SOURCES
from peer.protocol.node import Phase
from peer.runtime.agent import LIVE_KEYS, Agent
from peer.storage import file_name
from peer.study.files import read_settings
from peer.study.offer import UNNAMED, SiteOffer, names_a_study
from peer.study.plan import Plan, plan_agent, require_member
from peer.study.results import SavedPosterior, save_posterior
from peer.study.settings import Settings

log = logging.getLogger(__name__)

_RELOAD_SECONDS = 0.5

Companion = Callable[[Agent], Coroutine[Any, Any, None]]


def state_folder(settings: Settings, path: Path, agent: str) -> Path:
    member = settings.network.members.get(agent)
    own = member.state if member else None
    return own or (settings.run.out or path.parent) / "state" / file_name(agent)


def prepare(
    offer: SiteOffer, state: Path, factory: Any = None
) -> tuple[Callable[[], Agent], Plan | None]:
    """Makes the site's agent. If its network file names a study, this reads the rows for it."""
    settings, name, network = offer.settings, offer.site, offer.settings.network
    # The target of a file of arrays needs no name, so only its checkpoints may show a study.
    if names_a_study(settings) or factory or any(state.glob("checkpoint-*")):
        table = offer.data_sets.get(UNNAMED)
        plan = plan_agent(settings, name, table, factory, state, offer.floor, offer.used_rows)
        return lambda: Agent(plan, name, state, offer=offer), plan
    require_member(network, name)
    for source in (*offer.data_sets.values(), *network.members[name].data):
        if is_path(source) and source not in NAMED_SOURCES and not os.path.exists(source):
            raise BaygoError(f"cannot read {source}: there is no such file")
    linked = network.linked(settings.learning.seed)
    return lambda: Agent(linked, name, state, offer=offer), None


async def watch_file(agent: Agent, path: Path) -> None:
    """Applies each change to the network file. A file with a mistake changes nothing."""
    seen, first, told = None, None, None
    while True:
        try:
            status = path.stat()
            if seen != (seen := (status.st_mtime_ns, status.st_size, status.st_ino)):
                settings = await asyncio.to_thread(read_settings, path)
                network = settings.network
                if agent.id in network.removed and network.name == agent.network.name:
                    break
                agent.update(settings)
                first, told = first or settings, None
                if later := _needing_restart(first, settings, agent.id):
                    log.warning("%s takes its new %s only when restarted", agent.id, later)
        except FileNotFoundError:
            pass  # some editors remove a file for a moment while they save it
        except (OSError, BaygoError) as error:
            seen = None  # what failed may pass, such as a file that could not be read yet
            if told != (told := str(error)):
                log.warning("%s keeps its settings: %s", agent.id, error)
        await asyncio.sleep(_RELOAD_SECONDS)
    raise BaygoError(f"{agent.id} has been removed from the network")


def _needing_restart(old: Settings, new: Settings, agent: str) -> str:
    # `member add` spells out the graph and who shares the rows, and changes neither by that.
    before, after = old.given(), new.given()
    keys = (before.keys() | after.keys()) - {*LIVE_KEYS, "graph", "agents"}
    changed = [key for key in sorted(keys) if before.get(key) != after.get(key)]
    was, now = old.network.members[agent], new.network.members[agent]
    changed += [
        key for key in ("data", "metrics", "state") if getattr(was, key) != getattr(now, key)
    ]
    return ", ".join(changed + ["address"] * (was.bind != now.bind))


async def save_result(agent: Agent, folder: Path) -> None:
    """Once its rounds are over: a deployed agent has no launcher to hand its result to."""
    while agent.participant.node.phase is not Phase.FINISHED:
        await asyncio.sleep(_RELOAD_SECONDS)
    if (posterior := await agent.posterior()) is None:
        return
    saved = SavedPosterior.of(posterior, agent.study.schema, agent.report().missing)
    path = folder / "result.safetensors"
    try:
        await asyncio.to_thread(save_posterior, saved, path)
    except OSError as error:
        log.warning("%s cannot write %s: %s", agent.id, path, error.strerror)
    else:
        log.info("%s has finished its rounds, and wrote %s", agent.id, path)


def serve(make: Callable[[], Agent], companion: Companion, stop_signals: tuple[int, ...]) -> None:
    """Runs an agent and its companion until a signal comes or the companion ends."""

    async def main() -> None:
        stop = asyncio.Event()
        for number in stop_signals:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with make() as agent:
            endings = agent.serve_forever(), companion(agent), stop.wait()
            tasks = [asyncio.create_task(ending) for ending in endings]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            for task in done:
                task.result()

    uvloop.run(main())
