"""Real agents on real sockets in one event loop, a mock neighbour, and a relay that can break."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from urllib.request import ProxyHandler, build_opener

import numpy as np
import statsmodels.api as sm
from prometheus_client.parser import text_string_to_metric_families

from peer.data.rows import Rows
from peer.membership.authority import issue_network
from peer.membership.credentials import Credentials, Identity, Role
from peer.membership.members import split_address
from peer.protocol.handshake import PROTOCOL, Hello
from peer.protocol.messages import Heartbeat, Summary
from peer.protocol.settings import NodeSettings
from peer.runtime.agent import Agent
from peer.runtime.peer_connections import SERVICE
from peer.runtime.ports import free_addresses
from peer.runtime.transport import open_channel
from peer.study.reports import is_complete
from peer.wire.frames import FrameReader, cut
from tests.problems import assert_relatively_close, design, plan_for, pooled, regression_sites

PATIENCE_SECONDS = 120
# No link is given up because the machine is busy, unless a test asks for that.
BRISK = NodeSettings(heartbeat_seconds=0.2, silence_seconds=60, save_seconds=0.1)


async def until(condition, describe=lambda: "", seconds=PATIENCE_SECONDS):
    deadline = asyncio.get_running_loop().time() + seconds
    while not (found := condition()):
        assert asyncio.get_running_loop().time() < deadline, f"still waiting: {describe()}"
        await asyncio.sleep(0.02)
    return found


async def scrape(url):
    """Values by name, neighbour and kind, and under "series" how many there are."""

    def fetch():
        with build_opener(ProxyHandler({})).open(url, timeout=60) as reply:
            return reply.read().decode()

    families = text_string_to_metric_families(await asyncio.to_thread(fetch))
    samples = [each for family in families for each in family.samples]
    return {"series": len(samples)} | {
        (each.name, each.labels.get("neighbour"), each.labels.get("kind")): each.value
        for each in samples
    }


def rows_of(frame):
    return Rows({name: frame[name].to_numpy() for name in frame if name != "y"}, frame.y.to_numpy())


def assert_least_squares(coefficients, rows):
    """Means and sds: a row that is counted twice narrows the sds."""
    expected = sm.OLS(rows.y, design(rows)).fit()
    # Student's t is wider than its scale.
    sds = expected.bse * np.sqrt(expected.df_resid / (expected.df_resid - 2))
    for part, values in (("mean", expected.params), ("sd", sds)):
        assert_relatively_close(np.array([each[part] for each in coefficients.values()]), values)


class Cluster:
    """Members s0, s1 and so on. `members` changes some of their settings."""

    def __init__(self, folder, sizes=(12, 12, 12), timing=BRISK, members=None, **options):
        self.folder, self.timing, self.sites = folder, timing, regression_sites(sizes)
        self.addresses, self.agents, self._exits = free_addresses(), {}, {}
        issue_network(folder / "credentials", self.sites)
        members = {
            name: {"address": next(self.addresses), **(members or {}).get(name, {})}
            for name in self.sites
        }
        self.options = {"members": members, "credentials": folder / "credentials", **options}
        self.plan = plan_for(self.sites, **self.options)
        self.network = self.plan.network

    def __getitem__(self, name):
        return self.agents[name]

    def member(self, name, **changes):
        """The members' settings, with a change to one."""
        members = self.options["members"]
        return {**members, name: {**members[name], **changes}}

    def agent(self, name, /, state=None, timing=None, sites=None, **options):
        plan = self.plan
        if sites or options:
            plan = plan_for(sites or self.sites, **{**self.options, **options})
        return Agent(plan, name, self.folder / (state or name), timing=timing or self.timing)

    async def start(self, *names, **options):
        for name in names or self.sites:
            self._exits[name] = AsyncExitStack()
            self.agents[name] = await self._exits[name].enter_async_context(
                self.agent(name, **options)
            )

    async def stop(self, *names):
        names = names or list(self.agents)
        for name in names:
            del self.agents[name]
        await asyncio.gather(*(self._exits.pop(name).aclose() for name in names))

    def rewire(self, **neighbours):
        members = {
            name: member.model_copy(update={"neighbours": tuple(neighbours.get(name, ()))})
            for name, member in self.network.members.items()
        }
        self.network = self.network.with_members(members).linked(seed=0)
        for agent in self.agents.values():
            agent.update(self.plan.settings.with_network(self.network))

    async def add_rows(self, name, count=5):
        more = regression_sites([count], seed=len(self.rows()))["s0"]
        await asyncio.to_thread(self[name].intake.add, "", rows_of(more), {})
        self.sites[name] = pooled({"old": self.sites[name], "new": more})

    def rows(self, *names):
        return pooled({name: self.sites[name] for name in names or self.sites})

    def reports(self):
        return {name: agent.report() for name, agent in self.agents.items()}

    def view(self, name, other):
        return self[name].report().neighbours[other]

    async def until(self, condition):
        return await until(condition, self.reports)

    async def problem(self, name, other, words):
        await self.until(lambda: words in (self.view(name, other).problem or ""))
        return self.view(name, other).problem

    async def settled(self, *names):
        """Until those members, or else all, hold exactly the fit of their rows and no others'."""
        names = names or tuple(self.sites)
        lacking = set(self.network.members) - set(names)

        def agreed():
            reports = [self[name].report() for name in names if name in self.agents]
            same = len({each.agreement for each in reports}) == 1
            return same and all(set(r.missing) == lacking and not r.pending for r in reports)

        await self.until(agreed)
        for name in self.agents.keys() & set(names):
            assert_least_squares(self[name].report().coefficients, self.rows(*names))
        assert not (lacking and is_complete(self.network.members, self.reports()))

    def credentials(self, name):
        identity = Identity(name) if isinstance(name, Role) else Identity(Role.AGENT, name)
        return Credentials.load(self.folder / "credentials", identity)

    def mock(self, name, to, credentials=None, **hello):
        hello = {"specification": self[to].participant.specification(), **hello}
        return dial(self.network, name, to, credentials=credentials, **hello)


@asynccontextmanager
async def dial(network, name, to, specification, credentials=None, **hello):
    """A mock of `name`, linked to `to`. Raises AioRpcError if it is refused."""
    credentials = credentials or Credentials.load(network.credentials, Identity(Role.AGENT, name))
    async with open_channel(network.members[to].address, to, credentials) as channel:
        mock = Mock(channel.stream_stream(f"/{SERVICE}/Link")())
        with suppress(Exception):  # the read says why
            await mock.send(replace(Hello(PROTOCOL, name, to, 1, specification), **hello))
        await mock.next(Hello)
        try:
            yield mock
        finally:
            mock.call.cancel()


class Mock:
    def __init__(self, call):
        self.call, self._reader, self._sequence = call, FrameReader(lambda channel: 1 << 30), 0

    async def send(self, message):
        for frame in [message] if isinstance(message, bytes) else cut(message):
            await self.call.write(frame)

    async def publish(self, body):
        self._sequence += 1
        await self.send(Summary(self._sequence, 1, 0, body))

    async def next(self, kind):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not isinstance(message := self._reader.feed(await self.call.read())[1], kind):
                pass
        return message

    async def keep_beating(self):
        while True:
            await self.send(Heartbeat())
            await asyncio.sleep(0.05)


class Relay:
    """Carries TCP from `address` to `target`. It can fall silent, or cut after so many bytes."""

    def __init__(self, address, target):
        self.flowing, self.cut_after, self.cuts = asyncio.Event(), None, 0
        self.flowing.set()
        self._address, self._target, self._tasks = address, target, set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, *split_address(self._address))
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection(*split_address(self._target))
        except OSError:
            writer.close()
            return
        for source, sink in ((reader, far_writer), (far_reader, writer)):
            self._tasks.add(asyncio.create_task(self._pump(source, sink)))

    async def _pump(self, source, sink):
        carried = 0
        try:
            while data := await source.read(1 << 14):
                await self.flowing.wait()
                carried += len(data)
                if self.cut_after is not None and carried > self.cut_after:
                    self.cut_after, self.cuts = None, self.cuts + 1
                    break
                sink.write(data)
                await sink.drain()
        except OSError:
            pass
        finally:
            sink.transport.abort()
