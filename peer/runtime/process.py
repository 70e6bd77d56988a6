"""An agent as a process: its state folder, signals, and a network file that changes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import uvloop

from peer.assembly.results import SavedPosterior, save_posterior
from peer.config.files import read_network
from peer.config.network import Network
from peer.errors import BaygoError
from peer.protocol.node import Phase
from peer.runtime.agent import LIVE_KEYS, Agent
from peer.storage import file_name

log = logging.getLogger(__name__)

_RELOAD_SECONDS = 0.5

Chore = Callable[[Agent], Coroutine[Any, Any, None]]


def state_folder(network: Network, path: Path, agent: str) -> Path:
    member = network.members.get(agent)
    return (member and member.state) or (network.out or path.parent) / "state" / file_name(agent)


async def watch_file(agent: Agent, path: Path) -> None:
    """Applies each change to the network file. A file with a mistake changes nothing."""
    seen, first, told = None, None, None
    while True:
        try:
            status = path.stat()
            if seen != (seen := (status.st_mtime_ns, status.st_size, status.st_ino)):
                network = await asyncio.to_thread(read_network, path)
                if agent.id in network.removed and network.name == agent.network.name:
                    break
                agent.update(network)
                first, told = first or network, None
                if later := _needing_restart(first, network, agent.id):
                    log.warning("%s takes its new %s only when restarted", agent.id, later)
        except FileNotFoundError:
            pass  # some editors remove a file for a moment while they save it
        except (OSError, BaygoError) as error:
            seen = None  # what failed may pass, such as a file that could not be read yet
            if told != (told := str(error)):
                log.warning("%s keeps its settings: %s", agent.id, error)
        await asyncio.sleep(_RELOAD_SECONDS)
    raise BaygoError(f"{agent.id} has been removed from the network")


def _needing_restart(old: Network, new: Network, agent: str) -> str:
    # `member add` spells out the graph and who shares the rows, and changes neither by that.
    keys = Network.model_fields.keys() - {*LIVE_KEYS, "graph", "agents"}
    changed = [key for key in sorted(keys) if getattr(old, key) != getattr(new, key)]
    was, now = old.members[agent], new.members[agent]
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
    saved = SavedPosterior.of(posterior, agent.network, agent.report().missing)
    path = folder / "result.safetensors"
    try:
        await asyncio.to_thread(save_posterior, saved, path)
    except OSError as error:
        log.warning("%s cannot write %s: %s", agent.id, path, error.strerror)
    else:
        log.info("%s has finished its rounds, and wrote %s", agent.id, path)


def serve(make: Callable[[], Agent], chore: Chore, stop_signals: tuple[int, ...]) -> None:
    """Runs an agent and its chore until a signal comes or the chore ends."""

    async def main() -> None:
        stop = asyncio.Event()
        for number in stop_signals:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with make() as agent:
            endings = agent.serve_forever(), chore(agent), stop.wait()
            tasks = [asyncio.create_task(ending) for ending in endings]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            for task in done:
                task.result()

    uvloop.run(main())
