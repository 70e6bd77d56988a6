"""The calls that fetch a study's result, and a site's audit log."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import grpc

from peer.beliefs.parcel import InvalidParcel
from peer.errors import BaygoError
from peer.membership.credentials import OPERATOR, Identity, Role
from peer.protocol.node import Phase
from peer.runtime.gossip_service import pieces_of
from peer.runtime.study_results import is_at_rest
from peer.runtime.transport import Context, abort, caller
from peer.study.audit import lines_in
from peer.wire import baygo_pb2 as messages

if TYPE_CHECKING:
    from peer.runtime.study_host import StudyHost

_PIECE_LINES = 1000
_POLL_SECONDS, _LONGEST_WAIT_SECONDS = 0.02, 10.0


@dataclass(frozen=True)
class StudyService:
    host: StudyHost

    async def Result(self, request: messages.ResultRequest, context: Context) -> None:
        results, clock = self.host.results, asyncio.get_running_loop().time
        async with self._call(context) as holder:
            deadline = clock() + min(_LONGEST_WAIT_SECONDS, request.wait_seconds)
            while clock() < deadline and self._is_busy(request.study):
                await asyncio.sleep(_POLL_SECONDS)
            view, content = results.view(request.study, holder), list[bytes]()
            if request.posterior and view.run:
                view, *content = await results.fetch(request.study, holder)
        for data in (view.encode(), *content):
            for piece in pieces_of(data):
                await context.write(piece)

    async def Audit(self, request: messages.AuditRequest, context: Context) -> None:
        async with self._call(context) as holder:
            if holder not in (OPERATOR, Identity(Role.AGENT, self.host.agent.id)):
                raise BaygoError("only the site itself and the operator may read its audit log")
            lines = lines_in(self.host.state)
            while data := await asyncio.to_thread(lambda: b"".join(islice(lines, _PIECE_LINES))):
                await context.write(messages.Piece(data=data))
            await context.write(messages.Piece(last=True))

    def _is_busy(self, study: str) -> bool:
        """Whether this agent's own part may yet bring the result."""
        try:
            dossier, part, runner = self.host.results.find(study)
        except BaygoError:
            return True  # the study may be on its way
        if runner is None:
            removed = self.host.agent.network.removed
            return not dossier.is_stopped and bool(dossier.awaited(removed) or (part and part.task))
        if runner.participant.node.phase not in (Phase.IDLE, Phase.FINISHED):
            return True
        report = runner.report()
        return not is_at_rest(report) or (bool(report.missing) and report.phase != "finished")

    @asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[Identity]:
        network = self.host.agent.network
        holder = Identity(Role.AGENT, self.host.agent.id) if network.insecure else caller(context)
        if holder is None or not (holder == OPERATOR or holder.agent in network.members):
            problem = f"the certificate of {holder} does not allow this call"
            await abort(context, grpc.StatusCode.PERMISSION_DENIED, problem)
        try:
            yield holder
        except (BaygoError, InvalidParcel) as error:
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OSError as error:
            await abort(context, grpc.StatusCode.ABORTED, f"its disk failed: {error.strerror}")
