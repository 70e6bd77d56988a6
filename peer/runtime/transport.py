"""gRPC channels and servers, with mutual TLS and settings for links that are slow and break."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from ipaddress import ip_address
from threading import Thread
from typing import Any, NoReturn

import grpc

from peer.errors import BaygoError
from peer.limits import require_threads
from peer.membership.credentials import Credentials, Identity, host_name
from peer.membership.members import split_address
from peer.runtime.ports import bind_problem

# Heartbeats find dead neighbours; these pings only reclaim connections that carry no link.
# A short timeout would kill healthy slow transfers, whose acknowledgements queue behind data.
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]
_SERVER_OPTIONS = [
    *_KEEPALIVE,
    # By default two servers share a port without complaint, and each gets some of the callers.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.max_ping_strikes", 0),
    # Bounds the requests that one connection can hold in memory. Its client queues the rest.
    ("grpc.max_concurrent_streams", 16),
    # Otherwise calls that have ended but are not yet freed count too, and a burst is refused.
    ("grpc.http.overload_protection", 0),
]
_CHANNEL_OPTIONS = [
    *_KEEPALIVE,
    # Proxy variables would divert even loopback traffic.
    ("grpc.enable_http_proxy", 0),
    # Otherwise a new channel inherits the back-off and the stale address of the last.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
]
# An error travels percent-encoded, at up to three times its size, and clients drop one over 8 KiB.
_MOST_ERROR_BYTES = 2000

Context = grpc.aio.ServicerContext[Any, Any]


class Unresolved(BaygoError):
    pass


@cache
def require_grpc_threads() -> None:
    """gRPC hangs where its threads cannot start: one a core, from 4 to 16, and a few more."""
    require_threads(min(max(os.cpu_count() or 1, 4), 16) + 8)


@asynccontextmanager
async def open_channel(
    address: str, agent: str, credentials: Credentials | None, *more: tuple[str, int]
) -> AsyncIterator[grpc.aio.Channel]:
    """To `agent` and nobody else at that address. No credentials means plaintext."""
    require_grpc_threads()
    target = await _resolve(address)
    options = [*_CHANNEL_OPTIONS, *more, ("grpc.default_authority", host_name(agent))]
    if credentials is None:
        channel = grpc.aio.insecure_channel(target, options)
    else:
        tls = grpc.ssl_channel_credentials(
            credentials.authority, credentials.key, credentials.certificate
        )
        channel = grpc.aio.secure_channel(target, tls, options)
    async with channel:
        yield channel


async def _resolve(address: str) -> str:
    """A gRPC target that lists the IP addresses which the system's resolver gives.

    gRPC's own resolver knows no mDNS, and can be changed only before a process first uses gRPC.
    """
    host, port = split_address(address)
    with suppress(ValueError):
        return f"ipv{ip_address(host).version}:{address.replace('%', '%25')}"
    found: Future[list[Any]] = Future()
    found.set_running_or_notify_cancel()

    def look_up() -> None:
        try:
            found.set_result(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError):
            found.set_exception(Unresolved("its name does not resolve"))

    # A thread of its own: a look-up that hangs must hold up neither other look-ups nor the exit.
    try:
        Thread(target=look_up, daemon=True).start()
    except RuntimeError:
        raise Unresolved("no thread can start to look up its name") from None
    # A target has one family, so IPv4 addresses are mapped into IPv6. gRPC maps them back.
    hosts = (
        f"::ffff:{place[0]}" if family == socket.AF_INET else f"{place[0]}%25{place[3]}"
        for family, *_, place in await asyncio.wrap_future(found)
    )
    return "ipv6:" + ",".join(f"[{each.removesuffix('%250')}]:{port}" for each in hosts)


def open_server(address: str, credentials: Credentials | None, *gates: Any) -> grpc.aio.Server:
    server = grpc.aio.server(interceptors=gates, options=_SERVER_OPTIONS)
    try:
        if credentials is None:
            server.add_insecure_port(address)
        else:
            pairs = [(credentials.key, credentials.certificate)]
            tls = grpc.ssl_server_credentials(
                pairs, credentials.authority, require_client_auth=True
            )
            server.add_secure_port(address, tls)
    except RuntimeError:
        raise BaygoError(f"cannot listen on {address}: {bind_problem(address)}") from None
    return server


async def abort(context: Context, code: grpc.StatusCode, problem: str) -> NoReturn:
    """Ends a call with a reason. A long one loses its middle, since the remedy comes last."""
    data, half = problem.encode(errors="replace"), _MOST_ERROR_BYTES // 2
    if len(data) > _MOST_ERROR_BYTES:
        data = data[:half] + b" ... " + data[-half:]
    await context.abort(code, data.decode(errors="ignore"))


def caller(context: Context) -> Identity | None:
    uris = context.auth_context().get("peer_uri", ())
    return next((Identity.from_uri(uri.decode()) for uri in uris), None)


def explain(error: grpc.aio.AioRpcError, credentials: Credentials | None) -> str:
    """Why a call failed. TLS tells a refused caller nothing, so likely causes are listed."""
    details = error.details() or error.code().name
    if error.code() is not grpc.StatusCode.UNAVAILABLE:
        return details
    if credentials and credentials.expires < datetime.now(UTC):
        return "our own certificate has expired: `baygo member add` renews it"
    for symptom, meaning in _SYMPTOMS:
        if symptom in details.lower():
            return meaning
    if "failed to connect" not in details:
        return f"the connection was lost ({details[:200]})"
    if credentials is None:
        return "it closed the connection: it probably needs TLS, and this end is in plaintext"
    return (
        "it closed the connection: it runs with --insecure, or it refuses our certificate as "
        "expired or as another network's"
    )


UNLISTED = "its certificate was not issued by this network's authority, or is not the listed one"
_SYMPTOMS = (
    ("connection refused", "nothing is listening there"),
    ("certificate has expired", "its certificate has expired"),
    ("hostname verification", "the certificate there is another member's"),
    ("certificate_verify_failed", UNLISTED),
    ("wrong_version_number", "it is in plaintext, and this end needs TLS"),
    ("unreachable", "there is no route to it"),
    ("no route", "there is no route to it"),
    ("timed out", "it does not answer"),
)
