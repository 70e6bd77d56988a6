"""Shuts a revoked or replaced key out of every call, also of those that are under way."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc

from peer.membership.credentials import Identity, der
from peer.membership.signing import Keyring
from peer.runtime.transport import Context, abort, caller

log = logging.getLogger(__name__)

# Its caller may bring the very list that names the caller's key, so the method checks for itself.
_OPEN = "/baygo.v1.Gossip/Publish"
_FORMS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


class Gate(grpc.aio.ServerInterceptor):  # type: ignore[type-arg, unused-ignore]
    """TLS has checked that the authority issued a certificate; this checks that it still holds."""

    def __init__(self, me: str, keyring: Keyring) -> None:
        self.refusals = 0
        self._me, self._keyring = me, keyring
        self._calls: dict[asyncio.Timeout, tuple[Identity, bytes]] = {}

    def trust(self, keyring: Keyring) -> None:
        self._keyring = keyring
        for call, (holder, certificate) in self._calls.items():
            if not keyring.lists(holder, certificate) and call.when() is None:
                call.reschedule(0)

    async def admit(self, context: Context) -> tuple[Identity, bytes] | None:
        """The caller and its certificate, or None in plaintext. Aborts if it is shut out."""
        if self._keyring.credentials is None or (holder := caller(context)) is None:
            return None
        certificate = der(next(iter(context.auth_context()["x509_pem_cert"])))
        if not self._keyring.lists(holder, certificate):
            await self._refuse(context, holder)
        return holder, certificate

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None or not method.startswith("/baygo.") or method == _OPEN:
            return handler
        form = next(form for form in _FORMS if getattr(handler, form))
        return handler._replace(**{form: self._guarded(getattr(handler, form))})

    def _guarded(self, behaviour: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        async def answer(request: object, context: Context) -> Any:
            if not inspect.isasyncgenfunction(behaviour):
                return await behaviour(request, context)
            async for reply in behaviour(request, context):
                await context.write(reply)
            return None

        async def guarded(request: object, context: Context) -> Any:
            if (admitted := await self.admit(context)) is None:
                return await answer(request, context)
            try:
                async with asyncio.timeout(None) as call:
                    self._calls[call] = admitted
                    try:
                        return await answer(request, context)
                    finally:
                        del self._calls[call]
            except TimeoutError:
                if not call.expired():
                    raise
            return await self._refuse(context, admitted[0])

        return guarded

    async def _refuse(self, context: Context, holder: Identity) -> NoReturn:
        problem = (
            f"by the list of members at {self._me}, {holder} has been removed, or this key of its "
            "has been revoked or replaced"
        )
        self.refusals += 1
        if self.refusals.bit_count() == 1:
            log.warning("%s refused a call from %s: %s", self._me, context.peer(), problem)
        await abort(context, grpc.StatusCode.PERMISSION_DENIED, problem)
