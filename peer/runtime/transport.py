"""gRPC channels and servers, with mutual TLS and settings for links that are slow and break."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

import grpc

from peer.errors import BaygoError
from peer.runtime.credentials import Credentials, Identity, host_name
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
    ("grpc.max_concurrent_streams", 16),
]
_CHANNEL_OPTIONS = [
    *_KEEPALIVE,
    # Proxy variables would divert even loopback traffic.
    ("grpc.enable_http_proxy", 0),
    # Otherwise a new channel inherits the back-off and the stale address of the last.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
]

Context = grpc.aio.ServicerContext[Any, Any]


def open_channel(
    address: str, agent: str, credentials: Credentials | None, *more: tuple[str, int]
) -> grpc.aio.Channel:
    """To `agent` and nobody else at that address. No credentials means plaintext."""
    target, options = f"dns:///{address}", [*_CHANNEL_OPTIONS, *more]
    if credentials is None:
        return grpc.aio.insecure_channel(target, options)
    tls = grpc.ssl_channel_credentials(
        credentials.authority, credentials.key, credentials.certificate
    )
    name = ("grpc.default_authority", host_name(agent))
    return grpc.aio.secure_channel(target, tls, [*options, name])


def open_server(address: str, credentials: Credentials | None) -> grpc.aio.Server:
    server = grpc.aio.server(options=_SERVER_OPTIONS)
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


_SYMPTOMS = (
    ("connection refused", "nothing is listening there"),
    ("certificate has expired", "its certificate has expired"),
    ("hostname verification", "the certificate there is another member's"),
    ("certificate_verify_failed", "its certificate was not issued by this network's authority"),
    ("wrong_version_number", "it is in plaintext, and this end needs TLS"),
    ("errors resolving", "its name does not resolve"),
    ("unreachable", "there is no route to it"),
    ("no route", "there is no route to it"),
    ("timed out", "it does not answer"),
)
