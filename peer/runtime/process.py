"""An agent as a process: signals, a network file that changes, and reports to a launcher."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import uvloop

from peer.assembly.plan import plan_agent
from peer.assembly.reports import finite
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.config.files import read_network
from peer.config.network import Network
from peer.errors import BaygoError
from peer.runtime.agent import LIVE_KEYS, Agent
from peer.runtime.launcher import ALIVE_SECONDS, ERROR, REPORT, RESULT
from peer.storage import file_name
from peer.wire.parcels import encode_parcel

log = logging.getLogger(__name__)

_RELOAD_SECONDS = 0.5
_REPORT_SECONDS = 0.05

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


def run_for_launcher(path: str, id: str, pipe: Connection) -> None:
    """The launcher reads reports and, at the end, asks for the result."""
    gc.freeze()  # collecting what the fork server imported would only copy its pages
    logging.basicConfig(format="%(message)s")
    try:
        network = read_network(path)
        plan, state = plan_agent(network, id), state_folder(network, Path(path), id)
        serve(lambda: Agent(plan, id, state), lambda agent: _report(agent, pipe), (signal.SIGTERM,))
    except BaygoError as error:
        pipe.send_bytes(ERROR + str(error).encode())
        sys.exit(1)


async def _report(agent: Agent, pipe: Connection) -> None:
    """Ends when the launcher does, however it dies."""
    loop, last, sent_at = asyncio.get_running_loop(), "", 0.0

    def wake() -> None:
        loop.remove_reader(pipe.fileno())
        agent.changed.set()

    try:
        while True:
            agent.changed.clear()
            if last != (last := agent.report().to_json()) or loop.time() > sent_at + ALIVE_SECONDS:
                pipe.send_bytes(REPORT + last.encode())
                sent_at = loop.time()
            if pipe.poll():
                pipe.recv_bytes()
                scoring = asyncio.create_task(_result(agent))
                while not (await asyncio.wait([scoring], timeout=ALIVE_SECONDS))[0]:
                    pipe.send_bytes(REPORT + last.encode())
                pipe.send_bytes(REPORT + agent.report().to_json().encode())
                await asyncio.to_thread(pipe.send_bytes, RESULT + scoring.result())
            loop.add_reader(pipe.fileno(), wake)
            os.set_blocking(pipe.fileno(), True)  # uvloop has changed it
            await asyncio.sleep(_REPORT_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(agent.changed.wait(), ALIVE_SECONDS)
    except (EOFError, OSError):
        return
    finally:
        loop.remove_reader(pipe.fileno())


async def _result(agent: Agent) -> bytes:
    posterior, test = await agent.result()
    packed = posterior.pack().under("posterior") if posterior else Parcel()
    try:
        return encode_parcel(packed | Parcel({"test": finite(test)}))
    except InvalidParcel:
        return encode_parcel(Parcel({"test": {}}))  # it has diverged, as its report says
