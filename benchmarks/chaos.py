"""Kills, freezes and bad links, on `baygo agent` processes: python -m benchmarks.chaos [PART...].

The parts are linear and mnist. It needs Linux, and sends nothing outside its own namespaces.
"""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from random import Random
from statistics import median

import psutil

from benchmarks.commands import chosen_parts, print_header, print_row
from benchmarks.hosts import Hosts, isolate
from peer.errors import BaygoError
from peer.study.files import read_settings
from peer.study.plan import plan_network
from tests.faults.cluster import assert_least_squares, rows_of
from tests.faults.fleet import Fleet
from tests.problems import pooled, regression_sites

STRIKES = 100
# An agent waits 2 s for a frozen neighbour's payload, and has more than one neighbour.
STALL_SECONDS = 10
PARTITION_SECONDS = 15
HEALTHY = ("s0", "s1")
verdicts = []


def tell(part, what, found, holds=None):
    verdicts.append(holds is not False)
    print_row(part, what, found, {True: "yes", False: "NO", None: ""}[holds])


@contextmanager
def fleet_on_hosts(size, *arguments):
    names = [f"s{number}" for number in range(size)]
    with tempfile.TemporaryDirectory() as folder, Hosts(names) as hosts:
        addresses = {name: f"{address}:7700" for name, address in hosts.addresses.items()}
        with Fleet(Path(folder), addresses, *arguments, "--privacy=open") as fleet:
            fleet.prefixes = {name: hosts.prefix(name) for name in names}
            yield fleet, hosts


class Striker:
    """Strikes every agent but the healthy ones, two at a time."""

    def __init__(self, fleet, kills, longest_freeze):
        self.done, self.returns, self.costs = Counter(), [], []
        self._fleet, self._chance, self._longest_freeze = fleet, Random(0), longest_freeze
        self._todo = self._chance.sample(
            ["kill", "freeze"], STRIKES, counts=[kills, STRIKES - kills]
        )
        self._standing = sorted(fleet.network.members.keys() - set(HEALTHY))

    async def run(self):
        await asyncio.gather(self._keep_striking(), self._keep_striking())

    async def _keep_striking(self):
        while self._todo:
            name = self._standing.pop(self._chance.randrange(len(self._standing)))
            kind = self._todo.pop()
            await asyncio.sleep(self._chance.uniform(0, 0.5))
            await (self._kill if kind == "kill" else self._freeze)(name)
            self.done[f"{kind}s"] += 1
            self._standing.append(name)

    async def _freeze(self, name):
        process = self._fleet.processes[name]
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(self._longest_freeze * self._chance.random() ** 4)
        process.send_signal(signal.SIGCONT)

    async def _kill(self, name):
        self._fleet.kill(name)
        stored = sorted(
            (self._fleet.folder / "state" / name).glob("checkpoint-*"), key=os.path.getmtime
        )
        if stored and (draw := self._chance.random()) < 0.2:
            os.truncate(stored[-1], int(stored[-1].stat().st_size * 5 * draw))
            self.done["truncated checkpoints"] += 1
        elif stored and draw < 0.3:
            for path in stored:
                path.unlink()
            self.done["losses of all checkpoints"] += 1
        started = time.monotonic()
        self._fleet.start(name)
        await self._fleet.until(
            lambda reports: any(each.state == "up" for each in reports[name].neighbours.values()),
            name,
            seconds=600,
        )
        self.returns.append(time.monotonic() - started)
        self.costs.append(sum(psutil.Process(self._fleet.processes[name].pid).cpu_times()[:2]))

    def __str__(self):
        return ", ".join(f"{number} {kind}" for kind, number in self.done.most_common())


class Feeder:
    """Sends rows to every site until told to stop, each batch again until it is acknowledged."""

    def __init__(self, fleet, sites):
        self.batches, self.delays = dict(sites), []
        self._fleet, self._numbers, self._stopped = fleet, count(1), False

    async def during(self, faults):
        self._stopped, self.delays = False, []
        others = self._fleet.network.members.keys() - set(HEALTHY)
        feeding = asyncio.gather(self._probe(), *map(self._feed, others))
        await faults
        self._stopped = True
        await feeding

    async def _send(self, name):
        number = next(self._numbers)
        self.batches[number] = batch = regression_sites([3], seed=number)["s0"]
        async with asyncio.timeout(120):
            while True:
                with suppress(BaygoError):
                    return await self._fleet.client(name).add_rows(rows_of(batch), str(number))
                await asyncio.sleep(0.2)

    async def _feed(self, name):
        while not self._stopped:
            await self._send(name)
            await asyncio.sleep(1)

    async def _probe(self):
        """Times new rows from one healthy agent until the other holds the same posterior."""
        while not self._stopped:
            started = time.monotonic()
            await self._send(HEALTHY[0])
            await self._fleet.until(
                lambda reports: (
                    not reports[HEALTHY[0]].pending
                    and len({each.agreement for each in reports.values()}) == 1
                ),
                *HEALTHY,
            )
            self.delays.append(time.monotonic() - started)
            await asyncio.sleep(0.5)


async def spoil_links(fleet, hosts, settle_seconds):
    """A partition, with the healthy agents on one side, that lasts until it has been noticed."""
    names = list(hosts.addresses)
    far = names[len(names) // 2 :]
    await asyncio.sleep(settle_seconds)
    hosts.partition(far)
    await asyncio.sleep(PARTITION_SECONDS)
    seen = (await fleet.client(HEALTHY[0]).status()).neighbours
    hosts.partition(())
    assert all(seen[name].state == "down" for name in far if name in seen), seen
    await asyncio.sleep(settle_seconds)


async def linear():
    sites = regression_sites([20] * 6)

    async def judge(part, feeder):
        longest, rows = max(feeder.delays), pooled(feeder.batches)
        delays = f"median {median(feeder.delays):.2f} s, longest {longest:.2f} s"
        tell(part, "rows from one healthy agent to the other", delays, longest < STALL_SECONDS)
        for report in (await fleet.complete()).values():
            assert_least_squares(report.coefficients, rows)
        tell(part, "every agent within 1e-8 of least squares", f"{len(rows):,} rows", True)

    with tempfile.TemporaryDirectory() as folder:
        tables = [Path(folder, f"{name}.csv") for name in sites]
        for table, site in zip(tables, sites.values(), strict=True):
            site.to_csv(table, index=False)
        # Each batch has slopes of its own, so by chance the default would give sites intercepts.
        options = "--target=y", "--graph=regular:4", "--site-effects=none"
        with fleet_on_hosts(6, *tables, *options) as (fleet, hosts):
            if HEALTHY[1] not in fleet.network.members[HEALTHY[0]].neighbours:
                around = ",".join([*fleet.network.members[HEALTHY[0]].neighbours, HEALTHY[1]])
                fleet.member("add", HEALTHY[0], "--neighbours", around)
            fleet.start()
            await fleet.complete()
            feeder, striker = Feeder(fleet, sites), Striker(fleet, kills=50, longest_freeze=14)
            await feeder.during(striker.run())
            part, slowest = "linear, struck", max(striker.returns)
            tell(part, "faults", striker)
            returns = f"median {median(striker.returns):.2f} s, longest {slowest:.2f} s"
            tell(part, "from restart until linked and answering", returns, slowest < 2)
            tell(part, "CPU time of a restart", f"at most {max(striker.costs):.2f} s")
            await judge(part, feeder)

            await feeder.during(fill_disk(fleet, "s2"))
            await judge("linear, full disk", feeder)

            hosts.lose(10)
            hosts.throttle("s5", "1mbit")
            await feeder.during(spoil_links(fleet, hosts, settle_seconds=10))
            tell("linear, bad links", "packets lost", f"{hosts.lost():,}")
            await judge("linear, bad links", feeder)


async def fill_disk(fleet, name):
    """Moves an agent's state to a small file system, fills it, and restarts the agent on it."""
    state = fleet.folder / "state" / name
    fleet.kill(name)
    shutil.copytree(state, before := fleet.folder / "before")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", state], check=True)
    try:
        shutil.copytree(before, state, dirs_exist_ok=True)
        with suppress(OSError):
            (state / "filler").write_bytes(bytes(1 << 20))
        fleet.start(name)
        await fleet.until(lambda reports: "No space left" in str(reports[name].notes), name)
        await asyncio.sleep(3)
        (state / "filler").unlink()
        await fleet.until(lambda reports: not reports[name].notes, name)
        fleet.kill(name)
        shutil.copytree(state, after := fleet.folder / "after")
    finally:
        subprocess.run(["umount", "--lazy", state], check=True)
    shutil.rmtree(state)
    after.rename(state)
    fleet.start(name)


async def mnist_accuracies(disturb):
    """Each agent's accuracy on the test images, from its own predictions."""
    data = os.environ.get("BAYGO_DATA_DIR")
    source = Path(data, "mnist") if data else "mnist"
    arguments = source, "--agents", "s0,s1,s2,s3", "--split", "dirichlet:1"
    with fleet_on_hosts(4, *arguments) as (fleet, hosts):
        await disturb(fleet, hosts)
        await fleet.complete(seconds=1200, pause=1)
        test, accuracies = plan_network(read_settings(fleet.folder)).test, []
        for name in fleet.network.members:
            classes = (await fleet.client(name).predict(test)).prediction
            right = classes.probabilities.argmax(axis=1) == test.target.positions(classes.classes)
            accuracies.append(100 * right.mean())
    return accuracies


async def mnist():
    async def progress(fleet):
        return (await fleet.client(HEALTHY[0]).status()).quality["progress"]

    async def begin(fleet, hosts):
        fleet.start()
        await fleet.until(lambda reports: all(each.rounds for each in reports.values()), pause=0.5)

    async def strike(fleet, hosts):
        await begin(fleet, hosts)
        while not all(any(each.glob("checkpoint-*")) for each in fleet.folder.glob("state/*")):
            await asyncio.sleep(0.2)
        striker, early = Striker(fleet, kills=16, longest_freeze=3), 0
        striking = asyncio.create_task(striker.run())
        while not striking.done():
            if await progress(fleet) < 1:
                early = striker.done["kills"] + striker.done["freezes"]
            await asyncio.sleep(0.5)
        await striking
        tell("MNIST, struck", "faults", f"{striker}; {early} before s0 had finished training")

    async def spoil(fleet, hosts):
        hosts.lose(10)
        hosts.throttle("s3", "1mbit")
        await begin(fleet, hosts)
        await spoil_links(fleet, hosts, settle_seconds=10)
        await fleet.complete(seconds=1200, pause=1)
        tell("MNIST, bad links", "packets lost", f"{hosts.lost():,}")
        hosts.throttle("s3", None)  # the test images have to get there

    calm = None
    for part, disturb in (("undisturbed", begin), ("struck", strike), ("bad links", spoil)):
        started, found = time.monotonic(), await mnist_accuracies(disturb)
        calm = calm or found
        gap = max(abs(one - other) for one, other in zip(calm, found, strict=True))
        text = f"{min(found):.2f}% to {max(found):.2f}%, in {time.monotonic() - started:.0f} s"
        tell(f"MNIST, {part}", "accuracy of the agents", text)
        if found is not calm:
            tell(
                f"MNIST, {part}",
                "largest change at an agent",
                f"{gap:.2f} points",
                bool(gap <= 0.5),
            )


if __name__ == "__main__":
    isolate("benchmarks.chaos")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Unwinds like Ctrl-C, so that no agent is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print_header("Run", "Measure", "Found", "Holds")
    for part in chosen_parts(linear, mnist):
        asyncio.run(part())
    sys.exit(not all(verdicts))
