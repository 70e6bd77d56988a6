"""Calls to a running agent, as its operator or as a prediction client."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

import grpc
import numpy as np

from peer.data.columns import Columns
from peer.data.rows import Labels, Rows
from peer.errors import BaygoError
from peer.membership.credentials import Credentials, Identity, Role
from peer.membership.network import Network
from peer.models.posterior import Classes, Numbers
from peer.models.predictions import Answer
from peer.runtime.transport import Unresolved, explain, open_channel
from peer.study.reports import AgentReport
from peer.wire import baygo_pb2 as messages
from peer.wire.baygo_pb2_grpc import SiteStub
from peer.wire.parcels import encode_parcel
from peer.wire.rows import pack_rows

_STATUS_SECONDS = 5.0
_CALL_SECONDS = 300.0
# Numbers in one request, which keeps it below gRPC's limit of 4 MiB.
_BATCH_NUMBERS = 250_000
# A reply has a number for every class of every row.
_LONG_REPLIES = ("grpc.max_receive_message_length", 1 << 30)


class Client:
    """Uses the least powerful certificate that is at hand and allows each call."""

    def __init__(self, network: Network, agent: str) -> None:
        if agent not in network.members:
            raise BaygoError(f"{agent} is not among the members in the network file")
        self._network, self._agent = network, agent

    async def status(self) -> AgentReport:
        reply = await self._call("Status", messages.StatusRequest(), seconds=_STATUS_SECONDS)
        return AgentReport.from_json(reply.report)

    async def columns(self) -> Columns:
        """As the agent read them: a network file may leave that to each site's own table."""
        reply = await self._call("Describe", messages.DescribeRequest())
        return Columns.from_json(json.loads(reply.columns))

    async def predict(self, rows: Rows, level: float = 0.95) -> Answer:
        replies = [
            await self._call("Predict", messages.PredictRequest(table=table, level=level))
            for table in _tables(rows)
        ]

        def joined(field: str) -> np.ndarray:
            return np.concatenate([np.array(getattr(reply, field)) for reply in replies])

        classes, missing = tuple(replies[0].classes), tuple(replies[0].missing)
        if any(tuple(reply.classes) != classes for reply in replies):
            raise BaygoError(f"{self._agent} learned of a new class while it predicted: try again")
        notes = tuple(note for reply in replies for note in reply.notes)
        if classes:
            probabilities = joined("probabilities").reshape(-1, len(classes))
            return Answer(Classes(classes, probabilities), missing, notes)
        return Answer(Numbers(*map(joined, ("mean", "sd", "lower", "upper"))), missing, notes)

    async def add_rows(self, rows: Rows, batch: str) -> int:
        """Returns how many were new. All are stored or none, and sending them again is safe."""
        return int((await self._send("AddBatch", rows, batch)).stored)

    async def replace_rows(self, rows: Rows | None) -> int:
        """Makes these rows, or else those that the agent has, its record. Returns how many."""
        return int((await self._send("ReplaceRows", rows)).rows)

    async def _send(self, method: str, rows: Rows | None, batch: str = "") -> Any:
        tables = () if rows is None else _tables(rows)
        parts = (messages.BatchPart(table=table, batch=batch) for table in tables)
        seconds = _CALL_SECONDS * (1 + (0 if rows is None else len(rows) // _part_rows(rows)))
        return await self._call(method, chain(parts, [messages.BatchPart(last=True)]), seconds)

    async def withdraw(self) -> None:
        await self._call("Withdraw", messages.WithdrawRequest())

    async def _call(self, method: str, request: Any, seconds: float = _CALL_SECONDS) -> Any:
        member = self._network.members[self._agent]
        if (address := member.address or member.listen) is None:
            raise BaygoError(f"{self._agent} has no address, so it cannot be called")
        credentials = self._credentials(method)
        try:
            async with open_channel(address, self._agent, credentials, _LONG_REPLIES) as channel:
                return await getattr(SiteStub(channel), method)(request, timeout=seconds)
        except Unresolved as error:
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
        held = (each for each in able if folder and each.files(folder)[1].exists())
        return Credentials.load(folder, next(held, operator))


async def statuses(
    network: Network, agents: Collection[str] = (), most_at_once: int = 64
) -> dict[str, AgentReport | str]:
    """The report of each of `agents`, by default every member, or why there is none."""
    agents, at_once = agents or network.members, asyncio.Semaphore(most_at_once)

    async def ask(agent: str) -> AgentReport | str:
        async with at_once:
            try:
                return await Client(network, agent).status()
            except BaygoError as error:
                return str(error)

    return dict(zip(agents, await asyncio.gather(*map(ask, agents)), strict=True))


def _part_rows(rows: Rows) -> int:
    width = 1 + sum(
        1 if isinstance(each, Labels) else each[:1].size for each in rows.features.values()
    )
    return max(min(_BATCH_NUMBERS // width, 50_000), 1)


def _tables(rows: Rows) -> Iterator[messages.Table]:
    size = _part_rows(rows)
    for start in range(0, max(len(rows), 1), size):
        yield messages.Table(parcel=encode_parcel(pack_rows(rows[start : start + size])))
