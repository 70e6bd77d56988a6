"""The calls that a site's own people and programs make: status, predictions, rows, withdrawal."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace

import grpc
import numpy as np

from peer.assembly.plan import columns_of
from peer.assembly.predictions import answer, input_columns
from peer.assembly.reports import AgentReport
from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Rows, featureless
from peer.data.sources import parse_rows
from peer.errors import BaygoError
from peer.models.design import feature_of
from peer.models.posterior import Numbers, Posterior
from peer.runtime.credentials import Identity, Role
from peer.runtime.intake import Intake, lacking_values
from peer.runtime.transport import Context, caller
from peer.wire import baygo_pb2 as messages
from peer.wire.parcels import decode_parcel
from peer.wire.rows import unpack_rows

# After decompression. gRPC itself refuses a request of over 4 MiB.
_MOST_TABLE_BYTES = 16 << 20


@dataclass(frozen=True)
class SiteService:
    agent: str
    secure: bool
    intake: Intake
    report: Callable[[], AgentReport]
    posterior: Callable[[], Awaitable[Posterior | None]]

    async def Status(
        self, request: messages.StatusRequest, context: Context
    ) -> messages.StatusReply:
        async with self._call(context):
            return messages.StatusReply(report=self.report().to_json())

    async def Describe(
        self, request: messages.DescribeRequest, context: Context
    ) -> messages.DescribeReply:
        async with self._call(context, Role.PREDICTOR):
            posterior = await self.posterior()
            columns = replace(columns_of(self.intake.network), site=None)
            columns = replace(columns, features=input_columns(columns, posterior).features)
            return messages.DescribeReply(columns=json.dumps(asdict(columns)))

    async def Predict(
        self, request: messages.PredictRequest, context: Context
    ) -> messages.PredictReply:
        async with self._call(context, Role.PREDICTOR):
            missing, posterior = self.report().missing, await self.posterior()
            if posterior is None:
                raise BaygoError(f"{self.agent} has learned from no rows yet")
            reply = await asyncio.to_thread(self._predict, posterior, request)
            reply.missing.extend(missing)
            return reply

    async def AddRows(
        self, request: messages.AddRowsRequest, context: Context
    ) -> messages.AddRowsReply:
        async with self._call(context):
            rows, usable = await asyncio.to_thread(self._read, request.table, None)
            is_new = await self.intake.add(request.batch, rows, lacking_values(usable))
            lacking = len(usable) - len(rows)
            return messages.AddRowsReply(accepted=len(rows), left_out=lacking, repeated=not is_new)

    async def Withdraw(
        self, request: messages.WithdrawRequest, context: Context
    ) -> messages.WithdrawReply:
        async with self._call(context):
            await self.intake.withdraw()
            return messages.WithdrawReply()

    @asynccontextmanager
    async def _call(self, context: Context, also: Role = Role.OPERATOR) -> AsyncIterator[None]:
        allowed = Identity(Role.OPERATOR), Identity(also), Identity(Role.AGENT, self.agent)
        if self.secure and (holder := caller(context)) not in allowed:
            problem = f"the certificate of {holder} does not allow this call to {self.agent}"
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        try:
            yield
        except (BaygoError, InvalidParcel) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:2000])

    def _read(self, table: messages.Table, asked: Posterior | None) -> tuple[Rows, np.ndarray]:
        """Rows to learn from, or rows for the posterior `asked` to predict."""
        like, columns = self.intake.like, replace(columns_of(self.intake.network), decimal=".")
        if asked is not None:
            columns = input_columns(columns, asked)
            features = {name: feature_of(like, name) for name in columns.features or ()}
            like = Rows(features) if features else featureless(0)
        if not table.HasField("parcel"):
            return parse_rows(table.csv.encode(), columns)
        rows = unpack_rows(decode_parcel(table.parcel, _MOST_TABLE_BYTES), like)
        return rows, np.ones(len(rows), dtype=bool)

    def _predict(
        self, posterior: Posterior, request: messages.PredictRequest
    ) -> messages.PredictReply:
        rows, usable = self._read(request.table, posterior)
        found = answer(posterior, rows, request.level or 0.95).over(usable)
        prediction = found.prediction
        if isinstance(prediction, Numbers):
            numbers = {name: each.tolist() for name, each in vars(prediction).items()}
            return messages.PredictReply(**numbers, notes=found.notes)
        probabilities = prediction.probabilities.ravel().tolist()
        return messages.PredictReply(
            classes=prediction.classes, probabilities=probabilities, notes=found.notes
        )
