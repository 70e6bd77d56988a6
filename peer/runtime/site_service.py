"""The calls that a site's own people and programs make: status, predictions, rows, withdrawal."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import grpc
import numpy as np

from peer.beliefs.parcel import InvalidParcel
from peer.data.rows import Rows, featureless
from peer.data.sources import read_own_rows, read_rows
from peer.errors import BaygoError
from peer.limits import exhausted
from peer.membership.credentials import Identity, Role
from peer.models.design import feature_of
from peer.models.posterior import Classes, Posterior, arrays_of
from peer.models.predictions import answer, input_columns
from peer.runtime.intake import Intake
from peer.runtime.row_store import Upload
from peer.runtime.study_runner import StudyRunner
from peer.runtime.transport import Context, abort, caller
from peer.study.reports import AgentReport
from peer.study.study import FOUNDING
from peer.wire import baygo_pb2 as messages
from peer.wire.parcels import decode_parcel
from peer.wire.rows import unpack_rows

log = logging.getLogger(__name__)

T = TypeVar("T")

# After decompression. gRPC itself refuses a request of over 4 MiB.
_MOST_TABLE_BYTES = 16 << 20


@dataclass(frozen=True)
class SiteService:
    agent: str
    secure: bool
    runner: Callable[[str], StudyRunner]
    report: Callable[[str], AgentReport]

    async def Status(
        self, request: messages.StatusRequest, context: Context
    ) -> messages.StatusReply:
        async with self._call(context):
            return messages.StatusReply(report=self.report(_study(request)).to_json())

    async def Describe(
        self, request: messages.DescribeRequest, context: Context
    ) -> messages.DescribeReply:
        async with self._call(context, Role.PREDICTOR):
            runner = self.runner(_study(request))
            posterior, columns = await runner.posterior(), runner.study.schema.columns
            columns = replace(columns, features=input_columns(columns, posterior).features)
            return messages.DescribeReply(columns=json.dumps(asdict(columns)))

    async def Predict(
        self, request: messages.PredictRequest, context: Context
    ) -> messages.PredictReply:
        async with self._call(context, Role.PREDICTOR):
            runner = self.runner(study := _study(request))
            posterior, report = await runner.posterior(), self.report(study)
            if posterior is None:
                raise BaygoError(f"{self.agent} has learned from no rows yet")
            reply, novelty = await asyncio.to_thread(_predict, runner.intake, posterior, request)
            runner.predicted.update(
                familiar=int((novelty <= 1).sum()), unfamiliar=int((novelty > 1).sum())
            )
            # Rows of its own that do not count make the answer incomplete too.
            reply.missing.extend(sorted({*report.missing, *[self.agent] * bool(report.problems)}))
            reply.notes.extend(report.problems)
            reply.interim = report.interim
            return reply

    async def AddRows(
        self, request: messages.AddRowsRequest, context: Context
    ) -> messages.AddRowsReply:
        async with self._call(context):
            with (intake := self.runner(_study(request)).intake).upload() as upload:
                await asyncio.to_thread(self._add_part, intake, upload, request.table)
                return await _store(intake, request.batch, upload)

    async def AddBatch(
        self, parts: AsyncIterator[messages.BatchPart], context: Context
    ) -> messages.AddRowsReply:
        async with self._call(context), self._received(parts) as (intake, batch, upload, _):
            return await _store(intake, batch, upload)

    async def ReplaceRows(
        self, parts: AsyncIterator[messages.BatchPart], context: Context
    ) -> messages.ReplaceRowsReply:
        async with self._call(context), self._received(parts) as (intake, _, upload, has_table):
            rows = await _to_its_end(intake.replace, upload if has_table else None)
            return messages.ReplaceRowsReply(rows=rows)

    async def Withdraw(
        self, request: messages.WithdrawRequest, context: Context
    ) -> messages.WithdrawReply:
        async with self._call(context):
            await asyncio.to_thread(self.runner(_study(request)).intake.withdraw)
            return messages.WithdrawReply()

    @asynccontextmanager
    async def _call(self, context: Context, also: Role = Role.OPERATOR) -> AsyncIterator[None]:
        allowed = Identity(Role.OPERATOR), Identity(also), Identity(Role.AGENT, self.agent)
        if self.secure and (holder := caller(context)) not in allowed:
            problem = f"the certificate of {holder} does not allow this call to {self.agent}"
            log.warning("%s refused a call: %s", self.agent, problem)
            await abort(context, grpc.StatusCode.PERMISSION_DENIED, problem)
        try:
            yield
        except (BaygoError, InvalidParcel) as error:
            log.warning(
                "%s refused a call of %s: %s", self.agent, caller(context) or "someone", error
            )
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except (MemoryError, RuntimeError) as error:
            if (limit := exhausted(error)) is None:
                raise
            await abort(context, grpc.StatusCode.RESOURCE_EXHAUSTED, limit)

    @asynccontextmanager
    async def _received(
        self, parts: AsyncIterator[messages.BatchPart]
    ) -> AsyncIterator[tuple[Intake, str, Upload, bool]]:
        """The study's intake, the batch's name, its rows, and whether any part had a table."""
        batch, has_table, ended, parts = "", False, False, aiter(parts)
        try:
            part: messages.BatchPart | None = await anext(parts, messages.BatchPart())
            with (intake := self.runner(_study(part)).intake).upload() as upload:
                while part is not None:
                    batch, ended = batch or part.batch, part.last
                    if part.HasField("table"):
                        has_table = True
                        await asyncio.to_thread(self._add_part, intake, upload, part.table)
                    part = await anext(parts, None)
                if not ended:
                    raise BaygoError("the batch ended before its last part, so none is stored")
                yield intake, batch, upload, has_table
        except (BaygoError, InvalidParcel):
            # A caller that is cut off while it writes may not get the reason.
            async for _ in parts:
                pass
            raise

    def _add_part(self, intake: Intake, upload: Upload, table: messages.Table) -> None:
        if table.HasField("parcel"):
            parcel = decode_parcel(table.parcel, _MOST_TABLE_BYTES)
            intake.require_whole(parcel.fact("unused", int) if "unused" in parcel.facts else 0)
            upload.add(unpack_rows(parcel, intake.like), {})
        else:
            columns = replace(intake.study.schema.columns, decimal=".")
            upload.add(*read_own_rows(table.csv.encode(), columns, self.agent))


def _study(request: Any) -> str:
    return str(request.study).partition("@")[0] or FOUNDING


async def _store(intake: Intake, batch: str, upload: Upload) -> messages.AddRowsReply:
    stored = await _to_its_end(intake.add_upload, batch, upload)
    return messages.AddRowsReply(
        accepted=upload.fingerprint.rows,
        left_out=upload.left_out.total(),
        repeated=stored is None,
        stored=stored,
    )


def _rows_to_predict(
    intake: Intake, table: messages.Table, posterior: Posterior
) -> tuple[Rows, np.ndarray]:
    columns = input_columns(intake.study.schema.columns, posterior)
    if not table.HasField("parcel"):
        return read_rows(table.csv.encode(), replace(columns, decimal="."))
    features = {name: feature_of(intake.like, name) for name in columns.features or ()}
    like = Rows(features, roles={"offset": np.zeros(0)} if "offset" in columns.roles else {})
    parcel = decode_parcel(table.parcel, _MOST_TABLE_BYTES)
    rows = unpack_rows(parcel, like if like.columns else featureless(0))
    return rows, np.ones(len(rows), dtype=bool)


def _predict(
    intake: Intake, posterior: Posterior, request: messages.PredictRequest
) -> tuple[messages.PredictReply, np.ndarray]:
    """The reply, and the rows' novelty if the model can tell it."""
    rows, usable = _rows_to_predict(intake, request.table, posterior)
    found = answer(posterior, rows, request.level or 0.95).over(usable)
    arrays = arrays_of(prediction := found.prediction)
    novelty = arrays.pop("novelty", np.zeros(0))
    if request.novelty:
        arrays |= {"novelty": novelty, "unfamiliar": novelty > 1}
    fields = {name: each.ravel().tolist() for name, each in arrays.items()}
    if isinstance(prediction, Classes):
        fields["classes"] = prediction.classes
    else:
        fields["targets"] = prediction.targets
    return messages.PredictReply(**fields, notes=found.notes), novelty


async def _to_its_end(work: Callable[..., T], *arguments: object) -> T:
    """In a thread, which keeps its upload open even if the caller gives up."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.gather(running, return_exceptions=True)
