"""Calls to a running agent, as its operator or as a prediction client."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import grpc
import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.columns import Columns
from peer.data.rows import Labels, Rows
from peer.errors import BaygoError
from peer.membership.credentials import Credentials, Identity, Role
from peer.membership.documents import Document
from peer.membership.member_list import LIST, list_in, trusting, with_list
from peer.membership.network import Network
from peer.membership.signing import Forged, Keyring, Revoked
from peer.models.posterior import Classes, Numbers
from peer.models.predictions import Answer
from peer.runtime.gossip_service import batches_in
from peer.runtime.list_exchange import fetch_list, hand_over
from peer.runtime.transport import UNLISTED, Unresolved, explain, open_channel
from peer.study.reports import AgentReport
from peer.study.study import FOUNDING
from peer.wire import baygo_pb2 as messages
from peer.wire.baygo_pb2_grpc import GossipStub, SiteStub
from peer.wire.parcels import encode_parcel
from peer.wire.rows import pack_rows

T = TypeVar("T")

_STATUS_SECONDS = 5.0
_CALL_SECONDS = 300.0
# Numbers in one request, which keeps it below gRPC's limit of 4 MiB.
_BATCH_NUMBERS = 250_000
# A reply has a number for every class of every row.
_LONG_REPLIES = ("grpc.max_receive_message_length", 1 << 30)


class Client:
    """Uses the least powerful certificate that is at hand and allows each call, or `caller`'s."""

    def __init__(
        self, network: Network, agent: str, study: str = FOUNDING, caller: Identity | None = None
    ) -> None:
        if agent not in network.members:
            raise BaygoError(f"{agent} is not among the members in the network file")
        self._network, self._agent, self._study, self._caller = network, agent, study, caller
        self._list: Document | None = None  # the newest list of members that it has seen

    async def status(self) -> AgentReport:
        reply = await self._call("Status", messages.StatusRequest(), seconds=_STATUS_SECONDS)
        return AgentReport.from_json(reply.report)

    async def columns(self) -> Columns:
        """As the agent read them: a network file may leave that to each site's own table."""
        reply = await self._call("Describe", messages.DescribeRequest())
        return Columns.from_json(json.loads(reply.columns))

    async def predict(self, rows: Rows, level: float = 0.95) -> Answer:
        request = partial(messages.PredictRequest, level=level, novelty=True)
        replies = [await self._call("Predict", request(table=table)) for table in _tables(rows)]

        def joined(field: str) -> np.ndarray:
            return np.concatenate([np.array(getattr(reply, field)) for reply in replies])

        classes, missing = tuple(replies[0].classes), tuple(replies[0].missing)
        if any(tuple(reply.classes) != classes for reply in replies):
            raise BaygoError(f"{self._agent} learned of a new class while it predicted: try again")
        notes = tuple(note for reply in replies for note in reply.notes)
        about = missing, notes, tuple(sorted({reply.interim for reply in replies} - {""}))
        novelty = joined("novelty") if all(reply.novelty for reply in replies) else None
        if classes:
            probabilities = joined("probabilities").reshape(-1, len(classes))
            return Answer(Classes(classes, probabilities, novelty), *about)
        targets = tuple(replies[0].targets)
        shape = (-1, len(targets)) if targets else (-1,)
        mean, sd, lower, upper = (
            joined(field).reshape(shape) for field in ("mean", "sd", "lower", "upper")
        )
        return Answer(Numbers(mean, sd, lower, upper, novelty, targets=targets), *about)

    async def add_rows(self, rows: Rows, batch: str, unused: int = 0) -> int:
        """Returns how many were new. All are stored or none, and sending them again is safe."""
        return int((await self._send("AddBatch", rows, batch, unused)).stored)

    async def replace_rows(self, rows: Rows | None) -> int:
        """Makes these rows, or else those that the agent has, its record. Returns how many."""
        return int((await self._send("ReplaceRows", rows)).rows)

    async def _send(self, method: str, rows: Rows | None, batch: str = "", unused: int = 0) -> Any:
        def parts() -> Iterator[messages.BatchPart]:
            tables = () if rows is None else _tables(rows, unused)
            part = partial(messages.BatchPart, study=self._study)
            yield from (part(table=table, batch=batch) for table in tables)
            yield part(last=True)

        seconds = _CALL_SECONDS * (1 + (0 if rows is None else len(rows) // _part_rows(rows)))
        return await self.over_channel(
            lambda on: getattr(SiteStub(on), method)(parts(), timeout=seconds)
        )

    async def withdraw(self) -> None:
        await self._call("Withdraw", messages.WithdrawRequest())

    async def publish(self, *documents: Document) -> None:
        """The agent checks them, stores them and passes them on to all the others."""
        await self.over_channel(lambda channel: hand_over(channel, documents))

    async def documents(self, *kinds: str) -> tuple[list[Document], list[Document]]:
        """All that the agent holds, and those of them whose key is revoked or replaced."""
        found = await asyncio.gather(*map(self._fetch, kinds))
        network = await self.newest_network()
        keyring = Keyring(network.name, self._credentials(""))
        keyring = trusting(keyring, list_in(network, keyring))
        documents, lapsed = list(chain(*found)), []
        for document in documents:
            try:
                document.verify(keyring)
            except Revoked:
                lapsed.append(document)
            except Forged as error:
                raise BaygoError(f"{self._agent} sent a forgery: {error}") from None
        return documents, lapsed

    async def _fetch(self, kind: str) -> list[Document]:
        async def fetch(channel: grpc.aio.Channel) -> list[Document]:
            request = messages.DocumentsRequest(kind=kind)
            call = GossipStub(channel).Documents(request, timeout=_CALL_SECONDS)
            return [each async for batch in batches_in(call) for each in batch.documents]

        return await self.over_channel(fetch)

    async def newest_network(self) -> Network:
        """The network as this agent's list of members has it, if that is later than the file's."""
        keyring = Keyring(self._network.name, self._credentials(""))
        for listed in await self._fetch(LIST.kind):
            try:
                listed.verify(keyring)
                if not self._list or listed.rank > self._list.rank:
                    return with_list(self._network.linked(seed=0), listed)
            except InvalidParcel as error:
                raise BaygoError(f"{self._agent} sent a bad list of members: {error}") from None
        return self._network

    async def _call(self, method: str, request: Any, seconds: float = _CALL_SECONDS) -> Any:
        request.study = self._study
        return await self.over_channel(
            lambda channel: getattr(SiteStub(channel), method)(request, timeout=seconds), method
        )

    async def over_channel(
        self, call: Callable[[grpc.aio.Channel], Awaitable[T]], method: str = ""
    ) -> T:
        """Only the agent's listed key may answer. If it has a newer key, `call` is made again."""
        member = self._network.members[self._agent]
        if (address := member.address or member.listen) is None:
            raise BaygoError(f"{self._agent} has no address, so it cannot be called")
        credentials = self._credentials(method)
        keyring = Keyring(self._network.name, credentials)

        async def attempt() -> T:
            pinned = trusting(keyring, self._list).for_calling(self._agent)
            async with open_channel(address, self._agent, pinned, _LONG_REPLIES) as channel:
                return await call(channel)

        self._list = self._list or list_in(self._network, keyring)
        try:
            try:
                if not trusting(keyring, self._list).is_revoked(self._agent):
                    return await attempt()
            except grpc.aio.AioRpcError as error:
                if self._list is None or explain(error, credentials) != UNLISTED:
                    raise
            after = self._list.version if self._list else 0
            with suppress(grpc.aio.AioRpcError):
                _, newer = await fetch_list(address, self._agent, keyring, after, _STATUS_SECONDS)
                self._list = newer or self._list
            return await attempt()
        except (Unresolved, InvalidParcel) as error:
            raise BaygoError(f"{self._agent} at {address}: {error}") from None
        except grpc.aio.AioRpcError as error:
            late = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            problem = "it does not answer" if late else explain(error, credentials)
            raise BaygoError(f"{self._agent} at {address}: {problem}") from None

    def _credentials(self, method: str) -> Credentials | None:
        if self._network.insecure:
            return None
        folder, operator = self._network.credentials, Identity(Role.OPERATOR)
        able = [Identity(Role.PREDICTOR)] * (method in ("Describe", "Predict"))
        able += [operator, Identity(Role.AGENT, self._agent)]
        held = (each for each in able if each.has_key_in(folder))
        return Credentials.load(folder, self._caller or next(held, operator))


async def statuses(
    network: Network, agents: Collection[str] = (), most_at_once: int = 64, study: str = FOUNDING
) -> dict[str, AgentReport | str]:
    """The report of each of `agents`, by default every member, or why there is none."""
    agents, at_once = agents or network.members, asyncio.Semaphore(most_at_once)

    async def ask(agent: str) -> AgentReport | str:
        async with at_once:
            try:
                return await Client(network, agent, study).status()
            except BaygoError as error:
                return str(error)

    return dict(zip(agents, await asyncio.gather(*map(ask, agents)), strict=True))


def _part_rows(rows: Rows) -> int:
    width = 1 + sum(
        1 if isinstance(each, Labels) else each[:1].size for each in rows.features.values()
    )
    return max(min(_BATCH_NUMBERS // width, 50_000), 1)


def _tables(rows: Rows, unused: int = 0) -> Iterator[messages.Table]:
    """`unused` counts the rows that were left out in reading them."""
    size = _part_rows(rows)
    for start in range(0, max(len(rows), 1), size):
        parcel = pack_rows(rows[start : start + size]) | Parcel({"unused": unused})
        yield messages.Table(parcel=encode_parcel(parcel))
