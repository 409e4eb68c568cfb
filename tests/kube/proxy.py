"""One port of a Service, as kube-proxy would forward it."""

import asyncio
import itertools
import time
from contextlib import suppress

from tests.kube.release import port_number, selects

LAG_S = 1.5  # A deleted pod gets connections for this long, as it does until every proxy has heard.


async def forward(service, port, pods):
    """Runs until it is cancelled. `pods` gives those that exist."""
    turns = itertools.count()

    def is_endpoint(pod):
        is_wanted = not pod.deleted_at or time.monotonic() < pod.deleted_at + LAG_S
        return pod.is_ready and is_wanted and selects(service["spec"]["selector"], pod.manifest)

    async def connect(reader, writer):
        with suppress(OSError):
            if endpoints := list(filter(is_endpoint, pods())):
                pod = endpoints[next(turns) % len(endpoints)]
                number = port_number(pod.manifest, port["targetPort"])
                from_pod, to_pod = await asyncio.open_connection(pod.address, number)
                await asyncio.gather(_copy(reader, to_pod), _copy(from_pod, writer))
        writer.close()

    async with asyncio.TaskGroup() as connections:
        server = await asyncio.start_server(
            lambda *ends: connections.create_task(connect(*ends)), service["spec"]["clusterIP"], port["port"]
        )
        try:
            await asyncio.Future()
        finally:
            server.close()


async def _copy(reader, writer):
    try:
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
    finally:
        writer.close()
