"""What one `baygo agent` holds over many rounds beside bad neighbours: python -m benchmarks.soak.

One neighbour streams news, one keeps leaving and returning, and one never reads.
"""

import asyncio
import logging
import sys
import tempfile
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from benchmarks.commands import print_header, print_row
from peer.protocol.messages import Heartbeat
from peer.runtime.agent import Agent
from peer.runtime.ports import free_addresses
from peer.study.files import read_settings
from peer.study.plan import plan_agent
from tests.faults.cluster import dial, rows_of, scrape
from tests.faults.fleet import Fleet
from tests.faults.transfer import noise, pad_payloads
from tests.problems import regression_sites

MEASURES = ("process_resident_memory_bytes", "baygo_tasks", "process_open_fds")


@asynccontextmanager
async def star(leaves):
    """The centre, s0, is a process. The leaves do not listen, and are left to the caller."""
    with tempfile.TemporaryDirectory() as folder:
        tables = []
        for name, site in regression_sites([20] * (leaves + 1)).items():
            tables.append(Path(folder, f"{name}.csv"))
            site.to_csv(tables[-1], index=False)
        addresses = {each.stem: "" for each in tables} | {"s0": next(free_addresses())}
        options = "--target=y", "--graph=star", "--privacy=open"
        with Fleet(Path(folder), addresses, *tables, *options) as fleet:
            fleet.start("s0")
            await fleet.until(bool, "s0")
            yield fleet


@cache
def _plan(fleet, name):
    members = fleet.network.members.items()
    anywhere = {other: each.model_copy(update={"metrics": None}) for other, each in members}
    return plan_agent(read_settings(fleet.folder) | {"members": anywhere}, name)


def leaf(fleet, name, padding=0):
    agent = Agent(_plan(fleet, name), name, fleet.folder / name)
    if padding:
        pad_payloads(agent.participant.learner.rule, noise(padding))
    return agent


async def flap(fleet):
    while True:
        async with leaf(fleet, "s2"):
            await asyncio.sleep(0.3)
        await asyncio.sleep(0.3)


async def never_read(fleet):
    specification = leaf(fleet, "s3").participant.specification()
    async with dial(fleet.network, "s3", "s0", specification) as mock:
        while True:
            await mock.send(Heartbeat())
            await asyncio.sleep(1)


async def soak(rounds, padding):
    """Returns whether nothing grew over the last three fifths of the run."""
    samples, rows = [], rows_of(regression_sites([3])["s0"])
    async with star(3) as fleet, leaf(fleet, "s1", padding) as busy, asyncio.timeout(1800):
        url = (await fleet.client("s0").status()).metrics
        trouble = asyncio.gather(flap(fleet), never_read(fleet))
        while len(samples) < 5:
            for _ in range(rounds // 100):
                sent = busy.report().neighbours["s0"].bytes
                await asyncio.to_thread(busy.intake.add, "", rows, {})
                while busy.report().neighbours["s0"].bytes < sent + padding:
                    await asyncio.sleep(0.01)
            seen = await scrape(url)
            if (done := seen["baygo_rounds_total", None, None]) >= rounds * (len(samples) + 1) / 5:
                memory, tasks, files = (seen[name, None, None] for name in MEASURES)
                samples.append((memory / 1e6, tasks, files, seen["series"]))
                flaps = seen["baygo_links_total", "s2", None]
                numbers = (f"{each:,.0f}" for each in (done, flaps, *samples[-1]))
                print_row(f"{padding / 1e6:.0f} MB" if padding else "small", *numbers)
        assert not trouble.done(), trouble.exception()
        trouble.cancel()
        await asyncio.gather(trouble, return_exceptions=True)
    # A link that is up at one sample and down at another, and the payloads in flight.
    slack = 5 + 4 * padding / 1e6, 6, 3, 0
    return all(
        now <= then + by for now, then, by in zip(samples[-1], samples[1], slack, strict=True)
    )


if __name__ == "__main__":
    logging.disable()
    print_header("Payload", "Rounds", "Returns", "Resident MB", "Tasks", "Descriptors", "Series")
    flat = [asyncio.run(soak(5000, 0)), asyncio.run(soak(500, 10_000_000))]
    sys.exit(0 if all(flat) else "Something grew.")
