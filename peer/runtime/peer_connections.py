"""Keeps one link open to each neighbour, whichever end dials it."""

from __future__ import annotations

import asyncio
import logging
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import grpc

from peer.algorithms.rejections import Rejections
from peer.errors import BaygoError
from peer.limits import reserve_descriptors
from peer.membership.credentials import Identity, Role
from peer.membership.members import Edge
from peer.membership.network import Network
from peer.membership.signing import Keyring
from peer.protocol import events
from peer.protocol.handshake import PROTOCOL, Hello, objection, replaces, with_remedy
from peer.protocol.messages import Control, Message
from peer.runtime.connection import Connection, Stream, Traffic
from peer.runtime.shaping import outage_left, shaped
from peer.runtime.transport import (
    Context,
    Unresolved,
    abort,
    caller,
    explain,
    open_channel,
    require_grpc_threads,
)
from peer.study.reports import AgentReport, NeighbourReport
from peer.wire.frames import GRPC_PREFIX_BYTES, FrameReader, InvalidFrame, encode_frame

log = logging.getLogger(__name__)

SERVICE = "baygo.v1.Neighbour"
_HANDSHAKE_SECONDS = 15.0
_CLIENTS = 1000
# Back-off between dials. It costs little time, since a neighbour that starts dials at once.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 2.0
_BROKEN = (grpc.RpcError, grpc.aio.BaseError, grpc.aio.InternalError, asyncio.InvalidStateError)


@dataclass(frozen=True)
class _Link:
    connection: Connection
    hello: Hello
    dialler: str
    started_at: float  # when the far process started, on our clock


class PeerConnections:
    def __init__(
        self,
        me: str,
        specification: str,
        keyring: Keyring,
        handle: Callable[[events.LinkEvent], None],
        limit_on: Callable[[str, int], int],
        rejections: Rejections,
    ) -> None:
        require_grpc_threads()
        self.traffic: defaultdict[str, Traffic] = defaultdict(Traffic)
        self.problems: dict[str, str] = {}  # why a neighbour is not linked
        self.refusals = 0  # of callers
        # Fails when this agent turns out to be a newcomer that nobody will link with.
        self.rejected: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.established = False
        self._me = me
        self._hello = Hello(PROTOCOL, me, "", secrets.randbits(64), specification)
        self._started = time.monotonic()
        self._keyring, self._credentials = keyring, keyring.credentials
        self._handle = handle
        self._limit_on = limit_on
        self._rejections = rejections
        self._addresses: dict[str, str | None] = {}
        self._edges: dict[str, Edge] = {}
        self._links: dict[str, _Link] = {}
        self._diallers: dict[str, asyncio.Task[None]] = {}
        self._mismatch: str | None = None
        self._closed = False

    def connect(self, network: Network, keyring: Keyring) -> None:
        """Dials this agent's neighbours in `network`, and hangs up on all others."""
        names = network.members[self._me].neighbours or ()
        # Both ends of an edge may dial at once, and clients call too.
        task = f"{self._me}, with {len(names):,} neighbours,"
        reserve_descriptors(len(names), task, wanted=2 * len(names) + _CLIENTS)
        before, self._addresses = self._addresses, {n: network.members[n].address for n in names}
        mine = [edge for edge in network.edges if self._me in edge.between]
        edges, self._edges = self._edges, {name: edge for edge in mine for name in edge.between}
        for name, link in self._links.items():
            if edges.get(name) != self._edges.get(name):
                link.connection.close()  # it opens again, under the new conditions
        for name in before.keys() - self._addresses.keys():
            self.hang_up(name)
            self._handle(events.LinkClosed(name))
            self.problems.pop(name, None)
        old, self._keyring = self._keyring.certificates, keyring
        for name in list(self._diallers):
            holder = Identity(Role.AGENT, name)
            rekeyed = old.get(holder) != keyring.certificates.get(holder)
            # That ends a link which this end dialled. The server's gate ends the others.
            if rekeyed or before[name] != self._addresses.get(name):
                if (dialled := self._links.get(name)) and dialled.dialler == self._me:
                    dialled.connection.close()
                self._diallers.pop(name).cancel()
        for name, address in self._addresses.items():
            if keyring.is_revoked(name):
                self._warn(name, f"the key of {name} is revoked: `baygo member add` renews it")
            elif address is None and network.members[self._me].address is None:
                self._warn(name, f"neither {self._me} nor {name} has an address to be dialled at")
            elif address is not None and name not in self._diallers:
                self._diallers[name] = asyncio.create_task(self._keep_dialling(name, address))

    def unlinked(self) -> list[str]:
        return [name for name in self._addresses if name not in self._links]

    def report(self) -> AgentReport:
        """Of an agent whose network file names no study."""
        counts, reasons = self._rejections.counts, self._rejections.reasons
        seen = {
            name: NeighbourReport(
                "up" if name in self._links else "down",
                None,
                0,
                0,
                0,
                counts[name],
                reasons.get(name),
            )
            for name in self._addresses
        }
        return replace(AgentReport.idle(self._me), neighbours=seen)

    def send(self, name: str, study: str, message: Message | Control, channel: int = 0) -> None:
        if link := self._links.get(name):
            link.connection.send(study, message, channel)

    def hang_up(self, name: str) -> None:
        if link := self._links.pop(name, None):
            link.connection.close()

    async def close(self) -> None:
        self._addresses, self._closed = {}, True
        for name in list(self._links):
            self.hang_up(name)
        for task in self._diallers.values():
            task.cancel()
        await asyncio.gather(*self._diallers.values(), return_exceptions=True)
        # gRPC keeps a connection open for as long as anything refers to one of its calls.
        self._diallers.clear()

    def handler(self) -> grpc.GenericRpcHandler:
        # Frames pass as bytes: the codec, not gRPC, decides what a malformed one costs.
        methods = {"Link": grpc.stream_stream_rpc_method_handler(self._answer)}  # type: ignore[var-annotated]
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _keep_dialling(self, name: str, address: str) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            if link := self._links.get(name):
                await link.connection.closed()
                pause = _FIRST_PAUSE_SECONDS
            elif not outage_left(self._edges.get(name)):
                # A new channel each time, since gRPC backs off for minutes after a failure.
                credentials = self._keyring.for_calling(name)
                try:
                    async with open_channel(address, name, credentials) as channel:
                        problem = await self._dial(name, channel)
                except Unresolved as error:
                    problem = str(error)
                if problem is None:
                    pause = _FIRST_PAUSE_SECONDS
                elif name not in self._links:
                    self._dial_failed(
                        name, f"{self._me} has no link to {name} at {address}: {problem}"
                    )
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _dial(self, name: str, channel: grpc.aio.Channel) -> str | None:
        """Carries a link until it ends. Returns why, if there never was one."""
        call: Any = channel.stream_stream(f"/{SERVICE}/Link")()
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                # The read that follows says why a write failed.
                with suppress(*_BROKEN):
                    await self._greet(name, call)
                theirs = await _read_hello(call)
            if theirs.sender != name:
                return f"it says that it is {theirs.sender[:100]!r}"
            if problem := objection(theirs, self._hello, self._addresses):
                return problem
            if problem := self._duplicate_id(theirs):
                return problem
            if self._accepts(theirs, self._me):
                await self._carry(theirs, self._me, call)
        except TimeoutError:
            return "it does not answer"
        except InvalidFrame as error:
            return str(error)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                self._mismatch = with_remedy(error.details() or "")
            if error.code() is not grpc.StatusCode.ALREADY_EXISTS:
                return with_remedy(explain(error, self._credentials))
        except _BROKEN:
            return "the connection was lost"
        finally:
            call.cancel()
        return None

    async def _answer(self, requests: object, context: Context) -> None:
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                theirs = await _read_hello(context)
        except (TimeoutError, InvalidFrame, *_BROKEN):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a link begins with a hello")
        if self._closed:
            await context.abort(grpc.StatusCode.ABORTED, "it is stopping")
        holder, name = caller(context), theirs.sender
        if self._credentials and holder != Identity(Role.AGENT, name):
            problem = f"the caller claims to be {name[:100]!r}, but has the certificate of {holder}"
            await self._refuse(context, grpc.StatusCode.PERMISSION_DENIED, problem)
        if found := objection(theirs, self._hello, self._addresses):
            newcomer = theirs.uptime_seconds < time.monotonic() - self._started
            mismatched = newcomer and name in self._addresses and theirs.receiver == self._me
            code = (
                grpc.StatusCode.FAILED_PRECONDITION
                if mismatched
                else grpc.StatusCode.PERMISSION_DENIED
            )
            if name in self._addresses and name not in self._links:
                self.problems[name] = found
            await self._refuse(context, code, found)
        if found := self._duplicate_id(theirs):
            await self._refuse(context, grpc.StatusCode.PERMISSION_DENIED, found)
        if not self._accepts(theirs, name):
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, "there is a link already")
        with suppress(*_BROKEN):
            await self._greet(name, context)
            if self._accepts(theirs, name):
                await self._carry(theirs, name, context)

    async def _refuse(self, context: Context, code: grpc.StatusCode, problem: str) -> None:
        self.refusals += 1
        if self.refusals.bit_count() == 1:
            log.warning("%s refused a link: %s", self._me, problem)
        await abort(context, code, problem)

    async def _greet(self, name: str, stream: Stream) -> None:
        uptime = time.monotonic() - self._started
        frame = encode_frame(replace(self._hello, receiver=name, uptime_seconds=uptime))
        await stream.write(frame)
        self.traffic[name].sent["hello"] += len(frame) + GRPC_PREFIX_BYTES

    def _duplicate_id(self, theirs: Hello) -> str | None:
        """Detects two processes with one id: a restart would be younger than the linked one."""
        old = self._links.get(theirs.sender)
        if (
            old
            and old.hello.incarnation != theirs.incarnation
            and _start_of(theirs) < old.started_at
        ):
            return f"two agents run as {theirs.sender}, and {self._me} links to the later one"
        return None

    def _accepts(self, theirs: Hello, dialler: str) -> bool:
        old = self._links.get(theirs.sender)
        wanted = theirs.sender in self._addresses
        return wanted and (old is None or replaces(theirs, dialler, old.hello, old.dialler))

    async def _carry(self, theirs: Hello, dialler: str, stream: Stream) -> None:
        name = theirs.sender
        async with shaped(stream, self._edges.get(name)) as stream:
            connection = Connection(
                name,
                stream,
                self.traffic[name],
                FrameReader(partial(self._limit_on, name)),
                self._handle,
                partial(self._rejections.add, name, "a message"),
            )
            self.hang_up(name)
            self._links[name] = link = _Link(connection, theirs, dialler, _start_of(theirs))
            self.established = True
            self.traffic[name].links += 1
            self.traffic[name].received["hello"] += len(encode_frame(theirs)) + GRPC_PREFIX_BYTES
            if self.problems.pop(name, None):
                log.info("%s is linked to %s", self._me, name)
            self._handle(events.LinkOpened(name))
            try:
                with suppress(*_BROKEN):
                    await connection.run()
            finally:
                if self._links.get(name) is link:
                    del self._links[name]
                    self._handle(events.LinkClosed(name))

    def _warn(self, name: str, problem: str) -> None:
        if self.problems.get(name) != problem:
            log.warning(problem)
        self.problems[name] = problem

    def _dial_failed(self, name: str, problem: str) -> None:
        known, self.problems[name] = self.problems.get(name), problem
        tried_all = self.problems.keys() >= self._diallers.keys()
        if self._mismatch and tried_all and not self.established and not self.rejected.done():
            self.rejected.set_exception(BaygoError(self._mismatch))
        elif problem != known and not (self._mismatch and not self.established):
            log.info(problem)


def _start_of(hello: Hello) -> float:
    return time.monotonic() - hello.uptime_seconds


async def _read_hello(stream: Stream) -> Hello:
    data = await stream.read()
    hello = FrameReader(lambda channel: 0).feed(data)[1] if isinstance(data, bytes) else None
    if not isinstance(hello, Hello):
        raise InvalidFrame("it did not begin with a hello")
    return hello
