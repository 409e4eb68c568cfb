"""A running coordinator, on its own or inside a head."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from omni_coordinator.access import TokenCheck, listen
from omni_coordinator.channel import SERVER_OPTIONS
from omni_coordinator.service import CoordinatorService, ServedPipelines
from omni_coordinator.stores import Store
from omni_pipeline.errors import PipelineError
from omni_proto.v1 import coordinator_pb2, coordinator_pb2_grpc
from omni_runtime.command import join_address
from omni_runtime.security.credentials import Credentials

DEFAULT_PORT = 50051
SERVICE_NAME = coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"].full_name


@asynccontextmanager
async def run_coordinator(
    host: str, port: int, store: Store, credentials: Credentials, served: ServedPipelines | None = None
) -> AsyncIterator[int]:
    """Yields the port that it listens on. If `port` is 0, it picks a free one."""
    credentials.check_listening("the coordinator", host)
    checks = [TokenCheck(keys.accepted_tokens)] if (keys := credentials.keys) else []
    server = grpc.aio.server(options=SERVER_OPTIONS, interceptors=checks)
    service = CoordinatorService(store, served)
    coordinator_pb2_grpc.add_CoordinatorServicer_to_server(service, server)
    status = health.aio.HealthServicer()
    await status.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = listen(server, join_address(host, port), credentials)
    except RuntimeError:
        flag = "--coordinator-port" if served else "--port"
        raise PipelineError(
            f"the coordinator cannot listen on {join_address(host, port)}; if the port is in use, set {flag}"
        ) from None
    await server.start()
    syncing = asyncio.create_task(service.sync_with_store())
    try:
        yield port
    finally:
        syncing.cancel()
        await server.stop(grace=None)
        await asyncio.wait([syncing])
