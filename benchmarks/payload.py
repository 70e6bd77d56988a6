"""A 300 MB payload over TLS, and memory against neighbours: python -m benchmarks.payload."""

import asyncio
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from hashlib import sha256
from itertools import pairwise
from pathlib import Path

from benchmarks.commands import print_header, print_row
from benchmarks.soak import leaf, star
from peer.protocol.events import Received
from peer.protocol.settings import NodeSettings
from tests.faults.cluster import Cluster, scrape
from tests.faults.transfer import noise, note_paddings, pad_payloads

LONG, ORDINARY = 300_000_000, 20_000_000


def note_arrivals(agent):
    node, moments = agent.participant.node, []
    handle = node.handle

    def noting(event, now):
        if isinstance(event, Received):
            moments.append(now)
        return handle(event, now)

    node.handle = noting
    return moments


async def long_payload(folder):
    """Both agents share one process, so each also feels the other's pauses."""
    cluster, padding = Cluster(folder, [9, 9], NodeSettings(), max_message_mb=400), noise(LONG)
    sender, receiver = cluster.agent("s1"), cluster.agent("s0")
    pad_payloads(sender.participant.learner.rule, padding)
    hashes = note_paddings(receiver.participant.learner.rule)
    arrivals, scrapes = [note_arrivals(each) for each in (sender, receiver)], []
    started = time.monotonic()
    async with sender, receiver, asyncio.timeout(600):
        while receiver.report().missing or not receiver.report().rounds:
            for agent in (sender, receiver):
                asked = time.monotonic()
                seen = await scrape(agent.report().metrics)
                scrapes.append(time.monotonic() - asked)
            await asyncio.sleep(0.1)
        seconds = time.monotonic() - started
    exact = hashes == [sha256(padding).hexdigest()]
    silence = max(later - earlier for each in arrivals for earlier, later in pairwise(each))
    print_row(f"{LONG // 10**6} MB arrives once, bit for bit", "yes" if exact else "NO")
    print_row("Seconds from start until it is used", f"{seconds:.1f}")
    print_row("Longest silence on the link (heartbeats are 2 s apart)", f"{silence:.1f} s")
    print_row(f"Slowest of {len(scrapes)} scrapes of the metrics", f"{max(scrapes):.2f} s")
    print_row("Stalled subscriptions", f"{seen['baygo_stalls_total', 's1', None]:.0f}")
    return exact and silence < NodeSettings().silence_seconds


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


async def memory(neighbours):
    async with star(neighbours) as fleet, AsyncExitStack() as stack:
        before = peak_megabytes(fleet.processes["s0"])
        for name in list(fleet.network.members)[1:]:
            await stack.enter_async_context(leaf(fleet, name, ORDINARY))
        await fleet.until(lambda reports: not reports["s0"].missing, "s0")
        grown = peak_megabytes(fleet.processes["s0"]) - before
    what = f"Peak memory to take {ORDINARY // 10**6} MB from each of {neighbours} neighbours"
    print_row(what, f"{grown:.0f} MB")


if __name__ == "__main__":
    print_header("Measure", "Found")
    with tempfile.TemporaryDirectory() as scratch:
        held = asyncio.run(long_payload(Path(scratch)))
    for count in (2, 8):
        asyncio.run(memory(count))
    sys.exit(not held)
