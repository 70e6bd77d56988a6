"""The services on an agent's port beside its links, with gRPC's health checks and reflection."""

from __future__ import annotations

from typing import Any

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from peer.runtime.gossip_service import GossipService
from peer.runtime.peer_connections import SERVICE
from peer.runtime.site_service import SiteService
from peer.runtime.study_service import StudyService
from peer.wire.baygo_pb2_grpc import (
    add_GossipServicer_to_server,
    add_SiteServicer_to_server,
    add_StudiesServicer_to_server,
)


async def add_services(
    server: Any, gossip: GossipService, site: SiteService, studies: StudyService | None
) -> None:
    add_GossipServicer_to_server(gossip, server)
    add_SiteServicer_to_server(site, server)
    names = [SERVICE, "baygo.v1.Gossip", "baygo.v1.Site"]
    if studies:
        add_StudiesServicer_to_server(studies, server)
        names.append("baygo.v1.Studies")
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for name in names:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
