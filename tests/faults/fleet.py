"""Agents as a site runs them: `baygo init` once, then one `baygo agent` process each."""

import asyncio
import subprocess
import sys
from contextlib import suppress

from peer.errors import BaygoError
from peer.runtime.client import Client
from peer.runtime.ports import free_addresses
from peer.study.files import read_network
from peer.study.reports import is_complete

COMMAND = [sys.executable, "-m", "peer"]


def baygo(*arguments, status=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


class Fleet:
    """`prefixes` holds, for some agents, a command that runs the agent's own command."""

    def __init__(self, folder, addresses, *arguments):
        self.folder, self.processes, self.prefixes = folder, {}, {}
        self.ports = (each for each in free_addresses() if each not in addresses.values())
        places = [f"--address={name}={address}" for name, address in addresses.items()]
        baygo("init", folder, *arguments, *places)
        self.network = read_network(folder)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for name in list(self.processes):
            self.kill(name)
        for name in self.network.members:
            assert "Traceback" not in self.log(name), self.log(name)

    def start(self, *names):
        for name in names or self.network.members:
            command = ["agent", self.folder, "--id", name, "--metrics", next(self.ports)]
            command.append("--min-rows=1")
            with open(self.folder / f"{name}.log", "a") as log:
                self.processes[name] = subprocess.Popen(
                    [*self.prefixes.get(name, ()), *COMMAND, *command], stdout=log, stderr=log
                )

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def log(self, name):
        path = self.folder / f"{name}.log"
        return path.read_text() if path.exists() else ""

    def member(self, verb, *arguments):
        done = baygo("member", verb, self.folder, *arguments)
        self.network = read_network(self.folder)
        return done.stdout

    def client(self, name):
        return Client(self.network, name)

    async def until(self, condition, *names, seconds=120, pause=0.05):
        """Returns the reports of those agents, or else of all, once they meet the condition."""
        names, clock = names or list(self.network.members), asyncio.get_running_loop().time
        deadline, reports = clock() + seconds, None
        while clock() < deadline:
            for name in names:
                assert self.processes[name].poll() is None, self.log(name)
            with suppress(BaygoError):
                reports = {name: await self.client(name).status() for name in names}
                if condition(reports):
                    return reports
            await asyncio.sleep(pause)
        raise AssertionError(f"still waiting: {reports}")

    async def complete(self, **how):
        return await self.until(lambda reports: is_complete(self.network.members, reports), **how)
